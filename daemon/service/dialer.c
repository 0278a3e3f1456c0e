#include "daemon/service/dialer.h"

#include "daemon/service/service.h"

#include <errno.h>
#include <fcntl.h>

/* Long enough for a coordinator that was started together with its ranks to come up. */
#define DIAL_PATIENCE (3 * SECOND)
#define ATTEMPT_MS 2000
#define RETRY_MS 50

struct dialer {
    dialer_done *done; /* NULL once it has run or was cancelled */
    void *context;
    uv_getaddrinfo_t lookup;
    struct addrinfo *addresses, *next;
    uv_timer_t timer;
    uv_tcp_t tcp;
    uv_connect_t connect;
    bool connecting;
    unsigned holders; /* libuv's requests and handles */
    uint64_t deadline;
    const char *why;
};

static void dialer_try(struct dialer *dialer);

static void dialer_drop(struct dialer *dialer)
{
    if (--dialer->holders)
        return;
    uv_freeaddrinfo(dialer->addresses);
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
    dialer->why = why;
    uv_close((uv_handle_t *)&dialer->tcp, on_attempt_closed);
}

void dialer_cancel(struct dialer *dialer)
{
    if (!dialer)
        return;
    dialer->done = NULL;
    dialer_end_attempt(dialer, NULL);
    uv_close((uv_handle_t *)&dialer->timer, on_timer_closed);
}

static void dialer_finish(struct dialer *dialer, int socket, const char *why)
{
    dialer_done *done = dialer->done;
    dialer_cancel(dialer);
    done(dialer->context, socket, why);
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

static void on_timer(uv_timer_t *timer)
{
    struct dialer *dialer = CONTAINER_OF(timer, struct dialer, timer);
    if (dialer->connecting) {
        dialer_end_attempt(dialer, "the connection timed out");
    } else if (!dialer->next) {
        dialer->next = dialer->addresses;
        dialer_try(dialer);
    }
}

static void dialer_try(struct dialer *dialer)
{
    while (dialer->next && !address_is_loopback(dialer->next->ai_addr))
        dialer->next = dialer->next->ai_next;
    if (!dialer->next) {
        if (!dialer->why)
            dialer_finish(dialer, -1,
                          "daemons do not authenticate each other, so only loopback addresses are "
                          "allowed");
        else if (clock_now() > dialer->deadline)
            dialer_finish(dialer, -1, dialer->why);
        else
            uv_timer_start(&dialer->timer, on_timer, RETRY_MS, 0);
        return;
    }
    const struct sockaddr *address = dialer->next->ai_addr;
    dialer->next = dialer->next->ai_next;
    uv_tcp_init(&service.loop, &dialer->tcp);
    dialer->holders++;
    dialer->connecting = true;
    uv_timer_start(&dialer->timer, on_timer, ATTEMPT_MS, 0);
    int error = uv_tcp_connect(&dialer->connect, &dialer->tcp, address, on_connected);
    if (error)
        dialer_end_attempt(dialer, uv_strerror(error));
}

static void on_resolved(uv_getaddrinfo_t *lookup, int status, struct addrinfo *addresses)
{
    struct dialer *dialer = CONTAINER_OF(lookup, struct dialer, lookup);
    dialer->addresses = dialer->next = addresses;
    dialer->deadline = clock_now() + DIAL_PATIENCE;
    if (dialer->done && status)
        dialer_finish(dialer, -1, "its name does not resolve");
    else if (dialer->done)
        dialer_try(dialer);
    dialer_drop(dialer);
}

coll_status dialer_start(struct dialer **dialer, const char *address, dialer_done *done,
                         void *context, struct fault *fault)
{
    static const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct endpoint endpoint;
    if (endpoint_parse(&endpoint, address, fault))
        return fault->status;
    struct dialer *own = calloc(1, sizeof *own);
    if (!own || uv_getaddrinfo(&service.loop, &own->lookup, on_resolved, endpoint.host,
                               endpoint.port, &hints)) {
        free(own);
        *fault = out_of_memory;
        return fault->status;
    }
    own->done = done;
    own->context = context;
    own->holders = 2;
    uv_timer_init(&service.loop, &own->timer);
    *dialer = own;
    return COLL_OK;
}
