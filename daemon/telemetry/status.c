#include "daemon/telemetry/status.h"

#include "daemon/core/json.h"
#include "daemon/device/gpu.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/ras/snapshot.h"
#include "daemon/session/drain.h"
#include "daemon/telemetry/metrics.h"
#include "daemon/telemetry/peers.h"
#include "kernels/cpu/cpu.h"

static json_t *describe_member(const struct communicator *communicator, uint32_t member)
{
    static const char *const placements[GPU_PLACEMENT_COUNT] = {NULL, "daemon", "ranks",
                                                                "ranks-and-daemon", "through-host"};
    const struct rank_map *rank_map = &communicator->rank_map;
    const struct membership *membership = communicator->memberships[member];
    const struct rank_block *rank_block = &rank_map->shm.rank_blocks[member];
    uint32_t rank = rank_map_rank(rank_map, member),
             placement = atomic_load(&rank_block->gpu_placement);
    struct call_record record;
    json_t *call = shm_find_call(&rank_map->shm, member, ANY_OP_QUEUE, ANY_SEQ, &record)
                       ? snapshot_describe_call(&record)
                       : NULL;
    char uuid[GPU_UUID_TEXT_SIZE];
    return json_pack(
        "{s:I, s:I, s:b, s:I, s:I, s:I, s:O?, s:o?, s:s?, s:s?}", "rank", json_count(rank), "pid",
        json_count(rank_map->pids[rank]), "left", !membership, "calls",
        json_count(shm_calls_started(&rank_map->shm, member)), "bytes",
        json_count(atomic_load(&rank_block->bytes) + shm_kernel_bytes(&rank_map->shm, member)),
        "waited_us",
        json_count(member_totals(&rank_map->shm, member).nanoseconds_waited / MICROSECOND), "lane",
        json_object_get(call, "lane"), "last_call", call, "gpu",
        membership && membership->has_gpu ? gpu_uuid_format(uuid, membership->gpu) : NULL,
        "gpu_placement", placement < GPU_PLACEMENT_COUNT ? placements[placement] : NULL);
}

static json_t *describe_communicator(const struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    json_t *ranks = json_array();
    for (uint32_t member = 0; member < rank_map->shm.members; member++)
        json_array_append_new(ranks, describe_member(communicator, member));
    bool failed = communicator->err.status;
    const char *state = communicator->started ? "running" : "forming";
    return json_pack("{s:o, s:o, s:I, s:I, s:I, s:s, s:o?, s:o}", "name",
                     json_text(communicator->name), "id", json_id(rank_map->id), "user",
                     json_count(communicator->user), "size", json_count(rank_map->placement.size),
                     "nodes", json_count(rank_map->placement.node_count), "state",
                     failed ? "failed" : state, "error",
                     failed ? json_text(communicator->err.text) : NULL, "ranks", ranks);
}

static json_t *describe_communicators(const struct session *session)
{
    json_t *all = json_array();
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (session_may_see(session, communicator->user))
            json_array_append_new(all, describe_communicator(communicator));
    return all;
}

static json_t *describe_joining(const struct session *asker)
{
    json_t *all = json_array();
    list_for_each(struct session, session, sessions_all(), node) {
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (!membership->communicator && session_may_see(asker, session->user))
                json_array_append_new(
                    all, json_pack("{s:o, s:I, s:I, s:I, s:i}", "name", json_text(membership->name),
                                   "user", json_count(session->user), "rank",
                                   json_count(membership->rank), "size",
                                   json_count(membership->size), "pid", session->pid));
    }
    return all;
}

static json_t *describe_gpus(void)
{
    json_t *all = json_array();
    const struct device *device;
    for (int index = 0; (device = gpus_find(index)); index++) {
        if (!gpu_device_is_open(device))
            continue;
        const struct gpu_info *info = gpu_device_info(device);
        char uuid[GPU_UUID_TEXT_SIZE];
        json_array_append_new(
            all, json_pack("{s:s, s:s, s:o, s:b, s:b}", "uuid", gpu_uuid_format(uuid, info->uuid),
                           "vendor", gpu_device_vendor_name(device), "name", json_text(info->name),
                           "concurrent", info->concurrent, "failed", gpu_device_failed(device)));
    }
    return all;
}

static json_t *status_describe(const struct session *session)
{
    size_t resident = 0;
    uv_resident_set_memory(&resident);
    char key[FINGERPRINT_SIZE];
    json_t *daemon = json_pack(
        "{s:s, s:i, s:s, s:I, s:o, s:s?, s:s?, s:s?, s:s, s:I, s:I, s:b}", "version", COLLD_VERSION,
        "pid", getpid(), "node", service.node, "uptime_seconds",
        json_count((clock_now() - service.started) / SECOND), "socket",
        json_text(service.clients.name), "listen",
        service.nodes.accepted ? service.nodes.name : NULL, "key",
        service.config.key.present ? cluster_key_fingerprint(key, &service.config.key) : NULL,
        "provider", peers_provider(), "cpu_kernels", reduce_cpu_name(), "clients",
        json_count(sessions_count() - 1), "resident_bytes", json_count(resident), "draining",
        drain_is_on());
    struct region_totals totals = region_totals();
    json_t *memory =
        json_pack("{s:I, s:I, s:I, s:I}", "regions", json_count(totals.regions), "host_bytes",
                  json_count(totals.host_bytes), "gpu_bytes", json_count(totals.gpu_bytes),
                  "scratch_bytes", json_count(scratch_total_bytes()));
    return json_pack("{s:i, s:b, s:o, s:o, s:o, s:o, s:o, s:o}", "format", JSON_FORMAT,
                     "administrator", session->admin, "daemon", daemon, "memory", memory, "gpus",
                     describe_gpus(), "peers", peers_describe(session), "communicators",
                     describe_communicators(session), "joining", describe_joining(session));
}

void status_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    session_reply_json(session, rpc_id, status_describe(session));
}
