/*
 * Every input block repeats its own random pattern, so the slow reference runs once per pattern
 * whatever the count. The period is prime: data that is misplaced by any number of chunks shows.
 */
#include "tests/support/contents.h"

#include "tests/support/expect.h"
#include "tests/support/reference.h"

#include <string.h>

#define PERIOD 1021
#define UNWRITTEN 0xa5

typedef uint64_t pattern[PERIOD];

/* A block, in its buffer. */
struct segment {
    size_t start, count;
    enum role role;
    int block;
};

static void pattern_of_input(const struct trial *trial, int sender, int block, size_t count,
                             pattern values)
{
    uint64_t seed = hash_mix(trial->data_seed, (uint64_t)sender * MAX_COMM_SIZE + (uint64_t)block);
    reference_fill(values, count, trial->recipe.dtype, seed);
}

static uint64_t factor_of(const struct trial *trial, int rank)
{
    uint64_t factor = 0;
    reference_fill(&factor, 1, trial->recipe.dtype, hash_mix(~trial->factor_seed, (uint64_t)rank));
    return factor;
}

static void pattern_of_output(const struct trial *trial, int block, size_t count, pattern values)
{
    const struct recipe *recipe = &trial->recipe;
    const struct test_rank *self = trial->self;
    int source = operations[recipe->operation].per_rank[SEND] ? self->rank : 0;
    if (!operations[recipe->operation].reduces) {
        pattern_of_input(trial, recipe_sender(recipe, self, block), source, count, values);
        return;
    }
    pattern inputs[MAX_COMM_SIZE];
    struct reduction reduction = {.dtype = recipe->dtype, .op = recipe->op, .count = count};
    for (int rank = 0; rank < self->size; rank++) {
        pattern_of_input(trial, rank, source, count, inputs[rank]);
        reduction.inputs[rank] = inputs[rank];
        reduction.factors[rank] = factor_of(trial, rank);
    }
    expect_reduction(self, &reduction, values);
}

static void segment_pattern(const struct trial *trial, const struct segment *segment,
                            pattern values)
{
    size_t count = min_u64(segment->count, PERIOD);
    if (segment->role == SEND)
        pattern_of_input(trial, trial->self->rank, segment->block, count, values);
    else
        pattern_of_output(trial, segment->block, count, values);
}

static int segment_compare(const void *a, const void *b)
{
    size_t left = ((const struct segment *)a)->start;
    size_t right = ((const struct segment *)b)->start;
    return (left > right) - (left < right);
}

/* In place, the call leaves a block that it would only copy to itself. */
static bool trial_keeps_input(const struct trial *trial, int block)
{
    return !operations[trial->recipe.operation].reduces &&
           (trial->recipe.operation != ALLTOALL || block == trial->self->rank);
}

/* Lists the buffer's blocks by address. In place, an output takes its input's entry. */
static size_t segments_list(const struct trial *trial, const struct buffer *buffer,
                            bool with_outputs, struct segment segments[2 * MAX_COMM_SIZE])
{
    size_t size = coll_dtype_size(trial->recipe.dtype);
    size_t count = 0;
    for (enum role role = SEND; role <= (with_outputs ? RECV : SEND); role++) {
        const struct blocks *blocks = &trial->blocks[role];
        for (int block = 0; trial->homes[role] == buffer && block < blocks->count; block++) {
            if (!blocks->counts[block])
                continue;
            size_t start = trial->starts[role] + blocks->offsets[block] * size;
            size_t entry = 0;
            while (entry < count && segments[entry].start != start)
                entry++;
            if (entry == count || !trial_keeps_input(trial, block))
                segments[entry] = (struct segment){start, blocks->counts[block], role, block};
            count += entry == count;
        }
    }
    qsort(segments, count, sizeof *segments, segment_compare);
    return count;
}

static void buffer_write(const struct trial *trial, struct buffer *buffer)
{
    size_t size = coll_dtype_size(trial->recipe.dtype);
    struct segment segments[2 * MAX_COMM_SIZE];
    size_t count = segments_list(trial, buffer, false, segments);
    buffer_begin_writing(buffer);
    memset(buffer->image, UNWRITTEN, buffer->bytes);
    for (const struct segment *segment = segments; segment < segments + count; segment++) {
        pattern values;
        segment_pattern(trial, segment, values);
        for (size_t done = 0; done < segment->count; done += PERIOD)
            memcpy(buffer->image + segment->start + done * size, values,
                   min_u64(segment->count - done, PERIOD) * size);
    }
    buffer_end_writing(buffer);
}

void contents_write(struct trial *trial)
{
    for (enum role role = SEND; role < ROLE_COUNT; role++)
        if (trial->buffers[role].memory)
            buffer_write(trial, &trial->buffers[role]);
    if (trial->factor.memory) {
        uint64_t factor = factor_of(trial, trial->self->rank);
        buffer_begin_writing(&trial->factor);
        memcpy(trial->factor.image, &factor, trial->factor.bytes);
        buffer_end_writing(&trial->factor);
    }
}

static unsigned long long element_bits(const void *elements, size_t index, size_t size)
{
    unsigned long long bits = 0;
    memcpy(&bits, (const uint8_t *)elements + index * size, size);
    return bits;
}

static void segment_check(const struct trial *trial, const struct buffer *buffer,
                          const struct segment *segment)
{
    coll_dtype dtype = trial->recipe.dtype;
    size_t size = coll_dtype_size(dtype);
    pattern expected;
    segment_pattern(trial, segment, expected);
    for (size_t done = 0; done < segment->count; done += PERIOD) {
        const uint8_t *found = buffer->image + segment->start + done * size;
        size_t count = min_u64(segment->count - done, PERIOD);
        size_t index = reference_first_difference(found, expected, count, dtype);
        CHECK_THAT(index == count, "%s block %d, element %zu of %zu, is %#llx, not %#llx",
                   segment->role == SEND ? "send" : "recv", segment->block, done + index,
                   segment->count, element_bits(found, index, size),
                   element_bits(expected, index, size));
    }
}

static void unwritten_check(const struct trial *trial, enum role role, size_t from, size_t to)
{
    const uint8_t *image = trial->buffers[role].image;
    for (size_t at = from; at < to; at++)
        CHECK_THAT(image[at] == UNWRITTEN, "byte %td from %s, outside the result, became %#x",
                   (ptrdiff_t)(at - trial->starts[role]), role == SEND ? "send" : "recv",
                   image[at]);
}

static bool segment_is_poisoned(const struct trial *trial, const struct buffer *buffer,
                                const struct segment *segment)
{
    size_t bytes = segment->count * coll_dtype_size(trial->recipe.dtype);
    const uint8_t *image = buffer->image + segment->start;
    return image[0] == UINT8_MAX && !memcmp(image, image + 1, bytes - 1);
}

bool contents_look_poisoned(struct trial *trial)
{
    struct segment segments[2 * MAX_COMM_SIZE];
    size_t count = segments_list(trial, trial->homes[RECV], true, segments);
    buffer_read(trial->homes[RECV]);
    for (const struct segment *segment = segments; segment < segments + count; segment++)
        if (segment->role == RECV)
            return segment_is_poisoned(trial, trial->homes[RECV], segment);
    return false;
}

void contents_check(struct trial *trial, enum contents expected)
{
    for (enum role role = SEND; role < ROLE_COUNT; role++) {
        struct buffer *buffer = &trial->buffers[role];
        if (!buffer->memory)
            continue;
        struct segment segments[2 * MAX_COMM_SIZE];
        size_t count = segments_list(trial, buffer, expected != CONTENTS_UNTOUCHED, segments);
        size_t end = 0;
        buffer_read(buffer);
        for (const struct segment *segment = segments; segment < segments + count; segment++) {
            unwritten_check(trial, role, end, segment->start);
            if (expected == CONTENTS_POISONED && segment->role == RECV)
                CHECK_THAT(segment_is_poisoned(trial, buffer, segment),
                           "recv block %d is not poisoned", segment->block);
            else
                segment_check(trial, buffer, segment);
            end = segment->start + segment->count * coll_dtype_size(trial->recipe.dtype);
        }
        unwritten_check(trial, role, end, buffer->bytes);
    }
}
