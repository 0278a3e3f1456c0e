/* An intrusive hash table. Nodes with equal hashes are found oldest first. */
#pragma once

#include "base/list.h"

struct table_node {
    struct list chain;
    uint64_t hash;
};

struct table {
    struct list *buckets;
    size_t bucket_count; /* a power of two */
    size_t node_count;
};

bool table_init(struct table *table);
void table_destroy(struct table *table);

/* Cannot fail: without memory to grow, the chains get longer. */
void table_insert(struct table *table, struct table_node *node, uint64_t hash);
void table_remove(struct table *table, struct table_node *node);

/* The next node with this hash, or the first if after is NULL. */
struct table_node *table_find(const struct table *table, uint64_t hash,
                              const struct table_node *after);
