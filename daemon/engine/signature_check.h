/*
 * Whether all ranks made the same call. Each node compares its own ranks, and the nodes then
 * allreduce a summary, by an algorithm that depends on nothing that the ranks passed.
 */
#pragma once

#include "daemon/engine/internal.h"

struct claim {
    struct signature signature;
    uint32_t rank; /* in the team */
    uint32_t present;
};

struct agreement {
    struct claim first, other; /* `other` is the first that differs */
    uint64_t longest;          /* elements in a block */
    uint64_t balance;          /* zero if all private counts sent are those expected */
};

/* Compares the calls that the track's chairs have admitted. Fails the team if they differ. */
bool agreement_begin(struct agreement *agreement, const struct track *track);

void agreement_merge(struct agreement *merged, const struct agreement *left,
                     const struct agreement *right);

/* Fails the team if the nodes' signatures differ. */
bool agreement_conclude(const struct agreement *agreement, const struct track *track);

/* The elements that a chair's call sends to, or expects from, another rank of the track. */
uint64_t chair_count_with(const struct track *track, uint32_t chair, enum side side,
                          uint32_t other);

/* Fails the team unless the chair expects as many elements as the sender gives. */
bool chair_expects(const struct track *track, uint32_t chair, uint32_t sender, uint64_t count);
