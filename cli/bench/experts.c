/*
 * Each token goes to top_k different experts, chosen at random. Its elements are small integers,
 * the experts change nothing, and the weights are 0, 1 or 2. So every sum is exact in every type.
 */
#include "cli/bench/experts.h"

#include "base/program.h"
#include "cli/bench/buffer.h"
#include <string.h>

#define PERIOD 251 /* of a token's elements */
#define LARGEST_ELEMENT 3

enum { IDS, WEIGHTS, TOKENS, ROWS, COUNTS, SUMS, HANDLE, BUFFERS };

struct layer {
    const struct bench_options *options;
    const struct rank *rank;
    coll_experts *experts;
    coll_call call;
    coll_dispatch_args dispatch;
    coll_combine_args combine;
    struct bench_buffer buffers[BUFFERS];
    size_t bytes[BUFFERS], row_bytes, own_experts;
    uint64_t seed; /* of the elements; the routing has that of the options */
    bool combines;
    void *graph;
};

/* Tokens are numbered through all ranks. */
static void token_route(const struct layer *layer, size_t token, int32_t ids[MOST_TOP_K])
{
    uint64_t random = hash_mix(layer->options->seed, token);
    for (size_t k = 0; k < layer->options->top_k;) {
        ids[k] = (int32_t)((random = hash_mix(random, 1)) % layer->options->experts);
        size_t same = 0;
        while (ids[same] != ids[k])
            same++;
        k += same == k;
    }
}

static unsigned weight_of(size_t token, size_t k)
{
    return (unsigned)(hash_mix(token, k) % 3);
}

static uint32_t integer_encode(unsigned value, coll_dtype dtype)
{
    uint32_t bits;
    memcpy(&bits, &(float){(float)value}, sizeof bits);
    if (dtype == COLL_FLOAT16)
        return value ? (bits >> 13) - ((127 - 15) << 10) : 0;
    return dtype == COLL_BFLOAT16 ? bits >> 16 : bits;
}

static void token_write(const struct layer *layer, size_t token, unsigned factor, char *row)
{
    size_t size = coll_dtype_size(layer->options->dtype), period = PERIOD * size;
    uint64_t seed = hash_mix(layer->seed, token);
    for (size_t at = 0; at < min_u64(period, layer->row_bytes); at += size) {
        uint32_t bits = integer_encode(
            factor * (unsigned)(hash_mix(seed, at) % (LARGEST_ELEMENT + 1)), layer->options->dtype);
        memcpy(row + at, &bits, size);
    }
    for (size_t at = period; at < layer->row_bytes; at += period)
        memcpy(row + at, row, min_u64(period, layer->row_bytes - at));
}

static uint64_t row_count_wrong(const struct layer *layer, const char *row, const char *expected)
{
    size_t size = coll_dtype_size(layer->options->dtype), wrong = 0;
    if (memcmp(row, expected, layer->row_bytes) != 0)
        for (size_t at = 0; at < layer->row_bytes; at += size)
            wrong += memcmp(row + at, expected + at, size) != 0;
    return wrong;
}

/* Adds each of this rank's rows to its expert's count. With `wrong`, it checks the row of that
 * number. */
static void rows_walk(const struct layer *layer, size_t *counts, char *expected, uint64_t *wrong)
{
    size_t own = layer->own_experts, first = (size_t)layer->rank->index * own;
    for (size_t token = 0; token < (size_t)layer->rank->count * layer->dispatch.token_count;
         token++) {
        int32_t ids[MOST_TOP_K];
        token_route(layer, token, ids);
        for (size_t k = 0; k < layer->options->top_k; k++) {
            if ((size_t)ids[k] - first >= own)
                continue;
            size_t row = counts[(size_t)ids[k] - first]++;
            if (!wrong)
                continue;
            token_write(layer, token, 1, expected);
            *wrong += row_count_wrong(layer, layer->buffers[ROWS].view + row * layer->row_bytes,
                                      expected);
        }
    }
}

static bool dispatch_check(const struct layer *layer, char *expected, uint64_t *wrong)
{
    CLEANUP(free_pointer) size_t *rows = calloc(layer->own_experts, sizeof *rows);
    if (!rows)
        return program_fail("out of memory");
    if (!bench_buffer_fetch(&layer->buffers[ROWS], layer->bytes[ROWS]) ||
        !bench_buffer_fetch(&layer->buffers[COUNTS], layer->bytes[COUNTS]))
        return false;
    rows_walk(layer, rows, NULL, NULL);
    for (size_t n = 0, start = 0; n < layer->own_experts; n++) {
        size_t count = rows[n];
        *wrong += ((const uint32_t *)layer->buffers[COUNTS].view)[n] != count;
        rows[n] = start;
        start += count;
    }
    rows_walk(layer, rows, expected, wrong);
    return true;
}

static bool combine_check(const struct layer *layer, char *expected, uint64_t *wrong)
{
    size_t tokens = layer->combine.token_count, first = (size_t)layer->rank->index * tokens;
    if (!bench_buffer_fetch(&layer->buffers[SUMS], layer->bytes[SUMS]))
        return false;
    for (size_t token = 0; token < tokens; token++) {
        unsigned factor = 0;
        for (size_t k = 0; k < layer->options->top_k; k++)
            factor += weight_of(first + token, k);
        token_write(layer, first + token, factor, expected);
        *wrong +=
            row_count_wrong(layer, layer->buffers[SUMS].view + token * layer->row_bytes, expected);
    }
    return true;
}

/* --- The workload --- */

static bool layer_check(void *context, uint64_t *wrong)
{
    const struct layer *layer = context;
    CLEANUP(free_pointer) char *expected = malloc(layer->row_bytes);
    if (!expected)
        return program_fail("out of memory");
    return (layer->combines ? combine_check : dispatch_check)(layer, expected, wrong);
}

static bool layer_call(const struct layer *layer, bool combines)
{
    return rank_check(layer->rank,
                      combines ? coll_combine(layer->experts, &layer->combine, &layer->call)
                               : coll_dispatch(layer->experts, &layer->dispatch, &layer->call));
}

static bool layer_run(void *context, uint64_t calls)
{
    const struct layer *layer = context;
    const struct rank *rank = layer->rank;
    for (uint64_t i = 0; i < calls; i++)
        if (!(layer->graph
                  ? rank_check_gpu(rank, rank->gpu->graph_launch(layer->graph, rank->stream),
                                   "launch the graph")
                  : layer_call(layer, layer->combines)))
            return false;
    return (!rank->gpu || rank_synchronize(rank)) && rank_check(rank, coll_comm_error(rank->comm));
}

/* A combine's input is what a dispatch gives. */
static bool layer_load(void *context, uint64_t seed)
{
    struct layer *layer = context;
    const struct bench_buffer *buffers = layer->buffers;
    size_t tokens = layer->dispatch.token_count, first = (size_t)layer->rank->index * tokens;
    size_t top_k = layer->options->top_k, output = layer->combines ? SUMS : ROWS;
    layer->seed = seed;
    for (size_t token = 0; token < tokens; token++) {
        token_route(layer, first + token, (int32_t *)buffers[IDS].view + token * top_k);
        token_write(layer, first + token, 1, buffers[TOKENS].view + token * layer->row_bytes);
        for (size_t k = 0; k < top_k; k++)
            ((float *)buffers[WEIGHTS].view)[token * top_k + k] =
                (float)weight_of(first + token, k);
    }
    memset(buffers[output].view, 0xff, layer->bytes[output]);
    for (size_t which = 0; which < BUFFERS; which++)
        if ((which <= TOKENS || which == output) &&
            !bench_buffer_publish(&buffers[which], layer->bytes[which]))
            return false;
    return !layer->combines || layer_call(layer, false);
}

static bool layer_barrier(void *context)
{
    return rank_barrier(((const struct layer *)context)->rank);
}

static bool layer_combine_values(void *context, double *values, size_t count, coll_op op)
{
    return rank_combine(((const struct layer *)context)->rank, values, count, op);
}

/* --- One number of tokens --- */

static bool layer_allocate(struct layer *layer, size_t tokens)
{
    size_t ids = tokens * layer->options->top_k, rows = 0;
    CLEANUP(free_pointer) size_t *counts = calloc(layer->own_experts, sizeof *counts);
    if (!counts)
        return program_fail("out of memory");
    rows_walk(layer, counts, NULL, NULL);
    for (size_t n = 0; n < layer->own_experts; n++)
        rows += counts[n];
    layer->dispatch.row_capacity = layer->combine.row_capacity = rows;
    const size_t bytes[BUFFERS] = {[IDS] = ids * sizeof(int32_t),
                                   [WEIGHTS] = ids * sizeof(float),
                                   [TOKENS] = tokens * layer->row_bytes,
                                   [ROWS] = rows * layer->row_bytes,
                                   [COUNTS] = layer->own_experts * sizeof(int32_t),
                                   [SUMS] = tokens * layer->row_bytes,
                                   [HANDLE] = coll_experts_handle_bytes(layer->experts)};
    memcpy(layer->bytes, bytes, sizeof bytes);
    for (size_t which = 0; which < BUFFERS; which++)
        if (!bench_buffer_alloc(&layer->buffers[which], layer->rank, layer->rank->memory,
                                bytes[which]))
            return false;
    return true;
}

static bool layer_prepare(struct layer *layer, size_t tokens)
{
    const struct bench_options *options = layer->options;
    const struct bench_buffer *buffers = layer->buffers;
    coll_experts_options shape = {sizeof shape, .expert_count = options->experts,
                                  .top_k = options->top_k, .hidden = options->hidden,
                                  .max_tokens = max_u64(tokens, 1)};
    layer->row_bytes = options->hidden * coll_dtype_size(options->dtype);
    layer->own_experts = options->experts / (size_t)layer->rank->count;
    layer->call = (coll_call){sizeof layer->call, layer->rank->gpu ? COLL_ON_STREAM : 0,
                              .stream = layer->rank->stream};
    layer->dispatch = (coll_dispatch_args){sizeof layer->dispatch, .dtype = options->dtype,
                                           .id_dtype = COLL_INT32, .token_count = tokens};
    layer->combine =
        (coll_combine_args){sizeof layer->combine, .dtype = options->dtype, .token_count = tokens};
    if (!rank_check(layer->rank, coll_experts_create(layer->rank->comm, &shape, &layer->experts)) ||
        !layer_allocate(layer, tokens))
        return false;
    layer->dispatch.ids = buffers[IDS].data;
    layer->dispatch.tokens = buffers[TOKENS].data;
    layer->dispatch.counts = (int32_t *)buffers[COUNTS].data;
    layer->combine.rows = layer->dispatch.rows = buffers[ROWS].data;
    layer->combine.handle = layer->dispatch.handle = buffers[HANDLE].data;
    layer->combine.weights = (float *)buffers[WEIGHTS].data;
    layer->combine.tokens = buffers[SUMS].data;
    return true;
}

static bool layer_capture(struct layer *layer)
{
    const struct rank *rank = layer->rank;
    if (!rank_check_gpu(rank, rank->gpu->capture_begin(rank->stream), "start a capture"))
        return false;
    bool captured = layer_call(layer, layer->combines);
    int error = rank->gpu->capture_end(rank->stream, &layer->graph);
    return captured && rank_check_gpu(rank, error, "end the capture");
}

static bool layer_measure(struct layer *layer, struct report *report, bool combines)
{
    const struct bench_options *options = layer->options;
    size_t tokens = layer->dispatch.token_count;
    struct workload workload = {layer, layer_load,    layer_run,           layer_check,
                                NULL,  layer_barrier, layer_combine_values};
    struct method method = {.seed = hash_mix(options->seed, tokens),
                            .duration = options->milliseconds * MILLISECOND,
                            .iterations = options->iterations,
                            .warmup = options->warmup,
                            .on_stream = layer->rank->gpu};
    struct measurement measurement;
    layer->combines = combines;
    bool measured =
        (!options->graph || layer_capture(layer)) && measure(&workload, &method, &measurement);
    if (layer->graph)
        layer->rank->gpu->graph_destroy(layer->graph);
    layer->graph = NULL;
    return measured &&
           report_add_experts(report, combines ? "combine" : "dispatch", tokens, &measurement);
}

bool experts_sweep(struct report *report)
{
    bool done = true;
    for (size_t i = 0; done && i < report->options->size_count; i++) {
        struct layer layer = {.options = report->options, .rank = report->rank};
        done = layer_prepare(&layer, report->options->sizes[i]) &&
               layer_measure(&layer, report, false) && layer_measure(&layer, report, true);
        if (!done) /* Calls may still be on the stream, and freeing their buffers would wait for
                      them. */
            coll_comm_abort(report->rank->comm);
        coll_experts_destroy(layer.experts);
        for (size_t which = 0; which < BUFFERS; which++)
            bench_buffer_release(&layer.buffers[which]);
    }
    return done;
}
