#include "daemon/core/listener.h"

#include "daemon/core/log.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <netdb.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#define ACCEPTS_PER_ITERATION 64
#define ADMIN_NAME "admin" /* as in colld-admin.socket */

/* Given up for a moment to turn a connection away when no descriptor is left. */
static int spare_fd = -1;

static void on_connection(uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    struct listener *listener = CONTAINER_OF(poll, struct listener, poll);
    for (int i = 0; i < ACCEPTS_PER_ITERATION; i++) {
        if (spare_fd < 0)
            spare_fd = fcntl(listener->socket, F_DUPFD_CLOEXEC, 0);
        int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (socket >= 0) {
            listener->accepted(socket);
            continue;
        }
        if (errno != EMFILE && errno != ENFILE)
            return;
        close_fd(&spare_fd);
        socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
        if (socket < 0)
            return;
        close(socket);
        log_line(LOG_WARNING, "turned a connection away: the limit on open files is reached");
    }
}

static coll_status listener_fail(struct listener *listener, const char *why, struct error *err)
{
    close_fd(&listener->socket);
    return error_set(err, COLL_ERR_INVALID, "cannot listen on %s: %s", listener->name, why);
}

static coll_status listener_start(struct listener *listener, uv_loop_t *loop,
                                  void (*accepted)(int socket), struct error *err)
{
    int error = uv_poll_init(loop, &listener->poll, listener->socket);
    if (error)
        return listener_fail(listener, uv_strerror(error), err);
    listener->accepted = accepted;
    uv_poll_start(&listener->poll, UV_READABLE, on_connection);
    return COLL_OK;
}

coll_status listener_find_inherited(struct inherited_sockets *sockets, struct error *err)
{
    *sockets = (struct inherited_sockets){-1, -1};
    CLEANUP(free_pointer) char **names = NULL;
    int count = sd_listen_fds_with_names(true, &names);
    bool valid = true;
    for (int i = 0; i < count; i++) {
        int *socket = strcmp(names[i], ADMIN_NAME) ? &sockets->clients : &sockets->admins;
        valid &= *socket < 0;
        *socket = SD_LISTEN_FDS_START + i;
        valid &= sd_is_socket_unix(*socket, SOCK_STREAM, 1, NULL, 0) > 0;
        free(names[i]);
    }
    if (count > 0 && (!valid || sockets->clients < 0))
        return error_set(err, COLL_ERR_INVALID,
                         "socket activation must pass one listening Unix stream socket, and may "
                         "pass another named \"" ADMIN_NAME "\"");
    return COLL_OK;
}

coll_status listener_inherit(struct listener *listener, uv_loop_t *loop, int socket,
                             void (*accepted)(int socket), struct error *err)
{
    *listener = (struct listener){.socket = socket};
    struct sockaddr_storage *address = &listener->address;
    getsockname(socket, (struct sockaddr *)address, &(socklen_t){sizeof *address - 1});
    if (address->ss_family == AF_UNIX)
        memcpy(listener->name, ((struct sockaddr_un *)address)->sun_path,
               sizeof((struct sockaddr_un *)address)->sun_path);
    else
        address_format(listener->name, (struct sockaddr *)address);
    return listener_start(listener, loop, accepted, err);
}

/* Returns why the path cannot be taken over, or NULL once it is free. */
static const char *path_reclaim(const struct sockaddr_un *address)
{
    struct stat file;
    if (lstat(address->sun_path, &file))
        return NULL;
    if (!S_ISSOCK(file.st_mode))
        return "it exists and is not a socket";
    CLEANUP(close_fd) int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0)
        return strerror(errno);
    if (!connect(probe, (const struct sockaddr *)address, sizeof *address) || errno == EAGAIN)
        return "another daemon already listens there";
    return errno != ECONNREFUSED || unlink(address->sun_path) ? strerror(errno) : NULL;
}

coll_status listener_open_unix(struct listener *listener, uv_loop_t *loop, const char *path,
                               mode_t mode, void (*accepted)(int socket), struct error *err)
{
    *listener = (struct listener){.socket = -1};
    struct sockaddr_un address = {.sun_family = AF_UNIX}, parent;
    if (!*path || strlen(path) >= sizeof address.sun_path)
        return error_set(err, COLL_ERR_INVALID, "the socket path must have 1 to %zu bytes: '%s'",
                         sizeof address.sun_path - 1, path);
    memcpy(address.sun_path, path, strlen(path) + 1);
    memcpy(listener->name, path, strlen(path) + 1);
    parent = address;
    mkdir(dirname(parent.sun_path), 0755);
    const char *why = path_reclaim(&address);
    if (why)
        return listener_fail(listener, why, err);
    listener->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    mode_t mask = umask(~mode & 0777);
    bool bound = listener->socket >= 0 &&
                 !bind(listener->socket, (const struct sockaddr *)&address, sizeof address);
    umask(mask);
    if (!bound || listen(listener->socket, SOMAXCONN))
        return listener_fail(listener, strerror(errno), err);
    listener->owns_path = true;
    return listener_start(listener, loop, accepted, err);
}

static const char *listener_bind_tcp(struct listener *listener, const struct addrinfo *found)
{
    struct sockaddr *bound = (struct sockaddr *)&listener->address;
    close_fd(&listener->socket);
    listener->socket = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener->socket < 0 ||
        setsockopt(listener->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        (found->ai_family == AF_INET6 &&
         setsockopt(listener->socket, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int))) ||
        bind(listener->socket, found->ai_addr, found->ai_addrlen) ||
        listen(listener->socket, SOMAXCONN) ||
        getsockname(listener->socket, bound, &(socklen_t){sizeof listener->address}))
        return strerror(errno);
    address_format(listener->name, bound);
    return NULL;
}

static const char *wildcard_host(void)
{
    CLEANUP(close_fd) int probe = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return probe >= 0 ? "::" : "0.0.0.0";
}

coll_status listener_open_tcp(struct listener *listener, uv_loop_t *loop, const char *address,
                              bool beyond_loopback, void (*accepted)(int socket), struct error *err)
{
    *listener = (struct listener){.socket = -1};
    snprintf(listener->name, sizeof listener->name, "%.100s", address);
    struct host_port host_port;
    if (host_port_parse(&host_port, address, err))
        return err->status;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    const char *host = strcmp(host_port.host, "*") ? host_port.host : wildcard_host();
    int error = getaddrinfo(host, host_port.port, &hints, &found);
    if (error)
        return listener_fail(listener, gai_strerror(error), err);
    const char *why = LOOPBACK_ONLY;
    for (const struct addrinfo *next = found; next && why; next = next->ai_next)
        if (beyond_loopback || address_is_loopback(next->ai_addr))
            why = listener_bind_tcp(listener, next);
    freeaddrinfo(found);
    return why ? listener_fail(listener, why, err) : listener_start(listener, loop, accepted, err);
}

static void listener_stop(struct listener *listener, uv_close_cb closed)
{
    if (listener->owns_path)
        unlink(listener->name);
    listener->owns_path = false;
    if (!listener->accepted || listener->socket < 0)
        return;
    uv_close((uv_handle_t *)&listener->poll, closed);
    close_fd(&listener->socket);
    close_fd(&spare_fd);
}

void listener_hand_over(struct listener *listener)
{
    listener->owns_path = false;
    listener_stop(listener, NULL);
}

void listener_close(struct listener *listener)
{
    listener_stop(listener, NULL);
    listener->accepted = NULL;
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct listener, poll));
}

void listener_free(struct listener *listener)
{
    if (listener && listener->accepted)
        listener_stop(listener, on_closed);
    else
        free(listener);
}
