#include "daemon/upgrade/upgrade.h"

#include "daemon/core/json.h"
#include "daemon/core/log.h"
#include "daemon/core/sibling.h"
#include "daemon/core/state_folder.h"
#include "daemon/session/drain.h"
#include "daemon/session/pending_rpc.h"
#include "daemon/telemetry/http.h"
#include "daemon/upgrade/handover.h"
#include "daemon/upgrade/launch.h"
#include "daemon/upgrade/overlap.h"
#include "proto/release.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <systemd/sd-daemon.h>

/* Each keeps its memory and its GPU contexts for as long as its jobs run. */
#define MOST_RETIRED 16

struct upgrade {
    struct pending_rpc base;
    uv_work_t launch;
    struct error err; /* of the launch */
    bool is_launched;
    uv_poll_t poll;
    uv_timer_t timer;
    int socket, output; /* the second is the new process's standard error */
    pid_t child;        /* it forks the new process, and exits */
    pid_t pid;          /* the new process's, once it has said so */
};

static struct upgrade *under_way;

static void on_timer_closed(uv_handle_t *handle)
{
    pending_rpc_free(&CONTAINER_OF(handle, struct upgrade, timer)->base);
}

static void on_poll_closed(uv_handle_t *handle)
{
    uv_close((uv_handle_t *)&CONTAINER_OF(handle, struct upgrade, poll)->timer, on_timer_closed);
}

static void upgrade_free(struct upgrade *upgrade)
{
    under_way = NULL;
    if (upgrade->is_launched) {
        uv_timer_stop(&upgrade->timer);
        uv_close((uv_handle_t *)&upgrade->poll, on_poll_closed);
    }
    close_fd(&upgrade->socket);
    close_fd(&upgrade->output);
    if (!upgrade->is_launched)
        pending_rpc_free(&upgrade->base);
}

/* Returns its wait status. */
static int upgrade_reap_child(struct upgrade *upgrade)
{
    int status = 0;
    if (upgrade->child > 0 && !kill(upgrade->child, SIGKILL))
        waitpid(upgrade->child, &status, 0);
    upgrade->child = 0;
    return status;
}

/* Appends the lines that it has written, or else how it ended. */
static void upgrade_explain(const struct upgrade *upgrade, int status, char *text, size_t size)
{
    char said[4 * ERROR_TEXT_SIZE], *rest;
    ssize_t length = read(upgrade->output, said, sizeof said - 1);
    said[length > 0 ? length : 0] = '\0';
    const char *separator = ": ";
    for (char *line = strtok_r(said, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        bool has_prefix = !strncmp(line, "colld: ", strlen("colld: "));
        text_append(text, size, "%s%s", separator, line + (has_prefix ? strlen("colld: ") : 0));
        separator = "; ";
    }
    if (length <= 0 && !upgrade->pid && WIFEXITED(status))
        text_append(text, size, ", with exit status %d", WEXITSTATUS(status));
    else if (length <= 0 && !upgrade->pid && WTERMSIG(status) != SIGKILL)
        text_append(text, size, ", by signal %d", WTERMSIG(status));
}

static void upgrade_refuse(struct session *session, uint64_t rpc_id, const char *why)
{
    struct error err;
    error_format(&err, COLL_ERR_INVALID, "colld is not upgraded, and serves as before: %s", why);
    session_refuse(session, rpc_id, &err);
}

/* A new process that is still starting exits when it finds the socket closed. */
static void upgrade_fail(struct upgrade *upgrade, const char *how)
{
    char why[ERROR_TEXT_SIZE] = "";
    text_append(why, sizeof why, "%s %s", launch_path(), how);
    upgrade_explain(upgrade, upgrade_reap_child(upgrade), why, sizeof why);
    log_line(LOG_ERR, "the upgrade has failed: %s", why);
    upgrade_refuse(upgrade->base.session, upgrade->base.rpc_id, why);
    siblings_stop_listening();
    upgrade_free(upgrade);
}

static void on_timeout(uv_timer_t *timer)
{
    struct upgrade *upgrade = CONTAINER_OF(timer, struct upgrade, timer);
    if (upgrade->pid > 0)
        kill(upgrade->pid, SIGKILL);
    upgrade_fail(upgrade, "did not get ready in time");
}

static void upgrade_offer(struct upgrade *upgrade, const char *setting, const char *value,
                          const struct listener *listener)
{
    if (listener && listener->accepted)
        handover_send(upgrade->socket, setting, value, listener->socket);
}

static void upgrade_greet(struct upgrade *upgrade, const char *pid)
{
    const struct config *config = &service.config;
    upgrade->pid = (pid_t)strtol(pid, NULL, 10);
    handover_send(upgrade->socket, "log", "", STDERR_FILENO);
    if (service.activated)
        handover_send(upgrade->socket, "activated", "", -1);
    upgrade_offer(upgrade, "socket", config->socket, &service.clients);
    upgrade_offer(upgrade, "admin_socket", config->admin_socket, &service.admins);
    upgrade_offer(upgrade, "listen", config->listen, &service.nodes);
    upgrade_offer(upgrade, "metrics_listen", config->metrics_listen, http_listener());
    handover_send(upgrade->socket, "end", "", -1);
}

/* The warnings of its start belong in the log. */
static void upgrade_log_output(const struct upgrade *upgrade)
{
    char said[ERROR_TEXT_SIZE] = "";
    upgrade_explain(upgrade, 0, said, sizeof said);
    if (*said)
        log_line(LOG_NOTICE, "process %d said as it started%s", upgrade->pid, said);
}

/* systemd hears only its main process, so it must learn of the new one before that speaks. */
static void upgrade_commit(struct upgrade *upgrade, const char *version)
{
    upgrade_reap_child(upgrade);
    upgrade_log_output(upgrade);
    bool is_final = sd_notifyf(false, "MAINPID=%d", upgrade->pid) > 0;
    if (!handover_send(upgrade->socket, drain_is_on() ? "drain" : "go", "", -1) && !is_final) {
        upgrade_fail(upgrade, "ended just as it was ready");
        return;
    }
    listener_hand_over(&service.clients);
    listener_hand_over(&service.admins);
    listener_hand_over(&service.nodes);
    http_close();
    overlap_retire();
    log_line(LOG_NOTICE, "upgraded to version %s, in process %d; process %d serves its last jobs",
             version, upgrade->pid, getpid());
    session_reply_json(upgrade->base.session, upgrade->base.rpc_id,
                       json_pack("{s:i, s:o, s:i, s:s, s:i, s:I, s:I}", "format", JSON_FORMAT,
                                 "version", json_text(version), "pid", upgrade->pid, "old_version",
                                 this_release.version, "old_pid", getpid(), "old_clients",
                                 json_count(drain_clients_left()), "old_peers",
                                 json_count(drain_peers_left())));
    upgrade_free(upgrade);
}

static void on_readable(uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    struct upgrade *upgrade = CONTAINER_OF(poll, struct upgrade, poll);
    struct handover_line line;
    bool received = handover_receive(upgrade->socket, &line);
    close_fd(&line.fd);
    if (!received)
        upgrade_fail(upgrade, "ended before it was ready");
    else if (handover_says(&line, "hello"))
        upgrade_greet(upgrade, line.argument);
    else if (handover_says(&line, "ready") && upgrade->pid > 0)
        upgrade_commit(upgrade, line.argument);
}

/* On a thread of its own: it waits for the disk, and running jobs wait for the control loop. */
static void upgrade_launch(uv_work_t *work)
{
    struct upgrade *upgrade = CONTAINER_OF(work, struct upgrade, launch);
    int pair[2] = {-1, -1}, output[2] = {-1, -1};
    CLEANUP(close_fd) int folder = state_folder_open(STATE_UNTIL_REBOOT, true, &upgrade->err);
    int error = 0;
    if (folder >= 0)
        error = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) ||
                        pipe2(output, O_CLOEXEC | O_NONBLOCK)
                    ? errno
                    : launch_beside(pair[1], output[1], &upgrade->child);
    if (error)
        error_format(&upgrade->err, COLL_ERR_INVALID, "cannot run %s: %s", launch_path(),
                     strerrordesc_np(error));
    close_fd(&pair[1]);
    close_fd(&output[1]);
    upgrade->socket = pair[0];
    upgrade->output = output[0];
}

static void on_launched(uv_work_t *work, UNUSED int status)
{
    struct upgrade *upgrade = CONTAINER_OF(work, struct upgrade, launch);
    struct error err = upgrade->err;
    if (!err.status && !service.stopping && !siblings_listen(&err)) {
        upgrade->is_launched = !uv_poll_init(&service.loop, &upgrade->poll, upgrade->socket);
        err = out_of_memory;
    }
    if (upgrade->is_launched) {
        uv_poll_start(&upgrade->poll, UV_READABLE, on_readable);
        uv_timer_init(&service.loop, &upgrade->timer);
        uv_timer_start(&upgrade->timer, on_timeout, HANDOVER_TIMEOUT_MS, 0);
        return;
    }
    upgrade_reap_child(upgrade);
    upgrade_refuse(upgrade->base.session, upgrade->base.rpc_id, err.text);
    siblings_stop_listening();
    upgrade_free(upgrade);
}

static coll_status upgrade_check(const struct session *session, struct error *err)
{
    size_t retired = 0;
    list_for_each(struct sibling, sibling, siblings_all(), node)
        retired += sibling_serves(sibling);
    if (!session->admin)
        return error_set(err, COLL_ERR_INVALID, ONLY_ADMINISTRATORS("upgrade"));
    if (under_way || service.retired)
        return error_set(err, COLL_ERR_INVALID, "another upgrade of colld %s",
                         under_way ? "is under way" : "has just come first");
    if (getpid() == 1)
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "colld is the first process of its container, whose end would end the "
                         "new one too: drain it, and replace the container");
    if (retired >= MOST_RETIRED)
        return error_set(err, COLL_ERR_LIMIT,
                         "%d processes from before earlier upgrades still serve jobs, which is "
                         "the limit: see `colld-ctl status`",
                         MOST_RETIRED);
    return COLL_OK;
}

void upgrade_query(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    struct error err;
    if (upgrade_check(session, &err)) {
        session_refuse(session, rpc_id, &err);
        return;
    }
    if ((under_way = pending_rpc_new(session, rpc_id, sizeof *under_way)))
        uv_queue_work(&service.loop, &under_way->launch, upgrade_launch, on_launched);
}

void upgrade_close(void)
{
    if (under_way && under_way->is_launched)
        upgrade_fail(under_way, "was not ready before colld was stopped");
}
