#include "tests/support/layer.h"

#include "tests/support/reference.h"

#include <string.h>

#define GUARD 64
#define UNWRITTEN 0x5a

static uint64_t layer_random(const struct layer *layer, enum layer_buffer what, size_t origin)
{
    return hash_mix(hash_mix(layer->seed, what), origin);
}

static size_t tokens_of(const struct layer *layer, size_t rank)
{
    size_t most = layer->options.max_tokens;
    return layer->full || rank == 0 ? most
           : rank == 1              ? 0
                                    : layer_random(layer, LAYER_COUNTS, rank) % most;
}

/* An origin numbers every rank's every id. */
static int64_t id_of(const struct layer *layer, size_t origin)
{
    size_t token = origin / layer->options.top_k, most = layer->options.max_tokens;
    uint64_t experts = layer->options.expert_count, random = layer_random(layer, LAYER_IDS, origin);
    if (token % most >= tokens_of(layer, token / most) || layer->routing == ROUTING_NOWHERE)
        return -1;
    if (layer->routing == ROUTING_ONE)
        return (int64_t)experts - 1;
    if (layer->routing == ROUTING_SKEWED)
        return (int64_t)((uint64_t)__builtin_ctzll(random | 64) * 3 % experts);
    return (int64_t)(random % (experts + 1)) - 1;
}

static float weight_of(const struct layer *layer, size_t origin)
{
    return layer->unweighted ? 1
                             : (float)(layer_random(layer, LAYER_WEIGHTS, origin) % 2001) / 999 - 1;
}

/* Values of like size, with every bit in use, so that any other order or rounding shows. */
static uint64_t output_of(const struct layer *layer, size_t origin, size_t element)
{
    uint64_t random = hash_mix(layer_random(layer, LAYER_OUTPUTS, origin), element);
    return reference_encode((double)(random % 2000003) / 99991 - 10, layer->combine.dtype);
}

static size_t skew(const struct layer *layer, enum layer_buffer which)
{
    return layer->misaligned && which != LAYER_HANDLE ? 8 : 0;
}

static char *image(const struct layer *layer, enum layer_buffer which)
{
    return (char *)layer->buffers[which].image + GUARD + skew(layer, which);
}

static void *address(const struct layer *layer, enum layer_buffer which)
{
    return layer->buffers[which].base + GUARD + skew(layer, which);
}

static size_t bytes_of(const struct layer *layer, enum layer_buffer which)
{
    return layer->buffers[which].bytes - 2 * (size_t)GUARD - skew(layer, which);
}

static size_t own_experts(const struct layer *layer)
{
    return layer->options.expert_count / (size_t)layer->self->size;
}

static size_t all_origins(const struct layer *layer)
{
    return (size_t)layer->self->size * layer->options.max_tokens * layer->options.top_k;
}

static void arguments_fill(struct layer *layer, size_t rows, coll_dtype summed)
{
    layer->dispatch = (coll_dispatch_args){sizeof layer->dispatch,
                                           .dtype = layer->dtype,
                                           .id_dtype = layer->wide_ids ? COLL_INT64 : COLL_INT32,
                                           .row_capacity = rows,
                                           .scale_count = layer->scale_count,
                                           .tokens = address(layer, LAYER_TOKENS),
                                           .scales = address(layer, LAYER_SCALES),
                                           .ids = address(layer, LAYER_IDS),
                                           .handle = address(layer, LAYER_HANDLE),
                                           .rows = address(layer, LAYER_ROWS),
                                           .row_scales = address(layer, LAYER_ROW_SCALES),
                                           .counts = address(layer, LAYER_COUNTS),
                                           .origins = address(layer, LAYER_ORIGINS)};
    layer->combine =
        (coll_combine_args){sizeof layer->combine,
                            .dtype = summed,
                            .row_capacity = rows,
                            .rows = address(layer, LAYER_OUTPUTS),
                            .weights = layer->unweighted ? NULL : address(layer, LAYER_WEIGHTS),
                            .handle = address(layer, LAYER_HANDLE),
                            .tokens = address(layer, LAYER_SUMS)};
}

void layer_open(struct layer *layer)
{
    coll_experts_options *options = &layer->options;
    options->size = sizeof *options;
    options->row_multiple = max_u64(options->row_multiple, 1);
    if ((layer->owns_experts = !layer->experts))
        CHECK_OK(coll_experts_create(layer->self->comm, options, &layer->experts));
    coll_dtype summed = coll_dtype_size(layer->dtype) == 1 ? COLL_BFLOAT16 : layer->dtype;
    size_t rows = all_origins(layer) + own_experts(layer) * options->row_multiple;
    size_t tokens = options->max_tokens, row = options->hidden * coll_dtype_size(layer->dtype);
    size_t sum = options->hidden * coll_dtype_size(summed), scales = layer->scale_count * 4;
    const size_t bytes[LAYER_BUFFERS] = {tokens * options->top_k * 8,
                                         tokens * options->top_k * 4,
                                         tokens * row,
                                         tokens * scales,
                                         rows * sum,
                                         rows * row,
                                         rows * scales,
                                         own_experts(layer) * 4,
                                         rows * 4,
                                         tokens * sum,
                                         coll_experts_handle_bytes(layer->experts)};
    CHECK((layer->buffers = calloc(LAYER_BUFFERS, sizeof *layer->buffers)));
    for (enum layer_buffer which = 0; which < LAYER_BUFFERS; which++)
        buffer_allocate(&layer->buffers[which], layer->memory, layer->self->client,
                        bytes[which] + 2 * (size_t)GUARD + skew(layer, which));
    arguments_fill(layer, rows, summed);
}

void layer_close(struct layer *layer)
{
    if (layer->owns_experts)
        coll_experts_destroy(layer->experts);
    for (enum layer_buffer which = 0; which < LAYER_BUFFERS; which++)
        buffer_release(&layer->buffers[which]);
    free(layer->buffers);
}

/* This rank's rows, as their origins: -1 for padding. Returns how many there are. */
static size_t rows_list(const struct layer *layer, int32_t *origins, int32_t *counts)
{
    size_t rows = 0, own = own_experts(layer);
    for (size_t n = 0; n < own; n++) {
        size_t first = rows;
        for (size_t origin = 0; origin < all_origins(layer); origin++)
            if (id_of(layer, origin) == (int64_t)((size_t)layer->self->rank * own + n))
                origins[rows++] = (int32_t)origin;
        if (counts)
            counts[n] = (int32_t)(rows - first);
        while (rows % layer->options.row_multiple)
            origins[rows++] = -1;
    }
    return rows;
}

/* The n-th of a buffer's tokens or rows. */
static void token_write(const struct layer *layer, char *values, char *scales, size_t n,
                        int64_t token)
{
    size_t row = layer->options.hidden * coll_dtype_size(layer->dtype), count = layer->scale_count;
    memset(values + n * row, 0, row);
    memset(scales + n * count * 4, 0, count * 4);
    if (token < 0)
        return;
    reference_fill(values + n * row, row, COLL_UINT8,
                   layer_random(layer, LAYER_TOKENS, (size_t)token));
    reference_fill(scales + n * count * 4, count * 4, COLL_UINT8,
                   layer_random(layer, LAYER_SCALES, (size_t)token));
}

static void id_write(struct layer *layer, size_t index, int64_t id)
{
    size_t size = layer->wide_ids ? 8 : 4;
    memcpy(image(layer, LAYER_IDS) + index * size, &id, size);
}

void layer_set_id(struct layer *layer, size_t index, int64_t id)
{
    id_write(layer, index, id);
    buffer_end_writing(&layer->buffers[LAYER_IDS]);
}

static void outputs_write(struct layer *layer)
{
    size_t hidden = layer->options.hidden, size = coll_dtype_size(layer->combine.dtype);
    CLEANUP(free_pointer) int32_t *origins = malloc(bytes_of(layer, LAYER_ORIGINS));
    size_t rows = rows_list(layer, origins, NULL);
    for (size_t i = 0; i < rows * hidden; i++)
        memcpy(image(layer, LAYER_OUTPUTS) + i * size,
               &(uint64_t){output_of(layer, (size_t)origins[i / hidden], i % hidden)}, size);
}

void layer_load(struct layer *layer, enum routing routing, uint64_t seed)
{
    layer->routing = routing;
    layer->seed = seed;
    check_case("routing %d of %zu %s to %zu experts, top %zu", routing, layer->options.hidden,
               coll_dtype_name(layer->dtype), layer->options.expert_count, layer->options.top_k);
    size_t rank = (size_t)layer->self->rank, tokens = tokens_of(layer, rank);
    size_t first = rank * layer->options.max_tokens, top_k = layer->options.top_k;
    layer->dispatch.token_count = layer->combine.token_count = tokens;
    for (enum layer_buffer which = 0; which < LAYER_BUFFERS; which++)
        memset(layer->buffers[which].image, UNWRITTEN, layer->buffers[which].bytes);
    for (size_t token = 0; token < tokens; token++)
        token_write(layer, image(layer, LAYER_TOKENS), image(layer, LAYER_SCALES), token,
                    (int64_t)(first + token));
    for (size_t i = 0; i < tokens * top_k; i++) {
        id_write(layer, i, id_of(layer, first * top_k + i));
        ((float *)image(layer, LAYER_WEIGHTS))[i] = weight_of(layer, first * top_k + i);
    }
    outputs_write(layer);
    for (enum layer_buffer which = 0; which < LAYER_BUFFERS; which++)
        buffer_end_writing(&layer->buffers[which]);
}

/* Returns a buffer's room, between its guards, all unwritten. */
static char *expectation_new(const struct layer *layer, enum layer_buffer which)
{
    char *expected = malloc(layer->buffers[which].bytes);
    CHECK(expected);
    return (char *)memset(expected, UNWRITTEN, layer->buffers[which].bytes) + GUARD +
           skew(layer, which);
}

static void expectation_check(struct layer *layer, enum layer_buffer which, char *expected)
{
    struct buffer *buffer = &layer->buffers[which];
    long start = (long)(GUARD + skew(layer, which));
    CLEANUP(free_pointer) uint8_t *whole = (uint8_t *)expected - start;
    buffer_read(buffer);
    for (size_t i = 0; i < buffer->bytes; i++)
        CHECK_THAT(buffer->image[i] == whole[i], "byte %ld of buffer %d is %#x, not %#x",
                   (long)i - start, which, buffer->image[i], whole[i]);
}

void layer_check_dispatch(struct layer *layer)
{
    char *values = expectation_new(layer, LAYER_ROWS),
         *scales = expectation_new(layer, LAYER_ROW_SCALES);
    char *counts = expectation_new(layer, LAYER_COUNTS);
    int32_t *origins =
        memset(expectation_new(layer, LAYER_ORIGINS), 0xff, bytes_of(layer, LAYER_ORIGINS));
    size_t rows = rows_list(layer, origins, (int32_t *)counts);
    for (size_t row = 0; row < rows; row++)
        token_write(layer, values, scales, row,
                    origins[row] < 0 ? -1 : origins[row] / (int64_t)layer->options.top_k);
    expectation_check(layer, LAYER_COUNTS, counts);
    expectation_check(layer, LAYER_ORIGINS, (char *)origins);
    expectation_check(layer, LAYER_ROWS, values);
    expectation_check(layer, LAYER_ROW_SCALES, scales);
}

enum level { BY_NODE_OR_OWN_RANK, BY_RANK, BY_ID };

static size_t group_of(const struct layer *layer, enum level level, size_t origin)
{
    const struct test_rank *self = layer->self;
    size_t rank = (size_t)id_of(layer, origin) / own_experts(layer);
    if (level == BY_NODE_OR_OWN_RANK && self->nodes[rank] != self->nodes[self->rank])
        return MAX_COMM_SIZE + (size_t)self->nodes[rank];
    return level == BY_ID ? origin : rank;
}

/* Of the token's ids that have their bit set. Groups are added in the order of their first ids. */
// NOLINTNEXTLINE(misc-no-recursion): three levels
static float sum_of(const struct layer *layer, enum level level, size_t first, uint32_t ids,
                    size_t element)
{
    coll_dtype dtype = layer->combine.dtype;
    float sum = 0;
    while (ids) {
        size_t origin = first + (size_t)__builtin_ctz(ids), group = group_of(layer, level, origin);
        uint32_t same = 0;
        for (uint32_t k = 0; k < 32; k++)
            same |= (uint32_t)(ids >> k & 1 && group_of(layer, level, first + k) == group) << k;
        ids &= ~same;
        float term = weight_of(layer, origin) *
                     (float)reference_decode(output_of(layer, origin, element), dtype);
        if (same & (same - 1))
            term = sum_of(layer,
                          level == BY_NODE_OR_OWN_RANK && group >= MAX_COMM_SIZE ? BY_RANK : BY_ID,
                          first, same, element);
        if (same & (same - 1) && layer->self->flags & COLL_ORDER_ANY)
            term = (float)reference_decode(reference_encode(term, dtype), dtype);
        sum += term;
    }
    return sum;
}

void layer_check_combine(struct layer *layer)
{
    size_t hidden = layer->options.hidden, size = coll_dtype_size(layer->combine.dtype);
    char *sums = expectation_new(layer, LAYER_SUMS);
    for (size_t token = 0; token < layer->combine.token_count; token++) {
        size_t first =
            ((size_t)layer->self->rank * layer->options.max_tokens + token) * layer->options.top_k;
        uint32_t ids = 0;
        for (size_t k = 0; k < layer->options.top_k; k++)
            ids |= (uint32_t)(id_of(layer, first + k) >= 0) << k;
        for (size_t element = 0; element < hidden; element++)
            memcpy(
                sums + (token * hidden + element) * size,
                &(uint64_t){reference_encode(
                    sum_of(layer, BY_NODE_OR_OWN_RANK, first, ids, element), layer->combine.dtype)},
                size);
    }
    expectation_check(layer, LAYER_SUMS, sums);
}

void layer_check_poisoned(struct layer *layer, enum layer_buffer which)
{
    size_t tokens = layer->options.max_tokens, bytes = bytes_of(layer, which);
    size_t rows = bytes_of(layer, LAYER_ORIGINS) / 4;
    bytes = which == LAYER_SUMS   ? bytes / tokens * layer->combine.token_count
            : which == LAYER_ROWS ? bytes / rows * layer->dispatch.row_capacity
                                  : bytes;
    expectation_check(layer, which, memset(expectation_new(layer, which), 0xff, bytes));
}
