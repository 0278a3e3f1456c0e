#include "daemon/preflight.h"

#include "daemon/cluster/network.h"
#include "daemon/config/address.h"
#include "daemon/net/ofi/provider.h"
#include "daemon/telemetry/http.h"

#include <errno.h>
#include <libgen.h>
#include <netdb.h>
#include <string.h>
#include <sys/stat.h>

/* The daemon makes the socket's own folder, but none above. Permissions depend on its user. */
static void socket_check(const char *name, const char *path, struct problems *problems)
{
    char copy[CONFIG_TEXT_SIZE];
    struct stat file;
    snprintf(copy, sizeof copy, "%s", path);
    const char *above = dirname(dirname(copy));
    if (!lstat(path, &file) && !S_ISSOCK(file.st_mode))
        problems_error(problems, "%s: %s exists and is not a socket", name, path);
    else if (lstat(path, &file) && errno == ENOTDIR)
        problems_error(problems, "%s: a part of %s is not a folder", name, path);
    else if (stat(above, &file) && errno == ENOENT)
        problems_error(problems, "%s: the folder %s does not exist", name, above);
}

/* Binds to any free port, since the configured one may belong to the running daemon. */
static const char *host_try(const struct addrinfo *found, bool beyond_loopback, bool *loopback)
{
    *loopback = address_is_loopback(found->ai_addr);
    if (!*loopback && !beyond_loopback)
        return LOOPBACK_ONLY;
    CLEANUP(close_fd) int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && !bind(fd, found->ai_addr, found->ai_addrlen))
        return NULL;
    return errno == EADDRNOTAVAIL ? "this node has no such address" : strerror(errno);
}

/* Returns whether it is a loopback address. */
static bool address_check(const char *name, const char *address, bool beyond_loopback,
                          struct problems *problems)
{
    struct host_port host_port;
    if (host_port_parse(&host_port, address, &(struct error){0}) || !strcmp(host_port.host, "*"))
        return false;
    struct addrinfo *found = NULL;
    int error =
        getaddrinfo(host_port.host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    const char *why = gai_strerror(error);
    bool loopback = false;
    for (const struct addrinfo *next = found; next && why; next = next->ai_next)
        why = host_try(next, beyond_loopback, &loopback);
    if (found)
        freeaddrinfo(found);
    if (why)
        problems_error(problems, "%s: cannot listen on %s: %s", name, address, why);
    return loopback;
}

static void network_check(const struct config *config, bool on_loopback, struct problems *problems)
{
    struct error err;
    if (*config->provider && provider_check_name(config->provider, &err)) {
        problems_error(problems, "provider: %s", err.text);
        return;
    }
    if (*config->interfaces && !*config->key_file && strcmp(config->interfaces, "lo") != 0)
        problems_warn(problems, "interfaces: without a cluster key only loopback is used");
    if (!config->key.present && !*config->listen)
        return;
    struct net *net;
    struct net_options options = network_options(config, on_loopback);
    if (net_create(&options, &net, &err)) {
        problems_error(problems, "cannot open the network: %s", err.text);
        return;
    }
    if (*net_info(net)->warning)
        problems_warn(problems, "%s", net_info(net)->warning);
    if (*net_info(net)->handicap)
        problems_warn(problems, "%s", net_info(net)->handicap);
    net_close(net);
}

void preflight_check(const struct config *config, struct problems *problems)
{
    struct error err;
    socket_check("socket", config->socket, problems);
    if (*config->admin_socket)
        socket_check("admin_socket", config->admin_socket, problems);
    if (*config->metrics_listen && http_load(&err))
        problems_error(problems, "%s", err.text);
    address_check("metrics_listen", config->metrics_listen, true, problems);
    network_check(config, address_check("listen", config->listen, *config->key_file, problems),
                  problems);
}
