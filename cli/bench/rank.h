/*
 * This process as a rank of the benchmark: its connection, its communicator, and its GPU and stream
 * if it uses one. main() owns it.
 */
#pragma once

#include "cli/bench/options.h"
#include "gpu/gpu.h"

struct rank {
    int index, count, local_index;
    bool launched; /* by a launcher; otherwise it is the only rank */
    enum memory_kind memory;
    coll_client *client;
    coll_comm *comm;

    const struct gpu_driver *gpu; /* NULL with host memory; else its device is current */
    struct gpu_info gpu_info;
    struct gpu_scope scope;
    int device;
    void *stream;
};

/* Reads who this rank is from the environment. */
bool rank_identify(struct rank *rank);
bool rank_join(struct rank *rank, enum memory_kind memory);
void rank_release(struct rank *rank);

static inline coll_comm_options rank_comm_options(const struct rank *rank)
{
    return (coll_comm_options){
        .size = sizeof(coll_comm_options), .flags = COLL_ON_DEVICE, .device = rank->device};
}

/* These complain about a failure, and return whether there was none. */
bool rank_check(const struct rank *rank, coll_status status);
bool rank_check_gpu(const struct rank *rank, int error, const char *action);
bool rank_synchronize(const struct rank *rank);
bool rank_barrier(const struct rank *rank);
bool rank_combine(const struct rank *rank, double *values, size_t count, coll_op op);
