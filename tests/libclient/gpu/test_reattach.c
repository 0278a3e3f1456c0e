/* Streams and graphs of one node while their daemon is killed, and after the next has come. */
#include "tests/libclient/gpu/graph.h"

#include <collclient_private.h>

static const struct palette on_streams = {
    MEMORIES(&memory_device, &memory_pooled, &memory_shared_gpu), MODES(&mode_stream)};

static const struct recipe sum = {ALLREDUCE, COLL_FLOAT32, .count = 100, .mode = &mode_stream,
                                  .memory = {&memory_device, &memory_device}};

static void daemon_return(struct test_rank *self)
{
    if (self->rank == 0)
        rank_restart_daemon(self);
    rank_meet(self);
    void *memory = NULL;
    CHECK_OK(coll_mem_alloc(self->client, 1, COLL_HOST, &memory)); /* It waits for the attach. */
    CHECK_OK(coll_mem_free(self->client, memory));
}

static void graph_replay(struct graph *graph)
{
    graph_refill(graph);
    graph_launch(graph);
    graph_check(graph);
}

/* A graph in the daemon lane is lost with the daemon, and needs a repair. */
static void test_graphs(struct test_rank *self)
{
    const struct recipe recipes[] = {
        sum,
        {ALLREDUCE, COLL_INT32, .count = 1100 * KIB,
         .memory = {&memory_shared_gpu, &memory_shared_gpu}},
    };
    struct graph graph;
    CHECK_OK(
        rank_join(self, "graphs", &(coll_comm_options){.tuning = "daemon_lane_gpu=1000000000"}));
    graph_capture(&graph, self, recipes, ARRAY_SIZE(recipes), false);
    graph_replay(&graph);
    bool kernels = kernels_run_calls(self);
    ranks_lose_daemon(self);
    if (kernels) {
        graph_replay(&graph);
        trial_run(self, &sum);
        daemon_return(self);
    } else {
        CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_DAEMON);
        daemon_return(self);
        CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
    }
    graph_replay(&graph);
    CHECK(kernels_run_calls(self) == kernels);
    graph_destroy(&graph);
}

/* In the daemon lane, imports and staging rings must be made anew. */
static void test_between_calls(struct test_rank *self)
{
    sweep_random(self, &on_streams, 4, 100 * KIB);
    CHECK_OK(coll_comm_flush(self->comm));
    ranks_lose_daemon(self);
    daemon_return(self);
    sweep_random(self, &on_streams, 4, 100 * KIB);
}

/* Kernels that differ wait until a daemon gives the verdict. */
static void test_mismatch(struct test_rank *self)
{
    struct trial trial;
    struct recipe recipe = sum;
    recipe.count += self->rank == 1;
    trial_run(self, &sum);
    CHECK_OK(coll_comm_flush(self->comm));
    trial_prepare(&trial, self, &recipe);
    ranks_lose_daemon(self);
    if (self->rank == 0) {
        usleep(50 * 1000);
        rank_restart_daemon(self);
    }
    coll_status status = trial_start(&trial);
    CHECK_FAILS(status ? status : trial_wait(&trial), COLL_ERR_MISMATCH, "101", "rank 1");
    if (!status)
        trial_check_poisoned(&trial);
    trial_release(&trial);
    rank_meet(self);
}

const struct test reattach_tests[] = {
    {"attach-graphs", test_graphs, "aa", TEST_UNJOINED},
    {"attach-between-calls", test_between_calls, "aa", 0},
    {"attach-mismatch", test_mismatch, "aa", 0},
    {0},
};
