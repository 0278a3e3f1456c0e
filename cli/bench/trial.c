#include "cli/bench/trial.h"

#include "base/program.h"
#include "cli/bench/background_load.h"
#include <inttypes.h>
#include <string.h>

/* The page before the output, and as much after it, must come through a call untouched. */
#define GUARD_BYTES 4096
#define GUARD_VALUE 0xa5
#define SCRATCH_BYTES 4

/* --- Buffers --- */

static size_t trial_start(const struct trial *trial)
{
    return GUARD_BYTES + trial->options->offset;
}

static size_t range_end(struct buffer_range range)
{
    return range.offset + range.bytes;
}

static char *range_view(struct buffer_range range)
{
    return range.buffer->view + range.offset;
}

static struct buffer_range trial_range(const struct trial *trial, const struct bench_buffer *buffer,
                                       enum buffer_shape shape, size_t count)
{
    size_t element = coll_dtype_size(trial->options->dtype);
    size_t first =
        trial->options->in_place ? bench_operation_in_place_offset(&trial->operation, shape) : 0;
    return (struct buffer_range){buffer, trial_start(trial) + first * element, count * element};
}

static void trial_lay_out(struct trial *trial)
{
    const struct bench_operation *operation = &trial->operation;
    bool in_place = trial->options->in_place;
    trial->send = trial_range(trial, in_place ? &trial->output : &trial->input,
                              operation->collective->send, operation->send_count);
    trial->recv =
        trial_range(trial, &trial->output, operation->collective->recv, operation->recv_count);
    trial->output_end = max_u64(range_end(trial->recv), in_place ? range_end(trial->send) : 0);
}

static bool trial_allocate(struct trial *trial)
{
    const struct bench_options *options = trial->options;
    const struct rank *rank = trial->rank;
    size_t input = 0, output = 0;
    for (size_t i = 0; i < options->size_count; i++) {
        if (!bench_operation_resize(&trial->operation, options->sizes[i]))
            return false;
        trial_lay_out(trial);
        input = max_u64(input, range_end(trial->send));
        output = max_u64(output, trial->output_end + GUARD_BYTES);
    }
    enum memory_kind plain = rank->gpu ? MEMORY_GPU : MEMORY_MALLOC;
    return (options->in_place || bench_buffer_alloc(&trial->input, rank, rank->memory, input)) &&
           bench_buffer_alloc(&trial->output, rank, rank->memory, output) &&
           (!options->fresh || bench_buffer_alloc(&trial->original, rank, plain, input)) &&
           (!options->kernel_between ||
            bench_buffer_alloc(&trial->scratch, rank, plain, SCRATCH_BYTES));
}

/* --- Data --- */

static struct pattern_span trial_input(const struct trial *trial)
{
    return (struct pattern_span){trial->rank->index, 0, trial->operation.send_count};
}

static bool trial_load(void *context, uint64_t seed)
{
    struct trial *trial = context;
    const struct bench_operation *operation = &trial->operation;
    trial->pattern.seed = seed;
    memset(trial->output.view + trial_start(trial) - GUARD_BYTES, GUARD_VALUE, GUARD_BYTES);
    memset(trial->output.view + trial->output_end, GUARD_VALUE, GUARD_BYTES);
    char *at = range_view(trial->recv);
    for (int i = 0; i < bench_operation_span_count(operation); i++) {
        struct pattern_span span = bench_operation_span(operation, i);
        pattern_poison(&trial->pattern, span, at);
        at += span.count * coll_dtype_size(operation->dtype);
    }
    pattern_fill(&trial->pattern, trial_input(trial), range_view(trial->send));
    if (trial->options->fresh) {
        memcpy(trial->original.view, range_view(trial->send), trial->send.bytes);
        if (!bench_buffer_publish(&trial->original, trial->send.bytes))
            return false;
    }
    return bench_buffer_publish(&trial->output, trial->output_end + GUARD_BYTES) &&
           (trial->options->in_place ||
            bench_buffer_publish(&trial->input, range_end(trial->send)));
}

static uint64_t guard_count_wrong(const char *guard)
{
    uint64_t wrong = 0;
    for (size_t i = 0; i < GUARD_BYTES; i++)
        wrong += (unsigned char)guard[i] != GUARD_VALUE;
    return wrong;
}

static uint64_t trial_report_wrong(const struct trial *trial, uint64_t wrong, const char *what)
{
    const struct bench_operation *operation = &trial->operation;
    if (wrong)
        program_complain("rank %d: %s of %zu bytes: %s: %" PRIu64, trial->rank->index,
                         operation->collective->name,
                         operation->total * coll_dtype_size(operation->dtype), what, wrong);
    return wrong;
}

static bool trial_check(void *context, uint64_t *wrong)
{
    struct trial *trial = context;
    const struct bench_operation *operation = &trial->operation;
    bool in_place = trial->options->in_place;
    if (!bench_buffer_fetch(&trial->output, trial->output_end + GUARD_BYTES) ||
        (!in_place && !bench_buffer_fetch(&trial->input, range_end(trial->send))))
        return false;
    uint64_t output = 0, input = 0;
    const char *at = range_view(trial->recv);
    for (int i = 0; i < bench_operation_span_count(operation); i++) {
        struct pattern_span span = bench_operation_span(operation, i);
        output += pattern_count_wrong(&trial->pattern, span, at);
        at += span.count * coll_dtype_size(operation->dtype);
    }
    if (!in_place)
        input = pattern_count_wrong(&trial->pattern, trial_input(trial), range_view(trial->send));
    uint64_t guards = guard_count_wrong(trial->output.view + trial_start(trial) - GUARD_BYTES) +
                      guard_count_wrong(trial->output.view + trial->output_end);
    *wrong += trial_report_wrong(trial, output, "wrong elements in the output");
    *wrong += trial_report_wrong(trial, input, "changed elements in the input");
    *wrong += trial_report_wrong(trial, guards, "changed bytes beside the output");
    return true;
}

static bool trial_refresh(void *context)
{
    const struct trial *trial = context;
    if (!trial->rank->gpu)
        memcpy(range_view(trial->send), trial->original.view, trial->send.bytes);
    return true;
}

/* --- Calls --- */

static bool trial_enqueue(const struct trial *trial)
{
    const struct rank *rank = trial->rank;
    const struct bench_operation *operation = &trial->operation;
    int error = 0;
    if (trial->options->fresh && trial->send.bytes)
        error = rank->gpu->stream_copy(rank->stream, operation->send, trial->original.data,
                                       trial->send.bytes);
    if (!error && trial->options->kernel_between)
        error = rank->gpu->memory_fill(trial->scratch.data, 0, SCRATCH_BYTES, rank->stream);
    return rank_check_gpu(rank, error, "put work on the stream") &&
           rank_check(rank, operation->collective->call(operation));
}

static bool trial_replay(const struct trial *trial)
{
    const struct rank *rank = trial->rank;
    return rank_check_gpu(rank, rank->gpu->graph_launch(trial->graph, rank->stream),
                          "launch the graph");
}

static bool trial_run_on_stream(void *context, uint64_t calls)
{
    const struct trial *trial = context;
    for (uint64_t i = 0; i < calls; i++)
        if (!(trial->graph ? trial_replay(trial) : trial_enqueue(trial)))
            return false;
    return rank_synchronize(trial->rank) &&
           rank_check(trial->rank, coll_comm_error(trial->rank->comm));
}

static bool trial_run_blocking(void *context, uint64_t calls)
{
    const struct trial *trial = context;
    coll_status status = COLL_OK;
    for (uint64_t i = 0; i < calls && !status; i++)
        status = trial->operation.collective->call(&trial->operation);
    return rank_check(trial->rank, status);
}

static void trial_drop_graph(struct trial *trial)
{
    if (trial->graph)
        trial->rank->gpu->graph_destroy(trial->graph);
    trial->graph = NULL;
}

static bool trial_capture(struct trial *trial)
{
    const struct rank *rank = trial->rank;
    trial_drop_graph(trial);
    if (!rank_check_gpu(rank, rank->gpu->capture_begin(rank->stream), "start a capture"))
        return false;
    bool captured = trial_enqueue(trial);
    int error = rank->gpu->capture_end(rank->stream, &trial->graph);
    return captured && rank_check_gpu(rank, error, "end the capture");
}

static bool trial_barrier(void *context)
{
    return rank_barrier(((const struct trial *)context)->rank);
}

static bool trial_combine(void *context, double *values, size_t count, coll_op op)
{
    return rank_combine(((const struct trial *)context)->rank, values, count, op);
}

/* --- The trial --- */

bool trial_prepare(struct trial *trial, const struct bench_options *options,
                   const struct rank *rank)
{
    coll_op op = bench_collective_reduces(options->collective) ? options->op : COLL_SUM;
    *trial = (struct trial){
        .options = options,
        .rank = rank,
        .operation = {.collective = options->collective,
                      .rank = rank->index,
                      .ranks = rank->count,
                      .root = (int)options->root,
                      .dtype = options->dtype,
                      .op = op,
                      .comm = rank->comm,
                      .call = rank->gpu || op == COLL_PREMUL_SUM ? &trial->call : NULL},
        .pattern = {.dtype = options->dtype,
                    .op = op,
                    .ranks = rank->count,
                    .rounds_once = !options->any_order},
        .call = {.size = sizeof trial->call,
                 .flags = rank->gpu ? COLL_ON_STREAM : 0,
                 .stream = rank->stream,
                 .factor = op == COLL_PREMUL_SUM ? &trial->factor : NULL},
    };
    pattern_factor(&trial->pattern, rank->index, &trial->factor);
    return trial_allocate(trial);
}

void trial_release(struct trial *trial)
{
    trial_drop_graph(trial);
    bench_buffer_release(&trial->input);
    bench_buffer_release(&trial->output);
    bench_buffer_release(&trial->original);
    bench_buffer_release(&trial->scratch);
    bench_operation_release(&trial->operation);
}

static struct method trial_method(const struct trial *trial)
{
    const struct bench_options *options = trial->options;
    int gpu_ranks = bench_options_gpu_ranks(options, trial->rank->count);
    return (struct method){.seed = hash_mix(options->seed, trial->operation.total),
                           .duration = options->milliseconds * MILLISECOND,
                           .iterations = options->iterations,
                           .warmup = options->warmup,
                           .fresh = options->fresh && gpu_ranks < trial->rank->count,
                           .on_stream = gpu_ranks > 0,
                           .spoils_input = options->in_place && !options->fresh};
}

bool trial_measure(struct trial *trial, struct measurement *measurement)
{
    bool on_stream = trial->rank->gpu != NULL;
    trial_lay_out(trial);
    trial->operation.send = trial->send.buffer->data + trial->send.offset;
    trial->operation.recv = trial->recv.buffer->data + trial->recv.offset;
    if (on_stream && trial->options->graph && !trial_capture(trial))
        return false;
    struct workload workload = {.context = trial,
                                .load = trial_load,
                                .run = on_stream ? trial_run_on_stream : trial_run_blocking,
                                .check = trial_check,
                                .refresh = trial_refresh,
                                .barrier = trial_barrier,
                                .combine = trial_combine};
    struct method method = trial_method(trial);
    struct background_load load = {0};
    bool busy = on_stream && trial->options->busy_stream;
    bool measured = (!busy || background_load_start(&load, trial->rank)) &&
                    measure(&workload, &method, measurement);
    return background_load_stop(&load) && measured;
}
