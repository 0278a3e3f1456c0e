/*
 * What a collective costs, by counting. The real planner and executor run one chunk of it for GPU
 * ranks that have a NIC each, over a back end that only counts; all chunks of a call are alike.
 * Nodes hold consecutive ranks, the root is rank 0, and the tuning is the default.
 *
 * These functions abort if memory runs out, or if the plans do not fit together.
 */
#pragma once

#include "plan/executor/executor.h"
#include "plan/node/node.h"

/* How many rounds of a call a GPU rank has room for. */
#define GPU_ROUNDS_IN_FLIGHT 32
/* And the daemon, or a host rank on a node of more than two. */
#define HOST_ROUNDS_IN_FLIGHT 4

struct cost_case {
    enum collective collective;
    uint32_t nodes, ranks_per_node;      /* from 2, and from 1 */
    uint64_t block_bytes;                /* a power of two, from 4 */
    const struct arithmetic *arithmetic; /* or NULL, for a sum of float32 */
};

/* Of the whole call. Of many nodes only a sample is counted, with one of each role. */
struct cost {
    uint64_t rounds;
    uint32_t links; /* the most nodes that one deals with */

    /* The most of any rank, and so of any NIC or GPU. */
    uint64_t messages; /* sent and received, the empty ones too */
    uint64_t sent_bytes, received_bytes;
    uint64_t link_bytes;  /* to one other GPU */
    uint64_t port_bytes;  /* to all other GPUs, or from them */
    uint64_t moved_bytes; /* half of what its copies and reductions read and write */
    uint64_t moves, meetings;

    /* Of the transfers that have data: the mean size, and that of the one in which a byte travels.
     */
    uint64_t mean_transfer, weighted_transfer;
};

struct cost cost_measure(const struct cost_case *call);

/* The longest chain of transfers, each waiting for the last: in the first round, or in a later. */
uint32_t cost_hops(const struct cost_case *call, bool first_round);

/*
 * The most scratch or inbox that a node has for the call, with all rounds in flight that the actor
 * allows. For a daemon, each rank's buffers lie on a GPU of its own.
 */
uint64_t cost_node_bytes(const struct cost_case *call, enum node_actor actor,
                         enum plan_buffer buffer);
