#include "daemon/session/egress.h"

#include "daemon/config/ports.h"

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

bool egress_is_restricted(const struct session *session)
{
    return !session->admin && (session->user != geteuid() || !process_shares_network(session->pid));
}

static bool port_is_allowed(const char *text)
{
    struct endpoint own = {0};
    if (service.nodes.accepted)
        endpoint_from_address(&own, (const struct sockaddr *)&service.nodes.address);
    struct endpoint advertised;
    unsigned port = (unsigned)strtoul(text, NULL, 10);
    return port == DEFAULT_PORT || !strcmp(text, own.port) ||
           (!endpoint_parse(&advertised, service.config.advertise, &(struct fault){0}) &&
            !strcmp(text, advertised.port)) ||
           ports_include(service.config.peer_ports, port);
}

coll_status egress_check(const char *address, struct fault *fault)
{
    CLEANUP(free_pointer) char *copy = strdup(address);
    if (!copy)
        return fault_set(fault, out_of_memory.status, "%s", out_of_memory.text);
    for (char *rest = copy, *item; (item = strsep(&rest, ","));) {
        struct endpoint endpoint;
        if (endpoint_parse(&endpoint, item, fault))
            return fault->status;
        if (!port_is_allowed(endpoint.port))
            return fault_set(fault, COLL_ERR_INVALID,
                             "colld on node %s does not connect to port %s; if a daemon listens "
                             "there, an administrator must add it to the setting peer_ports",
                             service.node, endpoint.port);
    }
    return COLL_OK;
}
