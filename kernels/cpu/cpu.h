/*
 * Reductions and copies on the CPU, on any thread. The loops are built for several instruction
 * sets, the *variants*, and the best that the CPU supports is chosen at run time.
 */
#pragma once

#include "kernels/experts/job.h"
#include "kernels/reduce.h"

/* Runs the job in the calling thread, whatever its floating-point mode, which is preserved. */
void reduce_on_cpu(const struct reduce_job *job);

enum copy_kind {
    COPY_PLAIN,
    COPY_TO_SHARED, /* other cores have probably cached the outputs' lines */
    COPY_STREAMING, /* as in a job */
};

/* Copies input to each output. */
void copy_on_cpu(void *const *outputs, uint32_t output_count, const void *input, size_t bytes,
                 enum copy_kind kind);

/* Runs a kernel of dispatch or combine, whatever the floating-point mode. */
void experts_on_cpu(enum experts_kernel kernel, const struct experts_job *job);

/* The instruction set that was chosen at run time: "avx512", "avx2", "neon" or "portable". */
const char *reduce_cpu_name(void);

/* --- For this folder, and for tests of each variant --- */

struct cpu_variant {
    const char *name;
    bool (*is_supported)(void);
    void (*reduce)(const struct reduce_job *job); /* needs the default floating-point mode */
    void (*experts)(enum experts_kernel kernel, const struct experts_job *job); /* likewise */
};

/* The variants in this build, fastest first; NULL past the last, which runs anywhere. */
const struct cpu_variant *cpu_variant_at(unsigned index);

/* reduce_on_cpu(), with the given variant. */
void cpu_variant_reduce(const struct cpu_variant *variant, const struct reduce_job *job);

void reduce_with_avx512(const struct reduce_job *job);
void reduce_with_avx2(const struct reduce_job *job);
void reduce_with_neon(const struct reduce_job *job);
void reduce_with_portable(const struct reduce_job *job);
void experts_with_avx512(enum experts_kernel kernel, const struct experts_job *job);
void experts_with_avx2(enum experts_kernel kernel, const struct experts_job *job);
void experts_with_neon(enum experts_kernel kernel, const struct experts_job *job);
void experts_with_portable(enum experts_kernel kernel, const struct experts_job *job);
