/*
 * What a collective costs on the network. The daemon's planner and executor run one round
 * for every node, over a backend that only counts; all rounds of a call are alike.
 */
#pragma once

#include "plan/executor/executor.h"
#include "plan/node/node.h"

struct cost_case {
    enum collective collective;
    uint32_t nodes, ranks_per_node;
    uint64_t block_bytes;                /* a power of two, from 4 */
    const struct arithmetic *arithmetic; /* or NULL, for a sum of float32 */
};

struct cost {
    enum node_algorithm algorithm;
    uint64_t rounds;
    uint32_t steps; /* the longest chain of transfers in a round, each waiting for the last */

    /* The most of any node, in the whole call. */
    uint32_t links;
    uint64_t messages; /* sent or received, whichever are more */
    uint64_t sent_bytes, received_bytes;

    uint64_t total_bytes; /* that all nodes send */
};

/* Aborts if memory runs out, or the plans do not fit together. */
struct cost cost_measure(const struct cost_case *call);
