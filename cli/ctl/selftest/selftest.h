/* `colld-ctl selftest`: checks of this node's devices, which need no daemon. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/reduce.h"

enum check_result { CHECK_NOT_RUN, CHECK_PASSED, CHECK_SKIPPED, CHECK_FAILED };

struct check_outcome {
    enum check_result result;
    struct error reason; /* unless it passed */
};

/* selftest_arithmetic.c */

#define SELFTEST_ARENA_BYTES (4 * MIB)

/* Runs a job whose operands all lie in the first bytes of the arena. */
typedef coll_status selftest_runner(void *context, const struct reduce_job *job, char *arena,
                                    size_t bytes, struct error *err);

/* Compares every type and op, in several shapes, with the CPU's portable code. */
coll_status selftest_arithmetic(selftest_runner *run, void *context, struct error *err);

/* selftest_gpu.c. Its functions load a driver, so each needs a process of its own. */

#define SELFTEST_MAX_GPUS 64
#define SELFTEST_GPU_CHECKS 7

struct gpu_inventory {
    struct error absence; /* why the vendor has no GPUs here */
    int version, count;
    struct gpu_info gpus[SELFTEST_MAX_GPUS];
};

void selftest_list_gpus(enum gpu_vendor vendor, struct gpu_inventory *inventory);

const char *selftest_gpu_check_name(unsigned check);

/* Fills in the findings in order, so that the first that is not run shows where it died. */
void selftest_gpu(enum gpu_vendor vendor, int device,
                  struct check_outcome outcomes[SELFTEST_GPU_CHECKS]);
