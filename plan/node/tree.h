/*
 * The order in which nodes' partial results combine, whatever the algorithm: with 2^k + r nodes,
 * the first 2r pair up, and the 2^k results are the leaves of a perfect binary tree.
 *
 * One node of a pair *holds* its leaf, and does the pair's work in the tree. In a large call the
 * two take turns, in two waves, so that neither's NIC carries more than other nodes' do.
 */
#pragma once

#include "base/util.h"

struct tree {
    uint32_t leaves, pairs, height;
    uint32_t turn; /* which of a pair holds: 0 or 1 */
};

static inline struct tree tree_of(uint32_t nodes, uint32_t turn)
{
    uint32_t leaves = (uint32_t)power_of_two_floor(nodes);
    return (struct tree){leaves, nodes - leaves, (uint32_t)__builtin_ctz(leaves), turn};
}

static inline uint32_t tree_turns(uint32_t nodes)
{
    return nodes == power_of_two_floor(nodes) ? 1 : 2;
}

static inline bool tree_pairs_node(const struct tree *tree, uint32_t node)
{
    return node < 2 * tree->pairs;
}

/* The other node of a pair. */
static inline uint32_t tree_mate(uint32_t node)
{
    return node ^ 1;
}

static inline uint32_t tree_leaf(const struct tree *tree, uint32_t node)
{
    return tree_pairs_node(tree, node) ? node / 2 : node - tree->pairs;
}

static inline uint32_t tree_holder(const struct tree *tree, uint32_t leaf)
{
    return leaf < tree->pairs ? 2 * leaf + tree->turn : leaf + tree->pairs;
}

static inline bool tree_is_holder(const struct tree *tree, uint32_t node)
{
    return tree_holder(tree, tree_leaf(tree, node)) == node;
}

/* With whom a node that holds a leaf deals at a height, from 0. */
static inline uint32_t tree_partner(const struct tree *tree, uint32_t node, uint32_t height)
{
    return tree_holder(tree, tree_leaf(tree, node) ^ 1U << height);
}

/* A leaf's number with its bits reversed, and the reverse: where its share lies after halving. */
static inline uint32_t tree_mirror(const struct tree *tree, uint32_t leaf)
{
    uint32_t mirrored = 0;
    for (uint32_t height = 0; height < tree->height; height++)
        mirrored = mirrored << 1 | (leaf >> height & 1);
    return mirrored;
}
