#include "base/hash_table.h"

#define FIRST_BUCKET_COUNT 64

static struct list *table_bucket(const struct table *table, uint64_t hash)
{
    return &table->buckets[hash & (table->bucket_count - 1)];
}

static bool table_resize(struct table *table, size_t bucket_count)
{
    struct list *buckets = reallocarray(NULL, bucket_count, sizeof(*buckets));
    if (!buckets)
        return false;
    for (size_t i = 0; i < bucket_count; i++)
        list_init(&buckets[i]);

    struct table old = *table;
    table->buckets = buckets;
    table->bucket_count = bucket_count;
    for (size_t i = 0; i < old.bucket_count; i++)
        list_for_each(struct table_node, node, &old.buckets[i], chain)
            list_append(table_bucket(table, node->hash), &node->chain);
    free(old.buckets);
    return true;
}

bool table_init(struct table *table)
{
    *table = (struct table){0};
    return table_resize(table, FIRST_BUCKET_COUNT);
}

void table_destroy(struct table *table)
{
    free(table->buckets);
    *table = (struct table){0};
}

void table_insert(struct table *table, struct table_node *node, uint64_t hash)
{
    node->hash = hash;
    list_append(table_bucket(table, hash), &node->chain);
    if (table->node_count++ == table->bucket_count)
        table_resize(table, 2 * table->bucket_count);
}

void table_remove(struct table *table, struct table_node *node)
{
    list_remove(&node->chain);
    table->node_count--;
}

struct table_node *table_find(const struct table *table, uint64_t hash,
                              const struct table_node *after)
{
    struct list *bucket = table_bucket(table, hash);
    for (struct list *at = after ? after->chain.next : bucket->next; at != bucket; at = at->next) {
        struct table_node *node = CONTAINER_OF(at, struct table_node, chain);
        if (node->hash == hash)
            return node;
    }
    return NULL;
}
