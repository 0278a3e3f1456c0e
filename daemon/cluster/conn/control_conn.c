#include "daemon/cluster/conn/control_conn.h"

#include "base/text.h"
#include "daemon/cluster/conn/redial.h"
#include "daemon/core/log.h"
#include "proto/release.h"

#include <netinet/tcp.h>

/* Connections that no job uses get no heartbeats, so the kernel must notice a vanished host. */
#define KEEPALIVE_SECONDS 15
#define KEEPALIVE_PROBES 3

#define MAX_PEER_MESSAGE_BYTES (16 * MIB)
#define MOST_WAITING_BYTES (4 * MIB)

const char control_conn_hung_up[] = "it closed the connection";
const char control_conn_silent[] = "it has stopped answering";

static struct list conns = {&conns, &conns};

const struct list *control_conns_all(void)
{
    return &conns;
}

/* --- The heartbeat --- */

static bool heartbeat_is_watched(const struct heartbeat *heartbeat)
{
    const struct control_conn *conn = CONTAINER_OF(heartbeat, struct control_conn, heartbeat);
    return conn->remote && (!conn->authenticated || conn->broken || conn->handler->in_use(conn));
}

/* The socket may yet work, so it stays until a redial has found another. */
static void control_conn_doubt(struct control_conn *conn)
{
    if (conn->id && conn->handler->calls && !conn->redial)
        conn->redial = redial_new(conn);
}

static void heartbeat_probe(struct heartbeat *heartbeat, bool overdue)
{
    struct control_conn *conn = CONTAINER_OF(heartbeat, struct control_conn, heartbeat);
    Colld__Peer__Heartbeat probe = COLLD__PEER__HEARTBEAT__INIT;
    probe.overdue = overdue;
    if (conn->authenticated)
        control_conn_send(conn, 0, PEER_BODY(HEARTBEAT), &probe);
    if (overdue)
        control_conn_doubt(conn);
}

static void heartbeat_expired(struct heartbeat *heartbeat)
{
    struct control_conn *conn = CONTAINER_OF(heartbeat, struct control_conn, heartbeat);
    conn->handler->lost(conn, conn->authenticated ? control_conn_silent
                                                  : "it took the connection, but stays silent");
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

static void control_conn_send_plain(struct control_conn *conn,
                                    Colld__Peer__Message__BodyCase body_case, const void *body)
{
    Colld__Peer__Message message = message_with(0, body_case, body);
    framed_socket_send(conn->connection, &message.base, NULL, 0);
    if (conn->remote) /* Any message may be the one that puts the connection in use. */
        heartbeats_wake();
}

/* The messages of the outbox from `first` up to `end` ride on it. */
static void control_conn_transmit(struct control_conn *conn, Colld__Peer__Message message,
                                  size_t first, size_t end)
{
    message.received = conn->id ? conn->received : 0;
    message.n_earlier = end - first;
    message.earlier = message.n_earlier ? conn->outbox.messages + first : NULL;
    size_t size = colld__peer__message__get_packed_size(&message) + CIPHER_TAG_BYTES;
    CLEANUP(free_pointer) uint8_t *ciphertext = malloc(size);
    if (!ciphertext) {
        framed_socket_break(conn->connection, out_of_memory.text);
        return;
    }
    colld__peer__message__pack(&message, ciphertext);
    cipher_encrypt(&conn->cipher, ciphertext, size);
    Colld__Peer__Encrypted encrypted = COLLD__PEER__ENCRYPTED__INIT;
    encrypted.ciphertext = (ProtobufCBinaryData){size, ciphertext};
    control_conn_send_plain(conn, PEER_BODY(ENCRYPTED), &encrypted);
}

static bool message_counts(Colld__Peer__Message__BodyCase body_case)
{
    return body_case != PEER_BODY(HELLO) && body_case != PEER_BODY(HEARTBEAT) &&
           body_case != PEER_BODY(RESUME);
}

void control_conn_send(struct control_conn *conn, uint64_t communicator,
                       Colld__Peer__Message__BodyCase body_case, const void *body)
{
    if (!conn || !conn->open)
        return;
    Colld__Peer__Message message = message_with(communicator, body_case, body);
    if (conn->connection)
        control_conn_transmit(conn, message, conn->outbox.sent, conn->outbox.count);
    if (conn->id && message_counts(body_case) && !outbox_add(&conn->outbox, &message))
        conn->id = 0; /* It can no longer be resumed. */
    outbox_mark_sent(&conn->outbox);
    if (!conn->id)
        outbox_clear(&conn->outbox);
}

void control_conn_send_later(struct control_conn *conn, uint64_t communicator,
                             Colld__Peer__Message__BodyCase body_case, const void *body)
{
    Colld__Peer__Message message = message_with(communicator, body_case, body);
    if (!conn->open || !conn->remote || conn->outbox.unsent_bytes > MOST_WAITING_BYTES ||
        !outbox_add(&conn->outbox, &message))
        control_conn_send(conn, communicator, body_case, body);
}

void control_conn_send_failure(struct control_conn *conn, uint64_t communicator,
                               const struct error *err)
{
    Colld__Peer__Failure failure = COLLD__PEER__FAILURE__INIT;
    failure.status = err->status;
    failure.text = (char *)err->text;
    control_conn_send(conn, communicator, PEER_BODY(FAILURE), &failure);
}

void error_from_peer(struct error *err, uint32_t status, const char *text)
{
    err->status = status && status <= INT32_MAX ? (coll_status)status : COLL_ERR_PEER_LOST;
    text_escape(err->text, sizeof err->text, text);
}

/* --- The handshake --- */

static coll_status control_conn_check_hello(struct control_conn *conn,
                                            const Colld__Peer__Message *message, struct error *err)
{
    if (message->body_case != PEER_BODY(HELLO))
        return error_set(err, COLL_ERR_NETWORK, "it is not a colld");
    const Colld__Peer__Hello *hello = message->hello;
    conn->is_daemon = true;
    conn->is_other_release = hello->protocol != this_release.peer_protocol;
    text_escape(conn->name, sizeof conn->name, hello->node);
    return handshake_check(&conn->handshake, hello, conn->name, err);
}

/* The first Hello, which anyone could have sent. The answer is ours again, encrypted, as proof. */
static void control_conn_take_offer(struct control_conn *conn, const Colld__Peer__Message *message)
{
    struct error err;
    const char *why = control_conn_check_hello(conn, message, &err)
                          ? err.text
                          : handshake_take_offer(&conn->handshake, &conn->cipher, message->hello);
    if (why) {
        conn->handler->lost(conn, why);
        return;
    }
    conn->encrypted = true;
    Colld__Peer__Hello hello = handshake_hello(&conn->handshake, &conn->cipher);
    hello.id_part = conn->id_part;
    control_conn_send(conn, 0, PEER_BODY(HELLO), &hello);
}

static void control_conn_take_proof(struct control_conn *conn, const Colld__Peer__Message *message)
{
    struct error err;
    if (control_conn_check_hello(conn, message, &err)) {
        conn->handler->lost(conn, err.text);
        return;
    }
    conn->authenticated = true;
    handshake_end(&conn->handshake);
    conn->heartbeat.silent_ticks = 0;
    conn->daemon = message->hello->daemon;
    conn->id =
        conn->id_part && message->hello->id_part ? conn->id_part + message->hello->id_part : 0;
    framed_socket_allow(conn->connection, MAX_PEER_MESSAGE_BYTES);
    conn->handler->authenticated(conn);
}

/* --- Resuming --- */

static void control_conn_stop_redial(struct control_conn *conn)
{
    redial_free(conn->redial);
    conn->redial = NULL;
}

void control_conn_drop_socket(struct control_conn *conn, const char *why)
{
    framed_socket_close(conn->connection);
    conn->connection = NULL;
    conn->broken = conn->broken ? conn->broken : why;
    cipher_clear(&conn->cipher);
}

/* Its socket is of no more use. The reason must stay valid if it can be resumed. */
static void control_conn_break(struct control_conn *conn, const char *why)
{
    control_conn_stop_redial(conn);
    if (!conn->id || !(conn->redial = redial_new(conn))) {
        conn->handler->lost(conn, why);
        return;
    }
    control_conn_drop_socket(conn, why);
    heartbeats_wake();
}

/* The silence ends only with the next message, in case one of those sent again never gets through.
 */
bool control_conn_resume(struct control_conn *conn, struct control_conn *fresh, uint64_t received)
{
    if (!conn->id || !outbox_acknowledge(&conn->outbox, received))
        return false;
    control_conn_drop_socket(conn, "it has called again");
    memcpy(conn->address, fresh->address, sizeof conn->address);
    log_line(LOG_NOTICE, "resumed the connection with node %s (%s): %s", conn->name, conn->address,
             conn->broken);
    conn->broken = NULL;
    conn->cipher = fresh->cipher;
    conn->connection = fresh->connection;
    fresh->connection = NULL;
    framed_socket_set_context(conn->connection, conn);
    control_conn_stop_redial(conn);
    Colld__Peer__Heartbeat heartbeat = COLLD__PEER__HEARTBEAT__INIT;
    heartbeat.answer = true;
    for (size_t i = 0; i < conn->outbox.sent; i++)
        control_conn_transmit(conn, message_with(0, PEER_BODY(HEARTBEAT), &heartbeat), i, i + 1);
    control_conn_send(conn, 0, PEER_BODY(HEARTBEAT), &heartbeat);
    return true;
}

/* --- Receiving --- */

static void control_conn_take_one(struct control_conn *conn, const Colld__Peer__Message *message)
{
    conn->received += message_counts(message->body_case);
    if (message->body_case == PEER_BODY(RESUME) && !conn->handler->calls) {
        redial_answer(conn, message->resume);
    } else if (message->body_case == PEER_BODY(DETOURS) && conn->handler->calls) {
        redial_set_advertised(conn, message->detours->addresses);
    } else if (message->body_case != PEER_BODY(HEARTBEAT)) {
        if (!conn->handler->message(conn, message))
            conn->handler->lost(conn, "it sent an invalid message");
    } else if (!message->heartbeat->answer) {
        Colld__Peer__Heartbeat heartbeat = COLLD__PEER__HEARTBEAT__INIT;
        heartbeat.answer = true;
        control_conn_send(conn, 0, PEER_BODY(HEARTBEAT), &heartbeat);
        if (message->heartbeat->overdue) /* A damaged length blocks only one direction. */
            control_conn_doubt(conn);
    }
}

static void control_conn_take(struct control_conn *conn, const Colld__Peer__Message *message)
{
    bool closed = false;
    conn->closed = &closed;
    conn->heartbeat.silent_ticks = 0;
    control_conn_stop_redial(conn);
    if (conn->remote)
        heartbeats_wake();
    if (conn->id && !outbox_acknowledge(&conn->outbox, message->received))
        conn->handler->lost(conn, "it sent an invalid message");
    for (size_t i = 0; !closed && i < message->n_earlier; i++) {
        Colld__Peer__Message *earlier =
            colld__peer__message__unpack(NULL, message->earlier[i].len, message->earlier[i].data);
        if (earlier)
            control_conn_take_one(conn, earlier);
        else
            conn->handler->lost(conn, "it sent a malformed message");
        colld__peer__message__free_unpacked(earlier, NULL);
    }
    if (!closed)
        control_conn_take_one(conn, message);
    if (!closed)
        conn->closed = NULL;
}

static void control_conn_refuse_ciphertext(struct control_conn *conn)
{
    struct error err;
    error_format(&err, COLL_ERR_NETWORK,
                 "nodes %s and %s have different cluster keys; `colld-ctl status` shows their "
                 "fingerprints",
                 conn->name, service.node);
    control_conn_break(conn, conn->authenticated || !conn->handshake.has_key
                                 ? "a message from it was changed, repeated or lost on the way"
                                 : err.text);
}

static void on_message(void *context, const ProtobufCMessage *base)
{
    struct control_conn *conn = context;
    const Colld__Peer__Message *outer = (const void *)base;
    if (!conn->encrypted) {
        control_conn_take_offer(conn, outer);
        return;
    }
    const ProtobufCBinaryData *ciphertext =
        outer->body_case == PEER_BODY(ENCRYPTED) ? &outer->encrypted->ciphertext : NULL;
    if (!ciphertext || !cipher_decrypt(&conn->cipher, ciphertext->data, ciphertext->len)) {
        control_conn_refuse_ciphertext(conn);
        return;
    }
    Colld__Peer__Message *message =
        colld__peer__message__unpack(NULL, ciphertext->len - CIPHER_TAG_BYTES, ciphertext->data);
    if (!message) {
        conn->handler->lost(conn, "it sent a malformed message");
        return;
    }
    (conn->authenticated ? control_conn_take : control_conn_take_proof)(conn, message);
    colld__peer__message__free_unpacked(message, NULL);
}

static void on_lost(void *context, const char *why)
{
    control_conn_break(context, why ? why : control_conn_hung_up);
}

/* --- Opening and closing --- */

void control_conns_init(void)
{
    static const struct heartbeat_handler handler = {heartbeat_is_watched, heartbeat_probe,
                                                     heartbeat_expired};
    local_pump_init();
    heartbeats_init(&handler);
}

static void socket_tune(int socket)
{
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPCNT, &(int){KEEPALIVE_PROBES}, sizeof(int));
}

bool control_conn_open(struct control_conn *conn, int socket,
                       const struct control_conn_handler *handler)
{
    return control_conn_open_to(conn, socket, handler, 0);
}

bool control_conn_open_to(struct control_conn *conn, int socket,
                          const struct control_conn_handler *handler, uint64_t callee)
{
    static const struct framed_socket_handler frames = {
        &colld__peer__message__descriptor, on_message, on_lost, .most_unsent = 256 * MIB};
    struct sockaddr_storage address = {0};
    getpeername(socket, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    *conn = (struct control_conn){.handler = handler, .remote = address.ss_family != AF_UNIX};
    if (conn->remote) {
        address_format(conn->address, (struct sockaddr *)&address);
        socket_tune(socket);
        conn->id_part = handler->resumes ? random_id() : 0;
    }
    conn->connection = framed_socket_new(&service.loop, socket, &frames, conn);
    if (!conn->connection)
        return false;
    conn->open = true;
    list_append(&conns, &conn->node);
    heartbeat_add(&conn->heartbeat);
    list_init(&conn->local_end.node);
    if (!conn->remote)
        local_pump_add(&conn->local_end, conn->connection);
    if (!handshake_begin(&conn->handshake, &conn->cipher, handler->calls, conn->remote)) {
        control_conn_close(conn);
        return false;
    }
    Colld__Peer__Hello hello = handshake_hello(&conn->handshake, &conn->cipher);
    hello.callee = callee;
    control_conn_send_plain(conn, PEER_BODY(HELLO), &hello);
    return true;
}

void control_conn_close(struct control_conn *conn)
{
    if (!conn->open)
        return;
    conn->open = false;
    control_conn_stop_redial(conn);
    control_conn_drop_socket(conn, NULL);
    if (conn->closed)
        *conn->closed = true;
    outbox_clear(&conn->outbox);
    handshake_end(&conn->handshake);
    list_remove(&conn->node);
    list_remove(&conn->heartbeat.node);
    list_remove(&conn->local_end.node);
}
