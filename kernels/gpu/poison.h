/* Sets all bits of a failed call's output, so that it cannot pass for a result. */
#pragma once

#include "kernels/gpu/flag.h"

INLINE void bytes_poison(char *start, u64 bytes, u64 thread, u64 threads)
{
    u64 head = -(u64)start % VECTOR_BYTES < bytes ? -(u64)start % VECTOR_BYTES : bytes;
    u64 packs = (bytes - head) / VECTOR_BYTES, packed = packs * VECTOR_BYTES;
    NOT_UNROLLED
    for (u64 pack = thread; pack < packs; pack += threads)
        aligned_store(start + head + pack * VECTOR_BYTES, ~(vector){0});
    NOT_UNROLLED
    for (u64 rest = thread; rest < bytes - packed; rest += threads)
        ((global_u8 *)start)[rest < head ? rest : rest + packed] = 0xff;
}

/* The call has failed if the job's input is below its skew. The factors are the outputs' bytes. */
INLINE void outputs_poison(enum format format, const struct gpu_job *job, u64 thread, u64 threads)
{
    (void)format;
    if (FLAG_LOAD((global_u32 *)job->inputs[0]) >= job->skew)
        return;
    NOT_UNROLLED
    for (u32 i = 0; i < job->recipe.output_count; i++)
        bytes_poison(job->outputs[i], job->factors[i], thread, threads);
}
