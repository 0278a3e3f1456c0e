#include "tests/kernels/trial.h"

#include <stdio.h>
#include <string.h>

#define GUARD_BYTES 64

struct arena {
    _Alignas(ARENA_ALIGNMENT) char bytes[ARENA_BYTES];
    size_t used;
    const void *inputs[REDUCE_MAX_OPERANDS];
    void *outputs[REDUCE_MAX_OPERANDS];
    struct reduce_job job;
};

static struct arena actual, expected;

static coll_dtype operand_dtype(const struct reduce_job *job, bool wide)
{
    return wide ? COLL_FLOAT32 : job->dtype;
}

/* Poisoned, between guards. */
static char *arena_take(struct arena *arena, size_t bytes, unsigned shift)
{
    size_t start = arena->used + ARENA_ALIGNMENT + shift % ARENA_ALIGNMENT;
    size_t end = round_up(start + bytes + GUARD_BYTES, ARENA_ALIGNMENT);
    assert_true(end <= ARENA_BYTES);
    memset(arena->bytes + arena->used, 0x5a, end - arena->used);
    arena->used = end;
    return arena->bytes + start;
}

static void arena_fill(struct arena *arena, const struct reduce_job *job, struct placement where)
{
    size_t input_bytes = job->count * dtype_size(operand_dtype(job, job->wide_inputs));
    size_t output_bytes = job->count * dtype_size(operand_dtype(job, job->wide_outputs));
    unsigned shift = where.first;
    char *last_input = NULL;
    arena->used = 0;
    for (uint32_t i = 0; i < job->input_count; i++, shift += where.step) {
        last_input = arena_take(arena, input_bytes, shift);
        arena->inputs[i] = memcpy(last_input, job->inputs[i], input_bytes);
    }
    for (uint32_t i = 0; i < job->output_count; i++, shift += where.step)
        arena->outputs[i] = arena_take(arena, output_bytes, shift);
    if (where.in_place && input_bytes == output_bytes)
        arena->outputs[job->output_count - 1] = last_input;

    arena->job = *job;
    arena->job.inputs = arena->inputs;
    arena->job.outputs = arena->outputs;
}

static void trial_describe(const struct reduce_job *job, struct placement where)
{
    print_error("dtype %d, op %d, %zu elements, %u inputs, %u outputs, divisor %u, shift %u + %u k"
                "%s%s%s%s%s%s\n",
                job->dtype, job->op, job->count, job->input_count, job->output_count, job->divisor,
                where.first, where.step, where.in_place ? ", in place" : "",
                job->factors ? ", factors" : "", job->wide_inputs ? ", wide inputs" : "",
                job->wide_outputs ? ", wide outputs" : "", job->saturate ? ", saturating" : "",
                job->streaming ? ", streaming" : "");
}

static unsigned long long element_bits(const void *data, size_t index, coll_dtype dtype)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * dtype_size(dtype), dtype_size(dtype));
    return bits;
}

const void *trial_run(const struct runner *runner, const struct reduce_job *job,
                      struct placement placement)
{
    skip_unless(runner->run);
    arena_fill(&actual, job, placement);
    arena_fill(&expected, job, placement);
    runner->run(&actual.job, actual.bytes, actual.used);
    reference_reduce(&expected.job);

    coll_dtype dtype = operand_dtype(job, job->wide_outputs);
    for (uint32_t i = 0; i < job->output_count; i++) {
        const void *got = actual.outputs[i];
        size_t at = reference_first_difference(got, expected.outputs[i], job->count, dtype);
        if (at < job->count) {
            trial_describe(job, placement);
            fail_msg("%s: element %zu of output %u is %#llx, not %#llx", runner->name, at, i,
                     element_bits(got, at, dtype), element_bits(expected.outputs[i], at, dtype));
        }
        /* NaN payloads may differ, and must not upset the comparison of the whole arena. */
        memcpy(expected.outputs[i], got, job->count * dtype_size(dtype));
    }
    if (memcmp(actual.bytes, expected.bytes, actual.used) != 0) {
        trial_describe(job, placement);
        fail_msg("%s wrote outside its outputs", runner->name);
    }
    return actual.outputs[0];
}
