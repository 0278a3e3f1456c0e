/*
 * The kernels of dispatch and combine on the CPU, as one thread. The build compiles this file once
 * for each instruction set, and names the result with EXPERTS_FUNCTION.
 */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/memory.h"

#define PEER_ADDRESS(address) ((char *)(uintptr_t)(address))
#define PACK_ALIGNMENT 1
#define whole_load(address) pack_load(address, VECTOR_BYTES)
#define whole_store(address, pack) pack_store(address, VECTOR_BYTES, pack, 0)

/* The caller looks when the kernel has returned. */
INLINE void fault_await(const struct experts_job *job, enum fault_kind kind)
{
    ((struct experts_fault *)job->at[AT_FAULT])->kind = kind;
}

#include "kernels/experts/rows.h"

INLINE void branches_fill(const struct token_fork *fork, enum piece piece, u32 bytes, u32 lane,
                          u32 lanes)
{
    (void)lane, (void)lanes;
    for (u32 i = 0; i < fork->count; i++) {
        if (fork->stem.at[piece])
            memcpy(fork->branches[i].at[piece], fork->stem.at[piece], bytes);
        else
            memset(fork->branches[i].at[piece], 0, bytes);
    }
}

INLINE void results_poison(const struct experts_job *job, u32 thread)
{
    (void)thread;
    for (u32 buffer = 0; buffer < CALLER_BUFFERS; buffer++)
        if (job->result_bytes[buffer])
            memset(job->at[buffer], 0xff, job->result_bytes[buffer]);
}

void EXPERTS_FUNCTION(enum experts_kernel kernel, const struct experts_job *given)
{
    struct experts_job job = *given; /* which the compiler knows that no store can change */
    job.threads = job.lanes = 1;
#define RUN_IF(name, function)                                                                     \
    if (kernel == KERNEL_##name)                                                                   \
        function(&job, 0);
    FOR_EACH_EXPERTS_KERNEL(RUN_IF)
}
