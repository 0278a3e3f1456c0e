#include "daemon/comm/pools.h"

#include "daemon/comm/communicator.h"
#include "daemon/core/worker.h"
#include "daemon/device/host.h"
#include "daemon/device/region.h"
#include "daemon/session/pending_rpc.h"

#include <errno.h>
#include <sys/mman.h>

struct pool {
    struct list in_communicator;
    struct region *region; /* which pays for the memory */
    void *mapping;         /* of its own, since the net may keep the addresses */
    struct net_pool *registered;
    struct message release;
};

struct pool_request {
    struct pending_rpc base;
    uint64_t handle;
    struct network_hold hold;
    struct net *net;
    struct pool *pool;
    struct error err;
};

/* --- On the worker thread --- */

static void pool_release(struct message *message)
{
    struct pool *pool = CONTAINER_OF(message, struct pool, release);
    if (net_pool_destroy(pool->registered) && pool->mapping)
        munmap(pool->mapping, pool->region->bytes);
    region_drop(pool->region);
    free(pool);
}

static void pool_register(struct work_item *work_item)
{
    struct pool_request *request = CONTAINER_OF(work_item, struct pool_request, base.work_item);
    struct pool *pool = request->pool;
    size_t bytes = pool->region->bytes;
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pool->region->fd, 0);
    if (mapping == MAP_FAILED) {
        error_format(&request->err, COLL_ERR_NO_MEMORY, "colld cannot map %zu bytes: %s", bytes,
                     strerror(errno));
        return;
    }
    madvise(mapping, bytes, MADV_DONTDUMP);
    pool->mapping = mapping;
    net_pool_create(request->net, &(struct net_buffer){.data = mapping, .bytes = bytes},
                    &pool->registered, &request->err);
}

/* --- On the control loop --- */

void pools_clear(struct list *pools)
{
    list_for_each(struct pool, pool, pools, in_communicator)
        worker_post(&pool->release, pool_release);
    list_init(pools);
}

/* Finds the member's first free place for a pool. */
static struct communicator *pools_find_room(struct session *session, uint64_t handle,
                                            struct net_member **member, uint32_t *index,
                                            struct error *err)
{
    const struct membership *membership = membership_find(session, handle);
    struct communicator *communicator = membership ? membership->communicator : NULL;
    if (!communicator || !communicator->rank_map.net_members) {
        error_format(err, COLL_ERR_INVALID, "the client has no such communicator across nodes");
        return NULL;
    }
    *member = &communicator->rank_map.net_members[membership->member];
    for (*index = 0; *index < NET_POOLS; ++*index)
        if (!(*member)->pools[*index])
            return communicator;
    error_format(err, COLL_ERR_LIMIT, "a rank may have at most %d pools", NET_POOLS);
    return NULL;
}

static void pool_reply(const struct pending_rpc *rpc, uint32_t index)
{
    Colld__Pool body = COLLD__POOL__INIT;
    body.index = index;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_POOL;
    reply.pool = &body;
    session_reply(rpc->session, rpc->rpc_id, &reply, NULL, 0);
}

/* The rank may have left meanwhile. */
static void pool_conclude(struct work_item *work_item)
{
    struct pool_request *request = CONTAINER_OF(work_item, struct pool_request, base.work_item);
    struct pool *pool = request->pool;
    struct net_member *member = NULL;
    uint32_t index = 0;
    struct error err;
    struct communicator *communicator =
        pools_find_room(request->base.session, request->handle, &member, &index, &err);
    if (communicator && pool->registered) {
        list_append(&communicator->pools, &pool->in_communicator);
        member->pools[index] = pool->registered;
        pool_reply(&request->base, index);
    } else {
        if (communicator)
            error_format(&err, request->err.status, "node %s: %s", service.node, request->err.text);
        session_refuse(request->base.session, request->base.rpc_id, &err);
        worker_post(&pool->release, pool_release);
    }
    network_release(&request->hold);
    pending_rpc_free(&request->base);
}

static struct pool *pool_new(struct session *session, const Colld__AddPool *add, struct error *err)
{
    struct region *region = region_find(add->region, session->id);
    bool on_host = region && region->device == &host_device;
    struct pool *pool = on_host ? calloc(1, sizeof *pool) : NULL;
    if (pool) {
        pool->region = region;
        return pool;
    }
    *err = on_host ? out_of_memory
                   : (struct error){COLL_ERR_INVALID, "the client has no such host memory"};
    region_drop(region);
    return NULL;
}

void pools_add(struct session *session, uint64_t rpc_id, const Colld__AddPool *add)
{
    struct error err;
    struct pool *pool =
        pools_find_room(session, add->handle, &(struct net_member *){0}, &(uint32_t){0}, &err)
            ? pool_new(session, add, &err)
            : NULL;
    if (!pool) {
        session_refuse(session, rpc_id, &err);
        return;
    }
    struct pool_request *request = pending_rpc_new(session, rpc_id, sizeof *request);
    if (!request) {
        worker_post(&pool->release, pool_release);
        return;
    }
    request->handle = add->handle;
    request->pool = pool;
    request->net = network_net();
    network_hold(&request->hold);
    work_item_start(&request->base.work_item, pool_register, pool_conclude);
}
