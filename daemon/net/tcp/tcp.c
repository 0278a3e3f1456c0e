/*
 * Making and ending links over TCP. A connection that has ended is freed at the end of a poll, so
 * an event may cut any link.
 *
 * A stranger costs little. The kernel keeps a caller until it has said something, and then it has a
 * second for the rest of its request.
 */
#include "daemon/net/tcp/connection.h"

#include "base/text.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#define NEVER UINT64_MAX
#define EVENTS_PER_POLL 32
#define MOST_CALLERS 32
#define CALLER_TIME (1 * SECOND)
#define SILENT_CALLER_SECONDS 30
#define PAUSE_WITHOUT_DESCRIPTORS (100 * MILLISECOND)
#define KEEPALIVE_SECONDS 30 /* so that no firewall forgets an idle link */
/* So that a small packet does not queue behind a whole socket buffer. */
#define MOST_UNSENT_BYTES (512 * KIB)
/* So few sockets are simply read, which is a system call sooner than asking epoll. */
#define FEW_CONNECTIONS 2
#define POLLS_BETWEEN_EVENTS 64

static struct tcp_port *port_of(struct link_port *port)
{
    return CONTAINER_OF(port, struct tcp_port, base);
}

static void option_set(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* Accepted sockets inherit these options. */
static int socket_open(const struct sockaddr *address, socklen_t length, in_port_t number,
                       bool listens)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    option_set(fd, IPPROTO_TCP, TCP_NODELAY, true);
    option_set(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, MOST_UNSENT_BYTES);
    option_set(fd, SOL_SOCKET, SO_KEEPALIVE, true);
    option_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_SECONDS);
    option_set(fd, SOL_SOCKET, SO_REUSEADDR, number != 0);
    option_set(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, !listens);
    _Alignas(struct sockaddr_storage) uint8_t name[sizeof(struct sockaddr_storage)] = {0};
    memcpy(name, address, min_u64(length, sizeof(name)));
    /* IPv6 has its port in the same place. */
    memcpy(name + offsetof(struct sockaddr_in, sin_port), &(in_port_t){htons(number)},
           sizeof(number));
    int error =
        bind(fd, (struct sockaddr *)name, length) || (listens && listen(fd, SOMAXCONN)) ? errno : 0;
    if (error)
        close(fd);
    return error ? -error : fd;
}

static void connection_enter(struct tcp_connection *connection, enum tcp_stage stage)
{
    struct tcp_port *port = connection->port;
    if (!list_empty(&connection->in_port))
        --*(connection->stage == STAGE_AWAITING_REQUEST ? &port->caller_count : &port->open_count);
    list_remove(&connection->in_port);
    connection->stage = stage;
    if (stage == STAGE_ENDED) {
        list_append(&port->ended, &connection->in_port);
        return;
    }
    list_append(stage == STAGE_AWAITING_REQUEST ? &port->callers : &port->open,
                &connection->in_port);
    ++*(stage == STAGE_AWAITING_REQUEST ? &port->caller_count : &port->open_count);
}

/* A child process may hold the socket until it execs, so closing alone would not unwatch it. */
void tcp_end(struct tcp_connection *connection, const char *why)
{
    if (connection->stage == STAGE_ENDED)
        return;
    snprintf(connection->why, sizeof(connection->why), "%s", why);
    epoll_ctl(connection->port->base.fd, EPOLL_CTL_DEL, connection->fd, NULL);
    close_fd(&connection->fd);
    list_remove(&connection->in_sending);
    connection_enter(connection, STAGE_ENDED);
}

void tcp_fail(struct tcp_connection *connection, int error)
{
    if (error == ECONNREFUSED && connection->stage == STAGE_CONNECTING)
        connection->refusal = LINK_NO_LISTENER;
    tcp_end(connection, !error || error == EPIPE ? "the connection was closed" : strerror(error));
}

static void connection_watch(struct tcp_connection *connection, int operation)
{
    struct epoll_event event = {EPOLLIN | (connection->awaits_room ? EPOLLOUT : 0), {connection}};
    if (epoll_ctl(connection->port->base.fd, operation, connection->fd, &event))
        tcp_fail(connection, errno);
}

void tcp_await_room(struct tcp_connection *connection, bool awaits)
{
    if (connection->awaits_room == awaits || connection->stage == STAGE_ENDED)
        return;
    connection->awaits_room = awaits;
    connection_watch(connection, EPOLL_CTL_MOD);
}

static struct tcp_connection *connection_new(struct tcp_port *port, enum tcp_stage stage)
{
    struct tcp_connection *connection = malloc(sizeof(*connection));
    if (!connection)
        return NULL;
    *connection =
        (struct tcp_connection){.port = port, .fd = -1, .awaits_room = stage == STAGE_CONNECTING};
    list_init(&connection->in_port);
    list_init(&connection->in_sending);
    list_init(&connection->queue);
    connection_enter(connection, stage);
    return connection;
}

static void connection_free(struct tcp_connection *connection)
{
    stream_drop(connection);
    list_remove(&connection->in_port);
    if (connection->base.owner)
        connection->port->events->down(connection->base.owner, connection->why,
                                       connection->refusal);
    free(connection);
}

/* --- The side that calls --- */

static int connection_dial(struct tcp_connection *connection, const struct link_address *address)
{
    const struct link_address *own = &connection->port->base.address;
    struct sockaddr_storage from = {0}, to = {0};
    memcpy(&from, own->bytes, own->length);
    memcpy(&to, address->bytes, address->length);
    if (address->length != own->length || to.ss_family != from.ss_family)
        return EAFNOSUPPORT;
    int fd = socket_open((struct sockaddr *)&from, own->length, 0, false);
    if (fd < 0)
        return -fd;
    connection->fd = fd;
    return connect(fd, (struct sockaddr *)&to, address->length) && errno != EINPROGRESS ? errno : 0;
}

static struct link *tcp_connect(struct link_port *port, const struct link_address *address,
                                const uint8_t private_data[LINK_PRIVATE_DATA_BYTES], void *owner)
{
    struct tcp_connection *connection = connection_new(port_of(port), STAGE_CONNECTING);
    if (!connection)
        return NULL;
    connection->base.owner = owner;
    memcpy(connection->request, private_data, sizeof(connection->request));
    int error = connection_dial(connection, address);
    if (error)
        tcp_fail(connection, error);
    else
        connection_watch(connection, EPOLL_CTL_ADD);
    return &connection->base;
}

/* A new socket has room for all of it, and tells here why it could not connect. */
static bool connection_send_request(struct tcp_connection *connection)
{
    ssize_t sent = send(connection->fd, connection->request, LINK_PRIVATE_DATA_BYTES, MSG_NOSIGNAL);
    if (sent < 0 && errno == EAGAIN)
        return false;
    if (sent != LINK_PRIVATE_DATA_BYTES) {
        tcp_fail(connection, sent < 0 ? errno : ENOBUFS);
        return true;
    }
    connection->stage = STAGE_AWAITING_ANSWER;
    tcp_await_room(connection, false);
    return true;
}

static bool connection_read_answer(struct tcp_connection *connection)
{
    ssize_t bytes = recv(connection->fd, &connection->refusal, sizeof(connection->refusal), 0);
    if (bytes < 0 && errno == EAGAIN)
        return false;
    if (bytes <= 0) {
        tcp_fail(connection, bytes ? errno : 0);
    } else if (connection->refusal) {
        tcp_end(connection, "it refused the link");
    } else {
        connection->stage = STAGE_UP;
        connection->port->events->up(connection->base.owner);
    }
    return true;
}

/* --- The side that is called --- */

static void connection_answer(struct tcp_connection *connection)
{
    const struct tcp_port *port = connection->port;
    uint8_t refusal =
        port->events->connect_requested(port->context, &connection->base, connection->request);
    if (send(connection->fd, &refusal, sizeof(refusal), MSG_NOSIGNAL) < 0 || refusal) {
        tcp_fail(connection, 0);
        return;
    }
    connection_enter(connection, STAGE_UP);
    port->events->up(connection->base.owner);
}

static bool connection_read_request(struct tcp_connection *connection)
{
    size_t have = connection->request_bytes;
    ssize_t bytes =
        recv(connection->fd, connection->request + have, LINK_PRIVATE_DATA_BYTES - have, 0);
    if (bytes < 0 && errno == EAGAIN)
        return false;
    if (bytes <= 0)
        tcp_fail(connection, 0);
    else if ((connection->request_bytes += (size_t)bytes) == LINK_PRIVATE_DATA_BYTES)
        connection_answer(connection);
    return true;
}

/* Takes one caller. The listener is edge-triggered, so that a lack of descriptors does not spin. */
static void port_accept(struct tcp_port *port, uint64_t now)
{
    int fd = accept4(port->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && errno != ECONNABORTED)
        port->accept_time = errno == EAGAIN ? NEVER : now + PAUSE_WITHOUT_DESCRIPTORS;
    struct tcp_connection *connection =
        fd < 0 ? NULL : connection_new(port, STAGE_AWAITING_REQUEST);
    if (!connection) {
        close_fd(&fd);
        return;
    }
    connection->fd = fd;
    connection->deadline = now + CALLER_TIME;
    connection_watch(connection, EPOLL_CTL_ADD);
    if (connection->stage != STAGE_ENDED)
        connection_read_request(connection);
}

/* When the listener or the oldest caller needs attention. */
static uint64_t port_next_deadline(const struct tcp_port *port)
{
    const struct tcp_connection *oldest =
        list_first(&port->callers, struct tcp_connection, in_port);
    return min_u64(port->accept_time, oldest ? oldest->deadline : NEVER);
}

static bool port_attend_callers(struct tcp_port *port)
{
    uint64_t deadline = port_next_deadline(port), now = deadline == NEVER ? 0 : clock_now();
    if (now < deadline)
        return false;
    if (port->accept_time <= now)
        port_accept(port, now);
    list_for_each(struct tcp_connection, caller, &port->callers, in_port)
        if (caller->deadline <= now || port->caller_count > MOST_CALLERS)
            tcp_fail(caller, ETIMEDOUT);
    return true;
}

/* --- The port --- */

static bool connection_serve(struct tcp_connection *connection, uint32_t events)
{
    switch (connection->stage) {
    case STAGE_CONNECTING:
        return connection_send_request(connection);
    case STAGE_AWAITING_ANSWER:
        return connection_read_answer(connection);
    case STAGE_AWAITING_REQUEST:
        return connection_read_request(connection);
    default:
        break;
    }
    bool moved = (events & ~EPOLLOUT) && stream_read(connection);
    return ((events & EPOLLOUT) && stream_flush(connection)) || moved;
}

static bool port_read_events(struct tcp_port *port)
{
    struct epoll_event events[EVENTS_PER_POLL];
    int count = epoll_wait(port->base.fd, events, ARRAY_SIZE(events), 0);
    port->polls_since_events = 0;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            connection_serve(events[i].data.ptr, events[i].events);
        else
            port->accept_time = 0;
    }
    return count > 0;
}

static bool port_read_few(struct tcp_port *port)
{
    struct tcp_connection *few[FEW_CONNECTIONS]; /* since an event may take any off the list */
    size_t count = 0;
    bool moved = false;
    list_for_each(struct tcp_connection, connection, &port->open, in_port)
        few[count++] = connection;
    for (size_t i = 0; i < count; i++)
        moved |= connection_serve(few[i], EPOLLIN | (few[i]->awaits_room ? EPOLLOUT : 0));
    return moved;
}

static bool tcp_poll(struct link_port *base)
{
    struct tcp_port *port = port_of(base);
    struct tcp_connection *connection = NULL;
    bool moved = false;
    while ((connection = list_first(&port->sending, struct tcp_connection, in_sending))) {
        list_remove(&connection->in_sending);
        moved |= !connection->awaits_room && stream_flush(connection);
    }
    bool are_few = port->open_count <= FEW_CONNECTIONS;
    moved |= are_few && ++port->polls_since_events < POLLS_BETWEEN_EVENTS ? port_read_few(port)
                                                                          : port_read_events(port);
    moved |= port_attend_callers(port);
    for (; (connection = list_first(&port->ended, struct tcp_connection, in_port)); moved = true)
        connection_free(connection);
    return moved;
}

static uint64_t tcp_may_sleep(struct link_port *base)
{
    struct tcp_port *port = port_of(base);
    port->polls_since_events = POLLS_BETWEEN_EVENTS;
    if (!list_empty(&port->ended) || !list_empty(&port->sending))
        return 0;
    uint64_t deadline = port_next_deadline(port), now = deadline == NEVER ? 0 : clock_now();
    return max_u64(deadline, now) - now;
}

static void tcp_cut(struct link *link, const char *why)
{
    tcp_end(tcp_connection_of(link), why);
}

static void tcp_close(struct link_port *base)
{
    struct tcp_port *port = port_of(base);
    struct list *lists[] = {&port->open, &port->callers};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct tcp_connection, connection, lists[i], in_port)
            tcp_end(connection, "");
    list_for_each(struct tcp_connection, connection, &port->ended, in_port) {
        connection->base.owner = NULL;
        connection_free(connection);
    }
    stream_free_spares(port);
    close_fd(&port->listener);
    close_fd(&port->base.fd);
    free(port);
}

static const struct link_functions tcp_functions = {
    .connect = tcp_connect,
    .cut = tcp_cut,
    .acquire_packet = stream_acquire_packet,
    .send = stream_send,
    .send_with_gap = stream_send_with_gap,
    .write = stream_write,
    .poll = tcp_poll,
    .may_sleep = tcp_may_sleep,
    .close = tcp_close,
};

/* For firewalls, as libfabric's provider has it. Port 0 leaves the choice to the kernel. */
static int listener_open(const struct sockaddr *address, socklen_t length)
{
    const char *low = getenv("FI_TCP_PORT_LOW_RANGE"), *high = getenv("FI_TCP_PORT_HIGH_RANGE");
    uint64_t number = 0, last = 0;
    if ((low || high) && !(low && high && text_to_number(high, UINT16_MAX, &last) &&
                           text_to_number(low, last, &number)))
        return -ERANGE;
    int fd = -EADDRINUSE;
    for (; fd == -EADDRINUSE && number <= last; number++)
        fd = socket_open(address, length, (in_port_t)number, true);
    return fd;
}

static int port_listen(struct tcp_port *port, const struct sockaddr *address, socklen_t length)
{
    int fd = listener_open(address, length);
    if (fd < 0)
        return -fd;
    port->listener = fd;
    option_set(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, SILENT_CALLER_SECONDS);
    length = sizeof(port->base.address.bytes);
    if (getsockname(fd, (void *)port->base.address.bytes, &length) ||
        (port->base.fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        epoll_ctl(port->base.fd, EPOLL_CTL_ADD, fd,
                  &(struct epoll_event){.events = EPOLLIN | EPOLLET}))
        return errno;
    port->base.address.length = (uint16_t)length;
    return 0;
}

coll_status tcp_open(const struct sockaddr *address, socklen_t length,
                     const struct link_events *events, void *context, struct link_port **port,
                     struct error *err)
{
    struct tcp_port *opened = malloc(sizeof(*opened));
    if (!opened)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for a network port");
    *opened = (struct tcp_port){.base = {.functions = &tcp_functions, .fd = -1},
                                .events = events,
                                .context = context,
                                .listener = -1,
                                .accept_time = NEVER};
    struct list *lists[] = {&opened->open, &opened->callers, &opened->ended, &opened->sending,
                            &opened->spare_buffers};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    int error = port_listen(opened, address, length);
    if (error) {
        tcp_close(&opened->base);
        return error_set(err, COLL_ERR_NETWORK, "cannot listen for TCP links: %s%s",
                         strerror(error),
                         error == ERANGE || error == EADDRINUSE
                             ? "; check FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE"
                             : "");
    }
    *port = &opened->base;
    return COLL_OK;
}
