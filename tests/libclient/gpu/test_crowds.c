/* Many calls wait at once on a shared GPU, so that later ones get few blocks. */
#include "tests/libclient/gpu/graph.h"

#include <collclient_private.h>

#define MOST_WAITING 8

static void own_stream_fill(struct trial *trial, UNUSED enum role role, coll_call *call)
{
    call->flags = COLL_ON_STREAM;
    call->stream = trial->stream;
}

static coll_status own_stream_wait(struct trial *trial)
{
    return mode_stream.wait(trial);
}

static const struct mode mode_own_stream = {"on its own stream", own_stream_fill, own_stream_wait};

/* Calls among a node's ranks, with a communicator and a stream each. */
struct crowd {
    struct test_rank ranks[MOST_WAITING];
    struct trial trials[MOST_WAITING];
    void *executables[MOST_WAITING];
    int count;
};

static struct test_rank rank_within_node(const struct test_rank *self)
{
    struct test_rank local = *self;
    local.rank = local.size = 0;
    for (int rank = 0; rank < self->size; rank++) {
        local.nodes[rank] = self->nodes[self->rank];
        local.rank += self->nodes[rank] == local.nodes[rank] && rank < self->rank;
        local.size += self->nodes[rank] == local.nodes[rank];
    }
    return local;
}

static struct crowd *crowd_gather(struct test_rank *self, int count, struct recipe recipe)
{
    struct crowd *crowd = calloc(1, sizeof *crowd);
    struct test_rank local = rank_within_node(self);
    CHECK(crowd);
    recipe.mode = &mode_own_stream;
    recipe.memory[SEND] = recipe.memory[RECV] = &memory_device;
    for (crowd->count = 0; crowd->count < count; crowd->count++) {
        struct trial *trial = &crowd->trials[crowd->count];
        struct test_rank *rank = &crowd->ranks[crowd->count];
        *rank = rank_join_another(
            &local, (char[]){(char)('a' + *local.nodes), (char)('0' + crowd->count), 0},
            &(coll_comm_options){.tuning = ONLY_KERNELS});
        trial_prepare(trial, rank, &recipe);
        CHECK_GPU(device.driver->stream_create(&trial->stream));
    }
    return crowd;
}

static void trial_start_as_group(struct trial *trial)
{
    CHECK_OK(coll_group_start());
    CHECK_OK(trial_start(trial));
    CHECK_OK(coll_group_end());
}

static void crowd_capture(struct crowd *crowd)
{
    for (int i = 0; i < crowd->count; i++) {
        CHECK_GPU(device.driver->capture_begin(crowd->trials[i].stream));
        trial_start_as_group(&crowd->trials[i]);
        CHECK_GPU(device.driver->capture_end(crowd->trials[i].stream, &crowd->executables[i]));
    }
}

static void crowd_start(struct crowd *crowd, int count)
{
    for (int i = 0; i < count; i++) {
        if (crowd->executables[i])
            CHECK_GPU(device.driver->graph_launch(crowd->executables[i], crowd->trials[i].stream));
        else
            trial_start_as_group(&crowd->trials[i]);
    }
}

static void crowd_wait(struct crowd *crowd, int count)
{
    for (int i = 0; i < count; i++)
        CHECK_OK(trial_wait(&crowd->trials[i]));
    for (int i = 0; i < count; i++)
        trial_check(&crowd->trials[i]);
}

static void crowd_disperse(struct crowd *crowd)
{
    CHECK(simulator_count(crowd->ranks, "simulated_granted_blocks") <= 0);
    for (int i = 0; i < crowd->count; i++) {
        CHECK_GPU(crowd->executables[i] ? device.driver->graph_destroy(crowd->executables[i]) : 0);
        CHECK_GPU(device.driver->stream_destroy(crowd->trials[i].stream));
        trial_release(&crowd->trials[i]);
        rank_leave(&crowd->ranks[i]);
    }
    free(crowd);
}

/* A rank's share of the GPU, whose processors hold two blocks each. */
static long gpu_room(const struct test_rank *self)
{
    struct gpu_info info;
    CHECK_GPU(device.driver->device_describe(device.ordinal, &info));
    return 2L * info.processors / self->size;
}

/* The simulator's GPU is never full, so there the blocks are counted. */
static void calls_leave_room(struct test_rank *self, struct recipe recipe, bool replayed)
{
    struct crowd *crowd = crowd_gather(self, MOST_WAITING, recipe);
    bool is_late = self->rank == self->size - 1;
    if (replayed)
        crowd_capture(crowd);
    long launches = simulator_count(self, "simulated_direct_launches");
    rank_meet(self);
    if (!is_late)
        crowd_start(crowd, crowd->count);
    if (!is_late && launches >= 0 && gpu_is_shared(self)) {
        CHECK_EVENTUALLY(simulator_count(self, "simulated_direct_launches") ==
                         launches + MOST_WAITING);
        usleep(50 * 1000);
        CHECK_EVENTUALLY(simulator_count(self, "simulated_running_blocks") <=
                         gpu_room(self) + MOST_WAITING);
    }
    rank_meet(self);
    usleep(20 * 1000);
    if (is_late)
        crowd_start(crowd, crowd->count);
    crowd_wait(crowd, crowd->count);
    crowd_disperse(crowd);
}

static const struct recipe large = {ALLREDUCE, COLL_INT32, .count = MIB / 4 + 100};

static void test_waiting_calls_leave_room(struct test_rank *self)
{
    calls_leave_room(self, large, false);
}

static void test_waiting_replays_leave_room(struct test_rank *self)
{
    calls_leave_room(self, (struct recipe){ALLTOALL, COLL_INT32, .count = 64 * KIB}, true);
}

/* More than a ring holds. */
static void test_waiting_sends_leave_room(struct test_rank *self)
{
    calls_leave_room(self, (struct recipe){SHIFT, COLL_INT64, .count = 5 * MIB / 8, .root = 1},
                     false);
}

/* Nothing is freed while the crowd waits, since that would wait for it. */
static void trials_pass(struct trial *trials, size_t count, bool grouped)
{
    CHECK_OK(grouped ? coll_group_start() : COLL_OK);
    for (size_t i = 0; i < count; i++)
        trial_start_as_group(&trials[i]);
    if (grouped && count % 2 &&
        !trials->recipe.in_place) /* It must wait for its first run, so it gets a further batch. */
        trial_start_as_group(&trials[0]);
    CHECK_OK(grouped ? coll_group_end() : COLL_OK);
    for (size_t i = 0; i < count; i++)
        CHECK_OK(trial_wait(&trials[i]));
}

/*
 * The last rank is not crowded, so narrow batches meet whole ones. Nor is a second node, whose
 * ranks may be on the same GPU though colld cannot tell.
 */
static void trials_pass_a_crowd(struct test_rank *self, struct crowd *crowd, int waiting,
                                struct trial *trials, size_t count, bool grouped)
{
    bool is_late = crowd->ranks->rank == crowd->ranks->size - 1;
    waiting = self->nodes[self->rank] ? 0 : waiting;
    crowd_start(crowd, is_late ? 0 : waiting);
    usleep(3000);
    trials_pass(trials, count, grouped);
    crowd_start(crowd, is_late ? waiting : 0);
    crowd_wait(crowd, waiting);
    for (size_t i = 0; i < count; i++)
        trial_check(&trials[i]);
}

/* Each takes another path through the kernel. */
static void test_narrow_paths(struct test_rank *self)
{
    static const struct recipe recipes[] = {
        {ALLTOALL, COLL_INT32, .count = 8 * KIB, .in_place = true}, /* quick, or a script */
        {ALLREDUCE, COLL_FLOAT32, .count = 24 * KIB},
        {ALLREDUCE, COLL_BFLOAT16, .count = 1100 * KIB}, /* more rounds than channels */
        {ALLTOALLV, COLL_INT32, .count = 300 * KIB},
        {SHIFT, COLL_INT64, .count = 5 * KIB, .root = 1},
        {SHIFT, COLL_INT64, .count = 300 * KIB, .root = 1},
        {ALLGATHER, COLL_INT64, .count = 256 * KIB,
         .memory = {&memory_shared_gpu, &memory_shared_gpu}},
    };
    struct crowd *crowd = crowd_gather(self, 4, large);
    kernels_join_with(self, layout_spans_nodes(world->layout) ? 4U << COMM_CHANNELS_SHIFT : 0);
    for (size_t i = 0; i < ARRAY_SIZE(recipes); i++) {
        struct recipe recipe = recipes[i];
        struct trial trial;
        recipe.mode = &mode_stream;
        if (!recipe.memory[SEND])
            recipe.memory[SEND] = recipe.memory[RECV] = &memory_device;
        trial_prepare(&trial, self, &recipe);
        for (int turn = 0; turn < 3; turn++) {
            /* After the first, the peers map zero-copy memory. */
            usleep(turn == 1 && recipes[i].memory[SEND] ? 100 * 1000 : 0);
            trial_refill(&trial);
            trials_pass_a_crowd(self, crowd, 2 + turn, &trial, 1, turn == 2);
        }
        trial_release(&trial);
    }
    crowd_disperse(crowd);
}

static void test_narrow_at_random(struct test_rank *self)
{
    enum { MOST_CALLS = 8 };
    const struct palette palette = {MEMORIES(&memory_device, &memory_shared_gpu),
                                    MODES(&mode_stream)};
    uint64_t stress = suite_setting("COLLD_TEST_STRESS", 1);
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(MOST_CALLS);
    struct crowd *crowd = crowd_gather(self, 4, large);
    kernels_join(self);
    for (uint64_t round = 0; round < 4 * stress; round++) {
        size_t count = 1 + random_below(&self->common, MOST_CALLS);
        for (size_t i = 0; i < count; i++) {
            size_t most = 16 * KIB << random_below(&self->common, stress > 1 ? 10 : 7);
            struct recipe recipe = recipe_any(self, &palette, most);
            recipe.in_place &= i > 0;
            trial_prepare(&trials[i], self, &recipe);
        }
        trials_pass_a_crowd(self, crowd, 1 + (int)round % crowd->count, trials, count,
                            random_below(&self->common, 2));
        for (size_t i = 0; i < count; i++)
            trial_release(&trials[i]);
    }
    crowd_disperse(crowd);
}

static void test_aborts_return_room(struct test_rank *self)
{
    struct crowd *crowd = crowd_gather(self, 4, large);
    crowd_start(crowd, self->rank ? 0 : crowd->count);
    usleep(20 * 1000);
    rank_meet(self);
    for (int i = 0; i < crowd->count; i++)
        coll_comm_abort(crowd->ranks[i].comm);
    for (int i = 0; self->rank == 0 && i < crowd->count; i++)
        CHECK(trial_wait(&crowd->trials[i]) == COLL_ERR_ABORTED);
    for (int i = 0; self->rank == 0 && i < crowd->count; i++)
        trial_check_poisoned(&crowd->trials[i]);
    crowd_disperse(crowd);
}

const struct test crowd_tests[] = {
    {"kernels-crowd-of-calls", test_waiting_calls_leave_room, "aa aaaaaaaa", TEST_UNJOINED},
    {"kernels-crowd-of-replays", test_waiting_replays_leave_room, "aaa", TEST_UNJOINED},
    {"kernels-crowd-of-sends", test_waiting_sends_leave_room, "aa", TEST_UNJOINED},
    {"kernels-crowd-paths", test_narrow_paths, "aa aabb", TEST_UNJOINED},
    {"kernels-crowd-at-random", test_narrow_at_random, "aa aaa aab", TEST_UNJOINED},
    {"kernels-crowd-aborted", test_aborts_return_room, "aa", TEST_UNJOINED},
    {0},
};
