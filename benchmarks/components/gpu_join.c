/*
 * What a further communicator costs on a warm daemon, with its first operation on GPU memory:
 *
 *     colld-run -n 2 -- build/bin/gpu-join-benchmark
 *
 * The memory is what the whole GPU lost, divided among the ranks, which must share it.
 */
#include "cli/bench/method/measure.h"
#include "gpu/gpu.h"
#include "tests/support/simulated_gpu/cuda_extra.h"

#include <stdio.h>

#define COMMUNICATORS 10
#define BYTES MIB

static const struct gpu_driver *gpu;
static struct cuda_extra cuda;

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "cannot %s: %s\n", what, coll_last_error());
    exit(EXIT_FAILURE);
}

static coll_comm *join_and_sum(coll_client *client, int number, uint8_t *buffer, void *stream)
{
    char name[300];
    snprintf(name, sizeof name, "%d-%s", number, getenv("COLL_JOB"));
    coll_comm *comm;
    require(!coll_comm_join_env(client, name, NULL, &comm), "join");
    uint8_t sum = 0;
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = stream};
    require(!gpu->memory_fill(buffer, 1, BYTES, stream) &&
                !coll_allreduce(comm, buffer, buffer, BYTES, COLL_UINT8, COLL_SUM, &call) &&
                !gpu->stream_copy(stream, &sum, buffer + BYTES - 1, 1) &&
                !gpu->stream_synchronize(stream) && sum == coll_comm_size(comm),
            "sum");
    return comm;
}

static size_t memory_left(coll_comm *comm)
{
    size_t left = 0, total;
    require(!coll_barrier(comm, NULL) && !cuda.memory_info(&left, &total) &&
                !coll_barrier(comm, NULL),
            "ask for the free memory");
    return left;
}

int main(void)
{
    struct error err;
    struct cuda_api api;
    void *buffer = NULL, *stream = NULL;
    coll_client *client;
    require(getenv("COLL_JOB"), "run without colld-run");
    gpu = gpu_driver_load(GPU_CUDA, &err);
    require(gpu && cuda_extra_load(&api, &cuda) && !gpu->enter(0, &(struct gpu_scope){0}) &&
                !gpu->memory_alloc(2 * BYTES, &buffer) && !gpu->stream_create(&stream),
            "open an NVIDIA GPU");
    require(!coll_connect(NULL, &client), "connect");
    coll_comm *first = join_and_sum(client, 0, buffer, stream);
    size_t before = memory_left(first);

    double times[COMMUNICATORS];
    for (int i = 0; i < COMMUNICATORS; i++) {
        uint64_t start = clock_now();
        join_and_sum(client, i + 1, buffer, stream);
        times[i] = (double)(clock_now() - start) / MILLISECOND;
    }
    double used = ((double)before - (double)memory_left(first)) / MIB;
    double second = times[0];
    struct measurement all;
    measurement_summarize(&all, times, COMMUNICATORS);
    if (coll_comm_rank(first) == 0)
        printf("the second communicator: %.2f ms; of %d: median %.2f ms, p99 %.2f ms; "
               "%.1f MiB of GPU memory for each and each rank\n",
               second, COMMUNICATORS, all.median, all.p99,
               used / COMMUNICATORS / coll_comm_size(first));
    coll_disconnect(client);
}
