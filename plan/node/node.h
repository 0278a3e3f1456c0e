/*
 * The planner for the daemon lane. One plan covers all of a node's ranks, and its sends and
 * receives name nodes, not ranks.
 */
#pragma once

#include "plan/placement.h"
#include "plan/plan.h"
#include "plan/tuning.h"

enum node_algorithm {
    NODE_LOGARITHMIC, /* the fewest steps: recursive doubling and halving, trees, Bruck's */
    NODE_BANDWIDTH,   /* the fewest bytes: a part per node, direct transfers */
};

struct node_shape {
    const struct placement *placement;
    uint32_t self; /* the node */
    uint32_t root;
    enum collective collective;
    enum node_algorithm algorithm;
    /* See arithmetic_widens_partials() and arithmetic_scales_inputs(). */
    bool wide_partials, scaled_inputs;
    const int16_t *devices[SIDE_COUNT]; /* [member]: where each buffer lies */
    /* A bit for each GPU that the network can reach. It must not change other nodes' plans. */
    uint64_t reached_gpus;
    uint64_t hip_gpus;   /* a bit for each; one vendor's driver cannot copy to the other's GPU */
    bool no_peer_access; /* nor may any GPU copy to another */
};

/*
 * Members' buffers appear as BUFFER_SHOWN_INPUT and BUFFER_SHOWN_OUTPUT. A round starts by waiting
 * for COUNTER_FILLED and ends by signalling COUNTER_DONE; both stand for all members that stage.
 */
bool plan_node(struct plan *plan, const struct node_shape *shape);

/* An allreduce of one value per node, from member 0's shown input to its shown output. */
bool plan_signature_check(struct plan *plan, uint32_t node_count, uint32_t self);

/* Every node must make the same choice, so it depends only on what they agree on. */
enum node_algorithm node_choose(const struct tuning *tuning, enum collective collective,
                                const struct placement *placement, uint64_t block_bytes);
