/* Graphs that were captured before a repair. The last process of a layout is often a spare. */
#include "tests/libclient/gpu/graph.h"

#include <signal.h>

static const struct palette on_streams = {MEMORIES(&memory_device, &memory_pooled),
                                          MODES(&mode_stream)};

/* In every lane: imported, staged, pinned and zero-copy memory, counts for each rank, and sends. */
static void mixed_graph_prepare(struct graph *graph, struct test_rank *part)
{
    size_t large = coll_comm_node_count(part->comm) == 1 ? 1100 * KIB : 100 * KIB;
    const struct recipe recipes[] = {
        {ALLREDUCE, COLL_FLOAT32, .count = 100, .memory = {&memory_device, &memory_device}},
        {ALLREDUCE, COLL_INT32, .count = large, .memory = {&memory_shared_gpu, &memory_shared_gpu}},
        {ALLTOALLV, COLL_INT8, .count = 3000, .memory = {&memory_pooled, &memory_device}},
        {SHIFT, COLL_INT16, .count = 70 * KIB, .root = 1,
         .memory = {&memory_device, &memory_pinned}},
    };
    part->common = world->seed;
    graph_prepare(graph, part, recipes, ARRAY_SIZE(recipes));
}

static void graph_replay(struct graph *graph)
{
    graph_launch(graph);
    graph_check(graph);
}

/* The spare captures anew, and the others replay what they had. Plain calls follow. */
static void replays_check(struct graph *graph, struct test_rank *part)
{
    if (!graph->trials) {
        mixed_graph_prepare(graph, part);
        graph_record(graph, false);
    }
    for (size_t i = 0; i < 2; i++) {
        graph_refill(graph);
        graph_replay(graph);
    }
    part->common = world->seed;
    sweep_random(part, &on_streams, 3, 100 * KIB);
}

static struct graph graph_first(struct test_rank *part)
{
    struct graph graph = {0};
    if (part->comm) {
        mixed_graph_prepare(&graph, part);
        graph_record(&graph, false);
        graph_replay(&graph);
    }
    return graph;
}

/* Rank 1 stays alive, so that its process serves the next test. The others wait for it in a replay.
 */
static void replacement_check(struct test_rank *self, uint32_t flags)
{
    coll_comm_options options = {sizeof options, .flags = flags};
    struct test_rank part = rank_join_first(self, self->size - 1, &options);
    struct graph graph = graph_first(&part);
    rank_meet(self);
    if (self->rank != 1) {
        if (part.comm)
            graph_launch(&graph);
        rank_repair(self, &part, &options,
                    (coll_shrink_options){.exclude = &(int){1}, .exclude_count = 1});
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    }
    rank_meet(self);
    if (self->rank == 1) {
        CHECK_OK(coll_comm_abort(part.comm));
        graph_launch(&graph);
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    } else {
        replays_check(&graph, &part);
    }
    graph_destroy(&graph);
    rank_leave(&part);
}

static void test_graphs(struct test_rank *self)
{
    replacement_check(self, 0);
}

static void test_held_streams(struct test_rank *self)
{
    replacement_check(self, COLL_HOLD_STREAMS);
}

/* Only a communicator without graphs can take a spare that moves a rank to another node. */
static void test_other_node(struct test_rank *self)
{
    char name[COMM_NAME_SIZE];
    const coll_shrink_options without_1 = {
        .exclude = &(int){1}, .exclude_count = 1, .timeout_ms = 500};
    struct test_rank part = rank_join_first(self, 2, NULL);
    if (part.comm)
        sweep_random(&part, &on_streams, 3, 100 * KIB);
    rank_meet(self);
    if (self->rank == 1) {
        rank_meet(self);
        rank_leave(&part);
        CHECK_FAILS(coll_comm_join_spare(
                        self->client, comm_name_for(name, "spares"),
                        &(coll_comm_options){sizeof(coll_comm_options), .join_timeout_ms = 1000},
                        &part.comm),
                    COLL_ERR_TIMEOUT, "this spare");
        return;
    }
    rank_repair(self, &part, NULL, (coll_shrink_options){.exclude = &(int){1}, .exclude_count = 1});
    struct graph graph = graph_first(&part);
    rank_meet(self);
    if (self->rank == 0)
        CHECK_FAILS(coll_comm_repair(part.comm, comm_name_for(name, "spares"), &without_1),
                    COLL_ERR_TIMEOUT, "with captured graphs");
    graph_destroy(&graph);
    rank_leave(&part);
}

static size_t joins_waiting(const struct test_rank *self)
{
    json_auto_t *status = daemon_status(rank_daemon(self));
    return json_array_size(json_object_get(status, "joining"));
}

/*
 * Processes 3 and 2 become ranks 1 and 2, and the second dies while they set up their GPUs. The
 * repair goes on with another spare, and must not exclude the new rank 1.
 */
static void test_spare_dies(struct test_rank *self)
{
    struct test_rank part = rank_join_first(self, 3, NULL);
    part.rank = self->rank ? part.size : 0;
    rank_meet(self);
    if (self->rank == 2) {
        rank_leave(&part);
        CHECK_EVENTUALLY(joins_waiting(self) == 1);
    }
    if (self->rank == 0) {
        CHECK_EVENTUALLY(joins_waiting(self) == 2);
        process_stop(world->ranks[2].pid);
    }
    if (self->rank < 2)
        rank_meet(self);
    else
        world->ranks[self->rank].meetings++;
    if (self->rank == 1) {
        CHECK_EVENTUALLY(process_count_mappings(world->ranks[3].pid, "colld-shm") > 0);
        world->ranks[2].departs = true;
        CHECK(!kill(world->ranks[2].pid, SIGKILL));
        rank_leave(&part);
    }
    char name[COMM_NAME_SIZE];
    if (self->rank == 3)
        CHECK_OK(
            coll_comm_join_spare(self->client, comm_name_for(name, "spares"), NULL, &part.comm));
    rank_repair(self, &part, NULL,
                (coll_shrink_options){.exclude = &(int){1}, .exclude_count = !self->rank});
    CHECK(part.rank == (self->rank == 3 ? 1 : 2 * self->rank));
    rank_leave(&part);
}

static void test_daemon_restarts(struct test_rank *self)
{
    struct graph graph = graph_first(self);
    for (int round = 0; round < 2; round++) {
        rank_meet(self);
        if (self->rank == round)
            rank_restart_daemon(self);
        rank_meet(self);
        CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
        replays_check(&graph, self);
    }
    graph_destroy(&graph);
}

const struct test repair_tests[] = {
    {"repair-graphs", test_graphs, "aaaa aaba abc", TEST_UNJOINED},
    {"repair-held-streams", test_held_streams, "aaaa", TEST_UNJOINED},
    {"repair-other-node", test_other_node, "aab", TEST_UNJOINED},
    {"repair-spare-dies", test_spare_dies, "aaaa", TEST_UNJOINED},
    {"repair-daemon-restarts", test_daemon_restarts, "aa aab", 0},
    {0},
};
