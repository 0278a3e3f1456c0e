/* Dispatch and combine on streams and in graphs. */
#include "tests/libclient/gpu/device.h"
#include "tests/support/layer.h"

static coll_status streams_finish(struct test_rank *self)
{
    CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    CHECK_GPU(device.driver->stream_synchronize(device.streams[1]));
    return coll_comm_error(self->comm);
}

static struct layer_mode on_streams(void)
{
    return (struct layer_mode){&memory_device,
                               {sizeof(coll_call), COLL_ON_STREAM, .stream = device.streams[0]},
                               {sizeof(coll_call), COLL_ON_STREAM, .stream = device.streams[1]},
                               streams_finish};
}

static void test_results(struct test_rank *self)
{
    struct layer_mode mode = on_streams();
    layers_check_results(self, &mode);
    layers_check_overlap(self, &mode);
}

static void test_traffic(struct test_rank *self)
{
    struct layer_mode mode = on_streams();
    layers_check_traffic(self, &mode);
}

/* A communicator with GPUs serves host memory too, but not both in one call. */
static void test_on_host(struct test_rank *self)
{
    struct layer host = layer_small(self, &memory_heap), gpu = layer_small(self, &memory_device);
    host.options.flags = COLL_EXPERTS_ON_HOST;
    layer_open(&host);
    layer_open(&gpu);
    layer_load(&host, ROUTING_EVEN, 1);
    layer_load(&gpu, ROUTING_EVEN, 1);
    CHECK_FAILS(coll_dispatch(gpu.experts, &host.dispatch, NULL), COLL_ERR_INVALID,
                "not on device");
    CHECK_FAILS(coll_dispatch(host.experts, &gpu.dispatch, NULL), COLL_ERR_INVALID, "not in host");
    CHECK_OK(coll_dispatch(host.experts, &host.dispatch, NULL));
    layer_check_dispatch(&host);
    rank_meet(self);
    struct layer *own = self->rank ? &host : &gpu;
    CHECK_FAILS(coll_dispatch(own->experts, &own->dispatch, NULL), COLL_ERR_MISMATCH, "rank 1");
    struct test_rank part = rank_join_another(self, "mixed", NULL);
    coll_experts *experts;
    CHECK_FAILS(coll_experts_create(part.comm, &own->options, &experts), COLL_ERR_MISMATCH,
                "rank 1", "in host memory");
    rank_leave(&part);
    layer_close(&host);
    layer_close(&gpu);
}

static void test_narrow_partials(struct test_rank *self)
{
    struct layer_mode mode = on_streams();
    layers_check_narrow_partials(self, &mode);
}

static void test_faults(struct test_rank *self)
{
    struct layer_mode mode = on_streams();
    layers_check_faults(self, &mode);
}

static void *layer_capture(struct layer *layer)
{
    coll_call call = on_streams().call;
    void *graph;
    *layer = layer_small(layer->self, &memory_device);
    layer->full = true;
    layer_open(layer);
    layer_load(layer, ROUTING_EVEN, 1);
    layer->dispatch.flags = COLL_SEND_ONLY;
    CHECK_GPU(device.driver->capture_begin(call.stream));
    CHECK_OK(coll_dispatch(layer->experts, &layer->dispatch, &call));
    CHECK_OK(coll_experts_receive(layer->experts, layer->dispatch.handle, &call));
    CHECK_OK(coll_combine(layer->experts, &layer->combine, &call));
    CHECK_GPU(device.driver->capture_end(call.stream, &graph));
    layer->dispatch.flags = 0;
    return graph;
}

static void replay_check(struct layer *layer, void *graph, enum routing routing)
{
    layer_load(layer, routing, world->seed + routing);
    CHECK_GPU(device.driver->graph_launch(graph, device.streams[0]));
    CHECK_OK(streams_finish(layer->self));
    layer_check_dispatch(layer);
    layer_check_combine(layer);
}

/* One graph serves every routing. Then rank 1 has a bad id, and a spare takes its place. */
static void test_graph(struct test_rank *self)
{
    struct test_rank part = rank_join_first(self, self->size - 1, NULL);
    struct layer layer = {.self = &part};
    void *graph = part.comm ? layer_capture(&layer) : NULL;
    for (enum routing routing = 0; graph && routing < ROUTINGS; routing++)
        replay_check(&layer, graph, routing);
    rank_meet(self);
    if (graph) {
        layer_load(&layer, ROUTING_EVEN, 1);
        layer_set_id(&layer, 0, self->rank == 1 ? -2 : 0);
        CHECK_GPU(device.driver->graph_launch(graph, device.streams[0]));
        CHECK_FAILS(streams_finish(&part), COLL_ERR_INVALID, "rank 1", "expert id -2");
        layer_check_poisoned(&layer, LAYER_COUNTS);
        layer_check_poisoned(&layer, LAYER_SUMS);
    }
    if (self->rank != 1) {
        rank_repair(self, &part, NULL,
                    (coll_shrink_options){.exclude = &(int){1}, .exclude_count = 1});
        if (graph)
            CHECK_OK(coll_experts_repair(layer.experts));
        else
            graph = layer_capture(&layer);
        replay_check(&layer, graph, ROUTING_EVEN);
        layer_load(&layer, ROUTING_SKEWED, 1);
        CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
        layer_check_dispatch(&layer);
    }
    CHECK_GPU(device.driver->graph_destroy(graph));
    layer_close(&layer);
    rank_leave(&part);
}

/* Rank 0 must not start a kernel that waits for the others while it has yet to map their windows.
 */
static void test_late_create(struct test_rank *self)
{
    struct layer_mode mode = on_streams();
    struct layer layers[2] = {layer_small(self, &memory_device), layer_small(self, &memory_device)};
    for (struct layer *layer = layers; layer < layers + 2; layer++) {
        usleep(self->rank && layer > layers ? 50000 : 0);
        layer_open(layer);
        layer_run(layer, &mode, ROUTING_EVEN);
    }
    layer_close(&layers[0]);
    layer_close(&layers[1]);
}

/* A replay shares the buffers with a plain call before it and one after it, on another stream. */
static void test_replay_order(struct test_rank *self)
{
    coll_call other = on_streams().other_call;
    struct layer replayed = {.self = self};
    void *graph = layer_capture(&replayed);
    struct layer plain = replayed;
    layer_open(&plain);
    for (int late = 0; late < 2; late++) {
        layer_load(&replayed, ROUTING_EVEN, 2);
        layer_load(&plain, ROUTING_SKEWED, 3);
        stream_delay(device.streams[late], 20);
        if (late)
            CHECK_OK(coll_dispatch(plain.experts, &plain.dispatch, &other));
        CHECK_GPU(device.driver->graph_launch(graph, device.streams[0]));
        if (!late)
            CHECK_OK(coll_dispatch(plain.experts, &plain.dispatch, &other));
        CHECK_OK(streams_finish(self));
        layer_check_dispatch(&plain);
        layer_check_dispatch(&replayed);
        layer_check_combine(&replayed);
    }
    CHECK_GPU(device.driver->graph_destroy(graph));
    layer_close(&plain);
    layer_close(&replayed);
}

/* The last kernel comes after the communicator's last call, and has the most work. */
static void test_flush(struct test_rank *self)
{
    coll_call call = on_streams().call;
    struct layer layer = layer_small(self, &memory_device);
    void *graph;
    layer.options.hidden = 600;
    layer_open(&layer);
    layer_load(&layer, ROUTING_EVEN, 1);
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, &call));
    CHECK_OK(coll_comm_flush(self->comm));
    CHECK_GPU(device.driver->stream_query(call.stream));
    CHECK_GPU(device.driver->capture_begin(call.stream));
    CHECK_OK(coll_combine(layer.experts, &layer.combine, &call));
    CHECK_GPU(device.driver->capture_end(call.stream, &graph));
    CHECK_GPU(device.driver->graph_launch(graph, call.stream));
    CHECK_OK(coll_comm_flush(self->comm));
    layer_check_combine(&layer);
    CHECK_GPU(device.driver->graph_destroy(graph));
    layer_close(&layer);
}

/* The graph outlives the daemon, and then finds that rank 1 has died between calls. */
static void test_deaths(struct test_rank *self)
{
    struct layer layer = {.self = self};
    void *graph = layer_capture(&layer);
    replay_check(&layer, graph, ROUTING_EVEN);
    rank_meet(self);
    if (self->rank == 0)
        rank_restart_daemon(self);
    rank_meet(self);
    CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
    CHECK_OK(coll_experts_repair(layer.experts));
    replay_check(&layer, graph, ROUTING_SKEWED);
    rank_meet(self);
    if (self->rank == 1)
        rank_die(self);
    CHECK_GPU(device.driver->graph_launch(graph, device.streams[0]));
    CHECK_FAILS(streams_finish(self), COLL_ERR_PEER_LOST, "rank 1");
    layer_check_poisoned(&layer, LAYER_SUMS);
    CHECK_GPU(device.driver->graph_destroy(graph));
    layer_close(&layer);
}

const struct test experts_tests[] = {
    {"experts-results", test_results, "aaa aab aabb a AAb", 0},
    {"experts-traffic", test_traffic, "ab", 0},
    {"experts-on-host", test_on_host, "aa", 0},
    {"experts-narrow-partials", test_narrow_partials, "aabb", TEST_UNJOINED},
    {"experts-faults", test_faults, "aaa", 0},
    {"experts-late-create", test_late_create, "aaa", 0},
    {"experts-replay-order", test_replay_order, "aa", 0},
    {"experts-flush", test_flush, "ab", 0},
    {"experts-graph", test_graph, "aaaa aaba", TEST_UNJOINED},
    {"experts-graph-deaths", test_deaths, "aaa", 0},
    {0},
};
