/* A session's regions: host memory that the daemon makes, and GPU memory that it imports. */
#include "daemon/device/device.h"
#include "daemon/device/region.h"
#include "daemon/service/communicator.h"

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

static struct region *region_for(struct session *session, struct fault *fault)
{
    *fault = out_of_memory;
    if (session->region_count < MAX_REGIONS)
        return region_new(session->id);
    fault_format(fault, COLL_ERR_LIMIT, "a client may share at most %d allocations", MAX_REGIONS);
    return NULL;
}

/* Takes the region, which has its memory unless there is a fault. */
static void memory_conclude(struct session *session, uint64_t ask, struct region *region,
                            struct fault *fault)
{
    if (!region || !region->device || !session->connection || region_publish(region, fault)) {
        session_refuse(session, ask, fault);
        region_drop(region);
        return;
    }
    list_append(&session->regions, &region->of_owner);
    session->region_count++;
    reply_with(session, ask, region);
}

void memory_allocate(struct session *session, uint64_t ask, const Colld__Allocate *allocate)
{
    struct fault fault;
    struct region *region = region_for(session, &fault);
    uint64_t limit = service.config.memory_limit, used = region_totals().host_bytes;
    if (limit && !range_fits(used, allocate->bytes, limit))
        fault_format(
            &fault, COLL_ERR_LIMIT,
            "cannot allocate %llu bytes: clients hold %llu, and colld's memory_limit is %llu",
            (unsigned long long)allocate->bytes, (unsigned long long)used,
            (unsigned long long)limit);
    else if (region)
        host_allocate(region, max_u64(allocate->bytes, 1), &fault);
    memory_conclude(session, ask, region, &fault);
}

struct import {
    struct session_errand base;
    struct region *region;
    enum gpu_vendor vendor;
    uint8_t uuid[GPU_UUID_BYTES], handle[GPU_HANDLE_BYTES];
    struct fault fault;
};

static void import_run(struct errand *errand)
{
    struct import *import = CONTAINER_OF(errand, struct import, base.errand);
    if (import->region)
        gpus_import(import->region, import->vendor, import->uuid, import->handle, &import->fault);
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
