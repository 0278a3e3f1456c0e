/* The order of calls and of the caller's own GPU work. */
#include "tests/libclient/gpu/device.h"

#define DELAY_MS 10

static const struct palette stream_palettes[] = {
    {MEMORIES(&memory_device, &memory_device, &memory_pooled), MODES(&mode_stream)},
    {MEMORIES(&memory_device, &memory_device, &memory_pooled), MODES(&mode_second_stream)},
};

static void test_returns_before_peers_arrive(struct test_rank *self)
{
    static const enum operation choices[] = {ALLREDUCE, BROADCAST, ALLTOALLV, SHIFT, BARRIER};
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++) {
        struct recipe recipe = recipe_random(self, &stream_palettes[0], choices[i], 5000);
        recipe.root = choices[i] == SHIFT;
        struct trial trial;
        trial_prepare(&trial, self, &recipe);
        if (self->rank == 0) {
            CHECK_OK(trial_start(&trial));
            usleep(3000);
            CHECK(device.driver->stream_query(trial.stream) == GPU_NOT_READY);
        }
        rank_meet(self);
        if (self->rank != 0)
            CHECK_OK(trial_start(&trial));
        trial_finish(&trial);
    }
}

/* Each of a trial's GPU buffers, and a spare one of its size. */
struct spares {
    struct buffer *buffers[3];
    void *memory[3];
    size_t count;
};

static void spares_allocate(struct spares *spares, struct trial *trial)
{
    struct buffer *all[] = {&trial->buffers[SEND], &trial->buffers[RECV], &trial->factor};
    *spares = (struct spares){0};
    for (size_t i = 0; i < ARRAY_SIZE(all); i++) {
        if (!all[i]->memory)
            continue;
        spares->buffers[spares->count] = all[i];
        CHECK_GPU(device.driver->memory_alloc(all[i]->bytes, &spares->memory[spares->count++]));
    }
}

/* Moves the contents to the spares and leaves junk, and waits for that. */
static void spares_take(const struct spares *spares, void *stream)
{
    for (size_t i = 0; i < spares->count; i++) {
        const struct buffer *buffer = spares->buffers[i];
        CHECK_GPU(
            device.driver->stream_copy(stream, spares->memory[i], buffer->base, buffer->bytes));
        CHECK_GPU(device.driver->memory_fill(buffer->base, 0x3c, buffer->bytes, stream));
    }
    CHECK_GPU(device.driver->stream_synchronize(stream));
}

static void spares_give_back(const struct spares *spares, void *stream)
{
    for (size_t i = 0; i < spares->count; i++)
        CHECK_GPU(device.driver->stream_copy(stream, spares->buffers[i]->base, spares->memory[i],
                                             spares->buffers[i]->bytes));
}

/*
 * The buffers and the factor hold junk until slow work on `before` fills them, and again as soon as
 * `after` gets past the call. One rank at a time is the slow one.
 */
static void order_check(struct test_rank *self, struct recipe recipe, void *before, void *after)
{
    struct trial trial;
    struct spares spares;
    recipe.factor_memory = &memory_device;
    trial_prepare(&trial, self, &recipe);
    spares_allocate(&spares, &trial);
    spares_take(&spares, device.own_stream);
    rank_meet(self);

    if (self->rank == recipe.root)
        stream_delay(before, DELAY_MS);
    spares_give_back(&spares, before);
    CHECK_OK(trial_start(&trial));
    spares_take(&spares, after);

    rank_meet(self);
    spares_give_back(&spares, device.own_stream);
    CHECK_GPU(device.driver->stream_synchronize(device.own_stream));
    trial_finish(&trial);
    for (size_t i = 0; i < spares.count; i++)
        CHECK_GPU(device.driver->memory_free(spares.memory[i]));
}

static void orders_check(struct test_rank *self, const struct mode *mode, void *before, void *after)
{
    const struct recipe recipes[] = {
        {ALLREDUCE, COLL_FLOAT32, .count = 100, .memory = {&memory_device, &memory_device}},
        {ALLREDUCE, COLL_BFLOAT16, COLL_PREMUL_SUM, 300000,
         .memory = {&memory_device, &memory_middle}},
        {REDUCE, COLL_FLOAT32, COLL_PREMUL_SUM, 3000, .memory = {&memory_pooled, &memory_mapped}},
        {BROADCAST, COLL_INT32, .count = 3000, .memory = {&memory_device, &memory_device}},
        {SHIFT, COLL_INT32, .count = 3000, .memory = {&memory_device, &memory_pooled}},
    };
    for (size_t i = 0; i < ARRAY_SIZE(recipes); i++) {
        struct recipe recipe = recipes[i];
        recipe.mode = mode;
        recipe.root = (int)(i + 1) % self->size;
        order_check(self, recipe, before, after);
    }
}

static void test_ordered_on_a_stream(struct test_rank *self)
{
    orders_check(self, &mode_stream, device.streams[0], device.streams[0]);
}

static void test_blocking_follows_the_default_stream(struct test_rank *self)
{
    orders_check(self, &mode_blocking, NULL, device.streams[0]);
}

/* Calls on one communicator keep their order, though the first one's stream is late. */
static void test_two_streams(struct test_rank *self)
{
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(6);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 6; i++) {
            struct recipe recipe = recipe_any(self, &stream_palettes[i % 2], 100 * KIB);
            trial_prepare(&trials[i], self, &recipe);
        }
        stream_delay(device.streams[(self->rank + round) % 2], DELAY_MS);
        trials_run(trials, 6, false);
    }
}

static void test_opposite_orders(struct test_rank *self)
{
    sweep_opposite_orders(self, stream_palettes, 3, false);
}

static void test_group_across_communicators(struct test_rank *self)
{
    sweep_opposite_orders(self, (struct palette[]){stream_palettes[0], stream_palettes[0]}, 3,
                          true);
}

static void test_pageable_in_opposite_orders(struct test_rank *self)
{
    const struct palette palettes[] = {
        {MEMORIES(&memory_heap, &memory_pinned), MODES(&mode_stream)},
        {MEMORIES(&memory_heap, &memory_shared), MODES(&mode_second_stream)}};
    /* The gpu-direct lane would need the stream to copy. */
    if (layout_forces_daemon_lane(world->layout, 0) || layout_spans_nodes(world->layout))
        sweep_opposite_orders(self, palettes, 3, false);
    sweep_small_allreduces(self, &palettes[0], 20);
}

static void test_groups(struct test_rank *self)
{
    sweep_transfers(self, &stream_palettes[0], 100);
    sweep_transfers(self, &device_palette, 200 * KIB);
    sweep_small_allreduces(self, &stream_palettes[0], 20);
}

/* One buffer, reduced a slice at a time, with the last rank late. */
static void test_more_calls_than_the_queue(struct test_rank *self)
{
    enum { CALLS = 400, SLICE = 5 };
    struct trial trial;
    trial_prepare(&trial, self,
                  &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = CALLS * SLICE,
                                   .memory = {&memory_device, &memory_device}});
    const float *send = trial_pointer(&trial, SEND);
    float *recv = trial_pointer(&trial, RECV);
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    if (self->rank == self->size - 1)
        usleep(30 * 1000);
    for (size_t at = 0; at < CALLS * SLICE; at += SLICE)
        CHECK_OK(
            coll_allreduce(self->comm, send + at, recv + at, SLICE, COLL_FLOAT32, COLL_SUM, &call));
    CHECK_GPU(device.driver->stream_synchronize(call.stream));
    trial_finish(&trial);
}

static void test_timeout_starts_on_arrival(struct test_rank *self)
{
    struct recipe recipe = recipe_random(self, &stream_palettes[0], ALLREDUCE, 100);
    struct trial trial;
    trial_run(self, &recipe);
    trial_prepare(&trial, self, &recipe);
    trial.timeout_ms = 400;
    rank_meet(self);
    stream_delay(device.streams[0], 500);
    CHECK_OK(trial_start(&trial));
    trial_finish(&trial);
}

static void test_leave_finishes_the_stream(struct test_rank *self)
{
    struct recipe recipe = recipe_random(self, &stream_palettes[0], ALLREDUCE, 300 * KIB);
    struct trial trial;
    trial_prepare(&trial, self, &recipe);
    stream_delay(device.streams[0], DELAY_MS * (unsigned)self->rank);
    CHECK_OK(trial_start(&trial));
    CHECK_OK(coll_comm_leave(self->comm));
    self->comm = NULL;
    CHECK_GPU(device.driver->stream_synchronize(trial.stream));
    trial_check(&trial);
    trial_release(&trial);
}

const struct test stream_tests[] = {
    {"returns-before-peers-arrive", test_returns_before_peers_arrive, "aa AA ab", 0},
    {"ordered-on-a-stream", test_ordered_on_a_stream, "a aa AAA ab", 0},
    {"blocking-follows-the-default-stream", test_blocking_follows_the_default_stream, "aa ab", 0},
    {"two-streams", test_two_streams, "aa aab", 0},
    {"opposite-orders", test_opposite_orders, "aa AA ab", 0},
    {"group-across-communicators", test_group_across_communicators, "aa aba", 0},
    {"pageable-in-opposite-orders", test_pageable_in_opposite_orders, "AA aa ab", 0},
    {"groups", test_groups, "a aaa AA aab", 0},
    {"more-calls-than-the-queue", test_more_calls_than_the_queue, "aa AB", 0},
    {"timeout-starts-on-arrival", test_timeout_starts_on_arrival, "aa", 0},
    {"leave-finishes-the-stream", test_leave_finishes_the_stream, "aa ab", 0},
    {0},
};
