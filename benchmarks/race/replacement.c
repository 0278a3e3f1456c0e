#include "benchmarks/race/replacement.h"

#include "benchmarks/race/data.h"
#include "benchmarks/race/require.h"

#include <stdio.h>

#define SPARE_LEAD_US 20000 /* so that it waits before the repair begins */

#define COLLD_CALL(name, ...)                                                                      \
    REQUIRE(!colld.name(__VA_ARGS__), "coll_" #name ": %s", colld.last_error())

static bool rank_is_replaced(const struct race_rank *rank)
{
    return rank->index == rank->count - 1;
}

/* Checks the call that has been enqueued, and loads the next one's data. */
static double call_finish(struct timing *timing, uint64_t start)
{
    struct race_rank *rank = timing->rank;
    GPU_CALL(rank, stream_synchronize, rank->stream);
    double microseconds = (double)(clock_now() - start) / MICROSECOND;
    meeting_wait(&rank->meeting);
    timing->wrong |= !data_is_right(&timing->call);
    data_load(&timing->call);
    meeting_wait(&rank->meeting);
    return rank_is_replaced(rank) ? 0 : microseconds;
}

static double regrowth_time(struct timing *timing)
{
    struct race_rank *rank = timing->rank;
    struct race_call *call = &timing->call;
    ncclComm_t old = call->comm = race_rank_join(rank), survivors = NULL;
    race_call_enqueue(call);
    call_finish(timing, 0);

    uint64_t start = clock_now();
    ncclUniqueId id;
    bool is_new = rank_is_replaced(rank);
    if (!is_new)
        NCCL_CALL(CommShrink, old, &(int){rank->count - 1}, 1, &survivors, NULL, NCCL_SHRINK_ABORT);
    if (rank->index == 0)
        NCCL_CALL(CommGetUniqueId, survivors, &id);
    meeting_broadcast(&rank->meeting, &id, sizeof id);
    NCCL_CALL(CommGrow, survivors, rank->count, is_new || rank->index == 0 ? &id : NULL,
              is_new ? rank->index : -1, &call->comm, NULL);
    race_call_enqueue(call);
    double microseconds = call_finish(timing, start);

    NCCL_CALL(CommDestroy, call->comm);
    if (survivors)
        NCCL_CALL(CommDestroy, survivors);
    NCCL_CALL(CommAbort, old);
    return microseconds;
}

static void allreduce_enqueue(const struct race_call *call, coll_comm *comm)
{
    coll_call how = {.size = sizeof how, .flags = COLL_ON_STREAM, .stream = call->rank->stream};
    COLLD_CALL(allreduce, comm, call->buffers.input, call->buffers.output, call->operation.count,
               COLL_FLOAT32, COLL_SUM, &how);
}

/* The survivors replay a graph that they captured before. */
static double repair_time(struct timing *timing)
{
    struct race_rank *rank = timing->rank;
    coll_client *client;
    coll_comm *comm;
    void *graph;
    COLLD_CALL(connect, NULL, &client);
    COLLD_CALL(comm_join, client, "race", rank->index, rank->count, NULL, &comm);
    allreduce_enqueue(&timing->call, comm);
    GPU_CALL(rank, capture_begin, rank->stream);
    allreduce_enqueue(&timing->call, comm);
    GPU_CALL(rank, capture_end, rank->stream, &graph);
    call_finish(timing, 0);

    uint64_t start = 0;
    if (rank_is_replaced(rank)) {
        COLLD_CALL(comm_join_spare, client, "spares", NULL, &comm);
        allreduce_enqueue(&timing->call, comm);
    } else {
        coll_shrink_options options = {
            .size = sizeof options, .exclude = &(int){rank->count - 1}, .exclude_count = 1};
        usleep(SPARE_LEAD_US);
        start = clock_now();
        COLLD_CALL(comm_repair, comm, "spares", &options);
        GPU_CALL(rank, graph_launch, graph, rank->stream);
    }
    double microseconds = call_finish(timing, start);
    GPU_CALL(rank, graph_destroy, graph);
    colld.disconnect(client);
    return microseconds;
}

void timing_replacement(struct timing *timing)
{
    if (timing->rank->count == 1 || !nccl.CommGrow) {
        snprintf(timing->refusal, sizeof timing->refusal, "skipped %s",
                 nccl.CommGrow ? "one rank leaves no survivor" : "it has no ncclCommGrow");
        return;
    }
    data_load(&timing->call);
    timing->microseconds = regrowth_time(timing);
    timing->extra = colld.comm_repair ? repair_time(timing) : 0;
}
