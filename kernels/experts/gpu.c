/* The GPU module of dispatch and combine. To compile it for the host, also define PEER_ADDRESS. */
#include "kernels/experts/job.h"
#include "kernels/gpu/kernel.h"
#include "kernels/gpu/poison.h"

#ifndef PEER_ADDRESS
#define PEER_ADDRESS(address) ((char *)(address))
#endif
#define PACK_ALIGNMENT VECTOR_BYTES
#define whole_load aligned_load
#define whole_store aligned_store
#define COPY_DEPTH 4

/*
 * Holds the stream until the rank's progress thread has failed the communicator, so that no later
 * call on it succeeds. Kernels of the gpu-direct lane learn of it from the device comm.
 */
INLINE void fault_await(const struct experts_job *job, enum fault_kind kind)
{
    struct experts_fault *fault = (struct experts_fault *)job->at[AT_FAULT];
    SYSTEM_FENCE();
    FLAG_STORE(&fault->kind, kind);
    while (!FLAG_LOAD((u32 *)job->at[AT_HALTED]))
        FLAG_PAUSE();
    FLAG_STORE(&fault->kind, FAULT_NONE);
    if (job->at[AT_FAILED])
        FLAG_STORE((u32 *)job->at[AT_FAILED], 1);
}

#include "kernels/experts/rows.h"

INLINE void packs_fill(const struct token_fork *fork, enum piece piece, u32 at, u32 step, u32 bytes)
{
    const char *from = fork->stem.at[piece];
    NOT_UNROLLED
    for (; at < bytes; at += COPY_DEPTH * step) {
        vector held[COPY_DEPTH] = {{0}};
        UNROLLED
        for (u32 d = 0; from && d < COPY_DEPTH; d++)
            held[d] = aligned_load(from + (at + d * step < bytes ? at + d * step : at));
        NOT_UNROLLED
        for (u32 i = 0; i < fork->count; i++) {
            char *to = fork->branches[i].at[piece] + at;
            UNROLLED
            for (u32 d = 0; d < COPY_DEPTH; d++)
                if (at + d * step < bytes)
                    aligned_store(to + (u64)d * step, held[d]);
        }
    }
}

INLINE void branches_fill(const struct token_fork *fork, enum piece piece, u32 bytes, u32 lane,
                          u32 lanes)
{
    const char *from = fork->stem.at[piece];
    u32 packed = fork_is_aligned(fork, piece) ? bytes - bytes % VECTOR_BYTES : 0;
    packs_fill(fork, piece, lane * VECTOR_BYTES, lanes * VECTOR_BYTES, packed);
    NOT_UNROLLED
    for (u32 at = packed + lane * VECTOR_BYTES; at < bytes; at += lanes * VECTOR_BYTES) {
        u32 size = lesser(bytes - at, VECTOR_BYTES);
        vector pack = from ? pack_load(from + at, size) : (vector){0};
        NOT_UNROLLED
        for (u32 i = 0; i < fork->count; i++)
            pack_store(fork->branches[i].at[piece] + at, size, pack, 0);
    }
}

/* One warp, which reads the word in one access: that is all it does for a call that succeeds. */
INLINE void results_poison(const struct experts_job *job, u32 thread)
{
    if (!job_is_halted(job))
        return;
    UNROLLED
    for (u32 buffer = 0; buffer < CALLER_BUFFERS; buffer++)
        bytes_poison(job->at[buffer], job->result_bytes[buffer], thread, job->threads);
}

#define DEFINE_EXPERTS_KERNEL(name, function)                                                      \
    KERNEL void name(struct experts_job job)                                                       \
    {                                                                                              \
        function(&job, (BLOCK_INDEX * EXPERTS_BLOCK_THREADS) + THREAD_INDEX);                      \
    }
FOR_EACH_EXPERTS_KERNEL(DEFINE_EXPERTS_KERNEL)
