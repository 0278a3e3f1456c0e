#include "daemon/upgrade/router.h"

#include "daemon/coordinator/coordinator.h"
#include "daemon/session/session.h"
#include "proto/peer.pb-c.h"
#include "proto/release.h"

#define KIND(name) COLLD__SIBLING__CONNECTION__KIND__##name

/* Past these limits this process serves the caller, and limits it as any other. */
#define MOST_CALLERS 256
#define HELLO_MS 2000

/* Sockets do not pile up for a sibling that has been silent so long. */
#define SILENCE (5 * SECOND)

struct caller {
    struct list node;
    uv_poll_t poll;
    uv_timer_t timer;
    int socket;
    Colld__Sibling__Connection__Kind kind;
};

static struct list callers = {&callers, &callers};
static size_t caller_count;

static void connection_serve(int socket, Colld__Sibling__Connection__Kind kind)
{
    if (kind == KIND(NODE))
        coordinator_accept_remote(socket);
    else if (kind == KIND(ADMIN))
        session_accept_admin(socket);
    else if (kind == KIND(CLIENT))
        session_accept(socket);
    else
        session_accept_outdated(socket);
}

static void connection_pass(int socket, Colld__Sibling__Connection__Kind kind, struct sibling *to)
{
    Colld__Sibling__Connection body = COLLD__SIBLING__CONNECTION__INIT;
    body.kind = kind;
    Colld__Sibling__Message message = COLLD__SIBLING__MESSAGE__INIT;
    message.body_case = SIBLING_BODY(CONNECTION);
    message.connection = &body;
    if (!framed_socket_is_behind(to->connection) || clock_now() - to->heard < SILENCE)
        sibling_send(to, &message, &socket, 1);
    close(socket);
}

void router_take(struct sibling *from, const Colld__Sibling__Connection *message)
{
    int socket = framed_socket_take_fd(from->connection);
    if (socket >= 0)
        connection_serve(socket, message->kind);
}

/* --- Choosing --- */

static struct sibling *sibling_named(uint64_t daemon)
{
    list_for_each(struct sibling, sibling, siblings_all(), node)
        if (sibling_serves(sibling) && sibling->report->daemon == daemon)
            return sibling;
    return NULL;
}

static bool sibling_has_client(const struct sibling *sibling, pid_t pid)
{
    for (size_t i = 0; i < sibling->report->n_pids; i++)
        if (sibling->report->pids[i] == (uint32_t)pid)
            return true;
    return false;
}

/* The newest that speaks the protocol, and serves that process unless the pid is 0. */
static struct sibling *sibling_speaking(bool to_nodes, uint32_t protocol, pid_t pid)
{
    struct sibling *newest = NULL;
    list_for_each(struct sibling, sibling, siblings_all(), node) {
        const Colld__Sibling__Report *report = sibling->report;
        if (sibling_serves(sibling) && (!newest || report->started > newest->report->started) &&
            (to_nodes ? report->peer_protocol : report->client_protocol) == protocol &&
            (!pid || sibling_has_client(sibling, pid)))
            newest = sibling;
    }
    return newest;
}

static struct sibling *sibling_for_node(const Colld__Peer__Message *message)
{
    const Colld__Peer__Hello *hello =
        message->body_case == COLLD__PEER__MESSAGE__BODY_HELLO ? message->hello : NULL;
    if (hello && hello->callee)
        return sibling_named(hello->callee);
    return hello && hello->protocol != this_release.peer_protocol
               ? sibling_speaking(true, hello->protocol, 0)
               : NULL;
}

static struct sibling *sibling_for_client(struct caller *caller, const Colld__Rpc *rpc)
{
    struct ucred peer = {0};
    if (rpc->body_case != COLLD__RPC__BODY_HELLO)
        return NULL;
    if (rpc->hello->only_queries || caller->kind == KIND(ADMIN))
        return sibling_named(rpc->hello->daemon);
    if (rpc->hello->returns &&
        (rpc->hello->daemon == service.id || sibling_named(rpc->hello->daemon)))
        return sibling_named(rpc->hello->daemon);
    getsockopt(caller->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    uint32_t protocol = rpc->hello->protocol;
    struct sibling *sibling = peer.pid ? sibling_speaking(false, protocol, peer.pid) : NULL;
    if (!sibling && protocol != this_release.client_protocol &&
        (sibling = sibling_speaking(false, protocol, 0)))
        caller->kind = KIND(OUTDATED_CLIENT);
    return sibling;
}

/* A Hello is small and is sent in one piece. One that arrives otherwise stays here. */
static struct sibling *sibling_for(struct caller *caller)
{
    uint8_t frame[MAX_GREETING_BYTES];
    ssize_t got = recv(caller->socket, frame, sizeof frame, MSG_PEEK | MSG_DONTWAIT);
    if (got < FRAME_HEADER_BYTES || (size_t)got < FRAME_HEADER_BYTES + frame_payload_size(frame))
        return NULL;
    bool is_node = caller->kind == KIND(NODE);
    void *message = protobuf_c_message_unpack(
        is_node ? &colld__peer__message__descriptor : &colld__rpc__descriptor, NULL,
        frame_payload_size(frame), frame + FRAME_HEADER_BYTES);
    if (!message)
        return NULL;
    struct sibling *sibling =
        is_node ? sibling_for_node(message) : sibling_for_client(caller, message);
    protobuf_c_message_free_unpacked(message, NULL);
    return sibling;
}

/* --- Waiting for the Hello --- */

static void on_timer_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct caller, timer));
}

static void on_poll_closed(uv_handle_t *handle)
{
    uv_close((uv_handle_t *)&CONTAINER_OF(handle, struct caller, poll)->timer, on_timer_closed);
}

static void caller_route(struct caller *caller)
{
    list_remove(&caller->node);
    caller_count--;
    uv_timer_stop(&caller->timer);
    uv_close((uv_handle_t *)&caller->poll, on_poll_closed);
    struct sibling *sibling = sibling_for(caller);
    if (service.stopping)
        close(caller->socket);
    else if (sibling)
        connection_pass(caller->socket, caller->kind, sibling);
    else
        connection_serve(caller->socket, caller->kind);
}

static void on_readable(uv_poll_t *poll, UNUSED int status, UNUSED int events)
{
    caller_route(CONTAINER_OF(poll, struct caller, poll));
}

static void on_silent(uv_timer_t *timer)
{
    caller_route(CONTAINER_OF(timer, struct caller, timer));
}

static void router_accept(int socket, Colld__Sibling__Connection__Kind kind)
{
    struct caller *caller = siblings_exist() ? malloc(sizeof *caller) : NULL;
    if (!caller || uv_poll_init(&service.loop, &caller->poll, socket)) {
        free(caller);
        connection_serve(socket, kind);
        return;
    }
    caller->socket = socket;
    caller->kind = kind;
    list_append(&callers, &caller->node);
    uv_poll_start(&caller->poll, UV_READABLE, on_readable);
    uv_timer_init(&service.loop, &caller->timer);
    uv_timer_start(&caller->timer, on_silent, HELLO_MS, 0);
    if (++caller_count > MOST_CALLERS)
        caller_route(list_first(&callers, struct caller, node));
}

void router_accept_client(int socket)
{
    router_accept(socket, KIND(CLIENT));
}

void router_accept_admin(int socket)
{
    router_accept(socket, KIND(ADMIN));
}

void router_accept_node(int socket)
{
    router_accept(socket, KIND(NODE));
}

bool router_is_idle(void)
{
    return !caller_count;
}

void router_close(void)
{
    list_for_each(struct caller, caller, &callers, node)
        caller_route(caller);
}
