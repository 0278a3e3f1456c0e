/* A session's regions: host memory that the daemon makes, and GPU memory that it imports. */
#include "daemon/comm/communicator.h"
#include "daemon/device/device.h"
#include "daemon/device/region.h"

static void reply_with(struct session *session, uint64_t ask, const struct region *region)
{
    Colld__Region body = COLLD__REGION__INIT;
    body.id = region->id;
    body.bytes = region->bytes;
    body.concurrent = region->device != &host_device && gpu_device_info(region->device)->concurrent;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_REGION;
    reply.region = &body;
    session_reply(session, ask, &reply, &region->fd, region->fd >= 0);
}

/* Returns the region, which has paid for itself, or NULL. */
static struct region *region_for(struct session *session, struct fault *fault)
{
    if (session->region_count >= MAX_REGIONS) {
        fault_format(fault, COLL_ERR_LIMIT, "a client may share at most %d allocations",
                     MAX_REGIONS);
        return NULL;
    }
    *fault = out_of_memory;
    struct region *region = region_new(session->id);
    if (!region || !charge_take(&region->for_itself, session->account, QUOTA_REGIONS, 1, fault))
        return region;
    region_drop(region);
    return NULL;
}

/* Takes the region, which is NULL if there is a fault. */
static void memory_conclude(struct session *session, uint64_t ask, struct region *region,
                            struct fault *fault)
{
    if (!region || !session->connection || region_publish(region, fault)) {
        session_refuse(session, ask, fault);
        region_drop(region);
        return;
    }
    list_append(&session->regions, &region->of_owner);
    session->region_count++;
    reply_with(session, ask, region);
}

static struct region *region_allocate(struct session *session, uint64_t bytes, struct fault *fault)
{
    uint64_t limit = service.config.memory_limit, used = region_totals().host_bytes;
    if (limit && !range_fits(used, bytes, limit)) {
        fault_format(
            fault, COLL_ERR_LIMIT,
            "cannot allocate %llu bytes: clients hold %llu, and colld's memory_limit is %llu",
            (unsigned long long)bytes, (unsigned long long)used, (unsigned long long)limit);
        return NULL;
    }
    struct region *region = region_for(session, fault);
    if (!region || (!host_allocate(region, max_u64(bytes, 1), fault) &&
                    !charge_take(&region->for_bytes, session->account, QUOTA_HOST_MEMORY,
                                 region->bytes, fault)))
        return region;
    region_drop(region);
    return NULL;
}

struct retry {
    struct session_errand base;
    uint64_t bytes;
};

static void retry_wait(UNUSED struct errand *errand)
{
}

static void retry_done(struct errand *errand)
{
    struct retry *retry = CONTAINER_OF(errand, struct retry, base.errand);
    struct fault fault;
    struct region *region = region_allocate(retry->base.session, retry->bytes, &fault);
    memory_conclude(retry->base.session, retry->base.ask, region, &fault);
    session_errand_free(&retry->base);
}

void memory_allocate(struct session *session, uint64_t ask, const Colld__Allocate *allocate)
{
    struct fault fault;
    struct region *region = region_allocate(session, allocate->bytes, &fault);
    if (region || fault.status != COLL_ERR_LIMIT) {
        memory_conclude(session, ask, region, &fault);
        return;
    }
    /* What was just freed is refunded on the chores' thread, so queue behind that. */
    struct retry *retry = session_errand_new(session, ask, sizeof *retry);
    if (!retry)
        return;
    retry->bytes = allocate->bytes;
    errand_start(&retry->base.errand, retry_wait, retry_done);
}

struct import {
    struct session_errand base;
    struct region *region;
    enum gpu_vendor vendor;
    uint8_t uuid[GPU_UUID_BYTES], handle[GPU_HANDLE_BYTES];
    struct fault fault;
};

/* Only the driver knows the size, so that is paid for afterwards. */
static void import_run(struct errand *errand)
{
    struct import *import = CONTAINER_OF(errand, struct import, base.errand);
    struct region *region = import->region;
    if (!region ||
        (!gpus_import(region, import->vendor, import->uuid, import->handle, &import->fault) &&
         !charge_take(&region->for_bytes, import->base.session->account, QUOTA_GPU_MEMORY,
                      region->bytes, &import->fault)))
        return;
    region_drop(region);
    import->region = NULL;
}

static void import_done(struct errand *errand)
{
    struct import *import = CONTAINER_OF(errand, struct import, base.errand);
    memory_conclude(import->base.session, import->base.ask, import->region, &import->fault);
    session_errand_free(&import->base);
}

void memory_import(struct session *session, uint64_t ask, const Colld__Import *message)
{
    if (!message->gpu || message->gpu->vendor >= GPU_VENDOR_COUNT ||
        message->gpu->uuid.len != GPU_UUID_BYTES || message->ipc_handle.len != GPU_HANDLE_BYTES) {
        session_refuse(session, ask,
                       &(struct fault){COLL_ERR_INVALID, "the GPU or the IPC handle is malformed"});
        return;
    }
    struct import *import = session_errand_new(session, ask, sizeof *import);
    if (!import)
        return;
    import->region = region_for(session, &import->fault);
    import->vendor = message->gpu->vendor;
    memcpy(import->uuid, message->gpu->uuid.data, GPU_UUID_BYTES);
    memcpy(import->handle, message->ipc_handle.data, GPU_HANDLE_BYTES);
    errand_start(&import->base.errand, import_run, import_done);
}

static void memory_drop(struct session *session, struct region *region)
{
    list_remove(&region->of_owner);
    session->region_count--;
    region_withdraw(region);
    region_drop(region);
}

void memory_release(struct session *session, uint64_t id)
{
    struct region *region = region_find(id, session->id);
    if (!region)
        return;
    region->discard = true;
    memory_drop(session, region);
    region_drop(region);
}

void memory_clear(struct session *session)
{
    list_for_each(struct region, region, &session->regions, of_owner)
        memory_drop(session, region);
}

/* A communicator's ranks have one user, so they may see each other's memory. */
void memory_map_peer(struct session *session, uint64_t ask, const Colld__MapPeer *map)
{
    const struct membership *membership = membership_find(session, map->handle);
    const struct roster *roster = membership ? &membership->communicator->roster : NULL;
    struct region *region = NULL;
    if (roster && map->member < roster->board.members)
        region = region_find(map->region, roster->owners[map->member]);
    if (region && region->fd >= 0)
        reply_with(session, ask, region);
    else
        session_refuse(session, ask,
                       &(struct fault){COLL_ERR_PEER_LOST, "another rank's buffer is gone"});
    region_drop(region);
}
