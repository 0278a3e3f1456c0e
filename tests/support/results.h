/* Inputs that other collective libraries have got wrong, with results that are written out. */
#pragma once

#include "tests/support/trial.h"

/* Runs the cases that suit the team, which has 2, 4 or 5 ranks, on this kind of memory. */
void results_check(struct test_rank *self, const struct memory *memory);

/*
 * An allreduce of this rank's values, whose result replaces them. It goes through a buffer of the
 * given kind, at the given number of elements into a call of count.
 */
struct reduction_call {
    const struct memory *memory;
    coll_dtype dtype;
    coll_op op;
    size_t position, count;
    const void *factor;
};

void values_allreduce(struct test_rank *self, const struct reduction_call *call, void *values,
                      size_t value_count);

/* Elements reduce to the same bits alone and anywhere in a call of any size, on both communicators.
 */
void results_check_same_bits(struct test_rank *self, struct test_rank *other,
                             const struct memory *const *memories, size_t most_bytes);
