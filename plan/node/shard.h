/*
 * What all reductions share. Each node first reduces its ranks, in rank order, to a partial result.
 * All algorithms then combine the partials in one tree (tree.h), so that they give the same bits.
 *
 * Partials of narrow floats are usually wide: they hold float32, so that a result is rounded once.
 * Inputs and finished values lose nothing in their own type, and travel in that.
 *
 * A shard is a row of units: parts of the one block, or whole blocks of a reduce-scatter. Each
 * leaf, or in the direct algorithms each node, finishes a range of them. The leaves' ranges lie in
 * the order of their *places*, in which what a subtree still holds is always one range.
 */
#pragma once

#include "plan/node/tree.h"
#include "plan/node/value.h"

enum { LEVEL_FOLD, LEVEL_TREE };

struct range {
    uint32_t first, end;
};

struct shard {
    struct node_builder *b;
    struct tree tree;
    uint32_t first_part;
    const uint32_t *blocks; /* [unit], for a reduce-scatter; else NULL */
    const uint32_t *starts; /* [place]: its first unit; or NULL if each has one */
    uint32_t index;         /* of its labels */
};

/* A sum that has yet to be computed: of the node's own inputs, or of two partial results. */
struct sum {
    bool of_inputs;
    struct value pair[2];
    uint32_t first; /* the unit at which the pair starts */
};

/* For a transfer with the same shard of another node. */
static inline struct label shard_label(const struct shard *shard, uint32_t node, uint32_t level)
{
    return (struct label){node, shard->b->actor, level, shard->index, !shard->index};
}

void shard_measure(const struct shard *shard, struct range range);
uint32_t shard_place(const struct shard *shard, uint32_t node);

/* The units of so many places, in an aligned group of them. */
struct range shard_range(const struct shard *shard, uint32_t place, uint32_t places);

/* Computes a range of the sum as a partial result, and leaves that the measure. */
struct value sum_take(const struct shard *shard, const struct sum *sum, struct range range,
                      bool sent);

/* Writes the measured units of a pair's sum, from `first` on. */
void pair_write(struct node_builder *b, const struct sum *sum, uint32_t first, uint8_t flags,
                struct value *room, const struct sinks *sinks);

/* The sum of the node's leaf, if it holds that. Otherwise it sends all to its mate. */
struct sum shard_fold(const struct shard *shard, struct range all);

/* Swaps with the partner at a height: it gets `given`, and this node sums `kept`. */
struct sum shard_swap(const struct shard *shard, const struct sum *sum, uint32_t height,
                      struct range given, struct range kept);

/* Recursive halving: at each height, two subtrees divide the units that both still hold. */
struct sum shard_halve(const struct shard *shard, struct sum sum);

/* Receives every other node's partial of one unit, and evaluates the tree up to its root. */
struct sum shard_collect(const struct shard *shard, struct range unit);
