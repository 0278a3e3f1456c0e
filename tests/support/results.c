#include "tests/support/results.h"

#include "tests/support/reference.h"

#include <math.h>
#include <string.h>

#define SAMPLE_COUNT 301

struct known_result {
    int size;
    coll_dtype dtype;
    coll_op op;
    double inputs[5];
    double result;
};

static const struct known_result known_results[] = {
    /* These are wrong if a node rounds its partial result, or lets it overflow. */
    {5, COLL_BFLOAT16, COLL_SUM, {256, 1, 1, 1, 1}, 260},
    {4, COLL_BFLOAT16, COLL_SUM, {256, 1, 1, 1}, 260},
    {4, COLL_BFLOAT16, COLL_AVG, {256, 1, 1, 1}, 65},
    {4, COLL_BFLOAT16, COLL_PREMUL_SUM, {256, 1, 1, 1}, 130}, /* by 0.5 */
    {4, COLL_FLOAT16, COLL_SUM, {60000, 60000, -60000, -59008}, 992},
    {4, COLL_FLOAT16, COLL_SUM, {60000, -60000, 60000, -59008}, 992},
    {4, COLL_FLOAT16, COLL_PROD, {1024, 1024, 0x1p-10, 0x1p-9}, 2},
    {4, COLL_FLOAT16, COLL_AVG, {0x1p-24, 0x1p-24, 0x1p-24, 0x1p-24}, 0x1p-24},
    {4, COLL_FLOAT8_E4M3, COLL_SUM, {448, 448, -448, -416}, 32},
    {4, COLL_FLOAT8_E5M2, COLL_SUM, {8, 1, 1, 1}, 12},

    {2, COLL_BFLOAT16, COLL_PREMUL_SUM, {1, 2}, 1.5}, /* by 0.5 */
    {2, COLL_FLOAT8_E4M3, COLL_SUM, {448, 18}, 448},
    {2, COLL_FLOAT8_E5M2, COLL_SUM, {57344, 4096}, 57344},
    {2, COLL_FLOAT8_E5M2, COLL_SUM, {INFINITY, 1}, INFINITY},
    {2, COLL_INT32, COLL_AVG, {3, 4}, 3},
    {2, COLL_INT8, COLL_AVG, {-3, -4}, -3},
    {2, COLL_INT8, COLL_SUM, {127, 1}, -128},
    {2, COLL_FLOAT32, COLL_SUM, {0x1p-149, 0x1p-149}, 0x1p-148},
    {2, COLL_FLOAT32, COLL_MIN, {0.0, -0.0}, -0.0},
    {2, COLL_FLOAT64, COLL_MAX, {-0.0, 0.0}, 0.0},
    {4, COLL_FLOAT16, COLL_AVG, {65504, 65504, 65504, 65504}, 65504},
    {4, COLL_FLOAT8_E4M3, COLL_AVG, {256, 256, 256, 256}, 256},
    {4, COLL_FLOAT32, COLL_MIN, {NAN, 1, 3, 4}, NAN},
    {4, COLL_FLOAT32, COLL_MIN, {1, NAN, 3, 4}, NAN},
    {4, COLL_FLOAT32, COLL_MIN, {1, 3, NAN, 4}, NAN},
    {4, COLL_FLOAT32, COLL_MIN, {1, 3, 4, NAN}, NAN},
    {4, COLL_BFLOAT16, COLL_MAX, {1, 3, NAN, 4}, NAN},
};

void values_allreduce(struct test_rank *self, const struct reduction_call *call, void *values,
                      size_t value_count)
{
    size_t size = coll_dtype_size(call->dtype);
    struct buffer buffer;
    buffer_allocate(&buffer, call->memory, self->client, call->count * size);
    buffer_begin_writing(&buffer);
    memset(buffer.image, 1, buffer.bytes);
    memcpy(buffer.image + call->position * size, values, value_count * size);
    buffer_end_writing(&buffer);
    coll_call options = {.size = sizeof options, .factor = call->factor};
    CHECK_OK(coll_allreduce(self->comm, buffer.base, buffer.base, call->count, call->dtype,
                            call->op, &options));
    buffer_read(&buffer);
    memcpy(values, buffer.image + call->position * size, value_count * size);
    buffer_release(&buffer);
}

static uint64_t element_of(double value, coll_dtype dtype)
{
    return dtype_is_float(dtype) ? reference_encode(value, dtype) : (uint64_t)(int64_t)value;
}

static void known_result_check(struct test_rank *self, const struct memory *memory,
                               const struct known_result *known, size_t count)
{
    check_case("%s of %zu %s in %s, which gives %g", coll_op_name(known->op), count,
               coll_dtype_name(known->dtype), memory->name, known->result);
    uint64_t half = element_of(0.5, known->dtype);
    uint64_t value = element_of(known->inputs[self->rank], known->dtype);
    uint64_t expected = element_of(known->result, known->dtype);
    struct reduction_call call = {memory, known->dtype, known->op, count / 2, count, NULL};
    call.factor = known->op == COLL_PREMUL_SUM ? &half : NULL;
    values_allreduce(self, &call, &value, 1);
    CHECK_THAT(reference_first_difference(&value, &expected, 1, known->dtype) == 1,
               "the result is %#llx, not %#llx", (unsigned long long)value,
               (unsigned long long)expected);
}

static void small_reduce_check(struct test_rank *self, const struct memory *memory)
{
    static const float before[2][8] = {{1, 2, 3, 4, -1, -1, -1, -1}, {4, 5, 6, 7, -1, -1, -1, -1}};
    static const float after[2][8] = {{1, 2, 3, 4, 5, 7, 9, 11}, {4, 5, 6, 7, -1, -1, -1, -1}};
    check_case("reduce of four floats to rank 0 in %s", memory->name);
    struct buffer buffer;
    buffer_allocate(&buffer, memory, self->client, sizeof before[0]);
    buffer_begin_writing(&buffer);
    memcpy(buffer.image, before[self->rank], buffer.bytes);
    buffer_end_writing(&buffer);
    CHECK_OK(coll_reduce(self->comm, buffer.base, buffer.base + 4 * sizeof(float), 4, COLL_FLOAT32,
                         COLL_SUM, 0, NULL));
    buffer_read(&buffer);
    CHECK(reference_first_difference(buffer.image, after[self->rank], 8, COLL_FLOAT32) == 8);
    buffer_release(&buffer);
}

static void empty_calls_check(struct test_rank *self, const struct memory *memory)
{
    for (enum operation operation = 0; operation < BARRIER; operation++) {
        struct recipe recipe = {operation, COLL_FLOAT32, .root = 1, .memory = {memory, memory}};
        trial_run(self, &recipe);
        check_case("%s of nothing, with NULL buffers", operations[operation].name);
        CHECK_OK(recipe_call(&recipe, self, NULL, NULL, (const coll_call *[]){NULL, NULL}));
    }
}

void results_check(struct test_rank *self, const struct memory *memory)
{
    static const size_t counts[] = {3, 70001};
    empty_calls_check(self, memory);
    if (self->size == 2)
        small_reduce_check(self, memory);
    for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
        struct recipe recipe = {SHIFT, COLL_INT16, .count = counts[i], .memory = {memory, memory}};
        trial_run(self, &recipe); /* to oneself */
        recipe.operation = ALLTOALLV;
        for (recipe.silent = 1; recipe.silent < 256; recipe.silent = recipe.silent * 5 + 5)
            trial_run(self, &recipe);

        for (size_t row = 0; row < ARRAY_SIZE(known_results); row++) {
            const struct known_result *known = &known_results[row];
            if (known->size == self->size)
                known_result_check(self, memory, known, counts[i]);
        }
    }
}

static void same_bits_check(struct test_rank *ranks[2], const struct memory *const *memories,
                            struct reduction_call call, size_t most_bytes)
{
    uint64_t inputs[SAMPLE_COUNT];
    uint64_t alone[SAMPLE_COUNT];
    uint64_t joined[SAMPLE_COUNT];
    size_t bytes = SAMPLE_COUNT * coll_dtype_size(call.dtype);
    reference_fill(inputs, SAMPLE_COUNT, call.dtype, random_next(&ranks[0]->own));
    memcpy(alone, inputs, bytes);
    values_allreduce(ranks[0], &call, alone, SAMPLE_COUNT);

    const struct memory *const *memory = memories;
    for (size_t more = most_bytes; more; more /= 6) {
        call.count = SAMPLE_COUNT + more / coll_dtype_size(call.dtype);
        call.position = random_below(&ranks[0]->common, call.count - SAMPLE_COUNT + 1);
        call.memory = *memory;
        memory = memory[1] ? memory + 1 : memories;
        for (int i = 0; i < 2; i++) {
            check_case("%s of %s, at %zu of %zu in %s, on communicator %d", coll_op_name(call.op),
                       coll_dtype_name(call.dtype), call.position, call.count, call.memory->name,
                       i);
            memcpy(joined, inputs, bytes);
            values_allreduce(ranks[i], &call, joined, SAMPLE_COUNT);
            CHECK(memcmp(joined, alone, bytes) == 0);
        }
    }
}

void results_check_same_bits(struct test_rank *self, struct test_rank *other,
                             const struct memory *const *memories, size_t most_bytes)
{
    static const struct reduction_call calls[] = {
        {&memory_heap, COLL_FLOAT32, COLL_SUM, .count = SAMPLE_COUNT},
        {&memory_heap, COLL_BFLOAT16, COLL_SUM, .count = SAMPLE_COUNT},
        {&memory_heap, COLL_FLOAT16, COLL_AVG, .count = SAMPLE_COUNT},
    };
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
        same_bits_check((struct test_rank *[]){self, other}, memories, calls[i], most_bytes);
}
