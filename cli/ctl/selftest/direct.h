/*
 * Tries the gpu-direct lane's kernel: every collective, and a send and a receive, small and large.
 * The ranks are all in this process, and those on one GPU share a launch, so it needs neither a
 * daemon nor MPS. As in gpu.h, it frees nothing and has no time-out.
 */
#pragma once

#include "gpu/gpu.h"

/* The last rank is on `peer`, which may be `device` too, and the others are on `device`. */
coll_status selftest_direct(const struct gpu_driver *driver, int device, int peer,
                            struct error *err);
