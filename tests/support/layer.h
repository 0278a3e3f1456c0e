/*
 * A mixture-of-experts layer in a test. All data follows from a seed, so each rank can work out
 * every rank's, and checks its results bit for bit against what docs/experts.md says.
 */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/rank.h"

enum routing {
    ROUTING_EVEN,    /* with repeated ids and -1 */
    ROUTING_SKEWED,  /* most experts are empty */
    ROUTING_ONE,     /* every id of every token is the last expert's */
    ROUTING_NOWHERE, /* all are -1 */
    ROUTINGS
};

enum layer_buffer {
    LAYER_IDS,
    LAYER_WEIGHTS,
    LAYER_TOKENS,
    LAYER_SCALES,
    LAYER_OUTPUTS, /* of the experts */
    LAYER_ROWS,
    LAYER_ROW_SCALES,
    LAYER_COUNTS,
    LAYER_ORIGINS,
    LAYER_SUMS,
    LAYER_HANDLE,
    LAYER_BUFFERS
};

/* One dispatch and its combine. The caller sets the first part. */
struct layer {
    struct test_rank *self;
    const struct memory *memory;
    coll_experts_options options;
    coll_experts *experts; /* NULL, or that of another layer with the same options */
    coll_dtype dtype;      /* of the dispatch; if it is a float8, the combine has bfloat16 */
    size_t scale_count;
    bool misaligned, wide_ids, unweighted;
    bool full; /* every rank has max_tokens, as a graph needs; otherwise rank 1 has none */

    enum routing routing;
    uint64_t seed;
    coll_dispatch_args dispatch;
    coll_combine_args combine;
    struct buffer *buffers;
    bool owns_experts;
};

void layer_open(struct layer *layer);
void layer_close(struct layer *layer);

/* Writes new inputs for both calls, and marks their results as unwritten. */
void layer_load(struct layer *layer, enum routing routing, uint64_t seed);
void layer_set_id(struct layer *layer, size_t index, int64_t id);

void layer_check_dispatch(struct layer *layer);
void layer_check_combine(struct layer *layer);
void layer_check_poisoned(struct layer *layer, enum layer_buffer which);

/* What runs the same on any memory. `finish` waits for the calls, and gives their status. */
struct layer_mode {
    const struct memory *memory;
    coll_call call, other_call;
    coll_status (*finish)(struct test_rank *self);
};

/* Loads, dispatches, combines and checks. */
void layer_run(struct layer *layer, const struct layer_mode *mode, enum routing routing);

void layers_check_results(struct test_rank *self, const struct layer_mode *mode);
void layers_check_overlap(struct test_rank *self, const struct layer_mode *mode);
/* Rank 0 is on another node than the last. */
void layers_check_traffic(struct test_rank *self, const struct layer_mode *mode);
/* These join communicators of their own. */
void layers_check_faults(struct test_rank *self, const struct layer_mode *mode);
void layers_check_narrow_partials(struct test_rank *self, const struct layer_mode *mode);

/* A small layer that is not yet open. */
struct layer layer_small(struct test_rank *self, const struct memory *memory);
