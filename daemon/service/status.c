/* What colld-ctl shows, as JSON. Keys are only ever added; docs/programs.md describes them. */
#include "base/text.h"
#include "daemon/device/device.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/service/communicator.h"
#include "daemon/service/topology.h"

#define STATUS_FORMAT 1

static json_int_t number(uint64_t value)
{
    return (json_int_t)min_u64(value, INT64_MAX);
}

/* JSON must be valid UTF-8, which a name or a cut text need not be. */
static json_t *string(const char *text)
{
    char safe[4 * FAULT_TEXT_SIZE];
    json_t *value = json_string(text);
    return value ? value : json_string(text_escape(safe, sizeof safe, text));
}

static json_t *describe_call(const struct record *record)
{
    static const char *const lanes[LANE_COUNT] = {"direct", "daemon", "gpu-direct"};
    const struct signature *signature = &record->signature;
    return json_pack("{s:s, s:I, s:I, s:s?, s:s?}", "collective", signature_traits(signature)->name,
                     "number", number(record->turn + signature->refused), "count",
                     number(signature->count), "type", dtype_name(signature->dtype), "lane",
                     record->lane < LANE_COUNT ? lanes[record->lane] : NULL);
}

static json_t *describe_member(const struct communicator *communicator, uint32_t member)
{
    static const char *const placements[GPU_PLACEMENT_COUNT] = {NULL, "daemon", "ranks",
                                                                "ranks-and-daemon", "through-host"};
    const struct roster *roster = &communicator->roster;
    const struct membership *membership = communicator->memberships[member];
    const struct desk *desk = &roster->board.desks[member];
    uint32_t rank = roster_rank(roster, member), placement = atomic_load(&desk->gpu_placement);
    struct record record;
    json_t *call = desk_last_call(desk, ANY_TRACK, &record) ? describe_call(&record) : NULL;
    char uuid[GPU_UUID_TEXT_SIZE];
    return json_pack(
        "{s:I, s:I, s:b, s:I, s:I, s:O?, s:o?, s:s?, s:s?}", "rank", number(rank), "pid",
        number(roster->pids[rank]), "left", !membership, "calls", number(atomic_load(&desk->calls)),
        "bytes", number(atomic_load(&desk->bytes)), "lane", json_object_get(call, "lane"),
        "last_call", call, "gpu",
        membership && membership->has_gpu ? gpu_uuid_format(uuid, membership->gpu) : NULL,
        "gpu_placement", placement < GPU_PLACEMENT_COUNT ? placements[placement] : NULL);
}

static json_t *describe_communicator(const struct communicator *communicator)
{
    const struct roster *roster = &communicator->roster;
    json_t *ranks = json_array();
    for (uint32_t member = 0; member < roster->board.members; member++)
        json_array_append_new(ranks, describe_member(communicator, member));
    char id[17];
    snprintf(id, sizeof id, "%016llx", (unsigned long long)roster->id);
    bool failed = communicator->fault.status;
    const char *state = communicator->started ? "running" : "forming";
    return json_pack("{s:o, s:s, s:I, s:I, s:I, s:s, s:o?, s:o}", "name",
                     string(communicator->name), "id", id, "user", number(communicator->user),
                     "size", number(roster->placement.size), "nodes",
                     number(roster->placement.node_count), "state", failed ? "failed" : state,
                     "error", failed ? string(communicator->fault.text) : NULL, "ranks", ranks);
}

static bool session_may_see(const struct session *session, uid_t user)
{
    return session->user == user || session->user == 0 || session->user == geteuid();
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
                    all, json_pack("{s:o, s:I, s:I, s:I, s:i}", "name", string(membership->name),
                                   "user", number(session->user), "rank", number(membership->rank),
                                   "size", number(membership->size), "pid", session->pid));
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
                           "vendor", gpu_device_vendor(device), "name", string(info->name),
                           "concurrent", info->concurrent, "failed", gpu_device_failed(device)));
    }
    return all;
}

static json_t *describe_peers(void)
{
    json_t *all = json_array();
    list_for_each(struct peer, peer, peers_all(), node)
        if (peer->greeted && peer->daemon != service.id)
            json_array_append_new(all, json_pack("{s:s, s:s, s:s}", "node", peer->name, "address",
                                                 peer->address, "role", peer->handler->role));
    return all;
}

static json_t *status_describe(const struct session *session)
{
    size_t resident = 0;
    uv_resident_set_memory(&resident);
    json_t *daemon = json_pack("{s:s, s:i, s:s, s:I, s:o, s:s?, s:s?, s:s, s:I, s:I}", "version",
                               COLLD_VERSION, "pid", getpid(), "node", service.node,
                               "uptime_seconds", number((clock_now() - service.started) / SECOND),
                               "socket", string(service.clients.name), "listen",
                               service.nodes.accepted ? service.nodes.name : NULL, "provider",
                               uplinks_provider(), "cpu_kernels", reduce_cpu_name(), "clients",
                               number(sessions_count() - 1), "resident_bytes", number(resident));
    struct region_totals totals = region_totals();
    json_t *memory =
        json_pack("{s:I, s:I, s:I, s:I}", "regions", number(totals.regions), "host_bytes",
                  number(totals.host_bytes), "gpu_bytes", number(totals.gpu_bytes), "scratch_bytes",
                  number(scratch_total_bytes()));
    return json_pack("{s:i, s:o, s:o, s:o, s:o, s:o, s:o}", "format", STATUS_FORMAT, "daemon",
                     daemon, "memory", memory, "gpus", describe_gpus(), "peers", describe_peers(),
                     "communicators", describe_communicators(session), "joining",
                     describe_joining(session));
}

/* Takes the value. */
static void reply_with(struct session *session, uint64_t ask, json_t *value)
{
    CLEANUP(free_pointer) char *text = value ? json_dumps(value, JSON_COMPACT) : NULL;
    json_decref(value);
    if (!text) {
        session_refuse(session, ask, &out_of_memory);
        return;
    }
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_JSON;
    reply.json = text;
    session_reply(session, ask, &reply, NULL, 0);
}

struct survey {
    struct session_errand base;
    json_t *topology;
};

static void survey_run(struct errand *errand)
{
    CONTAINER_OF(errand, struct survey, base.errand)->topology = topology_describe();
}

static void survey_done(struct errand *errand)
{
    struct survey *survey = CONTAINER_OF(errand, struct survey, base.errand);
    json_object_set_new(survey->topology, "node", json_string(service.node));
    json_object_set_new(survey->topology, "provider", json_pack("s?", uplinks_provider()));
    json_object_set_new(survey->topology, "peers", describe_peers());
    reply_with(survey->base.session, survey->base.ask, survey->topology);
    session_errand_free(&survey->base);
}

void status_query(struct session *session, uint64_t ask, const Colld__Query *query)
{
    struct survey *survey;
    if (!strcmp(query->topic, "status"))
        reply_with(session, ask, status_describe(session));
    else if (strcmp(query->topic, "topology") != 0)
        session_refuse(session, ask,
                       &(struct fault){COLL_ERR_UNSUPPORTED, "colld does not know this topic"});
    else if ((survey = session_errand_new(session, ask, sizeof *survey)))
        errand_start(&survey->base.errand, survey_run, survey_done);
}
