/*
 * The checks of one GPU: everything that colld asks of it, tried once. These functions load a
 * driver, so each must run in a process of its own. That process ends afterwards, so they free
 * nothing. Its parent has a time-out, so their waits need none.
 */
#pragma once

#include "gpu/gpu.h"

enum check_result { CHECK_NOT_RUN, CHECK_PASSED, CHECK_SKIPPED, CHECK_FAILED };

struct check_outcome {
    enum check_result result;
    struct error reason; /* unless it passed */
};

#define SELFTEST_MAX_GPUS 64
#define SELFTEST_GPU_CHECKS 9

struct gpu_inventory {
    struct error absence; /* why the vendor has no GPUs here */
    int version, count;
    struct gpu_info gpus[SELFTEST_MAX_GPUS];
};

void selftest_list_gpus(enum gpu_vendor vendor, struct gpu_inventory *inventory);

const char *selftest_gpu_check_name(unsigned check);

/* Fills in the outcomes in order, so the first CHECK_NOT_RUN shows where the process died. */
void selftest_gpu(enum gpu_vendor vendor, int device,
                  struct check_outcome outcomes[SELFTEST_GPU_CHECKS]);
