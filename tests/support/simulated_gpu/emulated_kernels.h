/* The GPU kernels' own source, compiled for the host (target colld_kernels_emulated). */
#pragma once

#include "kernels/direct/work.h"

#include <stdbool.h>

/*
 * Runs every thread of a launch, one after another, in the calling thread. The name comes from
 * kernel_name() and the rest from kernel_launch_prepare(). Returns false for an unknown name.
 */
bool kernel_emulate(const char *name, unsigned blocks, unsigned threads, const void *argument);

/*
 * Runs the gpu-direct lane's kernel. Each thread of each block is a real one. `written`, which may
 * be NULL, hears of every store of data to an inbox.
 */
void direct_emulate(const struct colld_direct_large_work *work, unsigned blocks,
                    void (*written)(void *context, const char *address, unsigned bytes),
                    void *context);
