#include "base/hash_table.h"

#define FIRST_BUCKET_COUNT 64

static struct list *hash_table_bucket(const struct hash_table *table, uint64_t hash)
{
    return &table->buckets[hash & (table->bucket_count - 1)];
}

static bool hash_table_resize(struct hash_table *table, size_t bucket_count)
{
    struct list *buckets = reallocarray(NULL, bucket_count, sizeof(*buckets));
    if (!buckets)
        return false;
    for (size_t i = 0; i < bucket_count; i++)
        list_init(&buckets[i]);

    struct hash_table old = *table;
    table->buckets = buckets;
    table->bucket_count = bucket_count;
    for (size_t i = 0; i < old.bucket_count; i++)
        list_for_each(struct hash_node, node, &old.buckets[i], chain)
            list_append(hash_table_bucket(table, node->hash), &node->chain);
    free(old.buckets);
    return true;
}

bool hash_table_init(struct hash_table *table)
{
    *table = (struct hash_table){0};
    return hash_table_resize(table, FIRST_BUCKET_COUNT);
}

void hash_table_destroy(struct hash_table *table)
{
    free(table->buckets);
    *table = (struct hash_table){0};
}

void hash_table_insert(struct hash_table *table, struct hash_node *node, uint64_t hash)
{
    node->hash = hash;
    list_append(hash_table_bucket(table, hash), &node->chain);
    if (table->node_count++ == table->bucket_count)
        hash_table_resize(table, 2 * table->bucket_count);
}

void hash_table_remove(struct hash_table *table, struct hash_node *node)
{
    list_remove(&node->chain);
    table->node_count--;
}

struct hash_node *hash_table_find(const struct hash_table *table, uint64_t hash,
                                  const struct hash_node *after)
{
    struct list *bucket = hash_table_bucket(table, hash);
    for (struct list *at = after ? after->chain.next : bucket->next; at != bucket; at = at->next) {
        struct hash_node *node = CONTAINER_OF(at, struct hash_node, chain);
        if (node->hash == hash)
            return node;
    }
    return NULL;
}
