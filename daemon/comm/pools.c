#include "daemon/comm/pools.h"

#include "daemon/comm/communicator.h"
#include "daemon/core/worker.h"
#include "daemon/device/gpu.h"
#include "daemon/device/host.h"
#include "daemon/device/idle_gpus.h"
#include "daemon/device/region.h"
#include "daemon/session/pending_rpc.h"

#include <errno.h>
#include <sys/mman.h>

#define GPU_PAGE_BYTES (2 * MIB)

struct pool {
    struct list in_communicator;
    struct region *region; /* which pays for the memory */
    void *mapping;         /* of its own, since the net may keep the addresses */
    struct net_pool *registered;
    struct charge for_mapping;
    struct message release;
};

struct pool_request {
    struct pending_rpc base;
    uint64_t handle;
    struct network_hold hold;
    struct pool *pool;
    bool on_gpu;
    struct gpu_pool gpu; /* its net serves host memory too */
    struct error err;
};

/* --- On the worker thread --- */

static void pool_release(struct message *message)
{
    struct pool *pool = CONTAINER_OF(message, struct pool, release);
    bool is_quiet = net_pool_destroy(pool->registered);
    if (is_quiet && pool->mapping) {
        host_empty_mapping(pool->mapping, pool->region->bytes);
        munmap(pool->mapping, pool->region->bytes);
    }
    charge_refund(&pool->for_mapping);
    if (is_quiet || pool->mapping)
        region_drop(pool->region);
    free(pool);
}

static void pool_allocate(struct work_item *work_item)
{
    struct pool_request *request = CONTAINER_OF(work_item, struct pool_request, base.work_item);
    gpus_make_pool(&request->gpu, &request->err);
    request->pool->registered = request->gpu.registered;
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
    net_pool_create(request->gpu.net, &(struct net_buffer){.data = mapping, .bytes = bytes},
                    &pool->registered, &request->err);
}

/* --- On the control loop --- */

static void pool_drop(struct pool *pool)
{
    worker_post_for(region_account(pool->region), &pool->release, pool_release);
}

void pools_clear(struct list *pools)
{
    list_for_each(struct pool, pool, pools, in_communicator)
        pool_drop(pool);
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

static void pool_reply(struct pool_request *request, uint32_t index)
{
    const struct pending_rpc *rpc = &request->base;
    Colld__Pool body = COLLD__POOL__INIT;
    body.index = index;
    body.ipc_handle =
        (ProtobufCBinaryData){request->on_gpu ? GPU_HANDLE_BYTES : 0, request->gpu.handle};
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
        pool_reply(request, index);
    } else {
        if (communicator)
            error_format(&err, request->err.status, "node %s: %s", service.node, request->err.text);
        session_refuse(request->base.session, request->base.rpc_id, &err);
        pool_drop(pool);
    }
    if (request->on_gpu) {
        network_note_gpu_attempt(request->err.status ? request->err.text : "");
        idle_gpus_watch();
    }
    network_release(&request->hold);
    pending_rpc_free(&request->base);
}

static struct region *region_on_host(struct session *session, uint64_t id, struct error *err)
{
    struct region *region = region_find(id, session->id);
    if (region && region->device == &host_device)
        return region;
    error_format(err, COLL_ERR_INVALID, "the client has no such host memory");
    region_drop(region);
    return NULL;
}

/* A sealed path would have to copy from the GPU, so one is enough to rule it out. */
static coll_status gpu_pool_check(const struct membership *membership, uint64_t bytes,
                                  struct error *err)
{
    const struct rank_map *rank_map = &membership->communicator->rank_map;
    if (!membership->has_gpu || membership->gpu_vendor >= GPU_VENDOR_COUNT || bytes > UINT32_MAX)
        return error_set(err, COLL_ERR_INVALID, "a GPU pool needs a GPU, and is less than 4 GiB");
    if (network_gpu_obstacle(false))
        return error_set(err, COLL_ERR_UNSUPPORTED, "node %s: %s", service.node,
                         network_gpu_obstacle(false));
    for (uint32_t node = 0; node < rank_map->placement.node_count; node++) {
        if (net_address_is_trusted(&rank_map->net_addresses[node]))
            continue;
        error_format(err, COLL_ERR_UNSUPPORTED, "node %s does not trust all of its interfaces",
                     rank_map->nodes[node].name);
        network_note_gpu_attempt(err->text);
        return err->status;
    }
    return COLL_OK;
}

/* Small allocations would share their pages with other jobs'. */
static struct region *region_for_gpu(const struct membership *membership, uint64_t bytes,
                                     struct error *err)
{
    *err = out_of_memory;
    struct region *region =
        gpu_pool_check(membership, bytes, err) ? NULL : region_new(membership->session->id);
    if (!region)
        return NULL;
    region->bytes = round_up(bytes, GPU_PAGE_BYTES);
    if (!charge_take(&region->for_bytes, membership->session->account, QUOTA_GPU_MEMORY,
                     region->bytes, err))
        return region;
    region_drop(region);
    return NULL;
}

static struct pool *pool_new(struct session *session, const Colld__AddPool *add, struct error *err)
{
    if (!pools_find_room(session, add->handle, &(struct net_member *){0}, &(uint32_t){0}, err))
        return NULL;
    struct region *region =
        add->gpu_bytes ? region_for_gpu(membership_find(session, add->handle), add->gpu_bytes, err)
                       : region_on_host(session, add->region, err);
    struct pool *pool = region ? calloc(1, sizeof *pool) : NULL;
    if (pool && !charge_take(&pool->for_mapping, session->account, QUOTA_MAPPINGS, 1, err)) {
        pool->region = region;
        region->is_pool = true;
        return pool;
    }
    if (region && !pool)
        *err = out_of_memory;
    region_drop(region);
    free(pool);
    return NULL;
}

void pools_add(struct session *session, uint64_t rpc_id, const Colld__AddPool *add)
{
    struct error err;
    struct pool *pool = pool_new(session, add, &err);
    if (!pool) {
        session_refuse(session, rpc_id, &err);
        return;
    }
    struct pool_request *request = pending_rpc_new(session, rpc_id, sizeof *request);
    if (!request) {
        pool_drop(pool);
        return;
    }
    const struct membership *membership = membership_find(session, add->handle);
    request->handle = add->handle;
    request->pool = pool;
    request->on_gpu = add->gpu_bytes;
    request->gpu = (struct gpu_pool){
        .net = network_net(), .vendor = membership->gpu_vendor, .region = pool->region};
    memcpy(request->gpu.uuid, membership->gpu, GPU_UUID_BYTES);
    network_hold(&request->hold);
    work_item_start(&request->base.work_item, request->on_gpu ? pool_allocate : pool_register,
                    pool_conclude);
}
