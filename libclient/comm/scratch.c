#include "libclient/comm/scratch.h"

#include "libclient/comm/pool.h"

#define SMALLEST_POOL (256 * KIB)
#define LARGEST_POOL (1024 * MIB)
#define PIECE_ALIGNMENT 128

static void host_pool_free(struct coll_comm *comm, struct host_pool *pool)
{
    if (pool->memory.base)
        allocation_destroy(comm->client, &pool->memory);
    free(pool->gaps);
    free(pool);
}

/* Returning a piece must not fail, so the gap that it may leave is provided for now. */
static bool host_pool_make_room(struct host_pool *pool)
{
    if (pool->gap_room >= pool->pieces + 2)
        return true;
    struct gap *gaps = reallocarray(pool->gaps, 2 * pool->pieces + 4, sizeof *gaps);
    if (!gaps)
        return false;
    pool->gaps = gaps;
    pool->gap_room = 2 * pool->pieces + 4;
    return true;
}

/* Each pool is as large as all before it, so that few are needed. */
static coll_status host_pool_add(struct coll_comm *comm, uint64_t bytes, struct error *err)
{
    struct scratch_pools *pools = &comm->scratch_pools;
    bytes = round_up(max_u64(bytes, min_u64(pools->bytes, LARGEST_POOL)), SMALLEST_POOL);
    struct host_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    if (!host_pool_make_room(pool))
        error_format(err, COLL_ERR_NO_MEMORY, "out of memory");
    else if (!allocation_create(comm->client, NULL, bytes, &pool->memory, err) &&
             !pool_add(comm, &pool->memory, &pool->index, err))
        pool->gaps[pool->gap_count++] = (struct gap){0, (uint32_t)bytes};
    if (!pool->gap_count) {
        host_pool_free(comm, pool);
        return err->status;
    }
    list_append(&pools->list, &pool->node);
    pools->bytes += bytes;
    return COLL_OK;
}

static void gap_remove(struct host_pool *pool, struct gap *gap)
{
    memmove(gap, gap + 1, (size_t)(pool->gaps + --pool->gap_count - gap) * sizeof *gap);
}

static struct gap *gap_find(const struct scratch_pools *pools, uint64_t bytes,
                            struct host_pool **found)
{
    list_for_each(struct host_pool, pool, &pools->list, node) {
        *found = pool;
        for (struct gap *gap = pool->gaps; gap < pool->gaps + pool->gap_count; gap++)
            if (gap->bytes >= bytes)
                return gap;
    }
    return NULL;
}

coll_status scratch_take(struct coll_comm *comm, uint64_t bytes, struct scratch *scratch,
                         struct error *err)
{
    struct host_pool *pool;
    struct gap *gap;
    bytes = round_up(bytes, PIECE_ALIGNMENT);
    while (!(gap = gap_find(&comm->scratch_pools, bytes, &pool)))
        if (host_pool_add(comm, bytes, err))
            return err->status;
    size_t place = (size_t)(gap - pool->gaps);
    if (!host_pool_make_room(pool))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    gap = &pool->gaps[place];
    *scratch = (struct scratch){pool, gap->offset, (uint32_t)bytes};
    *gap = (struct gap){gap->offset + scratch->bytes, gap->bytes - scratch->bytes};
    if (!gap->bytes)
        gap_remove(pool, gap);
    pool->pieces++;
    comm->scratch_pools.taken += bytes;
    return COLL_OK;
}

void scratch_return(struct coll_comm *comm, struct scratch *scratch)
{
    struct host_pool *pool = scratch->pool;
    if (!pool)
        return;
    struct gap freed = {scratch->offset, scratch->bytes}, *next = pool->gaps;
    while (next < pool->gaps + pool->gap_count && next->offset < freed.offset)
        next++;
    if (next < pool->gaps + pool->gap_count && next->offset == freed.offset + freed.bytes) {
        freed.bytes += next->bytes;
        gap_remove(pool, next);
    }
    if (next > pool->gaps && next[-1].offset + next[-1].bytes == freed.offset) {
        next[-1].bytes += freed.bytes;
    } else {
        memmove(next + 1, next, (size_t)(pool->gaps + pool->gap_count++ - next) * sizeof *next);
        *next = freed;
    }
    pool->pieces--;
    comm->scratch_pools.taken -= scratch->bytes;
    *scratch = (struct scratch){0};
}

void scratch_pools_clear(struct coll_comm *comm)
{
    list_for_each(struct host_pool, pool, &comm->scratch_pools.list, node)
        host_pool_free(comm, pool);
    comm->scratch_pools = (struct scratch_pools){0};
    list_init(&comm->scratch_pools.list);
}
