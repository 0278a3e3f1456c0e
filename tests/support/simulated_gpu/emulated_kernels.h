/* The GPU kernels' own source, compiled for the host (target colld_kernels_emulated). */
#pragma once

#include "kernels/direct/work.h"
#include "kernels/experts/job.h"

#include <stdbool.h>

/*
 * Runs every thread of a launch, one after another, in the calling thread. The name comes from
 * kernel_name() and the rest from kernel_launch_prepare(). Returns false for an unknown name.
 */
bool kernel_emulate(const char *name, unsigned blocks, unsigned threads, const void *argument);

/* How a launch of the gpu-direct lane's kernel is run. The functions may be NULL. */
struct emulation {
    unsigned threads; /* of each block; each is a real one */
    /* Hears of the bulk data and the lines that are loaded or stored in whole packs. */
    void (*touched)(void *context, const char *address, unsigned bytes, bool written);
    char *(*import_translate)(void *context, u64 address);
    void *context;
    char *(*host_translate)(void *context, __UINT64_TYPE__ address); /* for calls across nodes */
};

void direct_emulate(const struct direct_work *work, const struct emulation *emulation);

/* Runs a launch of a kernel of dispatch or combine, one thread after another. */
void experts_emulate(const char *name, const struct experts_job *job,
                     const struct emulation *emulation);
