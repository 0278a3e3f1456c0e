#include "daemon/cluster/conn/connector.h"

#include "base/text.h"
#include "daemon/core/service.h"

#include <errno.h>
#include <fcntl.h>

#define MOST_ADDRESSES 16
#define RESOLVE_MS 10000
#define ATTEMPT_MS 2000
#define QUICK_ATTEMPT_MS 200 /* in the first round of several addresses, to skip dead ones */
#define FIRST_PAUSE_MS 20
#define LONGEST_PAUSE_MS 500

struct connector {
    connector_done *done; /* NULL once it has run or was cancelled */
    void *context;
    uv_getaddrinfo_t lookup;
    bool resolving;
    struct sockaddr_storage addresses[MOST_ADDRESSES];
    size_t count, next, refusals;
    uv_timer_t timer;
    uv_tcp_t tcp;
    uv_connect_t connect;
    bool connecting, quick_round, tried;
    unsigned holders;                   /* libuv's requests and handles */
    uint64_t retry_ms, deadline, pause; /* in the loop's milliseconds */
    char why[320];                      /* why each address failed in the latest round */
};

static void connector_try(struct connector *connector);

static void connector_drop(struct connector *connector)
{
    if (!--connector->holders)
        free(connector);
}

static void on_timer_closed(uv_handle_t *handle)
{
    connector_drop(CONTAINER_OF(handle, struct connector, timer));
}

static void on_attempt_closed(uv_handle_t *handle)
{
    struct connector *connector = CONTAINER_OF(handle, struct connector, tcp);
    if (connector->done)
        connector_try(connector);
    connector_drop(connector);
}

static void connector_end_attempt(struct connector *connector, const char *why)
{
    if (!connector->connecting)
        return;
    connector->connecting = false;
    uv_timer_stop(&connector->timer);
    uv_close((uv_handle_t *)&connector->tcp, on_attempt_closed);
    char address[ADDRESS_TEXT_SIZE];
    if (!connector->next)
        connector->why[0] = '\0';
    text_append(connector->why, sizeof connector->why, "%s%s (%s)", connector->next ? ", " : "",
                why,
                address_format(address, (struct sockaddr *)&connector->addresses[connector->next]));
    connector->next++;
}

void connector_cancel(struct connector *connector)
{
    if (!connector)
        return;
    connector->done = NULL;
    connector_end_attempt(connector, "cancelled");
    if (connector->resolving)
        uv_cancel((uv_req_t *)&connector->lookup);
    uv_close((uv_handle_t *)&connector->timer, on_timer_closed);
}

static void connector_finish(struct connector *connector, int socket, const char *why)
{
    connector_done *done = connector->done;
    connector_cancel(connector);
    done(connector->context, &(struct connect_result){
                                 socket, connector->count != 0, connector->tried,
                                 connector->count && connector->refusals == connector->count, why});
}

static void on_connected(uv_connect_t *connect, int status)
{
    struct connector *connector = CONTAINER_OF(connect, struct connector, connect);
    if (!connector->connecting)
        return;
    uv_os_fd_t fd = -1;
    if (status || (status = uv_fileno((uv_handle_t *)&connector->tcp, &fd))) {
        connector->refusals += status == UV_ECONNREFUSED;
        connector_end_attempt(connector, uv_strerror(status));
        return;
    }
    int socket = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    connector_finish(connector, socket, socket < 0 ? strerror(errno) : NULL);
}

static bool address_is_allowed(const struct sockaddr *address)
{
    return service.config.key.present || address_is_loopback(address);
}

/* Returns how many addresses pass the test; if any does, the others are dropped. */
static size_t connector_prefer(struct connector *connector, bool (*test)(const struct sockaddr *))
{
    size_t kept = 0;
    for (size_t i = 0; i < connector->count; i++)
        if (test((struct sockaddr *)&connector->addresses[i]))
            connector->addresses[kept++] = connector->addresses[i];
    connector->count = kept ? kept : connector->count;
    return kept;
}

static void connector_begin_round(struct connector *connector)
{
    if (!connector_prefer(connector, address_is_allowed)) {
        connector_finish(connector, -1, LOOPBACK_ONLY);
        return;
    }
    connector->quick_round = connector->count > 1 && !*connector->why;
    connector->next = connector->refusals = 0;
    connector_try(connector);
}

static void on_timer(uv_timer_t *timer)
{
    struct connector *connector = CONTAINER_OF(timer, struct connector, timer);
    if (connector->resolving)
        connector_finish(connector, -1,
                         "its name does not resolve: the name service does not answer");
    else if (connector->connecting)
        connector_end_attempt(connector, "no answer");
    else
        connector_begin_round(connector);
}

static void connector_try(struct connector *connector)
{
    if (connector->next < connector->count) {
        uv_tcp_init(&service.loop, &connector->tcp);
        connector->holders++;
        connector->connecting = connector->tried = true;
        uv_timer_start(&connector->timer, on_timer,
                       connector->quick_round ? QUICK_ATTEMPT_MS : ATTEMPT_MS, 0);
        int error =
            uv_tcp_connect(&connector->connect, &connector->tcp,
                           (struct sockaddr *)&connector->addresses[connector->next], on_connected);
        if (error)
            connector_end_attempt(connector, uv_strerror(error));
    } else if (connector->quick_round || uv_now(&service.loop) < connector->deadline) {
        uv_timer_start(&connector->timer, on_timer, connector->pause, 0);
        connector->pause = min_u64(2 * connector->pause, LONGEST_PAUSE_MS);
    } else {
        text_append(connector->why, sizeof connector->why,
                    "; does colld run there, with the cluster key or --listen?");
        connector_finish(connector, -1, connector->why);
    }
}

/* Takes what getaddrinfo() found. */
static void connector_add(struct connector *connector, struct addrinfo *found)
{
    for (struct addrinfo *at = found; at && connector->count < MOST_ADDRESSES; at = at->ai_next)
        memcpy(&connector->addresses[connector->count++], at->ai_addr, address_length(at->ai_addr));
    uv_freeaddrinfo(found);
}

static void on_resolved(uv_getaddrinfo_t *lookup, int status, struct addrinfo *found)
{
    struct connector *connector = CONTAINER_OF(lookup, struct connector, lookup);
    connector->resolving = false;
    connector_add(connector, found);
    if (connector->done && status) {
        snprintf(connector->why, sizeof connector->why, "its name does not resolve: %s",
                 uv_strerror(status));
        connector_finish(connector, -1, connector->why);
    } else if (connector->done) {
        connector_begin_round(connector);
    }
    connector_drop(connector);
}

/* An IP address does not wait for a resolver's thread. Returns false for a name. */
static bool connector_add_numeric(struct connector *connector, const struct host_port *host_port)
{
    static const struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                                          .ai_flags = AI_NUMERICSERV | AI_NUMERICHOST};
    struct addrinfo *found;
    if (getaddrinfo(host_port->host, host_port->port, &hints, &found))
        return false;
    connector_add(connector, found);
    return true;
}

static coll_status connector_resolve(struct connector *connector, const char *address,
                                     struct error *err)
{
    static const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct host_port host_port;
    if (host_port_parse(&host_port, address, err))
        return err->status;
    if (connector_add_numeric(connector, &host_port))
        return COLL_OK;
    if (uv_getaddrinfo(&service.loop, &connector->lookup, on_resolved, host_port.host,
                       host_port.port, &hints))
        return error_set(err, COLL_ERR_NO_MEMORY, "%s", out_of_memory.text);
    connector->resolving = true;
    connector->holders++;
    return COLL_OK;
}

static bool address_is_foreign(const struct sockaddr *address)
{
    struct sockaddr_storage own;
    memcpy(&own, address, address_length(address));
    ((struct sockaddr_in *)&own)->sin_port = 0; /* Both families have it there. */
    CLEANUP(close_fd) int probe = socket(address->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return probe < 0 || bind(probe, (struct sockaddr *)&own, address_length(address));
}

static coll_status connector_take_list(struct connector *connector, const char *list,
                                       struct error *err)
{
    char copy[HOST_PORT_TEXT_SIZE];
    snprintf(copy, sizeof copy, "%s", list);
    for (char *rest = copy, *item; (item = strsep(&rest, ","));) {
        struct host_port host_port;
        if (host_port_parse(&host_port, item, err))
            return err->status;
        if (!connector_add_numeric(connector, &host_port))
            return error_set(err, COLL_ERR_INVALID, "a list may hold only IP addresses, not '%s'",
                             item);
    }
    /* A container bridge has the same address on every node, and would lead back to this one. */
    connector_prefer(connector, address_is_foreign);
    return COLL_OK;
}

coll_status connector_start(struct connector **connector, const char *address, uint64_t retry_ms,
                            connector_done *done, void *context, struct error *err)
{
    struct connector *own = malloc(sizeof *own);
    if (!own)
        return error_set(err, COLL_ERR_NO_MEMORY, "%s", out_of_memory.text);
    *own = (struct connector){.done = done, .context = context, .holders = 1, .retry_ms = retry_ms};
    if ((strchr(address, ',') ? connector_take_list : connector_resolve)(own, address, err)) {
        free(own);
        return err->status;
    }
    uv_timer_init(&service.loop, &own->timer);
    uv_timer_start(&own->timer, on_timer, own->resolving ? RESOLVE_MS : 0, 0);
    connector_renew(own);
    *connector = own;
    return COLL_OK;
}

void connector_renew(struct connector *connector)
{
    if (!connector)
        return;
    connector->deadline = uv_now(&service.loop) + connector->retry_ms;
    connector->pause = FIRST_PAUSE_MS;
}

const char *connector_last_error(const struct connector *connector)
{
    if (connector->resolving)
        return "its name is still being resolved";
    return *connector->why ? connector->why : "no answer yet";
}
