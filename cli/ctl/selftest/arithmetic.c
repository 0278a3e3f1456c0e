#include "cli/ctl/selftest/arithmetic.h"

#include "kernels/cpu/cpu.h"
#include "proto/collective/collective.h"

#include <stdio.h>
#include <string.h>

#define MAX_INPUTS 9
#define OUTPUTS 2
#define POISON 0xee

/* Between them these reach every kernel, with whole packs and ragged ends. */
static const struct operand_layout {
    uint32_t inputs;
    size_t count;
    unsigned skew; /* operand k starts k times this many bytes past an aligned address */
    bool wide_inputs, wide_outputs;
} layouts[] = {
    {2, 9001, 0, false, false}, {5, 2053, 0, false, false}, {MAX_INPUTS, 1021, 3, false, false},
    {1, 1021, 1, false, false}, {3, 1021, 0, true, false},  {3, 1021, 4, false, true},
};

struct arithmetic_case {
    struct reduce_job job;
    const void *inputs[MAX_INPUTS];
    void *outputs[OUTPUTS];
    uint64_t factors[MAX_INPUTS];
    size_t bytes; /* of the arena */
};

static coll_dtype operand_dtype(coll_dtype dtype, bool wide)
{
    return wide ? COLL_FLOAT32 : dtype;
}

/* Even elements get any bits. Odd ones are near those of the other inputs, so that sums round. */
static void input_fill(char *input, size_t count, size_t size, uint64_t seed, uint32_t index)
{
    uint64_t sign = (uint64_t)1 << (8 * size - 1);
    uint64_t near = sign | (((uint64_t)1 << (6 * size - 1)) - 1);
    for (size_t i = 0; i < count; i++) {
        uint64_t common = hash_mix(seed, i);
        uint64_t bits = common ^ (hash_mix(common, index) & (i % 2 ? near : UINT64_MAX));
        memcpy(input + i * size, &bits, size);
    }
}

static void case_place(struct arithmetic_case *test, char *arena,
                       const struct operand_layout *layout, coll_dtype dtype, coll_op op)
{
    test->job = (struct reduce_job){
        .inputs = test->inputs,
        .outputs = test->outputs,
        .input_count = layout->inputs,
        .output_count = OUTPUTS,
        .count = layout->count,
        .dtype = dtype,
        .op = op == COLL_AVG || op == COLL_PREMUL_SUM ? COLL_SUM : op,
        .factors = op == COLL_PREMUL_SUM ? test->factors : NULL,
        .divisor = op == COLL_AVG ? layout->inputs : 0,
        .wide_inputs = layout->wide_inputs,
        .wide_outputs = layout->wide_outputs,
    };
    size_t size =
        max_u64(dtype_size(dtype), layout->wide_inputs || layout->wide_outputs ? sizeof(float) : 0);
    size_t spacing = round_up(layout->count * size + 1, 256) + layout->skew;
    test->bytes = (layout->inputs + OUTPUTS) * spacing;
    for (uint32_t i = 0; i < layout->inputs; i++) {
        test->inputs[i] = arena + i * spacing;
        /* In every floating-point type this is a modest number. */
        test->factors[i] = (0x3f5a5a5a5a5a5a5aU >> (64 - 8 * dtype_size(dtype))) + i;
    }
    for (uint32_t i = 0; i < OUTPUTS; i++)
        test->outputs[i] = arena + (layout->inputs + i) * spacing;
}

static void case_fill(const struct arithmetic_case *test, char *arena)
{
    const struct reduce_job *job = &test->job;
    size_t size = dtype_size(operand_dtype(job->dtype, job->wide_inputs));
    uint64_t seed = hash_mix(hash_mix(job->dtype, job->op), test->bytes);
    memset(arena, POISON, test->bytes);
    for (uint32_t i = 0; i < job->input_count; i++)
        input_fill((char *)job->inputs[i], job->count, size, seed, i);
}

static bool is_nan(uint64_t bits, coll_dtype dtype)
{
    static const uint64_t greatest_numbers[DTYPE_COUNT] = {
        [COLL_FLOAT16] = 0x7c00,     [COLL_BFLOAT16] = 0x7f80,
        [COLL_FLOAT32] = 0x7f800000, [COLL_FLOAT64] = 0x7ff0000000000000,
        [COLL_FLOAT8_E4M3] = 0x7e,   [COLL_FLOAT8_E5M2] = 0x7c,
    };
    uint64_t magnitude = bits & (UINT64_MAX >> (65 - 8 * dtype_size(dtype)));
    return dtype_is_float(dtype) && magnitude > greatest_numbers[dtype];
}

/* NaN payloads may differ, so one that does is overwritten with the expected one. */
static coll_status output_compare(const struct reduce_job *job, char *got, const char *expected,
                                  const char *title, struct error *err)
{
    coll_dtype dtype = operand_dtype(job->dtype, job->wide_outputs);
    size_t size = dtype_size(dtype);
    for (size_t i = 0; i < job->count; i++) {
        uint64_t theirs = 0;
        uint64_t ours = 0;
        memcpy(&theirs, got + i * size, size);
        memcpy(&ours, expected + i * size, size);
        if (theirs != ours && !(is_nan(theirs, dtype) && is_nan(ours, dtype)))
            return error_set(err, COLL_ERR_DEVICE, "%s: element %zu is 0x%jx, not 0x%jx", title, i,
                             (uintmax_t)theirs, (uintmax_t)ours);
        memcpy(got + i * size, &ours, size);
    }
    return COLL_OK;
}

struct arithmetic_check {
    selftest_runner *run;
    void *context;
    char *arena, *expected;
};

static const struct cpu_variant *portable_variant(void)
{
    unsigned last = 0;
    while (cpu_variant_at(last + 1))
        last++;
    return cpu_variant_at(last);
}

static coll_status case_run(const struct arithmetic_check *check,
                            const struct operand_layout *layout, coll_dtype dtype, coll_op op,
                            struct error *err)
{
    struct arithmetic_case test;
    case_place(&test, check->expected, layout, dtype, op);
    case_fill(&test, check->expected);
    memcpy(check->arena, check->expected, test.bytes);
    cpu_variant_reduce(portable_variant(), &test.job);
    case_place(&test, check->arena, layout, dtype, op);
    coll_status status = check->run(check->context, &test.job, check->arena, test.bytes, err);
    if (status || memcmp(check->arena, check->expected, test.bytes) == 0)
        return status;

    char title[96];
    snprintf(title, sizeof title, "%s %s of %u inputs", dtype_name(dtype), op_name(op),
             layout->inputs);
    for (unsigned i = 0; !status && i < OUTPUTS; i++) {
        char *output = test.outputs[i];
        status = output_compare(&test.job, output, check->expected + (output - check->arena), title,
                                err);
    }
    if (!status && memcmp(check->arena, check->expected, test.bytes) != 0)
        return error_set(err, COLL_ERR_DEVICE, "%s wrote outside its outputs", title);
    return status;
}

static bool case_exists(const struct operand_layout *layout, coll_dtype dtype, coll_op op)
{
    if (dtype_is_float(dtype) && (op == COLL_BAND || op == COLL_BOR || op == COLL_BXOR))
        return false;
    return dtype_is_narrow(dtype) || !(layout->wide_inputs || layout->wide_outputs);
}

coll_status selftest_arithmetic(selftest_runner *run, void *context, struct error *err)
{
    CLEANUP(free_pointer) char *memory = aligned_alloc(64 * KIB, 2 * SELFTEST_ARENA_BYTES);
    if (!memory)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    struct arithmetic_check check = {run, context, memory, memory + SELFTEST_ARENA_BYTES};
    coll_status status = COLL_OK;
    for (const struct operand_layout *layout = layouts; layout < layouts + ARRAY_SIZE(layouts);
         layout++)
        for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
            for (coll_op op = 0; !status && op < OP_COUNT; op++)
                if (case_exists(layout, dtype, op))
                    status = case_run(&check, layout, dtype, op, err);
    return status;
}
