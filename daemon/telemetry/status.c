#include "daemon/telemetry/status.h"

#include "daemon/core/json.h"
#include "daemon/core/sibling.h"
#include "daemon/device/gpu.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/ras/activity.h"
#include "daemon/session/drain.h"
#include "daemon/telemetry/peers.h"
#include "kernels/cpu/cpu.h"
#include "proto/release.h"

static json_t *describe_communicators(const struct session *session)
{
    json_t *all = json_array();
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (session_may_see(session, communicator->user))
            json_array_append_new(all, activity_describe(communicator));
    return all;
}

static json_t *describe_joining(const struct session *asker)
{
    json_t *all = json_array();
    list_for_each(struct session, session, sessions_all(), node) {
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (!membership->communicator && session_may_see(asker, session->user))
                json_array_append_new(all, activity_describe_join(membership));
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

static json_t *describe_retired(void)
{
    json_t *all = json_array();
    list_for_each(struct sibling, sibling, siblings_all(), node) {
        const Colld__Sibling__Report *report = sibling->report;
        if (sibling_serves(sibling) && report->started < service.started)
            json_array_append_new(
                all, json_pack("{s:o, s:i, s:I, s:I, s:I}", "version", json_text(report->version),
                               "pid", sibling->pid, "uptime_seconds",
                               json_count((clock_now() - report->started) / SECOND), "clients",
                               json_count(report->clients), "peers", json_count(report->peers)));
    }
    return all;
}

static json_t *status_describe(const struct session *session)
{
    size_t resident = 0;
    uv_resident_set_memory(&resident);
    char key[FINGERPRINT_SIZE];
    json_t *daemon = json_pack(
        "{s:s, s:i, s:s, s:I, s:o, s:s?, s:s?, s:s?, s:s, s:I, s:I, s:b}", "version",
        this_release.version, "pid", getpid(), "node", service.node, "uptime_seconds",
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
    return json_pack("{s:i, s:b, s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "format", JSON_FORMAT,
                     "administrator", session->admin, "daemon", daemon, "retired",
                     describe_retired(), "memory", memory, "gpus", describe_gpus(), "peers",
                     peers_describe(session), "communicators", describe_communicators(session),
                     "joining", describe_joining(session));
}

void status_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    session_reply_json(session, rpc_id, status_describe(session));
}
