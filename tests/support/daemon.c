#include "tests/support/daemon.h"

#include "proto/rpc.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#define DAEMON_TIMEOUT (15 * SECOND)
#define LISTEN_KEY "X_COLLD_LISTEN="

static _Noreturn void daemon_exec(const struct daemon *daemon, const char *notify)
{
    char *setting = getenv("COLLD_TEST_DAEMON_ENV");
    if (setting && *setting)
        putenv(strdup(setting));
    setenv("NOTIFY_SOCKET", notify, 1);
    char path[PATH_MAX];
    const char *trusted = getenv("COLLD_TEST_TRUSTED") ? "--set=trusted_interfaces=*" : NULL;
    execl(process_locate(path, "bin/colld"), "colld", "--quiet", "--socket", daemon->socket,
          "--listen", *daemon->address ? daemon->address : "127.0.0.1:0", trusted, NULL);
    perror(path);
    _exit(EXIT_FAILURE);
}

static bool daemon_read_ready(struct daemon *daemon, int notify)
{
    char text[1024];
    if (poll(&(struct pollfd){.fd = notify, .events = POLLIN}, 1, 20) <= 0)
        return false;
    ssize_t length = recv(notify, text, sizeof text - 1, MSG_DONTWAIT);
    text[length > 0 ? length : 0] = '\0';
    bool ready = false;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        ready |= strcmp(line, "READY=1") == 0;
        if (strncmp(line, LISTEN_KEY, strlen(LISTEN_KEY)) == 0)
            snprintf(daemon->address, sizeof daemon->address, "%s", line + strlen(LISTEN_KEY));
    }
    return ready;
}

static bool daemon_await_ready(struct daemon *daemon, int notify)
{
    int status = PROCESS_RUNNING;
    uint64_t deadline = clock_now() + DAEMON_TIMEOUT;
    while (status == PROCESS_RUNNING && clock_now() < deadline) {
        if (daemon_read_ready(daemon, notify))
            return true;
        status = process_wait(daemon->pid, 0);
    }
    printf("  colld never got ready, and %s\n", process_fate(status));
    if (status == PROCESS_RUNNING)
        process_kill(daemon->pid);
    daemon->pid = 0;
    return false;
}

bool daemon_start(struct daemon *daemon, const char *folder, char name)
{
    *daemon = (struct daemon){0};
    return daemon_restart(daemon, folder, name);
}

bool daemon_restart(struct daemon *daemon, const char *folder, char name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(daemon->socket, sizeof daemon->socket, "%s/%c.sock", folder, name);
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%c.notify", folder, name);
    unlink(address.sun_path);
    CLEANUP(close_fd) int notify = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (notify < 0 || bind(notify, (struct sockaddr *)&address, sizeof address)) {
        printf("  cannot create %s: %s\n", address.sun_path, strerror(errno));
        return false;
    }
    pid_t pid = process_fork();
    if (!pid)
        daemon_exec(daemon, address.sun_path);
    daemon->pid = pid;
    return daemon_await_ready(daemon, notify);
}

bool daemon_stop(struct daemon *daemon)
{
    if (!daemon->pid)
        return true;
    /* If it is exiting already, a SIGCONT would cancel the stop that LeakSanitizer awaits. */
    if (process_is_stopped(daemon->pid))
        kill(daemon->pid, SIGCONT);
    kill(daemon->pid, SIGTERM);
    int status = process_wait(daemon->pid, DAEMON_TIMEOUT);
    if (status)
        printf("  colld at %s %s\n", daemon->socket, process_fate(status));
    if (status == PROCESS_RUNNING)
        process_kill(daemon->pid);
    daemon->pid = 0;
    return status == 0;
}

json_t *daemon_status(const struct daemon *daemon)
{
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = "status";
    Colld__Rpc ask = COLLD__RPC__INIT;
    ask.body_case = COLLD__RPC__BODY_QUERY;
    ask.query = &query;

    struct error err;
    CLEANUP(rpc_close) struct rpc_client rpc;
    CLEANUP(rpc_reply_clear) struct rpc_reply answer = RPC_REPLY_INIT;
    if (rpc_open(&rpc, daemon->socket, &err) ||
        rpc_call(&rpc, &ask, DAEMON_TIMEOUT, COLLD__REPLY__BODY_JSON, &answer, &err))
        return NULL;
    return json_loads(answer.reply->json, 0, NULL);
}

int64_t daemon_memory(const struct daemon *daemon, const char *key)
{
    json_auto_t *status = daemon_status(daemon);
    const json_t *figure = json_object_get(json_object_get(status, "memory"), key);
    return json_is_integer(figure) ? json_integer_value(figure) : -1;
}

int64_t daemon_communicators(const struct daemon *daemon)
{
    json_auto_t *status = daemon_status(daemon);
    const json_t *list = json_object_get(status, "communicators");
    return json_is_array(list) ? (int64_t)json_array_size(list) : -1;
}

bool daemon_await_empty(const struct daemon *daemon)
{
    for (uint64_t deadline = clock_now() + DAEMON_TIMEOUT; clock_now() < deadline; usleep(2000)) {
        int64_t communicators = daemon_communicators(daemon);
        if (communicators < 0)
            break;
        if (communicators == 0 && daemon_memory(daemon, "regions") == 0)
            return true;
    }
    json_auto_t *status = daemon_status(daemon);
    CLEANUP(free_pointer) char *text = status ? json_dumps(status, 0) : NULL;
    printf("  colld at %s %s%s\n", daemon->socket,
           text ? "keeps what its clients left: " : "does not answer", text ? text : "");
    return false;
}
