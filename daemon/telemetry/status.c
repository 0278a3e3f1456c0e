/* What colld-ctl shows, as JSON. Keys are only ever added; docs/programs.md describes them. */
#include "daemon/telemetry/status.h"

#include "daemon/coordinator/coordinator.h"
#include "daemon/core/json.h"
#include "daemon/device/gpu.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/ping/ping.h"
#include "daemon/ras/query.h"
#include "daemon/ras/snapshot.h"
#include "daemon/session/drain.h"
#include "daemon/telemetry/metrics.h"
#include "daemon/telemetry/topology.h"
#include "daemon/telemetry/trace.h"
#include "kernels/cpu/cpu.h"

const char *status_lane_name(uint32_t lane)
{
    static const char *const lanes[LANE_COUNT] = {"direct", "daemon", "gpu-direct"};
    return lane < LANE_COUNT ? lanes[lane] : NULL;
}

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
    json_t *call = rank_block_last_call(rank_block, ANY_OP_QUEUE, &record)
                       ? snapshot_describe_call(&record)
                       : NULL;
    char uuid[GPU_UUID_TEXT_SIZE];
    return json_pack(
        "{s:I, s:I, s:b, s:I, s:I, s:I, s:O?, s:o?, s:s?, s:s?}", "rank", json_count(rank), "pid",
        json_count(rank_map->pids[rank]), "left", !membership, "calls",
        json_count(atomic_load(&rank_block->calls)), "bytes",
        json_count(atomic_load(&rank_block->bytes)), "waited_us",
        json_count(totals_of_member(&rank_map->shm, member).nanoseconds_waited / MICROSECOND),
        "lane", json_object_get(call, "lane"), "last_call", call, "gpu",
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
        const struct gpu_info *info = gpu_device_info(device);
        char uuid[GPU_UUID_TEXT_SIZE];
        json_array_append_new(
            all, json_pack("{s:s, s:s, s:o, s:b, s:b}", "uuid", gpu_uuid_format(uuid, info->uuid),
                           "vendor", gpu_device_vendor_name(device), "name", json_text(info->name),
                           "concurrent", info->concurrent, "failed", gpu_device_failed(device)));
    }
    return all;
}

static void control_conn_append(json_t *all, json_t *names, const char *name, const char *address,
                                const char *role)
{
    json_object_set_new(names, name, json_true());
    json_array_append_new(
        all, json_pack("{s:s, s:s, s:s}", "node", name, "address", address, "role", role));
}

/* Those with a control connection, and then the other nodes of the asker's jobs. */
static json_t *describe_peers(const struct session *asker)
{
    json_t *all = json_array(), *names = json_object();
    list_for_each(struct control_conn, conn, control_conns_all(), node)
        if (conn->greeted && conn->daemon != service.id && conn->handler->role)
            control_conn_append(all, names, conn->name, conn->address, conn->handler->role);
    list_for_each(struct communicator, communicator, communicators_all(), node) {
        const struct rank_map *rank_map = &communicator->rank_map;
        bool shown = network_info() && session_may_see(asker, communicator->user);
        char address[NET_NAME_BYTES];
        for (uint32_t node = 0; shown && node < rank_map->placement.node_count; node++)
            if (node != rank_map->self && !json_object_get(names, rank_map->nodes[node].name))
                control_conn_append(all, names, rank_map->nodes[node].name,
                                    network_show(&rank_map->net_addresses[node], address),
                                    "partner");
    }
    json_decref(names);
    return all;
}

static const char *provider_name(void)
{
    return network_info() ? network_info()->provider : NULL;
}

/* NULL until it is open. */
static json_t *describe_network(void)
{
    const struct net_info *info = network_info();
    if (!info)
        return json_null();
    json_t *rails = json_array();
    for (const struct net_rail *rail = info->rails; rail < info->rails + info->rail_count; rail++)
        json_array_append_new(rails, json_pack("{s:o, s:o}", "name", json_text(rail->name),
                                               "address", json_text(rail->address)));
    return json_pack("{s:o, s:s, s:b, s:o}", "libfabric",
                     json_sprintf("%u.%u", info->fabric_major, info->fabric_minor), "endpoints",
                     info->connected ? "connected" : "connectionless", "gpu_memory",
                     info->gpu_memory, "interfaces", rails);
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
        "provider", provider_name(), "cpu_kernels", reduce_cpu_name(), "clients",
        json_count(sessions_count() - 1), "resident_bytes", json_count(resident), "draining",
        drain_is_on());
    struct region_totals totals = region_totals();
    json_t *memory =
        json_pack("{s:I, s:I, s:I, s:I}", "regions", json_count(totals.regions), "host_bytes",
                  json_count(totals.host_bytes), "gpu_bytes", json_count(totals.gpu_bytes),
                  "scratch_bytes", json_count(scratch_total_bytes()));
    return json_pack("{s:i, s:b, s:o, s:o, s:o, s:o, s:o, s:o}", "format", JSON_FORMAT,
                     "administrator", session->admin, "daemon", daemon, "memory", memory, "gpus",
                     describe_gpus(), "peers", describe_peers(session), "communicators",
                     describe_communicators(session), "joining", describe_joining(session));
}

void status_reply_text(struct session *session, uint64_t rpc_id, const char *text)
{
    if (!text) {
        session_refuse(session, rpc_id, &out_of_memory);
        return;
    }
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_JSON;
    reply.json = (char *)text;
    session_reply(session, rpc_id, &reply, NULL, 0);
}

void status_reply(struct session *session, uint64_t rpc_id, json_t *value)
{
    CLEANUP(free_pointer) char *text = value ? json_dumps(value, JSON_COMPACT) : NULL;
    json_decref(value);
    status_reply_text(session, rpc_id, text);
}

struct survey {
    struct session_work base;
    json_t *topology;
};

static void survey_run(struct work_item *work_item)
{
    CONTAINER_OF(work_item, struct survey, base.work_item)->topology = topology_describe();
}

static void survey_done(struct work_item *work_item)
{
    struct survey *survey = CONTAINER_OF(work_item, struct survey, base.work_item);
    json_object_set_new(survey->topology, "node", json_string(service.node));
    json_object_set_new(survey->topology, "provider", json_pack("s?", provider_name()));
    json_object_set_new(survey->topology, "network", describe_network());
    json_object_set_new(survey->topology, "peers", describe_peers(survey->base.session));
    status_reply(survey->base.session, survey->base.rpc_id, survey->topology);
    session_work_item_free(&survey->base);
}

static void query_status(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    status_reply(session, rpc_id, status_describe(session));
}

static void query_metrics(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    status_reply(session, rpc_id, metrics_describe(session));
}

static void query_topology(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    struct survey *survey = session_work_item_new(session, rpc_id, sizeof *survey);
    if (survey)
        work_item_start(&survey->base.work_item, survey_run, survey_done);
}

/* Plain text, so that the library needs no JSON parser. */
static void query_coordinator(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    char address[HOST_PORT_TEXT_SIZE];
    status_reply_text(session, rpc_id, coordinator_address(address));
}

/* A topic is a name, and for some a space and an argument. */
void status_query(struct session *session, uint64_t rpc_id, const Colld__Query *query)
{
    static const struct {
        const char *name;
        void (*answer)(struct session *session, uint64_t rpc_id, const char *argument);
    } topics[] = {
        {"status", query_status},
        {"topology", query_topology},
        {"coordinator", query_coordinator},
        {"ping", ping_start},
        {"drain", drain_query},
        {"metrics", query_metrics},
        {"trace", trace_query},
        {"pulse", stall_heartbeat},
        {"examine", ras_query_inspect},
        {"history", ras_query_history},
        {"abort", abort_selected},
    };
    size_t length = strcspn(query->topic, " ");
    for (size_t i = 0; i < ARRAY_SIZE(topics); i++) {
        if (strlen(topics[i].name) == length && !strncmp(query->topic, topics[i].name, length)) {
            topics[i].answer(session, rpc_id, query->topic + length + (query->topic[length] != 0));
            return;
        }
    }
    session_refuse(session, rpc_id,
                   &(struct error){COLL_ERR_UNSUPPORTED, "colld does not know this topic"});
}
