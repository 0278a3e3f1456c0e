/* The simulator's verdicts as CMocka assertions. */
#pragma once

#include "tests/plan/simulator.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

void expect_outcome(const struct scenario *scenario, const struct outcome *outcome,
                    enum verdict verdict);

/* A series of scenarios that must all be correct. Zero it to start. */
struct sweep {
    uint64_t runs;
    uint64_t tallies[TALLY_COUNT];
};

/* A seed that the sweep has not used. */
uint64_t sweep_seed(const struct sweep *sweep);
void sweep_prove(struct sweep *sweep, const struct scenario *scenario);

/* Fails unless the sweep checked outputs and exercised each tally whose bit is set. */
void sweep_finish(const struct sweep *sweep, unsigned tally_bits);
