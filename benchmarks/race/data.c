#include "benchmarks/race/data.h"

#define POISON 0xff
#define HOST_WORDS 4096

/* Uploads one period, and doubles it. Returns the span's end. */
static float *span_write(const struct race_rank *rank, const struct pattern *pattern,
                         struct pattern_span span, float *to)
{
    float period[PATTERN_PERIOD];
    size_t count = span.count;
    span.count = min_u64(count, PATTERN_PERIOD);
    pattern_fill(pattern, span, period);
    /* The driver has read pageable memory by the time that this returns. */
    GPU_CALL(rank, stream_copy, rank->stream, to, period, span.count * sizeof *to);
    for (size_t done = span.count; done < count; done *= 2)
        GPU_CALL(rank, stream_copy, rank->stream, to + done, to,
                 min_u64(done, count - done) * sizeof *to);
    return to + count;
}

void data_load(const struct race_call *call)
{
    static uint64_t seed;
    const struct race_rank *rank = call->rank;
    const struct bench_operation *operation = &call->operation;
    size_t bytes = call->members * call->stride;
    GPU_CALL(rank, memory_fill, call->buffers.output, POISON, bytes, rank->stream);
    GPU_CALL(rank, memory_fill, rank->expected, POISON, bytes, rank->stream);
    for (size_t at = 0; at < bytes / sizeof(float); at += call->stride / sizeof(float)) {
        struct pattern pattern = {COLL_FLOAT32, COLL_SUM, rank->count, .seed = ++seed};
        struct pattern_span input = {rank->index, 0, operation->send_count};
        span_write(rank, &pattern, input, (float *)call->buffers.input + at);
        float *expected = (float *)rank->expected + at;
        for (int i = 0; i < bench_operation_span_count(operation); i++)
            expected = span_write(rank, &pattern, bench_operation_span(operation, i), expected);
    }
    GPU_CALL(rank, stream_synchronize, rank->stream);
}

static void words_combine(const struct race_rank *rank, coll_op op, void *into, const void *other,
                          size_t count)
{
    struct reduce_job job = {
        .inputs = (const void *[]){into, other},
        .outputs = (void *[]){into},
        .input_count = 2,
        .output_count = 1,
        .count = count,
        .dtype = COLL_UINT32,
        .op = op,
    };
    race_rank_require(rank, gpu_program_reduce(rank->program, &job, rank->stream), "compare");
}

/* Turns the expected words into the bits that differ, and folds those until few are left. */
bool data_is_right(const struct race_call *call)
{
    const struct race_rank *rank = call->rank;
    uint32_t *differences = rank->expected, left[HOST_WORDS], any = 0;
    size_t count = call->members * call->stride / sizeof *differences;
    words_combine(rank, COLL_BXOR, differences, call->buffers.output, count);
    for (; count > HOST_WORDS; count -= count / 2)
        words_combine(rank, COLL_BOR, differences, differences + count - count / 2, count / 2);
    race_rank_read(rank, left, differences, count * sizeof *left);
    for (size_t i = 0; i < count; i++)
        any |= left[i];
    return !any;
}
