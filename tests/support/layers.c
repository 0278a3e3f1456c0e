/* The tests of dispatch and combine that run the same on host memory and on GPUs. */
#include "tests/support/layer.h"

#include <stdio.h>

struct layer layer_small(struct test_rank *self, const struct memory *memory)
{
    return (struct layer){
        self,
        memory,
        {.expert_count = 3 * (size_t)self->size, .top_k = 4, .hidden = 40, .max_tokens = 19},
        .dtype = COLL_BFLOAT16};
}

void layer_run(struct layer *layer, const struct layer_mode *mode, enum routing routing)
{
    layer_load(layer, routing, random_next(&layer->self->common));
    CHECK_OK(coll_dispatch(layer->experts, &layer->dispatch, &mode->call));
    CHECK_OK(coll_combine(layer->experts, &layer->combine, &mode->call));
    CHECK_OK(mode->finish(layer->self));
    layer_check_dispatch(layer);
    layer_check_combine(layer);
}

void layers_check_results(struct test_rank *self, const struct layer_mode *mode)
{
    size_t ranks = (size_t)self->size;
    struct layer layers[] = {
        layer_small(self, NULL),
        {.options = {.expert_count = ranks, .top_k = 1, .hidden = 1, .max_tokens = 1},
         .dtype = COLL_FLOAT32},
        {.options = {.expert_count = 5 * ranks,
                     .top_k = 8,
                     .hidden = 37,
                     .max_tokens = 67,
                     .row_multiple = 8},
         .dtype = COLL_FLOAT16,
         .misaligned = true,
         .wide_ids = true},
        {.options = {.expert_count = 2 * ranks,
                     .top_k = 3,
                     .hidden = 200,
                     .max_tokens = 9,
                     .row_multiple = 3},
         .dtype = COLL_FLOAT8_E4M3,
         .scale_count = 7,
         .unweighted = true},
        /* Its links take several chunks. */
        {.options = {.expert_count = 2 * ranks, .top_k = 2, .hidden = 2600, .max_tokens = 14},
         .dtype = COLL_FLOAT32},
    };
    for (struct layer *layer = layers; layer < layers + ARRAY_SIZE(layers); layer++) {
        layer->self = self;
        layer->memory = mode->memory;
        layer_open(layer);
        for (enum routing routing = 0; routing < (layer == layers ? ROUTINGS : 1); routing++)
            layer_run(layer, mode, routing);
        layer_close(layer);
    }
}

/* Two handles are in flight, and end in the other order, around a call of the program's own. */
void layers_check_overlap(struct test_rank *self, const struct layer_mode *mode)
{
    struct layer pair[2] = {layer_small(self, mode->memory), layer_small(self, mode->memory)};
    for (size_t i = 0; i < 2; i++) {
        pair[i].experts = pair[0].experts;
        layer_open(&pair[i]);
        layer_load(&pair[i], (enum routing)i, random_next(&self->common));
        pair[i].dispatch.flags = COLL_SEND_ONLY;
    }
    coll_experts *experts = pair[0].experts;
    CHECK_OK(coll_dispatch(experts, &pair[0].dispatch, &mode->call));
    CHECK_OK(coll_dispatch(experts, &pair[1].dispatch, &mode->other_call));
    CHECK_OK(coll_barrier(self->comm, &mode->call));
    CHECK_OK(coll_experts_receive(experts, pair[1].dispatch.handle, &mode->other_call));
    CHECK_OK(coll_experts_receive(experts, pair[0].dispatch.handle, &mode->call));
    CHECK_FAILS(coll_experts_receive(experts, pair[0].dispatch.handle, &mode->call),
                COLL_ERR_INVALID, "no call");
    pair[0].combine.flags = COLL_SEND_ONLY;
    CHECK_OK(coll_combine(experts, &pair[1].combine, &mode->other_call));
    CHECK_OK(coll_combine(experts, &pair[0].combine, &mode->call));
    CHECK_OK(coll_experts_receive(experts, pair[0].combine.handle, NULL));
    CHECK_OK(mode->finish(self));
    for (size_t i = 0; i < 2; i++) {
        layer_check_dispatch(&pair[i]);
        layer_check_combine(&pair[i]);
    }
    /* The first layer's routing serves the second's buffers. */
    layer_load(&pair[1], pair[0].routing, pair[0].seed);
    pair[1].dispatch.flags = COLL_REUSE_ROUTING;
    pair[1].dispatch.ids = NULL;
    pair[1].dispatch.handle = pair[0].dispatch.handle;
    CHECK_OK(coll_dispatch(experts, &pair[1].dispatch, NULL));
    layer_check_dispatch(&pair[1]);
    layer_close(&pair[1]);
    layer_close(&pair[0]);
}

static size_t first_rank_bytes(const struct test_rank *self)
{
    json_auto_t *status = daemon_status(rank_daemon(self));
    json_int_t bytes = 0;
    CHECK(!json_unpack(status, "{s[{s[{sI}]}]}", "communicators", "ranks", "bytes", &bytes));
    return (size_t)bytes;
}

/* Rank 0's tokens leave once, though they have four ids, and come back as one sum. No others come.
 */
void layers_check_traffic(struct test_rank *self, const struct layer_mode *mode)
{
    struct layer layer = layer_small(self, mode->memory);
    layer.options.hidden = 512;
    layer.full = true;
    layer_open(&layer);
    layer_run(&layer, mode, ROUTING_ONE);
    size_t rows = layer.options.max_tokens * layer.options.hidden * (2 + sizeof(float));
    if (self->rank == 0) {
        CHECK_EVENTUALLY(first_rank_bytes(self) > rows);
        CHECK(first_rank_bytes(self) < rows + 2 * coll_experts_handle_bytes(layer.experts));
    }
    layer_close(&layer);
}

void layers_check_narrow_partials(struct test_rank *self, const struct layer_mode *mode)
{
    CHECK_OK(rank_join(self, "narrow", &(coll_comm_options){.flags = COLL_ORDER_ANY}));
    struct layer layer = layer_small(self, mode->memory);
    layer_open(&layer);
    layer_run(&layer, mode, ROUTING_EVEN);
    layer_close(&layer);
}

/* --- Faults, all of the last rank --- */

enum fault {
    BAD_ID,
    FEW_ROWS,
    MANY_TOKENS,
    OTHER_HIDDEN,
    OTHER_TOP_K,
    OTHER_HANDLE,
    OTHER_EXPERTS, /* made its handle, in their first dispatch too */
    OTHER_COUNT,
    OTHER_SHAPE, /* of the experts that made the handles of all ranks */
    FAULTS
};

static const struct {
    coll_status status;
    const char *text;
} verdicts[FAULTS] = {
    {COLL_ERR_INVALID, "token 2 has the expert id 4294967296"},
    {COLL_ERR_LIMIT, "but row_capacity is 5"},
    {COLL_ERR_LIMIT, "20 tokens to dispatch, but max_tokens is 19"},
    {COLL_ERR_MISMATCH, "hidden 32, but those of rank 0 have 40|called send/recv"},
    {COLL_ERR_MISMATCH, "allgather"},
    {COLL_ERR_MISMATCH, "not from the same dispatch"},
    {COLL_ERR_MISMATCH, "not from the same dispatch"},
    {COLL_ERR_INVALID, "18 tokens with the handle of 19"},
    {COLL_ERR_INVALID, "not from a dispatch of these experts"},
};

static coll_status combine_spoil(struct layer *layer, const struct layer_mode *mode,
                                 enum fault fault, bool culprit)
{
    struct layer other = *layer;
    other.experts = fault == OTHER_EXPERTS || fault == OTHER_SHAPE ? NULL : layer->experts;
    other.options.expert_count *= 1 + (fault == OTHER_SHAPE);
    layer_open(&other);
    layer_load(&other, layer->routing, layer->seed);
    CHECK_OK(coll_dispatch(layer->experts, &layer->dispatch, NULL));
    CHECK_OK(coll_dispatch(other.experts, &other.dispatch, NULL));
    rank_meet(layer->self);
    layer->combine.token_count -= culprit && fault == OTHER_COUNT;
    if (fault == OTHER_SHAPE || (culprit && fault != OTHER_COUNT))
        layer->combine.handle = other.combine.handle;
    coll_status status = coll_combine(layer->experts, &layer->combine, &mode->call);
    mode->finish(layer->self);
    layer_close(&other);
    return status;
}

/* All ranks create both kinds, and the culprit uses the wrong one. */
static void layer_open_wrongly(struct layer *layer, enum fault fault, bool culprit)
{
    coll_experts_options options[2] = {layer->options, layer->options};
    coll_experts *experts[2]; /* which leaving destroys */
    options[1].hidden = fault == OTHER_HIDDEN ? 32 : options[1].hidden;
    options[1].top_k -= fault == OTHER_TOP_K;
    for (size_t i = 0; i < 2; i++)
        CHECK_OK(coll_experts_create(layer->self->comm, &options[i], &experts[i]));
    layer->options = options[culprit];
    layer->experts = experts[culprit];
    layer_open(layer);
}

/* Only the culprit is sure to have started its call before the failure. */
static void fault_check(struct test_rank *self, const struct layer_mode *mode, enum fault fault)
{
    char label[32], name[32];
    bool culprit = self->rank == self->size - 1;
    snprintf(label, sizeof label, "fault-%d", fault);
    snprintf(name, sizeof name, fault == OTHER_SHAPE ? "rank " : "rank %d", self->size - 1);
    struct test_rank part = rank_join_another(self, label, NULL);
    struct layer layer = layer_small(&part, mode->memory);
    layer.full = layer.wide_ids = true;
    if (fault == OTHER_HIDDEN || fault == OTHER_TOP_K)
        layer_open_wrongly(&layer, fault, culprit);
    else
        layer_open(&layer);
    layer_load(&layer, ROUTING_EVEN, 1);
    if (culprit && fault == BAD_ID)
        layer_set_id(&layer, 2 * layer.options.top_k + 1, (int64_t)1 << 32);
    layer.dispatch.row_capacity = culprit && fault == FEW_ROWS ? 5 : layer.dispatch.row_capacity;
    layer.dispatch.token_count += culprit && fault == MANY_TOKENS;
    rank_meet(self);
    coll_status status = fault >= OTHER_HANDLE
                             ? combine_spoil(&layer, mode, fault, culprit)
                             : coll_dispatch(layer.experts, &layer.dispatch, &mode->call);
    CHECK(status || mode->call.flags & COLL_ON_STREAM);
    CHECK_FAILS(mode->finish(&part), verdicts[fault].status, name, verdicts[fault].text);
    if (culprit && fault != OTHER_SHAPE ? fault != MANY_TOKENS : !status)
        layer_check_poisoned(&layer, fault >= OTHER_HANDLE ? LAYER_SUMS : LAYER_ROWS);
    layer_close(&layer);
    rank_leave(&part);
}

void layers_check_faults(struct test_rank *self, const struct layer_mode *mode)
{
    for (enum fault fault = 0; fault < FAULTS; fault++)
        fault_check(self, mode, fault);
    coll_experts *experts;
    coll_experts_options options = layer_small(self, NULL).options;
    options.top_k -= self->rank == 1;
    rank_meet(self);
    CHECK_FAILS(coll_experts_create(self->comm, &options, &experts), COLL_ERR_MISMATCH, "rank 1",
                "top_k 3, but those of rank 0 have 4");
    CHECK(!experts);
}
