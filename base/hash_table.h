/*
 * An intrusive hash table, for one thread. The caller owns the nodes, and compares their keys.
 * Nodes with equal hashes are found oldest first.
 */
#pragma once

#include "base/list.h"

struct hash_node {
    struct list chain;
    uint64_t hash;
};

struct hash_table {
    struct list *buckets;
    size_t bucket_count; /* a power of two */
    size_t node_count;
};

bool hash_table_init(struct hash_table *table);
void hash_table_destroy(struct hash_table *table);

/* Cannot fail: without memory to grow, the chains get longer. */
void hash_table_insert(struct hash_table *table, struct hash_node *node, uint64_t hash);
void hash_table_remove(struct hash_table *table, struct hash_node *node);

/* The next node with this hash, or the first if after is NULL. */
struct hash_node *hash_table_find(const struct hash_table *table, uint64_t hash,
                                  const struct hash_node *after);
