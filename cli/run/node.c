#include "cli/run/node.h"

#include "base/program.h"
#include "cli/run/process.h"
#include "proto/admin/cluster_key.h"
#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define FOLDER_PATTERN "/colld-run.XXXXXX"
#define LONGEST_ENTRY "/4096.notify"
#define KEY_ENTRY "/key"
#define MOST_OWN_ARGUMENTS 8
#define LISTEN_KEY "X_COLLD_LISTEN="

int node_probe(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!*path)
        return ENOENT;
    if (strlen(path) >= sizeof address.sun_path)
        return ENAMETOOLONG;
    memcpy(address.sun_path, path, strlen(path) + 1);
    CLEANUP(close_fd) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0)
        return 0;
    return errno == EAGAIN ? 0 : errno; /* A full backlog is a busy daemon. */
}

bool node_folder_create(char folder[SOCKET_PATH_SIZE])
{
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' ||
        strlen(parent) + sizeof FOLDER_PATTERN LONGEST_ENTRY > SOCKET_PATH_SIZE)
        parent = "/tmp";
    snprintf(folder, SOCKET_PATH_SIZE, "%s" FOLDER_PATTERN, parent);
    if (mkdtemp(folder))
        return true;
    return program_fail("cannot create a folder in %s: %s; set TMPDIR", parent, strerror(errno));
}

static int entry_remove(const char *path, UNUSED const struct stat *status, UNUSED int kind,
                        UNUSED struct FTW *walk)
{
    return remove(path);
}

void node_folder_remove(const char *folder)
{
    if (nftw(folder, entry_remove, 4, FTW_DEPTH | FTW_PHYS) && errno != ENOENT)
        program_complain("cannot remove %s: %s", folder, strerror(errno));
}

bool node_folder_add_key(const char *folder)
{
    char path[SOCKET_PATH_SIZE];
    struct error err;
    snprintf(path, sizeof path, "%s" KEY_ENTRY, folder);
    return !cluster_key_create(path, &err) || program_fail("%s", err.text);
}

static void daemon_prepare(const void *notify_path)
{
    /* Out of the terminal's reach, so that Ctrl-C ends the ranks before their daemon. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    setenv("NOTIFY_SOCKET", notify_path, 1);
    unsetenv("WATCHDOG_USEC");
    unsetenv("LISTEN_FDS");
}

bool node_start(struct node *node, const char *folder, unsigned index,
                const struct run_options *options)
{
    struct sockaddr_un notify = {.sun_family = AF_UNIX};
    snprintf(notify.sun_path, sizeof notify.sun_path, "%s/%u.notify", folder, index);
    snprintf(node->socket, sizeof node->socket, "%s/%u.sock", folder, index);
    node->notify = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (node->notify < 0 || bind(node->notify, (struct sockaddr *)&notify, sizeof notify) < 0)
        return program_fail("cannot create %s: %s", notify.sun_path, strerror(errno));

    char path[PATH_MAX], key[SOCKET_PATH_SIZE + 32], name[32];
    snprintf(key, sizeof key, "--set=key_file=%s" KEY_ENTRY, folder);
    snprintf(name, sizeof name, "--set=node_name=%u", index);
    /* Only this user reaches the daemons, whose ports are not known yet. */
    char any_port[] = "--set=peer_ports=1024-65535";
    char *command[MOST_OWN_ARGUMENTS + 2 * MOST_SETTINGS + 1] = {
        (char *)program_locate("colld", path), "--quiet", "--socket", node->socket};
    size_t count = 0;
    while (command[count])
        count++;
    char *const clustered[] = {"--listen=127.0.0.1:0", key, name, any_port};
    for (size_t i = 0; options->nodes > 1 && i < ARRAY_SIZE(clustered); i++)
        command[count++] = clustered[i];
    for (unsigned i = 0; i < options->setting_count; i++) { /* The last value counts. */
        command[count++] = "--set";
        command[count++] = options->settings[i];
    }
    pid_t pid = process_start(&(struct process_spec){.command = command,
                                                     .orphan_signal = SIGTERM,
                                                     .prepare = daemon_prepare,
                                                     .context = notify.sun_path});
    if (pid < 0)
        return program_fail("cannot start %s: %s; it must be beside colld-run or on PATH",
                            command[0], strerror(errno));
    node->pid = pid;
    return true;
}

void node_read_notification(struct node *node)
{
    char text[4096];
    ssize_t length = recv(node->notify, text, sizeof text - 1, 0);
    if (length <= 0)
        return;
    text[length] = '\0';
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        if (strncmp(line, LISTEN_KEY, strlen(LISTEN_KEY)) == 0)
            snprintf(node->address, sizeof node->address, "%s", line + strlen(LISTEN_KEY));
        else if (strcmp(line, "READY=1") == 0)
            close_fd(&node->notify);
    }
}
