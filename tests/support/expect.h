/* What a reduction must give for one placement of ranks: the contract's tree over the reference. */
#pragma once

#include "tests/support/team.h"

struct reduction {
    coll_dtype dtype;
    coll_op op;
    size_t count;
    const void *inputs[MAX_TEAM];
    uint64_t factors[MAX_TEAM]; /* for COLL_PREMUL_SUM */
};

void expect_reduction(const struct team *team, const struct reduction *reduction, void *result);
