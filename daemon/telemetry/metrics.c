#include "daemon/telemetry/metrics.h"

#include "daemon/core/json.h"
#include "daemon/core/sibling.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/ras/activity.h"
#include "daemon/session/drain.h"
#include "daemon/telemetry/metrics_sum.h"
#include "proto/release.h"

#define MAX_USERS 1024
#define OTHER_USERS ((uid_t) - 1) /* share the last entry */
#define STATUS_ROOM 32

struct user_metrics {
    uid_t user;
    uint64_t errors[ERROR_STAGES][STATUS_ROOM];
    struct call_sums retired[COLLECTIVE_COUNT];
    struct call_sums current[COLLECTIVE_COUNT]; /* with live communicators, as of the last look */
    uint64_t longest_join;                      /* likewise */
};

static struct user_metrics usages[MAX_USERS]; /* Only those in use are ever touched. */
static size_t usage_count;

static struct user_metrics *usage_of(uid_t user)
{
    for (size_t i = 0; i < usage_count; i++)
        if (usages[i].user == user || usages[i].user == OTHER_USERS)
            return &usages[i];
    usages[usage_count].user = usage_count + 1 < MAX_USERS ? user : OTHER_USERS;
    return &usages[usage_count++];
}

static void totals_add_shm(struct call_sums totals[COLLECTIVE_COUNT], const struct shm *shm)
{
    for (uint32_t member = 0; member < shm->members; member++)
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            call_sums_add(&totals[collective], shm, member, collective);
}

void metrics_count_error(uid_t user, enum error_stage stage, coll_status status)
{
    if ((unsigned)status < STATUS_ROOM && status_name(status))
        usage_of(user)->errors[stage][status]++;
}

void metrics_retire(const struct communicator *communicator)
{
    totals_add_shm(usage_of(communicator->user)->retired, &communicator->rank_map.shm);
}

static void usages_update(void)
{
    for (size_t i = 0; i < usage_count; i++) {
        memcpy(usages[i].current, usages[i].retired, sizeof usages[i].current);
        usages[i].longest_join = 0;
    }
    list_for_each(struct session, session, sessions_all(), node)
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (!membership->joined) {
                uint64_t *longest = &usage_of(session->user)->longest_join;
                *longest = max_u64(*longest, membership_stalled_for(membership));
            }
    list_for_each(struct communicator, communicator, communicators_all(), node)
        totals_add_shm(usage_of(communicator->user)->current, &communicator->rank_map.shm);
}

/* Returns its array of samples, which it owns. */
static json_t *metric_add(json_t *metrics, const char *name, const char *type, const char *help)
{
    json_t *metric =
        json_pack("{s:s, s:s, s:s, s:[]}", "name", name, "type", type, "help", help, "samples");
    return json_array_append_new(metrics, metric) ? NULL : json_object_get(metric, "samples");
}

/* Takes the value, and shares the labels. */
static void sample_add(json_t *samples, json_t *labels, json_t *value)
{
    json_array_append_new(samples, json_pack("{s:O, s:o}", "labels", labels, "value", value));
}

static json_t *json_whole(uint64_t value)
{
    return json_integer(json_count(value));
}

static json_t *json_seconds(uint64_t nanoseconds)
{
    return json_real((double)nanoseconds / SECOND);
}

static json_t *json_user(uid_t user)
{
    return user == OTHER_USERS ? json_string("other") : json_sprintf("%u", user);
}

static void gauge_add(json_t *metrics, const char *name, uint64_t value, const char *help)
{
    json_auto_t *labels = json_object();
    sample_add(metric_add(metrics, name, "gauge", help), labels, json_whole(value));
}

static void faulty_paths_add(json_t *metrics)
{
    static struct net_faulty_path paths[NET_MAX_FAULTY_PATHS];
    uint32_t count = network_net() ? net_faulty_paths(network_net(), paths) : 0;
    json_t *samples = metric_add(metrics, "colld_path_faults_total", "counter",
                                 "Such links, by the address at their other end.");
    for (const struct net_faulty_path *path = paths; path < paths + count; path++) {
        json_auto_t *labels = json_pack("{s:o, s:o, s:s}", "interface",
                                        json_text(network_info()->rails[path->rail].name), "rail",
                                        json_sprintf("%u", path->rail), "peer", path->address);
        sample_add(samples, labels, json_whole(path->faults));
    }
}

static void network_metrics_add(json_t *metrics)
{
    const struct net_info *info = network_info();
    json_t *samples = metric_add(metrics, "colld_link_faults_total", "counter",
                                 "Links to other daemons that ended unasked.");
    for (uint32_t i = 0; info && i < info->rail_count; i++) {
        json_auto_t *labels = json_pack("{s:o, s:o}", "interface", json_text(info->rails[i].name),
                                        "rail", json_sprintf("%u", i));
        sample_add(samples, labels, json_whole(net_rail_faults(network_net(), i)));
    }
    faulty_paths_add(metrics);
    gauge_add(metrics, "colld_pool_bytes",
              net_pooled_bytes(NET_MEMORY_HOST) + net_pooled_bytes(NET_MEMORY_CUDA),
              "Memory for chunks on their way between nodes.");
}

static void describe_daemon(json_t *metrics)
{
    json_auto_t *labels =
        json_pack("{s:s, s:s}", "version", this_release.version, "node", service.node);
    sample_add(metric_add(metrics, "colld_info", "gauge", "The daemon's version and node."), labels,
               json_whole(1));
    size_t resident = 0, communicators = 0, processes = 1;
    list_for_each(struct sibling, sibling, siblings_all(), node)
        processes += sibling_serves(sibling);
    uv_resident_set_memory(&resident);
    list_for_each(struct communicator, communicator, communicators_all(), node)
        communicators++;
    struct region_totals regions = region_totals();
    gauge_add(metrics, "colld_uptime_seconds", (clock_now() - service.started) / SECOND,
              "Time since the daemon started.");
    gauge_add(metrics, "colld_processes", processes,
              "Above 1 while jobs from before an upgrade run.");
    gauge_add(metrics, "colld_draining", drain_is_on(), "1 while new jobs are refused.");
    gauge_add(metrics, "colld_clients", sessions_count(), "Open connections of clients.");
    gauge_add(metrics, "colld_communicators", communicators, "Communicators on this node.");
    gauge_add(metrics, "colld_resident_bytes", resident, "The daemon's resident memory.");
    gauge_add(metrics, "colld_shared_host_bytes", regions.host_bytes,
              "Host memory shared with clients.");
    gauge_add(metrics, "colld_shared_gpu_bytes", regions.gpu_bytes,
              "GPU memory shared with clients.");
    network_metrics_add(metrics);
    gauge_add(metrics, "colld_scratch_bytes", scratch_total_bytes(), "Memory for partial results.");
}

static json_t *describe_histogram(const struct call_sums *totals)
{
    json_t *buckets = json_array();
    uint64_t calls = 0;
    for (int bucket = 0; bucket < LATENCY_BUCKETS - 1; bucket++) {
        calls += totals->buckets[bucket];
        json_array_append_new(buckets,
                              json_pack("{s:o, s:o}", "le", json_seconds(latency_bounds[bucket]),
                                        "count", json_whole(calls)));
    }
    return json_pack("{s:o, s:o, s:o}", "buckets", buckets, "sum",
                     json_seconds(totals->nanoseconds), "count", json_whole(totals->calls));
}

static bool is_visible(const struct session *session, uid_t user)
{
    return !session || session_may_see(session, user);
}

static void describe_calls(json_t *metrics, const struct session *session)
{
    json_t *calls = metric_add(metrics, "colld_calls_total", "counter",
                               "Calls that ranks on this node have finished.");
    json_t *bytes = metric_add(metrics, "colld_bytes_total", "counter", "Bytes of those calls.");
    json_t *durations = metric_add(metrics, "colld_call_duration_seconds", "histogram",
                                   "Time from a call's start to its end.");
    for (const struct user_metrics *usage = usages; usage < usages + usage_count; usage++) {
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            const struct call_sums *totals = &usage->current[collective];
            if (!totals->calls || !is_visible(session, usage->user))
                continue;
            json_auto_t *labels = json_pack("{s:o, s:s}", "user", json_user(usage->user),
                                            "collective", collective_traits[collective].name);
            sample_add(calls, labels, json_whole(totals->calls));
            sample_add(bytes, labels, json_whole(totals->bytes));
            sample_add(durations, labels, describe_histogram(totals));
        }
    }
}

static void describe_errors_of(json_t *samples, const struct user_metrics *usage)
{
    static const char *const stages[ERROR_STAGES] = {"join", "communicator"};
    for (int stage = 0; stage < ERROR_STAGES; stage++) {
        for (int status = 0; status < STATUS_ROOM; status++) {
            if (!usage->errors[stage][status])
                continue;
            json_auto_t *labels =
                json_pack("{s:o, s:s, s:s}", "user", json_user(usage->user), "stage", stages[stage],
                          "status", status_name((coll_status)status));
            sample_add(samples, labels, json_whole(usage->errors[stage][status]));
        }
    }
}

static void describe_errors(json_t *metrics, const struct session *session)
{
    json_t *samples = metric_add(metrics, "colld_errors_total", "counter",
                                 "Ranks whose join failed, and communicators that failed.");
    for (const struct user_metrics *usage = usages; usage < usages + usage_count; usage++)
        if (is_visible(session, usage->user))
            describe_errors_of(samples, usage);
}

static json_t *json_label(const char *text, bool shown)
{
    char safe[SHOWN_NAME_SIZE];
    return shown && *text ? json_string(text_escape(safe, sizeof safe, text)) : NULL;
}

/* Prometheus has a label "job" of its own. */
static json_t *describe_rank_labels(const struct communicator *communicator, uint32_t member,
                                    bool named)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    uint32_t rank = rank_map_rank(rank_map, member);
    return json_pack("{s:o, s:o*, s:o, s:o, s:o, s:o*, s:o*}", "user",
                     json_user(communicator->user), "communicator",
                     json_label(communicator->name, named), "id", json_id(rank_map->id), "rank",
                     json_sprintf("%u", rank), "global_rank",
                     json_sprintf("%u", global_rank(rank_map->global_ranks, rank)), "description",
                     json_label(communicator->labels.description, named), "job_id",
                     json_label(communicator->labels.job, named));
}

static void describe_ranks(json_t *metrics, const struct session *session, bool named)
{
    json_t *calls = metric_add(metrics, "colld_rank_calls_total", "counter",
                               "Calls that a rank of a live communicator has finished.");
    json_t *waits = metric_add(metrics, "colld_rank_wait_seconds_total", "counter",
                               "Time that those calls waited for the other ranks to arrive.");
    json_t *started = metric_add(metrics, "colld_rank_collectives_started_total", "counter",
                                 "Collectives that it has started. A late rank has fewer.");
    json_t *stalls = metric_add(metrics, "colld_rank_stall_seconds", "gauge",
                                "How long it has been in a call that has not ended.");
    list_for_each(struct communicator, communicator, communicators_all(), node) {
        const struct shm *shm = &communicator->rank_map.shm;
        if (!is_visible(session, communicator->user))
            continue;
        for (uint32_t member = 0; member < shm->members; member++) {
            json_auto_t *labels = describe_rank_labels(communicator, member, named);
            struct call_sums totals = member_totals(shm, member);
            sample_add(calls, labels, json_whole(totals.calls));
            sample_add(waits, labels, json_seconds(totals.nanoseconds_waited));
            sample_add(started, labels,
                       json_whole(shm_seq_started(shm, member, COLLECTIVE_OP_QUEUE)));
            sample_add(stalls, labels,
                       json_seconds(membership_stalled_for(communicator->memberships[member])));
        }
    }
}

static void describe_joins(json_t *metrics, const struct session *session)
{
    json_t *samples = metric_add(metrics, "colld_join_stall_seconds", "gauge",
                                 "How long a user's oldest unfinished join has waited.");
    for (const struct user_metrics *usage = usages; usage < usages + usage_count; usage++) {
        json_auto_t *labels = json_pack("{s:o}", "user", json_user(usage->user));
        if (is_visible(session, usage->user))
            sample_add(samples, labels, json_seconds(usage->longest_join));
    }
}

static json_t *describe_process(const struct session *session, bool named)
{
    json_t *metrics = json_array();
    usages_update();
    describe_daemon(metrics);
    describe_calls(metrics, session);
    describe_errors(metrics, session);
    describe_ranks(metrics, session, named);
    describe_joins(metrics, session);
    metrics_sum_add_kept(metrics, session);
    return json_pack("{s:i, s:o}", "format", JSON_FORMAT, "metrics", metrics);
}

json_t *metrics_describe_own(void)
{
    return describe_process(NULL, true);
}

json_t *metrics_describe(const struct session *session)
{
    bool named = session || service.config.metrics_labels;
    json_t *document = describe_process(session, named);
    metrics_sum_add_siblings(json_object_get(document, "metrics"), session, named);
    return document;
}

void metrics_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    session_reply_json(session, rpc_id, metrics_describe(session));
}
