/* The kernel that stands for an application's own work. The simulated driver knows it by name. */
#pragma once

#include <stdint.h>

#define SPIN_NAME "race_spin"

/* By the GPU's clock, in nanoseconds. Before Hopper, it ticks about once a microsecond. */
struct spin_stamps {
    uint64_t start, end;
};

/* With no duration, the kernel reads no clock, and only adds 1 to stamps->start. */
struct spin_argument {
    uint64_t nanoseconds;
    struct spin_stamps *stamps;
};

extern const char spin_ptx[];
