/* The GPU kernels' own source, compiled for the host (target colld_kernels_emulated). */
#pragma once

#include "kernels/gpu/device_plan.h"

#include <stdbool.h>

/*
 * Runs every thread of a launch, one after another, in the calling thread. The name comes from
 * kernel_name() and the rest from kernel_launch_prepare(). Returns false for an unknown name.
 */
bool kernel_emulate(const char *name, unsigned blocks, unsigned threads, const void *argument);

/* Runs a device plan, with as many threads as it says. */
void device_plan_emulate(enum format format, unsigned blocks,
                         const struct device_plan *device_plan);
