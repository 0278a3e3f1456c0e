#include "tests/chaos/cluster.h"

#include <stdarg.h>
#include <string.h>

/* Quotas: enough for any round, and small enough to be used up. */
#define CONNECTIONS 16
#define COMMUNICATORS 32
#define REGIONS 256
#define HOST_MIB 512

static char node_letter(int node)
{
    return (char)('a' + node);
}

const char *cluster_address(const struct cluster *cluster, int node)
{
    static char address[32];
    snprintf(address, sizeof address, cluster->holders ? "10.1.0.%d:7457" : "127.0.0.1:745%d",
             node + 1);
    return address;
}

static void settings_write(const struct cluster *cluster, int node, const char *path)
{
    FILE *file = fopen(path, "we");
    CHECK(file);
    fprintf(file,
            "[colld]\nkey_file = key\nnode_name = %c\nsocket = %s\nlisten = %s\n"
            "user_connections = %d\nuser_communicators = %d\nuser_regions = %d\n"
            "user_host_memory = %d MiB\n",
            node_letter(node), cluster->shared->daemons[node].socket,
            cluster_address(cluster, node), CONNECTIONS, COMMUNICATORS, REGIONS, HOST_MIB);
    if (cluster->hasty)
        fprintf(file, "peer_timeout = %d ms\n", PEER_TIMEOUT_MS);
    if (cluster->has_rails)
        fprintf(file, "interfaces = rail*\ntcp_streams = %d\n", STREAMS_PER_RAIL);
    CHECK(fclose(file) == 0);
}

static _Noreturn void daemon_exec(const struct cluster *cluster, int node)
{
    char path[PATH_MAX], log[8], settings[8];
    snprintf(log, sizeof log, "%c.log", node_letter(node));
    snprintf(settings, sizeof settings, "%c.conf", node_letter(node));
    settings_write(cluster, node, settings);
    process_locate(path, "bin/colld");
    CHECK(freopen(log, "a", stderr));
    if (cluster->holders)
        execlp("nsenter", "nsenter", "--target", cluster->holders[node], "--net", "--mount",
               "--wd=.", path, "--config", settings, NULL);
    else
        execl(path, "colld", "--config", settings, NULL);
    FAIL("cannot run %s", path);
}

/* As systemd, it tries again: the new process of a broken upgrade may still have the port. */
static bool daemon_keep_started(const struct cluster *cluster, int node)
{
    struct daemon *daemon = &cluster->shared->daemons[node];
    if (!daemon->pid || process_wait(daemon->pid, 0) != PROCESS_RUNNING) {
        pid_t pid = process_fork();
        if (!pid)
            daemon_exec(cluster, node);
        daemon->pid = pid;
    }
    return daemon_communicators(daemon) >= 0;
}

void cluster_start(const struct cluster *cluster, int node)
{
    struct daemon *daemon = &cluster->shared->daemons[node];
    snprintf(daemon->socket, sizeof daemon->socket, "%c.sock", node_letter(node));
    daemon->pid = 0;
    CHECK_EVENTUALLY(daemon_keep_started(cluster, node));
}

/* One of them waits for TCP, whose back-off grows with the outage. */
#define COMMAND_WITHIN (60 * SECOND)

void command_run(const char *format, ...)
{
    char command[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    pid_t pid = process_fork();
    if (!pid) {
        execlp("sh", "sh", "-c", command, NULL);
        FAIL("cannot run sh");
    }
    CHECK_THAT(process_wait(pid, COMMAND_WITHIN) == 0, "%s failed", command);
}

pid_t cluster_upgrade(const struct cluster *cluster, int node)
{
    char path[PATH_MAX];
    pid_t pid = process_fork();
    if (pid)
        return pid;
    CHECK(freopen("upgrades.out", "a", stdout) && dup2(STDOUT_FILENO, STDERR_FILENO) >= 0);
    execl(process_locate(path, "bin/colld-ctl"), "colld-ctl", "--socket",
          cluster->shared->daemons[node].socket, "upgrade", NULL);
    FAIL("cannot run %s", path);
}

bool cluster_await_upgrade(const struct cluster *cluster, int node, pid_t command)
{
    struct daemon *daemon = &cluster->shared->daemons[node];
    CHECK(process_wait(command, COMMAND_WITHIN) != PROCESS_RUNNING);
    json_auto_t *status = daemon_status(daemon);
    pid_t pid =
        (pid_t)json_integer_value(json_object_get(json_object_get(status, "daemon"), "pid"));
    bool is_new = pid && pid != daemon->pid;
    daemon->pid = is_new ? pid : daemon->pid;
    return is_new;
}

/* Off the switch, its packets vanish: neither end sees the link go down. */
void cluster_link(int node, bool up)
{
    command_run("ip link set %c-eth0 %s", node_letter(node), up ? "master switch" : "nomaster");
}

void cluster_throttle(bool on)
{
    for (int node = 0; node < NODES; node++)
        command_run("tc qdisc %s dev %c-eth0 root %s", on ? "add" : "del", node_letter(node),
                    on ? "tbf rate 4mbit burst 128k latency 50ms" : "");
}

void cluster_reset(const struct cluster *cluster, int node, int other, bool control)
{
    command_run(
        "nsenter --target %s --net ss -HKtn state established dst 10.1.0.%d '%s' >/dev/null",
        cluster->holders[node], other + 1,
        control ? "( sport = 7457 or dport = 7457 )" : "sport != 7457 dport != 7457");
}

void cluster_await_links(const struct cluster *cluster)
{
    for (int node = 0; cluster->holders && node < NODES; node++)
        command_run("while nsenter --target %s --net ss -Htni state established | grep -q backoff; "
                    "do sleep 0.05; done",
                    cluster->holders[node]);
}

static bool status_is_empty(const json_t *status)
{
    const json_t *memory = json_object_get(status, "memory");
    return status && !json_array_size(json_object_get(status, "communicators")) &&
           !json_array_size(json_object_get(status, "joining")) &&
           !json_integer_value(json_object_get(json_object_get(status, "daemon"), "clients")) &&
           !json_integer_value(json_object_get(memory, "regions")) &&
           !json_integer_value(json_object_get(memory, "host_bytes"));
}

static void daemon_check_empty(const struct daemon *daemon)
{
    for (uint64_t deadline = clock_now() + EVENTUALLY_WITHIN;; usleep(2000)) {
        json_auto_t *status = daemon_status(daemon);
        int files = process_count_fds(daemon->pid, "memfd:");
        int mappings = process_count_mappings(daemon->pid, "memfd:");
        if (status_is_empty(status) && !files && !mappings)
            return;
        CHECK_THAT(status && clock_now() < deadline, "%s keeps %d memfds, %d mappings and %s",
                   daemon->socket, files, mappings, status ? json_dumps(status, 0) : "no status");
    }
}

void cluster_check_empty(const struct cluster *cluster)
{
    for (int node = 0; node < NODES; node++)
        daemon_check_empty(&cluster->shared->daemons[node]);
}

void cluster_check_quotas(const struct cluster *cluster, int node)
{
    const char *socket = cluster->shared->daemons[node].socket;
    coll_client *clients[CONNECTIONS + 1];
    coll_comm *comm;
    void *memory;
    for (int i = 0; i < CONNECTIONS; i++)
        CHECK_OK(coll_connect(socket, &clients[i]));
    CHECK_FAILS(coll_connect(socket, &clients[CONNECTIONS]), COLL_ERR_LIMIT, "user_connections");
    /* Each region takes a page at least, so the last takes what is left. */
    uint64_t page = (uint64_t)getpagesize();
    for (int i = 1; i < REGIONS; i++)
        CHECK_OK(coll_mem_alloc(clients[0], page, COLL_HOST, &memory));
    uint64_t rest = HOST_MIB * MIB - (REGIONS - 1) * page;
    CHECK_FAILS(coll_mem_alloc(clients[0], rest + page, COLL_HOST, &memory), COLL_ERR_LIMIT,
                "user_host_memory");
    CHECK_OK(coll_mem_alloc(clients[0], rest, COLL_HOST, &memory));
    CHECK_FAILS(coll_mem_alloc(clients[0], 1, COLL_HOST, &memory), COLL_ERR_LIMIT, "user_regions");
    coll_disconnect(clients[0]);
    CHECK_EVENTUALLY(process_count_mappings(cluster->shared->daemons[node].pid, "memfd:") == 0);
    for (int i = 0; i < COMMUNICATORS; i++)
        CHECK_OK(coll_comm_join(clients[1], "alone", 0, 1, NULL, &comm));
    CHECK_FAILS(coll_comm_join(clients[1], "alone", 0, 1, NULL, &comm), COLL_ERR_LIMIT,
                "user_communicators");
    for (int i = 1; i < CONNECTIONS; i++)
        coll_disconnect(clients[i]);
}
