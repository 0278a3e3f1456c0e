#include "daemon/session/memory.h"

#include "daemon/core/sibling.h"
#include "daemon/device/gpu.h"
#include "daemon/device/host.h"
#include "daemon/device/idle_gpus.h"
#include "daemon/session/pending_rpc.h"

#include <string.h>

void memory_reply(struct session *session, uint64_t rpc_id, const struct region *region,
                  bool with_fd)
{
    Colld__Region body = COLLD__REGION__INIT;
    body.id = region->id;
    body.bytes = region->bytes;
    body.concurrent = region->device && region->device != &host_device &&
                      gpu_device_info(region->device)->concurrent;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_REGION;
    reply.region = &body;
    session_reply(session, rpc_id, &reply, &region->fd, with_fd);
}

/* Returns a new region, charged to the user's quota, or NULL. It takes the descriptor, if any. */
static struct region *region_for(struct session *session, int fd, struct error *err)
{
    *err = out_of_memory;
    struct region *region = region_new(session->id);
    if (!region) {
        close_fd(&fd);
        return NULL;
    }
    region->fd = fd;
    if (session->region_count >= MAX_REGIONS)
        error_format(err, COLL_ERR_LIMIT, "a client may share at most %d allocations", MAX_REGIONS);
    else if (!charge_take(&region->for_itself, session->account, QUOTA_REGIONS, 1, err) &&
             (fd < 0 || !charge_take(&region->for_fd, session->account, QUOTA_DESCRIPTORS, 1, err)))
        return region;
    region_drop(region);
    return NULL;
}

/* Takes the region, which is NULL after an error. */
static void memory_conclude(struct session *session, uint64_t rpc_id, struct region *region,
                            struct error *err)
{
    if (!region || !session->connection || region_publish(region, err)) {
        session_refuse(session, rpc_id, err);
        region_drop(region);
        return;
    }
    list_append(&session->regions, &region->of_owner);
    session->region_count++;
    memory_reply(session, rpc_id, region, region->device == &host_device);
}

/* It takes *fd, unless it fails early. Without one, the memory is new. */
static struct region *region_allocate(struct session *session, uint64_t bytes, int *fd,
                                      struct error *err)
{
    uint64_t limit = service.config.memory_limit, used = region_totals().host_bytes;
    list_for_each(struct sibling, sibling, siblings_all(), node)
        used += sibling->report->host_bytes;
    if (limit && !range_fits(used, bytes, limit)) {
        error_format(
            err, COLL_ERR_LIMIT,
            "cannot allocate %llu bytes: clients hold %llu, and colld's memory_limit is %llu",
            (unsigned long long)bytes, (unsigned long long)used, (unsigned long long)limit);
        return NULL;
    }
    struct region *region = region_for(session, fd ? *fd : -1, err);
    if (fd)
        *fd = -1;
    if (!region ||
        ((fd || !charge_take(&region->for_fd, session->account, QUOTA_DESCRIPTORS, 1, err)) &&
         !charge_take(&region->for_mapping, session->account, QUOTA_MAPPINGS, 1, err) &&
         !host_allocate(region, max_u64(bytes, 1), err) &&
         !charge_take(&region->for_bytes, session->account, QUOTA_HOST_MEMORY, region->bytes, err)))
        return region;
    region_drop(region);
    return NULL;
}

struct retry {
    struct pending_rpc base;
    uint64_t bytes;
};

static void await_worker(UNUSED struct work_item *work_item)
{
}

static void retry_done(struct work_item *work_item)
{
    struct retry *retry = CONTAINER_OF(work_item, struct retry, base.work_item);
    struct error err;
    struct region *region = region_allocate(retry->base.session, retry->bytes, NULL, &err);
    memory_conclude(retry->base.session, retry->base.rpc_id, region, &err);
    pending_rpc_free(&retry->base);
}

void memory_allocate(struct session *session, uint64_t rpc_id, const Colld__Allocate *allocate)
{
    struct error err;
    struct region *region = region_allocate(session, allocate->bytes, NULL, &err);
    if (region || err.status != COLL_ERR_LIMIT) {
        memory_conclude(session, rpc_id, region, &err);
        return;
    }
    /* What was just freed is refunded on the worker thread, so queue behind that. */
    struct retry *retry = pending_rpc_new(session, rpc_id, sizeof *retry);
    if (!retry)
        return;
    retry->bytes = allocate->bytes;
    work_item_start(&retry->base.work_item, await_worker, retry_done);
}

/* It keeps its id, by which peers know it. Ids follow the clock, so no later region gets that. */
void memory_restore(struct session *session, uint64_t rpc_id, const Colld__Region *message)
{
    struct error err = {COLL_ERR_INVALID, "the region lacks its memfd, or its id is not free"};
    CLEANUP(close_fd) int fd = framed_socket_take_memfd(session->connection);
    struct region *known = region_find(message->id, session->id), *region = NULL;
    if (fd >= 0 && !known && message->id < clock_now())
        region = region_allocate(session, message->bytes, &fd, &err);
    if (region)
        region->id = message->id;
    region_drop(known);
    memory_conclude(session, rpc_id, region, &err);
}

void memory_deposit(struct session *session, uint64_t rpc_id)
{
    struct error err = {COLL_ERR_INVALID, "the deposit lacks its descriptor"};
    int fd = framed_socket_take_fd(session->connection);
    memory_conclude(session, rpc_id, fd < 0 ? NULL : region_for(session, fd, &err), &err);
}

struct import {
    struct pending_rpc base;
    struct region *region;
    enum gpu_vendor vendor;
    uint8_t uuid[GPU_UUID_BYTES], handle[GPU_HANDLE_BYTES];
    struct error err;
};

/* Only the driver knows the size, so the bytes are charged after the import. */
static void import_run(struct work_item *work_item)
{
    struct import *import = CONTAINER_OF(work_item, struct import, base.work_item);
    struct region *region = import->region;
    if (!region ||
        (!gpus_import(region, import->vendor, import->uuid, import->handle, &import->err) &&
         !charge_take(&region->for_bytes, import->base.session->account, QUOTA_GPU_MEMORY,
                      region->bytes, &import->err)))
        return;
    region_drop(region);
    import->region = NULL;
}

static void import_done(struct work_item *work_item)
{
    struct import *import = CONTAINER_OF(work_item, struct import, base.work_item);
    memory_conclude(import->base.session, import->base.rpc_id, import->region, &import->err);
    pending_rpc_free(&import->base);
    idle_gpus_watch();
}

void memory_import(struct session *session, uint64_t rpc_id, const Colld__Import *message)
{
    if (!message->gpu || message->gpu->vendor >= GPU_VENDOR_COUNT ||
        message->gpu->uuid.len != GPU_UUID_BYTES ||
        message->ipc_handle.len != (message->virtual_bytes ? 0 : GPU_HANDLE_BYTES) ||
        message->virtual_bytes > MAX_BUFFER_BYTES) {
        session_refuse(session, rpc_id,
                       &(struct error){COLL_ERR_INVALID, "the GPU or the IPC handle is malformed"});
        return;
    }
    struct import *import = pending_rpc_new(session, rpc_id, sizeof *import);
    if (!import)
        return;
    import->region = region_for(
        session, message->virtual_bytes ? framed_socket_take_fd(session->connection) : -1,
        &import->err);
    if (import->region && message->virtual_bytes) {
        import->region->is_virtual = true;
        import->region->bytes = message->virtual_bytes;
    }
    import->vendor = message->gpu->vendor;
    memcpy(import->uuid, message->gpu->uuid.data, GPU_UUID_BYTES);
    if (!message->virtual_bytes)
        memcpy(import->handle, message->ipc_handle.data, GPU_HANDLE_BYTES);
    work_item_start(&import->base.work_item, import_run, import_done);
}

void memory_adopt(struct session *session, struct region *region)
{
    region->owner = session->id;
    if (region_publish(region, &(struct error){0}))
        return;
    charge_adopt(&region->for_itself, session->account, QUOTA_REGIONS, 1);
    charge_adopt(&region->for_bytes, session->account, QUOTA_HOST_MEMORY, region->bytes);
    charge_adopt(&region->for_fd, session->account, QUOTA_DESCRIPTORS, 1);
    charge_adopt(&region->for_mapping, session->account, QUOTA_MAPPINGS, 1);
    list_remove(&region->of_owner);
    list_append(&session->regions, &region->of_owner);
    session->region_count++;
}

static void memory_drop(struct session *session, struct region *region)
{
    list_remove(&region->of_owner);
    session->region_count--;
    region_withdraw(region);
    region_drop(region);
}

void memory_withdraw(struct session *session, uint64_t id)
{
    struct region *region = region_find(id, session->id);
    if (!region)
        return;
    region->discard = true;
    memory_drop(session, region);
    region_drop(region);
}

static void release_done(struct work_item *work_item)
{
    struct pending_rpc *pending = CONTAINER_OF(work_item, struct pending_rpc, work_item);
    session_reply(pending->session, pending->rpc_id, &(Colld__Reply)COLLD__REPLY__INIT, NULL, 0);
    pending_rpc_free(pending);
}

void memory_release(struct session *session, uint64_t rpc_id, const Colld__Release *release)
{
    memory_withdraw(session, release->region);
    struct pending_rpc *pending = rpc_id ? pending_rpc_new(session, rpc_id, sizeof *pending) : NULL;
    if (pending)
        work_item_start(&pending->work_item, await_worker, release_done);
}

bool memory_drop_some(struct session *session)
{
    struct region *region = list_first(&session->regions, struct region, of_owner);
    if (region)
        memory_drop(session, region);
    return region;
}
