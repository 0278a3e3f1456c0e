/* What a reduction must give for one placement of ranks: the contract's tree over the reference. */
#pragma once

#include "tests/support/rank.h"

struct reduction {
    coll_dtype dtype;
    coll_op op;
    size_t count;
    const void *inputs[MAX_COMM_SIZE];
    uint64_t factors[MAX_COMM_SIZE]; /* for COLL_PREMUL_SUM */
};

void expect_reduction(const struct test_rank *self, const struct reduction *reduction,
                      void *result);
