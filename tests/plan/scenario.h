/* One call of a collective, as the simulator is asked to run it. */
#pragma once

#include "plan/direct.h"
#include "plan/node/node.h"
#include "tests/plan/mutation.h"

enum subject { SUBJECT_NODE, SUBJECT_DIRECT };

enum layout {
    LAYOUT_ONE_NODE,
    LAYOUT_ONE_EACH,
    LAYOUT_BLOCKS,      /* per_node ranks in a row */
    LAYOUT_UNEVEN,      /* runs of random lengths */
    LAYOUT_INTERLEAVED, /* round robin */
    LAYOUT_SHUFFLED,
    LAYOUT_ONE_CROWD, /* per_node ranks on the first node, and one on each other */
    LAYOUT_COUNT
};

enum devices {
    DEVICES_HOST,
    DEVICES_ONE_GPU,
    DEVICES_GPU_EACH,
    DEVICES_BY_SIDE, /* a node's inputs lie in one random place, and its outputs in another */
    DEVICES_MIXED,   /* each buffer lies anywhere */
    DEVICES_COUNT
};

/* Who runs the nodes' plans: an enum node_actor, or this. A single node has only its daemon. */
#define ACTORS_MIXED (NODE_GPU_RANK + 1)

enum share { SHARE_NONE, SHARE_ALL, SHARE_SOME, SHARE_COUNT };

struct scenario {
    enum subject subject;
    enum collective collective;
    unsigned algorithm; /* an enum node_algorithm or direct_algorithm */
    enum direct_access access;
    unsigned actors;
    uint32_t shards;     /* at most; 0 for one */
    uint32_t wave_nodes; /* 0 for all */
    uint32_t depth;      /* 0 lets each node draw its own */
    uint32_t size, root;
    enum layout layout;
    uint32_t per_node;
    enum devices devices;
    enum share in_place; /* of the ranks, where the collective has such a form */
    enum share staged;   /* of the buffers, for SUBJECT_NODE and ACCESS_STAGED */

    coll_dtype dtype;
    coll_op op;
    bool narrow_partials;
    uint64_t count; /* elements in a block; the most, if they vary */
    uint64_t chunk; /* elements, a power of two */
    uint64_t seed;  /* decides the schedule and all that the fields above leave open */

    const struct mutation *mutation; /* or NULL */
    const struct scenario *dissent;  /* or NULL: a different call, on the same nodes */
    uint64_t dissenters;             /* a bit for each node that makes that call instead */
};

/* A number below limit that depends only on the seed, the topic and the index. */
uint64_t scenario_pick(const struct scenario *scenario, const char *topic, uint64_t index,
                       uint64_t limit);

/* Sets the root, the arithmetic and the counts from the seed. */
void scenario_draw_call(struct scenario *scenario);

/* Aborts if the layout gives a node too many ranks. */
void scenario_place(const struct scenario *scenario, struct placement *placement);
enum node_actor scenario_actor(const struct scenario *scenario, const struct placement *placement,
                               uint32_t node);
uint32_t scenario_depth(const struct scenario *scenario, uint32_t node);

/* The scenario's method, within the limits that node.h sets for its collective and placement. */
struct node_method scenario_method(const struct scenario *scenario,
                                   const struct placement *placement);

/* Takes the method that node_choose() gives. */
void scenario_choose(struct scenario *scenario, const struct placement *placement,
                     const struct tuning *tuning);

bool scenario_in_place(const struct scenario *scenario, const struct placement *placement,
                       uint32_t rank);
bool scenario_stages(const struct scenario *scenario, const struct placement *placement,
                     uint32_t rank, enum side side);
int16_t scenario_device(const struct scenario *scenario, const struct placement *placement,
                        uint32_t rank, enum side side);

/* A bit for each GPU of the second vendor: none or some. */
uint64_t scenario_hip_gpus(const struct scenario *scenario);

bool scenario_lacks_peer_access(const struct scenario *scenario, uint32_t node);

/* How many elements the sender gives the receiver. */
uint64_t scenario_count(const struct scenario *scenario, uint32_t sender, uint32_t receiver);

void scenario_describe(const struct scenario *scenario, char *text, size_t size);
