/*
 * Pools, and their registration with every trusted rail: no other sees more than packets.
 * A pool may outlast its net.
 */
#include "daemon/net/protocol/state.h"

#include "daemon/net/ofi/fabric.h"

#include <sys/mman.h>

/* Guards each net's list of pools. No progress thread takes it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t pooled_bytes[NET_MEMORY_HIP + 1];

uint64_t net_pooled_bytes(enum net_memory memory)
{
    return pooled_bytes[memory];
}

static void pool_deregister(struct net_pool *pool)
{
    for (size_t i = 0; i < NET_MAX_RAILS; i++)
        fabric_release(pool->rails[i].region);
    list_remove(&pool->in_net);
    pool->net = NULL;
}

static void pool_free(struct net_pool *pool)
{
    pooled_bytes[pool->buffer.memory] -= pool->buffer.bytes;
    free(pool);
}

void pools_deregister(struct net *net)
{
    pthread_mutex_lock(&lock);
    list_for_each(struct net_pool, pool, &net->pools, in_net) {
        pool_deregister(pool);
        if (pool->destroyed)
            pool_free(pool);
    }
    pthread_mutex_unlock(&lock);
}

bool net_pool_destroy(struct net_pool *pool)
{
    if (!pool)
        return true;
    struct net_buffer buffer = pool->buffer;
    pthread_mutex_lock(&lock);
    bool stuck = pool->net && pool->stuck;
    /* A card checks the key for each packet, but software checks it once for a whole write. */
    bool exposed = pool->net && pool->exposed && buffer.memory == NET_MEMORY_HOST;
    pool->destroyed = true;
    if (!stuck) {
        pool_deregister(pool);
        pool_free(pool);
    }
    pthread_mutex_unlock(&lock);
    if ((stuck || exposed) && buffer.memory == NET_MEMORY_HOST)
        (void)!mmap(buffer.data, buffer.bytes, PROT_READ | PROT_WRITE,
                    MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return !stuck && !exposed;
}

static int pool_register(struct net_pool *pool, const struct link_port *port,
                         struct pool_rail *rail)
{
    if (!port->fabric)
        return pool->buffer.memory == NET_MEMORY_HOST ? 0 : -FI_EOPNOTSUPP;
    int error = fabric_register(port->fabric, port->endpoint, &pool->buffer,
                                FI_WRITE | FI_REMOTE_WRITE, &rail->region);
    if (error)
        return error;
    rail->descriptor = fi_mr_desc(rail->region);
    rail->key = fi_mr_key(rail->region);
    rail->address = fabric_needs(port->fabric, FI_MR_VIRT_ADDR) ? (uintptr_t)pool->buffer.data : 0;
    return 0;
}

coll_status net_pool_create(struct net *net, const struct net_buffer *buffer,
                            struct net_pool **pool, struct error *err)
{
    struct net_pool *created = calloc(1, sizeof(*created));
    if (!created)
        return error_set(err, COLL_ERR_NO_MEMORY, "colld is out of memory");
    created->net = net;
    created->buffer = *buffer;
    pooled_bytes[buffer->memory] += buffer->bytes;
    pthread_mutex_lock(&lock);
    list_append(&net->pools, &created->in_net);
    pthread_mutex_unlock(&lock);
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++) {
        char why[NET_WHY_BYTES];
        int error = net->rails.info.rails[i].trusted
                        ? pool_register(created, net->rails.of[i].port, &created->rails[i])
                        : 0;
        if (!error)
            continue;
        net_pool_destroy(created);
        return error_set(err, COLL_ERR_NETWORK, "cannot register %zu bytes with %s: %s",
                         buffer->bytes, net->rails.info.rails[i].name, fabric_describe(error, why));
    }
    *pool = created;
    return COLL_OK;
}
