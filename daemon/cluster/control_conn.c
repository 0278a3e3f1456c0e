#include "daemon/cluster/control_conn.h"

#include "base/text.h"
#include "daemon/cluster/owner.h"

#include <netinet/tcp.h>

/*
 * Silence is counted in ticks, not timed, so that a daemon that was itself stopped blames nobody.
 * The last tick of peer_timeout is left for the news to reach the ranks.
 */
#define TICKS_PER_TIMEOUT 10
#define TICKS_BEFORE_ASKING 2

/* Connections that no job uses get no beats; the kernel clears away those whose host has gone. */
#define KEEPALIVE_SECONDS 15
#define KEEPALIVE_PROBES 3

#define MAX_PEER_MESSAGE_BYTES (16 * MIB)

const char peer_hung_up[] = "it closed the connection";

static struct list peers = {&peers, &peers};
static struct list locals = {&locals, &locals}; /* the ends of this daemon's own socket pair */
static uv_prepare_t pump;
static uv_timer_t heart;

static bool locals_are_behind(void)
{
    list_for_each(struct peer, peer, &locals, of_locals)
        if (connection_is_behind(peer->connection))
            return true;
    return false;
}

/*
 * All jobs of one node share that pair, and clients can feed it faster than it is read in fair
 * turns. So it catches up before any client is read again.
 */
static void on_pump(UNUSED uv_prepare_t *handle)
{
    while (locals_are_behind()) {
        struct peer *peer = list_first(&locals, struct peer, of_locals);
        list_remove(&peer->of_locals);
        list_append(&locals, &peer->of_locals);
        connection_pump(peer->connection);
    }
}

void peers_init(void)
{
    uv_prepare_init(&service.loop, &pump);
    uv_prepare_start(&pump, on_pump);
    uv_unref((uv_handle_t *)&pump);
    uv_timer_init(&service.loop, &heart);
    uv_unref((uv_handle_t *)&heart);
}

const struct list *peers_all(void)
{
    return &peers;
}

/* --- The heartbeat --- */

static bool peer_is_watched(const struct peer *peer)
{
    return peer->remote && (!peer->greeted || peer->handler->in_use(peer));
}

static void heart_start(void);

static void on_tick(UNUSED uv_timer_t *timer)
{
    list_for_each(struct peer, peer, &peers, node) {
        if (!peer_is_watched(peer)) {
            peer->silent_ticks = 0;
            continue;
        }
        heart_start();
        if (++peer->silent_ticks >= TICKS_PER_TIMEOUT - 1)
            peer->handler->lost(peer, peer->greeted ? "it has stopped answering"
                                                    : "it took the connection, but stays silent");
        else if (peer->greeted && peer->silent_ticks > TICKS_BEFORE_ASKING)
            peer_send(peer, 0, PEER_BODY(BEAT), &(Colld__Peer__Beat)COLLD__PEER__BEAT__INIT);
    }
}

static void heart_start(void)
{
    if (!uv_is_active((uv_handle_t *)&heart))
        uv_timer_start(&heart, on_tick, service.config.peer_timeout / TICKS_PER_TIMEOUT, 0);
}

/* --- Sending --- */

static Colld__Peer__Message message_with(uint64_t communicator,
                                         Colld__Peer__Message__BodyCase body_case, const void *body)
{
    Colld__Peer__Message message = COLLD__PEER__MESSAGE__INIT;
    message.communicator = communicator;
    message.body_case = body_case;
    message.hello = (void *)body; /* All members of the union are pointers. */
    return message;
}

static void peer_send_plain(struct peer *peer, Colld__Peer__Message__BodyCase body_case,
                            const void *body)
{
    Colld__Peer__Message message = message_with(0, body_case, body);
    connection_send(peer->connection, &message.base, NULL, 0);
    if (peer->remote) /* Any message may be the one that puts the connection in use. */
        heart_start();
}

void peer_send(struct peer *peer, uint64_t communicator, Colld__Peer__Message__BodyCase body_case,
               const void *body)
{
    if (!peer || !peer->connection)
        return;
    Colld__Peer__Message message = message_with(communicator, body_case, body);
    size_t size = colld__peer__message__get_packed_size(&message) + SEAL_TAG_BYTES;
    CLEANUP(free_pointer) uint8_t *box = malloc(size);
    if (!box) {
        connection_break(peer->connection, out_of_memory.text);
        return;
    }
    colld__peer__message__pack(&message, box);
    seal_close_box(&peer->seal, box, size);
    Colld__Peer__Sealed sealed = COLLD__PEER__SEALED__INIT;
    sealed.box = (ProtobufCBinaryData){size, box};
    peer_send_plain(peer, PEER_BODY(SEALED), &sealed);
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

/* --- The greeting --- */

static Colld__Peer__Hello hello_for(struct peer *peer)
{
    Colld__Peer__Hello hello = COLLD__PEER__HELLO__INIT;
    hello.protocol = PEER_PROTOCOL;
    hello.daemon = service.id;
    hello.node = service.node;
    hello.offer = (ProtobufCBinaryData){sizeof peer->seal.offer, peer->seal.offer};
    hello.has_key = peer->has_key;
    return hello;
}

static coll_status peer_check_hello(struct peer *peer, const Colld__Peer__Message *message,
                                    struct fault *fault)
{
    if (message->body_case != PEER_BODY(HELLO))
        return fault_set(fault, COLL_ERR_NETWORK, "it is not a colld");
    const Colld__Peer__Hello *hello = message->hello;
    peer->is_daemon = true;
    text_escape(peer->name, sizeof peer->name, hello->node);
    if (hello->protocol != PEER_PROTOCOL)
        return fault_set(fault, COLL_ERR_NETWORK,
                         "node %s speaks protocol %u, and node %s protocol %d: run the same "
                         "release of colld on all nodes",
                         peer->name, hello->protocol, service.node, PEER_PROTOCOL);
    if (!hello->has_key != !peer->has_key)
        return fault_set(fault, COLL_ERR_NETWORK,
                         "node %s has a cluster key, and node %s has none; copy it there",
                         peer->has_key ? service.node : peer->name,
                         peer->has_key ? peer->name : service.node);
    return COLL_OK;
}

/* The first Hello, which anyone could have sent. The answer is ours again, sealed, as the proof. */
static void peer_take_offer(struct peer *peer, const Colld__Peer__Message *message)
{
    struct fault fault;
    if (peer_check_hello(peer, message, &fault)) {
        peer->handler->lost(peer, fault.text);
    } else if (!seal_agree(&peer->seal, message->hello->offer.data, message->hello->offer.len)) {
        peer->handler->lost(peer, "it sent an invalid greeting");
    } else if (peer->owner_socket >= 0 && !owner_is_same(message->hello->offer.data)) {
        peer->handler->lost(peer, "it does not run as the same user; daemons of different users "
                                  "need a cluster key, from `colld-ctl keygen`");
    } else {
        peer->sealed = true;
        Colld__Peer__Hello hello = hello_for(peer);
        peer_send(peer, 0, PEER_BODY(HELLO), &hello);
    }
}

static void peer_take_proof(struct peer *peer, const Colld__Peer__Message *message)
{
    struct fault fault;
    if (peer_check_hello(peer, message, &fault)) {
        peer->handler->lost(peer, fault.text);
        return;
    }
    peer->greeted = true;
    close_fd(&peer->owner_socket);
    peer->silent_ticks = 0;
    peer->daemon = message->hello->daemon;
    connection_allow(peer->connection, MAX_PEER_MESSAGE_BYTES);
    peer->handler->greeted(peer);
}

/* --- Receiving --- */

static void peer_take(struct peer *peer, const Colld__Peer__Message *message)
{
    peer->silent_ticks = 0;
    if (peer->remote)
        heart_start();
    if (message->body_case != PEER_BODY(BEAT)) {
        if (!peer->handler->message(peer, message))
            peer->handler->lost(peer, "it sent an invalid message");
    } else if (!message->beat->answer) {
        Colld__Peer__Beat beat = COLLD__PEER__BEAT__INIT;
        beat.answer = true;
        peer_send(peer, 0, PEER_BODY(BEAT), &beat);
    }
}

static void peer_refuse_box(struct peer *peer)
{
    struct fault fault;
    fault_format(&fault, COLL_ERR_NETWORK,
                 "nodes %s and %s have different cluster keys; `colld-ctl status` shows their "
                 "fingerprints",
                 peer->name, service.node);
    peer->handler->lost(peer, peer->greeted || !peer->has_key
                                  ? "a message from it was changed, repeated or lost on the way"
                                  : fault.text);
}

static void on_message(void *context, const ProtobufCMessage *base)
{
    struct peer *peer = context;
    const Colld__Peer__Message *outer = (const void *)base;
    if (!peer->sealed) {
        peer_take_offer(peer, outer);
        return;
    }
    const ProtobufCBinaryData *box =
        outer->body_case == PEER_BODY(SEALED) ? &outer->sealed->box : NULL;
    if (!box || !seal_open_box(&peer->seal, box->data, box->len)) {
        peer_refuse_box(peer);
        return;
    }
    Colld__Peer__Message *message =
        colld__peer__message__unpack(NULL, box->len - SEAL_TAG_BYTES, box->data);
    if (!message) {
        peer->handler->lost(peer, "it sent a malformed message");
        return;
    }
    (peer->greeted ? peer_take : peer_take_proof)(peer, message);
    colld__peer__message__free_unpacked(message, NULL);
}

static void on_lost(void *context, const char *why)
{
    struct peer *peer = context;
    peer->handler->lost(peer, why ? why : peer_hung_up);
}

/* --- Life --- */

static void socket_tune(int socket)
{
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPCNT, &(int){KEEPALIVE_PROBES}, sizeof(int));
}

bool peer_open(struct peer *peer, int socket, const struct peer_handler *handler)
{
    static const struct connection_handler frames = {&colld__peer__message__descriptor, on_message,
                                                     on_lost, 256 * MIB};
    struct sockaddr_storage address = {0};
    getpeername(socket, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    *peer = (struct peer){.handler = handler,
                          .remote = address.ss_family != AF_UNIX,
                          .has_key = service.config.key.present,
                          .owner_socket = -1};
    if (peer->remote) {
        address_format(peer->address, (struct sockaddr *)&address);
        socket_tune(socket);
    }
    peer->connection = connection_new(&service.loop, socket, &frames, peer);
    if (!peer->connection)
        return false;
    list_append(&peers, &peer->node);
    list_init(&peer->of_locals);
    if (!peer->remote)
        list_append(&locals, &peer->of_locals);
    seal_init(&peer->seal, &service.config.key, handler->calls);
    if (peer->remote && !peer->has_key &&
        (peer->owner_socket = owner_publish(peer->seal.offer)) < 0) {
        peer_close(peer);
        return false;
    }
    Colld__Peer__Hello hello = hello_for(peer);
    peer_send_plain(peer, PEER_BODY(HELLO), &hello);
    return true;
}

void peer_close(struct peer *peer)
{
    if (!peer->connection)
        return;
    connection_close(peer->connection);
    peer->connection = NULL;
    close_fd(&peer->owner_socket);
    seal_clear(&peer->seal);
    list_remove(&peer->node);
    list_remove(&peer->of_locals);
}
