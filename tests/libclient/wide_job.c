/*
 * A rank of a job with more ranks than the harness has. In one group, it sends a number to every
 * other rank, and receives one from each. Rank 0 then runs the command while the job still stands.
 *
 *     test-wide-job host|gpu COMMAND [ARGUMENT...]
 */
#include "gpu/gpu.h"

#include <collclient.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#define MOST_RANKS 64

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "cannot %s: %s\n", what, coll_last_error());
    exit(EXIT_FAILURE);
}

static void numbers_exchange(coll_comm *comm, int32_t *numbers, int rank, int size,
                             const coll_call *call)
{
    require(!coll_group_start(), "start a group");
    for (int peer = 0; peer < size; peer++)
        require(peer == rank ||
                    (!coll_send(comm, &numbers[peer], 1, COLL_INT32, peer, call) &&
                     !coll_recv(comm, &numbers[MOST_RANKS + peer], 1, COLL_INT32, peer, call)),
                "send and receive");
    require(!coll_group_end(), "end the group");
}

static void numbers_exchange_on_gpu(const struct gpu_driver *driver, coll_comm *comm,
                                    int32_t numbers[2 * MOST_RANKS], int rank, int size)
{
    size_t bytes = sizeof *numbers * 2 * MOST_RANKS;
    void *stream, *copy = NULL;
    require(!driver->stream_create(&stream) && !driver->memory_alloc(bytes, &copy) &&
                !driver->stream_copy(stream, copy, numbers, bytes),
            "prepare the GPU");
    numbers_exchange(comm, copy, rank, size,
                     &(coll_call){sizeof(coll_call), .flags = COLL_ON_STREAM, .stream = stream});
    require(!driver->stream_synchronize(stream) && !coll_comm_error(comm) &&
                !driver->stream_copy(stream, numbers, copy, bytes) &&
                !driver->stream_synchronize(stream) && !driver->memory_free(copy),
            "finish on the GPU");
    driver->stream_destroy(stream);
}

int main(int argc, char **argv)
{
    int rank = 0, size = 0, local_rank, status = 0;
    int32_t numbers[2 * MOST_RANKS] = {0};
    struct error err;
    coll_client *client;
    coll_comm *comm;
    pid_t pid;
    require(argc > 2 && !coll_env_place(&rank, &size, &local_rank) && size <= MOST_RANKS, "start");
    const struct gpu_driver *driver = NULL;
    if (!strcmp(argv[1], "gpu"))
        require((driver = gpu_driver_load(GPU_CUDA, &err)) &&
                    !driver->enter(local_rank, &(struct gpu_scope){0}),
                "open a GPU");
    require(!coll_connect(NULL, &client) && !coll_comm_join_env(client, NULL, NULL, &comm), "join");
    for (int peer = 0; peer < size; peer++)
        numbers[peer] = 1000 * rank + peer;
    if (driver)
        numbers_exchange_on_gpu(driver, comm, numbers, rank, size);
    else
        numbers_exchange(comm, numbers, rank, size, NULL);
    for (int peer = 0; peer < size; peer++)
        require(peer == rank || numbers[MOST_RANKS + peer] == 1000 * peer + rank, "get it right");
    require(!coll_barrier(comm, NULL), "meet");
    if (rank == 0)
        require(!posix_spawn(&pid, argv[2], NULL, NULL, argv + 2, environ) &&
                    waitpid(pid, &status, 0) == pid && !status,
                "run the command");
    require(!coll_barrier(comm, NULL) && !coll_comm_leave(comm), "leave");
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
