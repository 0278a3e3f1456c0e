#include "daemon/service/peer.h"

#include "base/text.h"

#include <netinet/tcp.h>

#define BEAT_MS 1000
/* Beats are counted, not timed, so that a daemon that was itself stopped blames nobody. */
#define MOST_SILENT_BEATS 4
#define MAX_PEER_MESSAGE_BYTES (16 * MIB)

static struct list peers = {&peers, &peers};
static uv_timer_t heart;

void peers_init(void)
{
    uv_timer_init(&service.loop, &heart);
    uv_unref((uv_handle_t *)&heart);
}

const struct list *peers_all(void)
{
    return &peers;
}

static bool peer_is_watched(const struct peer *peer)
{
    return peer->remote && (!peer->greeted || peer->handler->in_use(peer));
}

static void on_beat(UNUSED uv_timer_t *timer)
{
    bool any = false;
    list_for_each(struct peer, peer, &peers, node) {
        if (!peer_is_watched(peer)) {
            peer->silent_beats = 0;
            continue;
        }
        any = true;
        if (++peer->silent_beats > MOST_SILENT_BEATS)
            peer->handler->lost(peer, "it has stopped answering");
        else if (peer->greeted)
            peer_send(peer, 0, PEER_BODY(BEAT), &(Colld__Peer__Beat)COLLD__PEER__BEAT__INIT);
    }
    if (!any)
        uv_timer_stop(&heart);
}

/* Any message may be the one that puts the connection in use. */
static void peer_touch(const struct peer *peer)
{
    if (peer->remote && !uv_is_active((uv_handle_t *)&heart))
        uv_timer_start(&heart, on_beat, BEAT_MS, BEAT_MS);
}

void peer_send(struct peer *peer, uint64_t communicator, Colld__Peer__Message__BodyCase body_case,
               const void *body)
{
    if (!peer || !peer->connection)
        return;
    Colld__Peer__Message message = COLLD__PEER__MESSAGE__INIT;
    message.communicator = communicator;
    message.body_case = body_case;
    message.hello = (void *)body; /* All members of the union are pointers. */
    connection_send(peer->connection, &message.base, NULL, 0);
    peer_touch(peer);
}

void peer_send_failure(struct peer *peer, uint64_t communicator, const struct fault *fault)
{
    Colld__Peer__Failure failure = COLLD__PEER__FAILURE__INIT;
    failure.status = fault->status;
    failure.text = (char *)fault->text;
    peer_send(peer, communicator, PEER_BODY(FAILURE), &failure);
}

void fault_from_peer(struct fault *fault, uint32_t status, const char *text)
{
    fault->status = status && status <= INT32_MAX ? (coll_status)status : COLL_ERR_PEER_LOST;
    text_escape(fault->text, sizeof fault->text, text);
}

static void peer_greet(struct peer *peer, const Colld__Peer__Message *message)
{
    if (message->body_case != PEER_BODY(HELLO)) {
        peer->handler->lost(peer, "it is not a colld");
        return;
    }
    const Colld__Peer__Hello *hello = message->hello;
    if (hello->oldest_protocol > PEER_PROTOCOL || hello->protocol < PEER_PROTOCOL) {
        char why[96];
        snprintf(why, sizeof why, "it speaks protocols %u to %u, and this daemon %u",
                 hello->oldest_protocol, hello->protocol, PEER_PROTOCOL);
        peer->handler->lost(peer, why);
        return;
    }
    peer->greeted = true;
    peer->daemon = hello->daemon;
    text_escape(peer->name, sizeof peer->name, hello->node);
    connection_allow(peer->connection, MAX_PEER_MESSAGE_BYTES);
    if (peer->handler->greeted)
        peer->handler->greeted(peer);
}

static void on_message(void *context, const ProtobufCMessage *base)
{
    struct peer *peer = context;
    const Colld__Peer__Message *message = (const void *)base;
    peer->silent_beats = 0;
    peer_touch(peer);
    if (!peer->greeted) {
        peer_greet(peer, message);
    } else if (message->body_case != PEER_BODY(BEAT)) {
        if (!peer->handler->message(peer, message))
            peer->handler->lost(peer, "it sent an invalid message");
    } else if (!message->beat->answer) {
        Colld__Peer__Beat beat = COLLD__PEER__BEAT__INIT;
        beat.answer = true;
        peer_send(peer, 0, PEER_BODY(BEAT), &beat);
    }
}

static void on_lost(void *context, const char *why)
{
    struct peer *peer = context;
    peer->handler->lost(peer, why ? why : "it closed the connection");
}

bool peer_open(struct peer *peer, int socket, const struct peer_handler *handler)
{
    static const struct connection_handler frames = {&colld__peer__message__descriptor, on_message,
                                                     on_lost, 256 * MIB};
    struct sockaddr_storage address = {0};
    getpeername(socket, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    *peer = (struct peer){.handler = handler, .remote = address.ss_family != AF_UNIX};
    if (peer->remote) {
        address_format(peer->address, (struct sockaddr *)&address);
        setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    }
    peer->connection = connection_new(&service.loop, socket, &frames, peer);
    if (!peer->connection)
        return false;
    list_append(&peers, &peer->node);
    Colld__Peer__Hello hello = COLLD__PEER__HELLO__INIT;
    hello.oldest_protocol = hello.protocol = PEER_PROTOCOL;
    hello.daemon = service.id;
    hello.node = service.node;
    peer_send(peer, 0, PEER_BODY(HELLO), &hello);
    return true;
}

void peer_close(struct peer *peer)
{
    if (!peer->connection)
        return;
    connection_close(peer->connection);
    peer->connection = NULL;
    list_remove(&peer->node);
}
