#include "cli/bench/rank.h"

#include "base/program.h"
#include "base/text.h"
#include <inttypes.h>
#include <string.h>

bool rank_check(const struct rank *rank, coll_status status)
{
    return !status || program_fail("rank %d: %s", rank->index, coll_last_error());
}

bool rank_check_gpu(const struct rank *rank, int error, const char *action)
{
    return !error || program_fail("rank %d: cannot %s: %s", rank->index, action,
                                  rank->gpu->error_name(error));
}

bool rank_synchronize(const struct rank *rank)
{
    return rank_check_gpu(rank, rank->gpu->stream_synchronize(rank->stream), "wait for the stream");
}

bool rank_barrier(const struct rank *rank)
{
    return rank_check(rank, coll_barrier(rank->comm, NULL));
}

bool rank_combine(const struct rank *rank, double *values, size_t count, coll_op op)
{
    return rank_check(rank,
                      coll_allreduce(rank->comm, values, values, count, COLL_FLOAT64, op, NULL));
}

bool rank_identify(struct rank *rank)
{
    if (coll_env_place(&rank->index, &rank->count, &rank->local_index))
        return program_fail("%s", coll_last_error());
    rank->launched = rank->count > 0;
    if (!rank->launched && getenv("COLL_JOB"))
        return program_fail("COLL_JOB is set, but COLL_RANK or COLL_SIZE is not");
    rank->count += !rank->launched;
    if (rank->local_index < 0)
        rank->local_index = rank->index;
    return rank->index < rank->count ||
           program_fail("the launcher gives rank %d of only %d", rank->index, rank->count);
}

static const struct gpu_driver *driver_find(const struct rank *rank, int *devices)
{
    char reasons[2 * ERROR_TEXT_SIZE] = "";
    for (int vendor = 0; vendor < GPU_VENDOR_COUNT; vendor++) {
        struct error err = {.text = "the driver shows none"};
        const struct gpu_driver *driver = gpu_driver_load((enum gpu_vendor)vendor, &err);
        if (driver && driver->device_count(devices) == 0 && *devices > 0)
            return driver;
        text_append(reasons, sizeof reasons, "%s%s", vendor ? "; " : "", err.text);
    }
    program_complain("rank %d: no GPU: %s", rank->index, reasons);
    return NULL;
}

static bool rank_open_gpu(struct rank *rank)
{
    int devices;
    const struct gpu_driver *gpu = rank->gpu = driver_find(rank, &devices);
    if (!gpu)
        return false;
    rank->device = rank->local_index % devices;
    if (!rank_check_gpu(rank, gpu->device_describe(rank->device, &rank->gpu_info),
                        "describe the GPU") ||
        !rank_check_gpu(rank, gpu->enter(rank->device, &rank->scope), "open the GPU")) {
        rank->gpu = NULL;
        return false;
    }
    return rank_check_gpu(rank, gpu->stream_create(&rank->stream), "create a stream");
}

bool rank_join(struct rank *rank, enum memory_kind memory)
{
    rank->memory = memory;
    rank->device = COLL_HOST;
    if (memory_kind_is_gpu(memory) && !rank_open_gpu(rank))
        return false;
    if (!rank_check(rank, coll_connect(NULL, &rank->client)))
        return false;
    coll_comm_options options = rank_comm_options(rank);
    if (rank->launched)
        return rank_check(rank, coll_comm_join_env(rank->client, NULL, &options, &rank->comm));
    char name[64] = "";
    text_append(name, sizeof name, "bench-%d-%" PRIx64, getpid(), clock_now());
    return rank_check(rank, coll_comm_join(rank->client, name, 0, 1, &options, &rank->comm));
}

void rank_release(struct rank *rank)
{
    coll_disconnect(rank->client);
    if (rank->gpu && rank->stream)
        rank->gpu->stream_destroy(rank->stream);
    if (rank->gpu)
        rank->gpu->leave(&rank->scope);
}
