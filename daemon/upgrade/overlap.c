#include "daemon/upgrade/overlap.h"

#include "daemon/coordinator/coordinator.h"
#include "daemon/core/log.h"
#include "daemon/device/region.h"
#include "daemon/ras/history.h"
#include "daemon/session/drain.h"
#include "daemon/telemetry/metrics.h"
#include "daemon/telemetry/metrics_sum.h"
#include "daemon/upgrade/migration.h"
#include "daemon/upgrade/router.h"
#include "proto/release.h"

#define METRICS_INTERVAL (1 * SECOND)
/* A sibling that is silent so long does not keep this process from ending. */
#define LONGEST_LEAVE (5 * SECOND)

static struct {
    void (*retired)(void), (*stop)(void);
    uv_idle_t ending;
    Colld__Sibling__Stage stage;
    uint64_t left_at, metrics_at;
    bool is_superseded;
    uint64_t serial;
    ProtobufCBinaryData last; /* the latest report, packed without its serial */
} overlap;

/* --- Reporting --- */

struct usages {
    Colld__Sibling__Usage *all;
    size_t count;
};

static void usages_add(struct account *account, void *context)
{
    struct usages *usages = context;
    for (int quota = 0; quota < QUOTAS_WITH_SETTINGS; quota++) {
        Colld__Sibling__Usage usage = COLLD__SIBLING__USAGE__INIT, *all;
        usage.user = account->user;
        usage.setting = (char *)quota_setting(quota);
        usage.amount = account->used[quota];
        if (usage.amount && (all = reallocarray(usages->all, usages->count + 1, sizeof *all))) {
            all[usages->count++] = usage;
            usages->all = all;
        }
    }
}

/* Raises the serial if the report differs from the last. */
static void report_compare(const Colld__Sibling__Report *report)
{
    size_t size = colld__sibling__report__get_packed_size(report);
    uint8_t *bytes = malloc(size);
    if (bytes)
        colld__sibling__report__pack(report, bytes);
    overlap.serial += !bytes || !overlap.last.data || size != overlap.last.len ||
                      memcmp(bytes, overlap.last.data, size) != 0;
    free(overlap.last.data);
    overlap.last = (ProtobufCBinaryData){size, bytes};
}

static void report_send(Colld__Sibling__Report *report)
{
    report_compare(report);
    report->serial = overlap.serial;
    Colld__Sibling__Message message = COLLD__SIBLING__MESSAGE__INIT;
    message.body_case = SIBLING_BODY(REPORT);
    message.report = report;
    list_for_each(struct sibling, sibling, siblings_all(), node) {
        if (sibling->sent != overlap.serial && !framed_socket_is_behind(sibling->connection)) {
            sibling_send(sibling, &message, NULL, 0);
            sibling->sent = overlap.serial;
        }
    }
}

static Colld__Sibling__Report report_begin(void)
{
    Colld__Sibling__Report report = COLLD__SIBLING__REPORT__INIT;
    report.daemon = service.id;
    report.started = service.started;
    report.version = (char *)this_release.version;
    report.client_protocol = this_release.client_protocol;
    report.peer_protocol = this_release.peer_protocol;
    report.stage = overlap.stage;
    report.draining = drain_is_on();
    report.clients = drain_clients_left();
    report.peers = drain_peers_left();
    report.host_bytes = region_totals().host_bytes;
    return report;
}

static void report_publish(const struct claims *own)
{
    Colld__Sibling__Report report = report_begin();
    struct usages usages = {0};
    accounts_visit(usages_add, &usages);
    CLEANUP(free_pointer) void *all = usages.all;
    CLEANUP(free_pointer)
    Colld__Sibling__Usage **pointers = calloc(usages.count + 1, sizeof(void *));
    CLEANUP(free_pointer) uint32_t *pids = calloc(sessions_count() + 1, sizeof *pids);
    if (!pointers || !pids)
        return;
    for (report.usages = pointers; report.n_usages < usages.count; report.n_usages++)
        pointers[report.n_usages] = &usages.all[report.n_usages];
    report.pids = pids;
    list_for_each(struct session, session, sessions_all(), node)
        if (session->pid && !session->only_queries && !session->is_outdated)
            pids[report.n_pids++] = (uint32_t)session->pid;
    report.claims = own->claims;
    report.n_claims = own->count;
    report_send(&report);
}

static void metrics_publish(bool now)
{
    if (!now && clock_now() - overlap.metrics_at < METRICS_INTERVAL)
        return;
    overlap.metrics_at = clock_now();
    json_auto_t *document = metrics_describe_own();
    CLEANUP(free_pointer) char *text = json_dumps(document, JSON_COMPACT);
    Colld__Sibling__Message message = COLLD__SIBLING__MESSAGE__INIT;
    message.body_case = SIBLING_BODY(METRICS);
    message.metrics = text;
    list_for_each(struct sibling, sibling, siblings_all(), node)
        if (text && (now || !framed_socket_is_behind(sibling->connection)))
            sibling_send(sibling, &message, NULL, 0);
}

/* --- Ending --- */

static bool process_is_needed(void)
{
    list_for_each(struct control_conn, conn, control_conns_all(), node)
        if (conn->authenticated ? conn->handler->in_use(conn) : !conn->handler->calls)
            return true;
    return sessions_count() || !list_empty(communicators_all()) || history_is_writing() ||
           !router_is_idle();
}

/* Whatever a sibling passed on before it saw that this process is leaving has arrived by then. */
static bool siblings_have_let_go(void)
{
    list_for_each(struct sibling, sibling, siblings_all(), node)
        if (sibling->seen < overlap.serial && clock_now() - overlap.left_at < LONGEST_LEAVE)
            return false;
    return true;
}

static void retirement_review(void)
{
    bool was_leaving = overlap.stage == STAGE(LEAVING), leaves = !process_is_needed();
    overlap.stage = leaves ? STAGE(LEAVING) : STAGE(RETIRED);
    overlap.left_at = was_leaving ? overlap.left_at : clock_now();
    metrics_publish(leaves && !was_leaving);
}

static void on_ending(uv_idle_t *idle)
{
    uv_idle_stop(idle);
    if (service.stopping || process_is_needed() || !siblings_have_let_go())
        return;
    log_line(LOG_INFO, "process %d has served its last job, and ends", getpid());
    overlap.stop();
}

static void on_review(void)
{
    struct claims own;
    if (service.retired)
        retirement_review();
    if (!claims_make(&own))
        return;
    report_publish(&own);
    migration_review(&own, overlap.serial);
    free(own.claims);
    if (overlap.stage == STAGE(LEAVING))
        uv_idle_start(&overlap.ending, on_ending);
}

/* --- What the siblings report --- */

static void account_count_siblings(struct account *account, UNUSED void *context)
{
    for (int quota = 0; quota < QUOTAS_WITH_SETTINGS; quota++) {
        uint64_t amount = 0;
        list_for_each(struct sibling, sibling, siblings_all(), node) {
            for (size_t i = 0; i < sibling->report->n_usages; i++) {
                const Colld__Sibling__Usage *usage = sibling->report->usages[i];
                if (usage->user == account->user && !strcmp(usage->setting, quota_setting(quota)))
                    amount += usage->amount;
            }
        }
        account->used_by_siblings[quota] = amount;
    }
}

static void siblings_apply(void)
{
    accounts_visit(account_count_siblings, NULL);
    bool was_superseded = overlap.is_superseded;
    overlap.is_superseded = sibling_newer(this_release.peer_protocol);
    if (overlap.is_superseded && !was_superseded && !service.stopping)
        coordinator_step_aside();
}

static void on_reported(struct sibling *sibling)
{
    const Colld__Sibling__Report *report = sibling->report;
    for (size_t i = 0; i < report->n_usages; i++)
        account_of(report->usages[i]->user);
    siblings_apply();
    if (service.retired && report->stage == STAGE(CURRENT) && report->started > service.started)
        drain_set(report->draining);
    if (report->stage == STAGE(STARTING))
        metrics_publish(true);
    if (report->stage == STAGE(LEAVING))
        history_load(report->daemon);
}

static void on_message(struct sibling *sibling, const Colld__Sibling__Message *message)
{
    if (message->body_case == SIBLING_BODY(CONNECTION))
        router_take(sibling, message->connection);
    else if (message->body_case == SIBLING_BODY(REGION))
        migration_take_region(sibling, message->region);
    else if (message->body_case == SIBLING_BODY(SESSION))
        migration_take_session(sibling, message->session);
}

static void on_ended(struct sibling *sibling)
{
    migration_clear(sibling);
    siblings_apply();
    if (service.stopping)
        return;
    if (sibling_serves(sibling))
        history_load(sibling->report->daemon);
    if (!service.retired)
        metrics_sum_keep(sibling->metrics);
}

void overlap_open(void (*retired)(void), void (*stop)(void))
{
    static const struct sibling_handler handler = {on_review, on_reported, on_message, on_ended};
    overlap.retired = retired;
    overlap.stop = stop;
    uv_idle_init(&service.loop, &overlap.ending);
    siblings_open(&handler);
}

void overlap_become_current(void)
{
    overlap.stage = STAGE(CURRENT);
    siblings_touch();
}

void overlap_retire(void)
{
    service.retired = true;
    overlap.retired();
    history_store_all();
    metrics_publish(true);
    on_review();
    siblings_touch();
}
