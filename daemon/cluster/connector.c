#include "daemon/cluster/connector.h"

#include "base/text.h"
#include "daemon/service.h"

#include <errno.h>
#include <fcntl.h>

#define MOST_ADDRESSES 16
#define RESOLVE_MS 10000
#define ATTEMPT_MS 2000
#define GLANCE_MS 200 /* for each of several addresses at first, so that dead ends cost little */
#define FIRST_PAUSE_MS 20
#define LONGEST_PAUSE_MS 500

struct dialer {
    dialer_done *done; /* NULL once it has run or was cancelled */
    void *context;
    uv_getaddrinfo_t lookup;
    bool resolving;
    struct sockaddr_storage addresses[MOST_ADDRESSES];
    size_t count, next;
    uv_timer_t timer;
    uv_tcp_t tcp;
    uv_connect_t connect;
    bool connecting, glancing, tried;
    unsigned holders;                   /* libuv's requests and handles */
    uint64_t patience, deadline, pause; /* in the loop's milliseconds */
    char why[320];                      /* each address of the latest round, and its fate */
};

static void dialer_try(struct dialer *dialer);

static void dialer_drop(struct dialer *dialer)
{
    if (!--dialer->holders)
        free(dialer);
}

static void on_timer_closed(uv_handle_t *handle)
{
    dialer_drop(CONTAINER_OF(handle, struct dialer, timer));
}

static void on_attempt_closed(uv_handle_t *handle)
{
    struct dialer *dialer = CONTAINER_OF(handle, struct dialer, tcp);
    if (dialer->done)
        dialer_try(dialer);
    dialer_drop(dialer);
}

static void dialer_end_attempt(struct dialer *dialer, const char *why)
{
    if (!dialer->connecting)
        return;
    dialer->connecting = false;
    uv_timer_stop(&dialer->timer);
    uv_close((uv_handle_t *)&dialer->tcp, on_attempt_closed);
    char address[ADDRESS_TEXT_SIZE];
    if (!dialer->next)
        dialer->why[0] = '\0';
    text_append(dialer->why, sizeof dialer->why, "%s%s (%s)", dialer->next ? ", " : "", why,
                address_format(address, (struct sockaddr *)&dialer->addresses[dialer->next]));
    dialer->next++;
}

void dialer_cancel(struct dialer *dialer)
{
    if (!dialer)
        return;
    dialer->done = NULL;
    dialer_end_attempt(dialer, "cancelled");
    if (dialer->resolving)
        uv_cancel((uv_req_t *)&dialer->lookup);
    uv_close((uv_handle_t *)&dialer->timer, on_timer_closed);
}

static void dialer_finish(struct dialer *dialer, int socket, const char *why)
{
    dialer_done *done = dialer->done;
    dialer_cancel(dialer);
    done(dialer->context, &(struct dialled){socket, dialer->count != 0, dialer->tried, why});
}

static void on_connected(uv_connect_t *connect, int status)
{
    struct dialer *dialer = CONTAINER_OF(connect, struct dialer, connect);
    if (!dialer->connecting)
        return;
    uv_os_fd_t fd = -1;
    if (status || (status = uv_fileno((uv_handle_t *)&dialer->tcp, &fd))) {
        dialer_end_attempt(dialer, uv_strerror(status));
        return;
    }
    int socket = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    dialer_finish(dialer, socket, socket < 0 ? strerror(errno) : NULL);
}

static bool address_is_allowed(const struct sockaddr *address)
{
    return service.config.key.present || address_is_loopback(address);
}

/* Returns how many addresses pass the test; if any does, the others are dropped. */
static size_t dialer_prefer(struct dialer *dialer, bool (*test)(const struct sockaddr *))
{
    size_t kept = 0;
    for (size_t i = 0; i < dialer->count; i++)
        if (test((struct sockaddr *)&dialer->addresses[i]))
            dialer->addresses[kept++] = dialer->addresses[i];
    dialer->count = kept ? kept : dialer->count;
    return kept;
}

static void dialer_begin_round(struct dialer *dialer)
{
    if (!dialer_prefer(dialer, address_is_allowed)) {
        dialer_finish(dialer, -1, LOOPBACK_ONLY);
        return;
    }
    dialer->glancing = dialer->count > 1 && !*dialer->why;
    dialer->next = 0;
    dialer_try(dialer);
}

static void on_timer(uv_timer_t *timer)
{
    struct dialer *dialer = CONTAINER_OF(timer, struct dialer, timer);
    if (dialer->resolving)
        dialer_finish(dialer, -1, "its name does not resolve: the name service does not answer");
    else if (dialer->connecting)
        dialer_end_attempt(dialer, "no answer");
    else
        dialer_begin_round(dialer);
}

static void dialer_try(struct dialer *dialer)
{
    if (dialer->next < dialer->count) {
        uv_tcp_init(&service.loop, &dialer->tcp);
        dialer->holders++;
        dialer->connecting = dialer->tried = true;
        uv_timer_start(&dialer->timer, on_timer, dialer->glancing ? GLANCE_MS : ATTEMPT_MS, 0);
        int error =
            uv_tcp_connect(&dialer->connect, &dialer->tcp,
                           (struct sockaddr *)&dialer->addresses[dialer->next], on_connected);
        if (error)
            dialer_end_attempt(dialer, uv_strerror(error));
    } else if (dialer->glancing || uv_now(&service.loop) < dialer->deadline) {
        uv_timer_start(&dialer->timer, on_timer, dialer->pause, 0);
        dialer->pause = min_u64(2 * dialer->pause, LONGEST_PAUSE_MS);
    } else {
        text_append(dialer->why, sizeof dialer->why,
                    "; does colld run there, with the cluster key or --listen?");
        dialer_finish(dialer, -1, dialer->why);
    }
}

/* Takes what getaddrinfo() found. */
static void dialer_add(struct dialer *dialer, struct addrinfo *found)
{
    for (struct addrinfo *at = found; at && dialer->count < MOST_ADDRESSES; at = at->ai_next)
        memcpy(&dialer->addresses[dialer->count++], at->ai_addr, address_length(at->ai_addr));
    uv_freeaddrinfo(found);
}

static void on_resolved(uv_getaddrinfo_t *lookup, int status, struct addrinfo *found)
{
    struct dialer *dialer = CONTAINER_OF(lookup, struct dialer, lookup);
    dialer->resolving = false;
    dialer_add(dialer, found);
    if (dialer->done && status) {
        snprintf(dialer->why, sizeof dialer->why, "its name does not resolve: %s",
                 uv_strerror(status));
        dialer_finish(dialer, -1, dialer->why);
    } else if (dialer->done) {
        dialer_begin_round(dialer);
    }
    dialer_drop(dialer);
}

static coll_status dialer_resolve(struct dialer *dialer, const char *address, struct fault *fault)
{
    static const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct endpoint endpoint;
    if (endpoint_parse(&endpoint, address, fault))
        return fault->status;
    if (uv_getaddrinfo(&service.loop, &dialer->lookup, on_resolved, endpoint.host, endpoint.port,
                       &hints))
        return fault_set(fault, COLL_ERR_NO_MEMORY, "%s", out_of_memory.text);
    dialer->resolving = true;
    dialer->holders++;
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

static coll_status dialer_take_list(struct dialer *dialer, const char *list, struct fault *fault)
{
    static const struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                                          .ai_flags = AI_NUMERICSERV | AI_NUMERICHOST};
    char copy[ENDPOINT_TEXT_SIZE];
    snprintf(copy, sizeof copy, "%s", list);
    for (char *rest = copy, *item; (item = strsep(&rest, ","));) {
        struct endpoint endpoint;
        struct addrinfo *found;
        if (endpoint_parse(&endpoint, item, fault))
            return fault->status;
        if (getaddrinfo(endpoint.host, endpoint.port, &hints, &found))
            return fault_set(fault, COLL_ERR_INVALID, "a list may hold only IP addresses, not '%s'",
                             item);
        dialer_add(dialer, found);
    }
    /* A container bridge has the same address on every node, and would lead back to this one. */
    dialer_prefer(dialer, address_is_foreign);
    return COLL_OK;
}

coll_status dialer_start(struct dialer **dialer, const char *address, uint64_t patience,
                         dialer_done *done, void *context, struct fault *fault)
{
    struct dialer *own = malloc(sizeof *own);
    if (!own)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "%s", out_of_memory.text);
    *own = (struct dialer){.done = done, .context = context, .holders = 1, .patience = patience};
    if ((strchr(address, ',') ? dialer_take_list : dialer_resolve)(own, address, fault)) {
        free(own);
        return fault->status;
    }
    uv_timer_init(&service.loop, &own->timer);
    uv_timer_start(&own->timer, on_timer, own->resolving ? RESOLVE_MS : 0, 0);
    dialer_renew(own);
    *dialer = own;
    return COLL_OK;
}

void dialer_renew(struct dialer *dialer)
{
    if (!dialer)
        return;
    dialer->deadline = uv_now(&service.loop) + dialer->patience;
    dialer->pause = FIRST_PAUSE_MS;
}

const char *dialer_trouble(const struct dialer *dialer)
{
    if (dialer->resolving)
        return "its name is still being resolved";
    return *dialer->why ? dialer->why : "no answer yet";
}
