#include "daemon/cluster/egress.h"

#include "daemon/config/ports.h"
#include "daemon/core/service.h"

#include <string.h>
#include <sys/stat.h>

static bool process_shares_network(pid_t pid)
{
    char path[32];
    struct stat own, other;
    snprintf(path, sizeof path, "/proc/%d/ns/net", pid);
    if (stat("/proc/self/ns/net", &own))
        return !access("/proc/self", F_OK); /* This kernel has only one. */
    return !stat(path, &other) && own.st_dev == other.st_dev && own.st_ino == other.st_ino;
}

bool egress_is_restricted(uid_t user, pid_t pid)
{
    return user != geteuid() || !process_shares_network(pid);
}

static bool port_is_allowed(const char *text)
{
    struct host_port own = {0};
    if (service.nodes.accepted)
        host_port_from_address(&own, (const struct sockaddr *)&service.nodes.address);
    struct host_port advertised;
    unsigned port = (unsigned)strtoul(text, NULL, 10);
    return port == DEFAULT_PORT || !strcmp(text, own.port) ||
           (!host_port_parse(&advertised, service.config.advertise, &(struct error){0}) &&
            !strcmp(text, advertised.port)) ||
           ports_include(service.config.peer_ports, port);
}

coll_status egress_check(const char *address, struct error *err)
{
    CLEANUP(free_pointer) char *copy = strdup(address);
    if (!copy)
        return error_set(err, out_of_memory.status, "%s", out_of_memory.text);
    for (char *rest = copy, *item; (item = strsep(&rest, ","));) {
        struct host_port host_port;
        if (host_port_parse(&host_port, item, err))
            return err->status;
        if (!port_is_allowed(host_port.port))
            return error_set(err, COLL_ERR_INVALID,
                             "colld on node %s does not connect to port %s; if a daemon listens "
                             "there, an administrator must add it to the setting peer_ports",
                             service.node, host_port.port);
    }
    return COLL_OK;
}
