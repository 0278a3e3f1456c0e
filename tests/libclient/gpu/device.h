/*
 * A rank's GPU: the rank's number, modulo the number of GPUs. With COLLD_TEST_ROTATE_GPUS=n, each
 * rank sees n GPUs in an order of its own, and takes the first; COLLD_TEST_VISIBLE_GPUS cuts that
 * list. With COLLD_TEST_HIP_EVERY=n, every n-th rank uses a HIP stand-in.
 */
#pragma once

#include "gpu/gpu.h"
#include "tests/support/simulated_gpu/cuda_extra.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

struct device {
    const struct gpu_driver *driver;
    struct cuda_api api;
    struct cuda_extra cuda;
    int ordinal, count;
    bool concurrent;
    void *streams[2];
    void *own_stream; /* the stream of the tests' own copies and allocations */
};

extern struct device device;

/* Makes the GPU current, once. Skips the program if there is none. */
void device_open(int rank);

/* Whether two of the job's ranks have one GPU. */
bool gpu_is_shared(const struct test_rank *self);

/* Whether the job's first communicator has the gpu-direct lane. */
bool kernels_run_calls(const struct test_rank *self);

/* A tuning, in which that number means never. */
#define ONLY_KERNELS "daemon_lane_gpu=1125899906842624"

/* Joins so that the daemon lane gets no call that kernels could run. */
void kernels_join_with(struct test_rank *self, uint32_t flags);

static inline void kernels_join(struct test_rank *self)
{
    kernels_join_with(self, 0);
}

bool gpu_is_simulated(void);

/* Only the simulator counts. Returns -1 elsewhere, and where the daemon makes the calls. */
long simulator_count(const struct test_rank *self, const char *function);

/* Moves an allocation of one page from cuMemCreate to new pages, at the same address. */
void memory_remap(void *address);

/* Holds up the stream's later work. */
void stream_delay(void *stream, unsigned milliseconds);

void check_driver(const char *file, int line, const char *call, int error);
#define CHECK_GPU(call) check_driver(__FILE__, __LINE__, #call, call)

/* The first two use device.streams. */
extern const struct mode mode_stream, mode_second_stream, mode_default_stream;

/* memory.c */
extern const struct memory memory_device;                 /* cuMemAlloc */
extern const struct memory memory_middle;                 /* the middle of a larger cuMemAlloc */
extern const struct memory memory_in_large;               /* the start of a cuMemAlloc of 64 MiB */
extern const struct memory memory_shared_gpu;             /* coll_mem_alloc */
extern const struct memory memory_pooled;                 /* cuMemAllocAsync */
extern const struct memory memory_mapped, memory_virtual; /* cuMemCreate */
extern const struct memory memory_managed;
extern const struct memory memory_pinned;

extern const struct palette device_palette; /* memory that the daemon can import */
extern const struct palette staged_palette; /* GPU memory that it cannot */
extern const struct palette mixed_palette;  /* every kind, on the host too */

extern const struct test collective_tests[], memory_tests[], stream_tests[], overlap_tests[],
    queue_tests[], graph_tests[], kernel_tests[], kernel_wait_tests[], crowd_tests[],
    small_remote_tests[], zero_copy_tests[], experts_tests[], repair_tests[], reattach_tests[],
    fault_tests[];
