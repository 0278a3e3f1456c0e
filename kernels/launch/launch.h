/* The embedded GPU kernels, and how a job becomes a launch. Calls no driver. */
#pragma once

#include "kernels/reduce.h"

#define KERNEL_MAX_COUNT 64
#define KERNEL_ARGUMENT_BYTES 4096

/*
 * The module for "ptx" (a NUL-terminated text for any NVIDIA GPU from sm_70 on) or for an
 * architecture such as "gfx942" or "sm_90". NULL if this build has none. For NVIDIA's there is also
 * one for the gpu-direct lane, under "direct_ptx" and so on, and one under "experts_ptx".
 */
const void *kernel_image(const char *architecture);

/* The name of each module in this build; NULL past the last. */
const char *kernel_architecture(unsigned module);

/* The name of each kernel in a module; NULL past the last. */
const char *kernel_name(unsigned kernel);

/* The same for the gpu-direct lane's kernels. */
const char *direct_kernel_name(unsigned kernel);

/* And for those of dispatch and combine. */
const char *experts_kernel_name(unsigned kernel);

struct kernel_launch {
    unsigned kernel;
    unsigned blocks, threads;
    size_t argument_bytes;
    _Alignas(16) unsigned char argument[KERNEL_ARGUMENT_BYTES]; /* the kernel's one parameter */
};

/*
 * The job has at least one element and at most KERNEL_MAX_OPERANDS inputs and outputs, at addresses
 * that the GPU can use. A copy is a COLL_BOR of one COLL_UINT8 input.
 */
void kernel_launch_prepare(struct kernel_launch *launch, const struct reduce_job *job);

/* Stream flags as kernels of one thread, with the meaning that they have in gpu/gpu.h. */
void kernel_launch_prepare_write32(struct kernel_launch *launch, void *flag, uint32_t value);
void kernel_launch_prepare_wait64(struct kernel_launch *launch, void *flag, uint64_t at_least);

struct byte_range {
    char *start;
    uint64_t bytes;
};

/* Sets all bits of up to KERNEL_MAX_OPERANDS ranges, if by then the word is below `least`. */
void kernel_launch_prepare_poison(struct kernel_launch *launch, const void *word, uint32_t least,
                                  const struct byte_range *ranges, uint32_t count);
