#include "daemon/upgrade/inheritance.h"

#include "base/text.h"
#include "daemon/core/log.h"
#include "daemon/upgrade/handover.h"
#include "proto/release.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>

#define MOST_LINES 16

static int old_process = -1;
static struct handover_line lines[MOST_LINES];
static size_t line_count;

bool inheritance_is_open(void)
{
    return old_process >= 0;
}

static struct handover_line *line_find(const char *word)
{
    for (size_t i = 0; i < line_count; i++)
        if (handover_says(&lines[i], word))
            return &lines[i];
    return NULL;
}

static coll_status line_await(struct handover_line *line, int timeout_ms, struct error *err)
{
    poll(&(struct pollfd){.fd = old_process, .events = POLLIN}, 1, timeout_ms);
    return handover_receive(old_process, line)
               ? COLL_OK
               : error_set(err, COLL_ERR_DAEMON, "the old process has given up the upgrade");
}

/* systemd learns of the end of its own children only. */
static bool process_orphan(void)
{
    pid_t parent = getpid(), child = fork();
    if (child > 0)
        _exit(EXIT_SUCCESS);
    while (!child && getppid() == parent)
        usleep(100);
    return !child;
}

coll_status inheritance_open(struct error *err)
{
    const char *variable = getenv(HANDOVER_VARIABLE);
    uint64_t number;
    if (!variable)
        return COLL_OK;
    if (!text_to_number(variable, INT32_MAX, &number) || fcntl((int)number, F_SETFD, FD_CLOEXEC))
        return error_set(err, COLL_ERR_INVALID, HANDOVER_VARIABLE " is for colld alone to set");
    old_process = (int)number;
    unsetenv(HANDOVER_VARIABLE);
    if (!process_orphan())
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot fork: %s", strerror(errno));
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    handover_send(old_process, "hello", pid, -1);
    while (!line_await(&lines[line_count], HANDOVER_TIMEOUT_MS, err)) {
        if (handover_says(&lines[line_count], "end"))
            return COLL_OK;
        line_count += line_count < MOST_LINES - 1;
    }
    return err->status;
}

bool inheritance_is_activated(void)
{
    return line_find("activated");
}

coll_status inheritance_take(const char *setting, const char *value, int *socket, struct error *err)
{
    struct handover_line *line = line_find(setting);
    *socket = -1;
    if (line && !strcmp(line->argument, value)) {
        *socket = line->fd;
        line->fd = -1;
    } else if (line && strcmp(setting, "metrics_listen") != 0) {
        return error_set(err, COLL_ERR_INVALID, "only a restart can change %s, from %s to %s",
                         setting, line->argument, *value ? value : "none");
    }
    return COLL_OK;
}

/* There is no time-out: once the old process has heard this, it may retire at any moment. */
coll_status inheritance_conclude(bool *draining, struct error *err)
{
    struct handover_line answer, *log = line_find("log");
    handover_send(old_process, "ready", this_release.version, -1);
    if (line_await(&answer, -1, err))
        return err->status;
    *draining = handover_says(&answer, "drain");
    if (log && log->fd >= 0)
        dup2(log->fd, STDERR_FILENO);
    log_init();
    while (line_count)
        close_fd(&lines[--line_count].fd);
    close_fd(&old_process);
    return COLL_OK;
}
