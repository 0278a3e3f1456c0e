/* Every kind of memory, and what becomes of it when it is freed. */
#include "tests/libclient/gpu/graph.h"

static const struct memory *const kinds[] = {&memory_device, &memory_middle, &memory_shared_gpu,
                                             &memory_pooled, &memory_mapped, &memory_managed,
                                             &memory_pinned, &memory_heap};

static void kinds_run(struct test_rank *self, const struct memory *send, const struct memory *recv,
                      size_t bytes)
{
    struct recipe recipe = recipe_random(self, &device_palette, ALLREDUCE, bytes);
    recipe.memory[SEND] = send;
    recipe.memory[RECV] = recv;
    recipe.in_place &= send == recv;
    trial_run(self, &recipe);
}

static void test_every_kind(struct test_rank *self)
{
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        kinds_run(self, kinds[i], kinds[i], 100);
        kinds_run(self, kinds[i], kinds[i], 300 * KIB);
        kinds_run(self, &memory_heap, kinds[i], 20 * KIB);
        kinds_run(self, kinds[i], &memory_shared, 20 * KIB);
        const struct memory *own = kinds[(i + (size_t)self->rank) % ARRAY_SIZE(kinds)];
        kinds_run(self, own, own, 20 * KIB);
    }
}

static void test_staged_operations(struct test_rank *self)
{
    const size_t bytes[] = {30 * KIB};
    sweep_operations(self, &staged_palette, bytes, ARRAY_SIZE(bytes));
}

/* Past an inbox, twice round, and past the staging memory. */
static void test_large(struct test_rank *self)
{
    const struct recipe recipes[] = {
        {ALLREDUCE, COLL_FLOAT32, .count = MIB, .memory = {&memory_device, &memory_device}},
        {ALLREDUCE, COLL_FLOAT64, .count = MIB + 1, .memory = {&memory_device, &memory_middle}},
        {ALLGATHER, COLL_UINT8, .count = 4 * MIB + 1, .memory = {&memory_mapped, &memory_device}},
        {ALLREDUCE, COLL_INT64, .count = 4 * MIB + 1, .memory = {&memory_pooled, &memory_pooled},
         .in_place = true},
    };
    for (size_t i = 0; i < ARRAY_SIZE(recipes); i++) {
        struct recipe recipe = recipes[i];
        recipe.mode = i ? &mode_stream : &mode_blocking;
        trial_run(self, &recipe);
    }
}

static void test_reused_addresses(struct test_rank *self)
{
    unsigned reuses = 0;
    void *previous = NULL;
    for (int round = 0; round < 10; round++) {
        /* The driver packs small allocations together, and maps large ones on their own. */
        struct trial trial;
        trial_prepare(&trial, self,
                      &(struct recipe){ALLREDUCE, COLL_INT64, .count = round < 6 ? 9000 : 300000,
                                       .memory = {&memory_device, &memory_device}, .in_place = true,
                                       .mode = round % 2 ? &mode_stream : &mode_blocking});
        reuses += trial_pointer(&trial, SEND) == previous;
        previous = trial_pointer(&trial, SEND);
        CHECK_OK(trial_start(&trial));
        trial_finish(&trial);
    }
    CHECK_THAT(reuses > 0, "no address was used twice, so nothing was tested");
}

static bool daemon_opens_gpus(void)
{
    return !getenv("COLLD_TEST_DAEMON_ENV");
}

#define LARGE_BYTES (64 * MIB)

static bool daemon_holds_large(const struct test_rank *self)
{
    return daemon_memory(rank_daemon(self), "gpu_bytes") >= (int64_t)LARGE_BYTES;
}

/* Afterwards the daemon keeps its import. */
static void use_often(struct test_rank *self, void *memory)
{
    for (int call = 0; call < 3; call++)
        CHECK_OK(coll_allreduce(self->comm, memory, memory, 1000, COLL_INT32, COLL_SUM, NULL));
    CHECK(daemon_holds_large(self) == daemon_opens_gpus());
    rank_meet(self);
}

/* The rank makes no further call that would let the library notice. */
static void test_freed_memory_is_dropped(struct test_rank *self)
{
    void *memory = NULL;
    CHECK_GPU(device.driver->memory_alloc(LARGE_BYTES, &memory));
    use_often(self, memory);
    CHECK_GPU(device.driver->memory_free(memory));
    CHECK_EVENTUALLY(!daemon_holds_large(self));
}

static void test_unused_memory_is_dropped(struct test_rank *self)
{
    void *memory = NULL;
    CHECK_GPU(device.driver->memory_alloc(LARGE_BYTES, &memory));
    use_often(self, memory);
    CHECK_EVENTUALLY(!daemon_holds_large(self));
    rank_meet(self);
    use_often(self, memory);
    CHECK_GPU(device.driver->memory_free(memory));
}

/* So a free that follows at once gives the memory back. */
static void test_first_imports_end_with_their_calls(struct test_rank *self)
{
    for (int round = 0; round < 4; round++) {
        struct trial trial;
        struct recipe recipe = {round % 2 ? SHIFT : ALLREDUCE,
                                COLL_INT32,
                                .count = 1000,
                                .root = 1,
                                .mode = round / 2 ? &mode_stream : &mode_blocking,
                                .memory = {&memory_in_large, &memory_in_large},
                                .in_place = !round};
        trial_prepare(&trial, self, &recipe);
        for (int call = 0; call < 2; call++) {
            trial_refill(&trial);
            CHECK_OK(trial_start(&trial));
            CHECK_OK(trial_wait(&trial));
            CHECK(!daemon_holds_large(self));
            trial_check(&trial);
            rank_meet(self);
        }
        trial_release(&trial);
    }
}

/* Whatever the program frees at any moment, the daemon holds no more of it than this. */
static void imports_check_bounded(struct test_rank *self)
{
    enum { MOST_KEPT = 1152 * MIB, RINGS = 5 * MIB };
    rank_meet(self);
    CHECK(daemon_memory(rank_daemon(self), "gpu_bytes") <= self->size * (MOST_KEPT + RINGS));
    rank_meet(self);
}

static void test_kept_imports_are_bounded(struct test_rank *self)
{
    enum { CALLS = 10 };
    struct recipe recipes[CALLS];
    struct graph graph;
    for (int i = 0; i < CALLS; i++)
        recipes[i] = (struct recipe){i % 2 ? ALLGATHER : ALLREDUCE, COLL_INT32, .count = 1000,
                                     .memory = {&memory_in_large, &memory_in_large}};
    graph_prepare(&graph, self, recipes, CALLS);
    for (int i = 0; i < 4 * CALLS; i++) {
        struct trial *trial = &graph.trials[i % CALLS];
        trial_refill(trial);
        CHECK_OK(trial_start(trial));
        CHECK_OK(trial_wait(trial));
        trial_check(trial);
    }
    CHECK(daemon_holds_large(self) == daemon_opens_gpus());
    imports_check_bounded(self);
    graph_refill(&graph);
    graph_record(&graph, false);
    graph_launch(&graph);
    graph_check(&graph);
    imports_check_bounded(self);
    graph_destroy(&graph);
}

/* Replays are no uses, and the daemon holds a live graph's import even after the free. */
static void test_graphs_count_against_kept_imports(struct test_rank *self)
{
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    void *memory, *graphs[2];
    for (size_t i = 0; i < ARRAY_SIZE(graphs); i++) {
        CHECK_GPU(device.driver->memory_alloc(600 * MIB, &memory));
        CHECK_GPU(device.driver->capture_begin(call.stream));
        CHECK_OK(coll_allreduce(self->comm, memory, memory, 1000, COLL_INT32, COLL_SUM, &call));
        CHECK_GPU(device.driver->capture_end(call.stream, &graphs[i]));
        imports_check_bounded(self);
        CHECK_GPU(device.driver->memory_free(memory));
        usleep(i ? 0 : 600 * 1000); /* A sweep notices the free. */
    }
    for (size_t i = 0; i < ARRAY_SIZE(graphs); i++)
        CHECK_GPU(device.driver->graph_destroy(graphs[i]));
}

static void halves_copy(struct test_rank *self, char *memory, const coll_call *call)
{
    CHECK_OK(coll_group_start());
    CHECK_OK(coll_send(self->comm, memory, LARGE_BYTES, COLL_UINT8, 0, call));
    CHECK_OK(coll_recv(self->comm, memory + LARGE_BYTES, LARGE_BYTES, COLL_UINT8, 0, call));
    CHECK_OK(coll_group_end());
}

/* It is too long to be staged, in an allocation too large to be kept. */
static void test_huge_imports_end_with_their_calls(struct test_rank *self)
{
    void *memory = NULL, *graph;
    CHECK_GPU(device.driver->memory_alloc(1090 * MIB, &memory));
    for (int i = 0; i < 4; i++) {
        CHECK_OK(coll_broadcast(self->comm, memory, memory, LARGE_BYTES + 1, COLL_UINT8, 0, NULL));
        CHECK(!daemon_holds_large(self));
        rank_meet(self);
    }
    /* Staging a group's messages whole would keep as much memory. */
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    halves_copy(self, memory, &call);
    CHECK_OK(coll_comm_flush(self->comm));
    rank_meet(self);
    CHECK(!daemon_holds_large(self));
    check_case("after its graph, though calls go on");
    CHECK_GPU(device.driver->capture_begin(call.stream));
    halves_copy(self, memory, &call);
    CHECK_GPU(device.driver->capture_end(call.stream, &graph));
    CHECK_GPU(device.driver->graph_destroy(graph));
    CHECK_EVENTUALLY(!coll_broadcast(self->comm, memory, memory, 1, COLL_UINT8, 0, NULL) &&
                     !daemon_holds_large(self));
    CHECK_GPU(device.driver->memory_free(memory));
}

static void test_free_waits_for_the_daemon(struct test_rank *self)
{
    void *memory = NULL;
    CHECK_OK(coll_mem_alloc(self->client, LARGE_BYTES, device.ordinal, &memory));
    use_often(self, memory);
    CHECK_OK(coll_mem_free(self->client, memory));
    rank_meet(self);
    CHECK(!daemon_holds_large(self));
}

static void test_zero_copy_between_gpus(struct test_rank *self)
{
    trial_run(self,
              &(struct recipe){SHIFT, COLL_INT32, .count = MIB, .root = 1, .mode = &mode_blocking,
                               .memory = {&memory_shared_gpu, &memory_shared_gpu}});
}

/* As a server does that gives its memory back while it sleeps, and keeps its graphs. */
static void test_graph_follows_remapped_memory(struct test_rank *self)
{
    struct graph graph;
    graph_capture(&graph, self,
                  &(struct recipe){ALLREDUCE, COLL_INT32, .count = 1000,
                                   .memory = {&memory_virtual, &memory_virtual}, .in_place = true},
                  1, false);
    memory_remap(trial_pointer(graph.trials, SEND));
    graph_refill(&graph);
    graph_launch(&graph);
    graph_check(&graph);
    graph_destroy(&graph);
}

static void test_past_the_allocation(struct test_rank *self)
{
    const struct memory *const bounded[] = {&memory_device, &memory_shared_gpu, &memory_pooled,
                                            &memory_mapped, &memory_managed};
    coll_call on_stream = {sizeof on_stream, COLL_ON_STREAM, .stream = device.streams[0]};
    for (size_t i = 0; i < ARRAY_SIZE(bounded); i++) {
        check_case("the end of %s", bounded[i]->name);
        struct buffer buffer;
        buffer_allocate(&buffer, bounded[i], self->client, 2 * MIB);
        uint8_t *last = buffer.base + buffer.bytes - 400;
        CHECK_FAILS(coll_allreduce(self->comm, last, buffer.base, 101, COLL_INT32, COLL_SUM, NULL),
                    COLL_ERR_INVALID, "send", "allocation");
        CHECK_FAILS(coll_allgather(self->comm, buffer.base, last, 51, COLL_INT32, &on_stream),
                    COLL_ERR_INVALID, "recv", "allocation");
        CHECK_OK(coll_allreduce(self->comm, last, last, 100, COLL_INT32, COLL_SUM, NULL));
        buffer_release(&buffer);
    }
    kinds_run(self, &memory_device, &memory_device, 1000);
}

static void test_allocation_is_zeroed(struct test_rank *self)
{
    for (int round = 0; round < 2; round++) {
        struct buffer buffer;
        buffer_allocate(&buffer, &memory_shared_gpu, self->client, 100 * KIB);
        buffer_read(&buffer);
        for (size_t i = 0; i < buffer.bytes; i++) {
            CHECK(buffer.image[i] == 0);
            buffer.image[i] = 0xff;
        }
        buffer_end_writing(&buffer);
        buffer_release(&buffer);
    }
}

static void test_inputs_in_place(struct test_rank *self)
{
    sweep_in_place(self, &memory_device, &mode_stream);
    sweep_in_place(self, &memory_pooled, &mode_request);
}

/* A rank on host memory would like the daemon lane, and one on a GPU the gpu-direct lane. */
static void test_host_rank_meets_gpu_rank(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "lanes", &(coll_comm_options){.tuning = "daemon_lane_host=1"}));
    for (int on_host = 0; on_host < 4; on_host++) {
        const struct memory *memory = on_host >> self->rank & 1 ? &memory_heap : &memory_device;
        trial_run(self, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 3000,
                                         .memory = {memory, memory}});
    }
}

static coll_status bytes_transfer(const struct test_rank *self, struct buffer *buffer,
                                  const coll_call *call)
{
    return self->rank ? coll_recv(self->comm, buffer->base, buffer->bytes, COLL_UINT8, 0, call)
                      : coll_send(self->comm, buffer->base, buffer->bytes, COLL_UINT8, 1, call);
}

/* Rank 0 sends small messages from the host, and last one from the GPU, which the daemon holds. */
static void messages_pass(struct test_rank *self, const struct memory *memory,
                          const coll_call *call, bool sender_first)
{
    static const size_t sizes[] = {1, 8 * KIB, 100, 20 * KIB};
    static struct buffer buffer;
    size_t last = ARRAY_SIZE(sizes) - 1;
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        if (sender_first && i == (self->rank ? 0 : last))
            rank_meet(self);
        uint8_t value = (uint8_t)random_next(&self->common);
        buffer_allocate(&buffer, self->rank || i == last ? memory : &memory_heap, self->client,
                        sizes[i]);
        buffer_begin_writing(&buffer);
        memset(buffer.image, self->rank ? ~value : value, sizes[i]);
        buffer_end_writing(&buffer);
        usleep(sender_first == self->rank ? 20 * 1000 : 0); /* The other rank comes first. */
        CHECK_OK(bytes_transfer(self, &buffer, self->rank ? call : NULL));
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
        buffer_read(&buffer);
        for (size_t at = 0; at < sizes[i]; at++)
            CHECK(buffer.image[at] == value);
        buffer_release(&buffer);
    }
}

static void test_buffered_sends_reach_gpu(struct test_rank *self)
{
    coll_call on_stream = {
        .size = sizeof on_stream, .flags = COLL_ON_STREAM, .stream = device.streams[0]};
    CHECK_OK(rank_join(
        self, "buffered",
        self->rank ? NULL : &(coll_comm_options){.flags = COLL_ON_DEVICE, .device = COLL_HOST}));
    for (int round = 0; round < 8; round++) {
        check_case("round %d", round);
        messages_pass(self, round & 1 ? &memory_managed : &memory_device,
                      round & 2 ? &on_stream : NULL, round & 4);
    }
}

static void test_placement_shown(struct test_rank *self)
{
    struct gpu_info info;
    CHECK_GPU(device.driver->device_describe(device.ordinal, &info));
    const char *expected =
        !kernels_run_calls(self) ? (daemon_opens_gpus() ? "daemon" : "through-host")
        : gpu_is_shared(self) && daemon_opens_gpus() && info.queues != 1 ? "ranks-and-daemon"
                                                                         : "ranks";
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = 100, .mode = &mode_stream,
                                     .memory = {&memory_device, &memory_device}});
    rank_check_shown(self, "gpu_placement", expected);
    rank_meet(self);
}

const struct test memory_tests[] = {
    {"every-kind", test_every_kind, "aa AA aab", 0},
    {"staged-operations", test_staged_operations, "aaa ab", 0},
    {"large", test_large, "aa ab", 0},
    {"reused-addresses", test_reused_addresses, "aa ab", 0},
    {"freed-memory-is-dropped", test_freed_memory_is_dropped, "AA", 0},
    {"unused-memory-is-dropped", test_unused_memory_is_dropped, "AA", 0},
    {"first-imports-end-with-their-calls", test_first_imports_end_with_their_calls, "AA ab", 0},
    {"kept-imports-are-bounded", test_kept_imports_are_bounded, "A", 0},
    {"graphs-imports-are-counted", test_graphs_count_against_kept_imports, "A", 0},
    {"huge-imports-end-with-their-calls", test_huge_imports_end_with_their_calls, "A", 0},
    {"free-waits-for-the-daemon", test_free_waits_for_the_daemon, "AA", 0},
    {"zero-copy-between-gpus", test_zero_copy_between_gpus, "AA", 0},
    {"graph-follows-remapped-memory", test_graph_follows_remapped_memory, "aa AA", 0},
    {"past-the-allocation", test_past_the_allocation, "aa", 0},
    {"allocation-is-zeroed", test_allocation_is_zeroed, "a", TEST_UNJOINED},
    {"inputs-in-place", test_inputs_in_place, "aaa AA aab", 0},
    {"host-rank-meets-gpu-rank", test_host_rank_meets_gpu_rank, "aa", TEST_UNJOINED},
    {"buffered-sends-reach-gpu", test_buffered_sends_reach_gpu, "aa", TEST_UNJOINED},
    {"placement-shown", test_placement_shown, "aa", 0},
    {0},
};
