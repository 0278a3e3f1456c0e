/*
 * Runs every actor's plan through the real executor, over addresses that have no memory behind
 * them. A back end records what each range of bytes stands for (term.h) and who touched it in
 * which order (order.h), and compares the outputs with the arithmetic contract (contract.c).
 *
 * Work completes in a seeded random order, but the verdict does not rest on that: accesses that
 * nothing orders are a race even if this schedule was kind, and without races all schedules give
 * the same result.
 */
#pragma once

#include "tests/plan/scenario.h"

enum verdict {
    VERDICT_CORRECT,
    VERDICT_MALFORMED,     /* a plan breaks a rule of its format */
    VERDICT_CONTRIBUTIONS, /* an output lacks one, has one twice, or has a foreign one */
    VERDICT_ORDER,         /* the right ones, combined in another order */
    VERDICT_ARITHMETIC,    /* a factor, a divisor or a rounding differs from the contract */
    VERDICT_MISPLACED,     /* elements ended up at, or were combined with, other positions */
    VERDICT_WIDTH,         /* elements were read with another width than they were written */
    VERDICT_UNWRITTEN,     /* memory was read, or an output left, unwritten */
    VERDICT_BOUNDS,
    VERDICT_FORBIDDEN_WRITE, /* to an input, or between an output's blocks */
    VERDICT_RACE,
    VERDICT_OUTLIVED,    /* a buffer may be touched after its owner has finished */
    VERDICT_UNREACHABLE, /* a CPU, a GPU or the network was given memory that it cannot use */
    VERDICT_KERNEL,      /* too many operands, or on a GPU where it would wait for a time slice */
    VERDICT_UNMATCHED,   /* a send and its receive differ in size, or one is missing */
    VERDICT_LABEL,       /* two transfers have the same one */
    VERDICT_DEADLOCK,
    VERDICT_EARLY,    /* a rank may finish before another has started */
    VERDICT_MISMATCH, /* nodes make different calls, and a transfer of round 0 shows it */
    VERDICT_EXECUTOR, /* it did not keep the order that plan.h promises */
    VERDICT_COUNT
};

/* What a run exercised, so that a sweep can show that it was not idle. */
enum tally {
    TALLY_BLOCKS, /* output blocks found correct */
    TALLY_TRANSFERS,
    TALLY_KERNELS,
    TALLY_PEER_COPIES,
    TALLY_RING_LAPS,     /* writes over a ring's earlier contents */
    TALLY_PIPELINE_LAPS, /* steps of a round that reuses an earlier one's scratch */
    TALLY_WAVES,         /* steps of a wave after the first */
    TALLY_MUTATIONS,
    TALLY_COUNT
};

struct outcome {
    enum verdict verdict;
    char text[ERROR_TEXT_SIZE];
    uint64_t tallies[TALLY_COUNT];
};

void simulate(const struct scenario *scenario, struct outcome *outcome);

/* Checks only the format and labels of one node's plans, for calls that are too large to run. */
void inspect_node(const struct scenario *scenario, uint32_t node, struct outcome *outcome);

const char *verdict_name(enum verdict verdict);
