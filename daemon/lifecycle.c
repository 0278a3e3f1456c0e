#include "daemon/lifecycle.h"

#include "daemon/cluster/journal.h"
#include "daemon/cluster/network.h"
#include "daemon/comm/observer.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/core/log.h"
#include "daemon/core/sibling.h"
#include "daemon/core/state_folder.h"
#include "daemon/core/worker.h"
#include "daemon/device/idle_gpus.h"
#include "daemon/dispatch.h"
#include "daemon/engine/engine.h"
#include "daemon/ping/ping.h"
#include "daemon/ras/history.h"
#include "daemon/ras/inspection.h"
#include "daemon/ras/query.h"
#include "daemon/ras/stack.h"
#include "daemon/restart.h"
#include "daemon/session/drain.h"
#include "daemon/session/memory.h"
#include "daemon/telemetry/http.h"
#include "daemon/telemetry/metrics.h"
#include "daemon/telemetry/recording.h"
#include "daemon/telemetry/trace.h"
#include "daemon/telemetry/trace_part.h"
#include "daemon/upgrade/inheritance.h"
#include "daemon/upgrade/overlap.h"
#include "daemon/upgrade/router.h"
#include "daemon/upgrade/upgrade.h"
#include "daemon/watchdog.h"
#include "proto/release.h"

#include <errno.h>
#include <sodium.h>
#include <sys/signalfd.h>
#include <systemd/sd-daemon.h>

/* A driver that hangs must not keep the daemon from ending. */
#define SECONDS_TO_STOP 15

static uv_poll_t signals;
static int signal_fd = -1;
static const struct config_source *config_source;
static int exit_status;

static void lifecycle_stop(void)
{
    service.stopping = true;
    alarm(SECONDS_TO_STOP);
    upgrade_close();
    siblings_close();
    router_close();
    listener_close(&service.clients);
    listener_close(&service.admins);
    listener_close(&service.nodes);
    http_close();
    pings_close();
    ras_queries_close();
    trace_parts_close();
    coord_conns_close();
    sessions_close();
    coordinator_close();
}

static void lifecycle_restart(void)
{
    exit_status = service.activated ? RESTART_BY_SYSTEMD : RESTART_BY_EXEC;
    lifecycle_stop();
}

static void settings_apply(const struct config *config)
{
    log_set_level((int)config->log_level);
    quotas_read_system_limits();
    quota_set(QUOTA_CONNECTIONS, config->user_connections);
    quota_set(QUOTA_COMMUNICATORS, config->user_communicators);
    quota_set(QUOTA_REGIONS, config->user_regions);
    quota_set(QUOTA_HOST_MEMORY,
              config->user_host_memory ? config->user_host_memory : uv_get_total_memory());
    quota_set(QUOTA_GPU_MEMORY, config->user_gpu_memory);
}

static void lifecycle_reload(void)
{
    struct config fresh;
    struct error err;
    if (config_load(&fresh, config_source, &err)) {
        log_line(LOG_ERR, "keeping the old settings: %s", err.text);
        return;
    }
    if (service.config.key.present && !fresh.key.present) {
        log_line(LOG_ERR, "keeping the old settings: only a restart removes the cluster key");
        return;
    }
    char ignored[256];
    config_update(&service.config, &fresh, ignored, sizeof ignored);
    settings_apply(&service.config);
    network_apply_settings();
    log_line(LOG_INFO, "reloaded the settings");
    if (*ignored)
        log_line(LOG_WARNING, "these settings change only at a restart: %s", ignored);
}

static void on_signal(UNUSED uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    struct signalfd_siginfo signal;
    if (read(signal_fd, &signal, sizeof signal) != sizeof signal || service.stopping)
        return;
    if (signal.ssi_signo == SIGHUP) {
        char state[64];
        snprintf(state, sizeof state, "RELOADING=1\nMONOTONIC_USEC=%llu",
                 (unsigned long long)(clock_now() / MICROSECOND));
        watchdog_notify(state);
        lifecycle_reload();
        siblings_signal(SIGHUP);
        watchdog_notify("READY=1");
        return;
    }
    watchdog_notify("STOPPING=1");
    siblings_signal(SIGTERM);
    siblings_signal(SIGCONT);
    log_line(LOG_INFO, "stopping");
    lifecycle_stop();
}

/*
 * The signals are blocked for good, before any thread starts. With libuv's handlers, the default
 * action would be back while the daemon stops, and a second signal to any thread would cut the stop
 * short.
 */
static bool signals_open(void)
{
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGTERM);
    sigaddset(&awaited, SIGINT);
    sigaddset(&awaited, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &awaited, NULL);
    signal_fd = signalfd(-1, &awaited, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signal_fd < 0 || uv_poll_init(&service.loop, &signals, signal_fd))
        return false;
    uv_poll_start(&signals, UV_READABLE, on_signal);
    uv_unref((uv_handle_t *)&signals);
    return true;
}

static void on_join_failed(uid_t user, coll_status status)
{
    metrics_count_error(user, ERROR_IN_JOIN, status);
}

static void on_communicator_failed(const struct communicator *communicator)
{
    metrics_count_error(communicator->user, ERROR_IN_COMMUNICATOR, communicator->err.status);
    history_note_failure(communicator);
}

static void on_communicator_ended(const struct communicator *communicator)
{
    history_add(communicator);
    metrics_retire(communicator);
    recordings_retire(communicator);
    siblings_touch();
}

static void on_communicator_opened(const struct communicator *communicator)
{
    traces_adopt(communicator);
    trace_parts_adopt(communicator);
}

static void on_question(struct communicator *communicator, const Colld__Peer__Question *question)
{
    (question->kind >= QUESTION(TRACE) ? trace_part_answer : ras_query_answer)(communicator,
                                                                               question);
}

static void on_answer(uint64_t communicator, const Colld__Peer__Answer *answer)
{
    ras_query_take_answer(communicator, answer);
    traces_take_answer(answer);
}

static bool session_shed(struct session *session)
{
    if (memberships_end_newest(session) || memory_drop_some(session))
        return true;
    stack_socket_close(session);
    return false;
}

static bool lifecycle_start(const struct config *config)
{
    static const struct session_handler handler = {dispatch_rpc, session_shed};
    static const struct comm_observer observer = {.join_failed = on_join_failed,
                                                  .opened = on_communicator_opened,
                                                  .failed = on_communicator_failed,
                                                  .ended = on_communicator_ended,
                                                  .question = on_question,
                                                  .answer = on_answer};
    comm_observer = &observer;
    settings_apply(config);
    if (sodium_init() < 0 || !service_init(config) || !signals_open() || !sessions_init(&handler) ||
        !worker_start() || !engine_start(&service.mailbox))
        return false;
    control_conns_init();
    restart_init(lifecycle_restart, lifecycle_stop);
    inspections_init();
    idle_gpus_init();
    return true;
}

/* A socket that is -1 is made anew, if its setting asks for one. */
struct given_sockets {
    struct inherited_sockets local;
    int nodes, metrics;
};

static coll_status sockets_find(struct given_sockets *given, struct error *err)
{
    const struct config *config = &service.config;
    *given = (struct given_sockets){.nodes = -1, .metrics = -1};
    if (!inheritance_is_open()) {
        coll_status status = listener_find_inherited(&given->local, err);
        service.activated = given->local.clients >= 0;
        return status;
    }
    service.activated = inheritance_is_activated();
    if (inheritance_take("socket", config->socket, &given->local.clients, err) ||
        inheritance_take("admin_socket", config->admin_socket, &given->local.admins, err) ||
        inheritance_take("listen", config->listen, &given->nodes, err) ||
        inheritance_take("metrics_listen", config->metrics_listen, &given->metrics, err))
        return err->status;
    return COLL_OK;
}

static coll_status listen_locally(struct listener *listener, int given, const char *path,
                                  mode_t mode, void (*accepted)(int socket), struct error *err)
{
    if (given >= 0)
        return listener_inherit(listener, &service.loop, given, accepted, err);
    return *path && !service.activated
               ? listener_open_unix(listener, &service.loop, path, mode, accepted, err)
               : COLL_OK;
}

static coll_status listen_for_nodes(int given, struct error *err)
{
    const struct config *config = &service.config;
    if (given >= 0)
        return listener_inherit(&service.nodes, &service.loop, given, router_accept_node, err);
    return *config->listen ? listener_open_tcp(&service.nodes, &service.loop, config->listen,
                                               config->key.present, router_accept_node, err)
                           : COLL_OK;
}

static coll_status lifecycle_listen(struct error *err)
{
    const struct config *config = &service.config;
    struct given_sockets given;
    /*
     * The Unix sockets come last: whoever sees them may take the daemon for ready. Every user may
     * connect to the first; the folder's permissions decide who gets that far.
     */
    if (sockets_find(&given, err) || listen_for_nodes(given.nodes, err) ||
        (*config->metrics_listen && http_open(config->metrics_listen, given.metrics, err)) ||
        listen_locally(&service.clients, given.local.clients, config->socket, 0666,
                       router_accept_client, err) ||
        listen_locally(&service.admins, given.local.admins, config->admin_socket, 0600,
                       router_accept_admin, err))
        return err->status;
    return COLL_OK;
}

/* The siblings read the settings again, since they must have the same cluster key and quotas. */
static coll_status lifecycle_succeed(struct error *err)
{
    bool draining;
    if (inheritance_conclude(&draining, err))
        return err->status;
    service.clients.owns_path = !service.activated;
    service.admins.owns_path = !service.activated && service.admins.accepted;
    drain_set(draining);
    siblings_signal(SIGHUP);
    return COLL_OK;
}

static void lifecycle_announce(void)
{
    bool listens = service.nodes.accepted;
    if (http_listener())
        log_line(LOG_INFO, "serving metrics at http://%s/metrics", http_listener()->name);
    if (listens)
        sd_notifyf(false, "READY=1\nX_COLLD_LISTEN=%s", service.nodes.name);
    else
        sd_notify(false, "READY=1");
    log_line(LOG_INFO, "version %s is ready on %s%s%s", this_release.version, service.clients.name,
             listens ? " and " : "", service.nodes.name);
}

static coll_status lifecycle_open(struct error *err)
{
    if (lifecycle_listen(err))
        return err->status;
    state_folders_init();
    journal_open();
    overlap_open(watchdog_retire, lifecycle_stop);
    history_load(0);
    if (inheritance_is_open() && lifecycle_succeed(err))
        return err->status;
    overlap_become_current();
    lifecycle_announce();
    watchdog_start();
    return COLL_OK;
}

int lifecycle_run(const struct config *config, const struct config_source *source)
{
    config_source = source;
    if (!lifecycle_start(config)) {
        log_line(LOG_ERR, "cannot start: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    struct error err;
    coll_status status = lifecycle_open(&err);
    if (status) {
        log_line(LOG_ERR, "%s", err.text);
        lifecycle_stop();
    }
    uv_run(&service.loop, UV_RUN_DEFAULT);

    history_clear();
    journal_close();
    state_folders_clear();
    engine_stop();
    worker_stop();
    service_clear();
    close_fd(&signal_fd);
    return status ? EXIT_FAILURE : exit_status;
}
