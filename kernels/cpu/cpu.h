/* The instruction sets that the CPU kernels are built for. For this folder and its tests. */
#pragma once

#include "kernels/reduce.h"

struct cpu_variant {
    const char *name;
    bool (*is_supported)(void);
    void (*reduce)(const struct reduce_job *job); /* needs the default floating-point mode */
};

/* The variants in this build, fastest first; NULL past the last, which runs anywhere. */
const struct cpu_variant *cpu_variant_at(unsigned index);

/* reduce_on_cpu(), with the given variant. */
void cpu_variant_reduce(const struct cpu_variant *variant, const struct reduce_job *job);

void reduce_with_avx512(const struct reduce_job *job);
void reduce_with_avx2(const struct reduce_job *job);
void reduce_with_neon(const struct reduce_job *job);
void reduce_with_portable(const struct reduce_job *job);
