#include "daemon/core/framed_socket.h"

#include "base/list.h"
#include "proto/limits.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>

#define READ_BYTES (4 * KIB)
/* Reads per turn of the loop, so that one busy socket cannot starve the others. */
#define READS_PER_TURN 16
#define READS_TO_DRAIN 4096
/* What an unsent descriptor counts as, against most_unsent. */
#define FD_COST (16 * KIB)

struct unsent {
    struct list node;
    int fds[FRAME_MAX_FDS];
    size_t fd_count, cost, size, sent;
    uint8_t bytes[];
};

struct framed_socket {
    uv_poll_t poll;
    int socket;
    const struct framed_socket_handler *handler; /* NULL once closed */
    void *context;
    const char *broken;
    size_t frame_limit;
    uint8_t *input;
    size_t input_used, input_room;
    struct list unsent;
    size_t unsent_cost;
};

static void on_ready(uv_poll_t *poll, int status, int events);

static void unsent_free(struct framed_socket *connection, struct unsent *unsent)
{
    for (size_t i = 0; i < unsent->fd_count; i++)
        close_fd(&unsent->fds[i]);
    connection->unsent_cost -= unsent->cost;
    list_remove(&unsent->node);
    free(unsent);
}

void framed_socket_break(struct framed_socket *connection, const char *why)
{
    connection->broken = why;
    shutdown(connection->socket, SHUT_RDWR);
}

static void framed_socket_flush(struct framed_socket *connection)
{
    list_for_each(struct unsent, unsent, &connection->unsent, node) {
        ssize_t sent = frame_send(connection->socket, unsent->bytes + unsent->sent,
                                  unsent->size - unsent->sent, unsent->fds,
                                  unsent->sent ? 0 : unsent->fd_count);
        if (sent >= 0)
            unsent->sent += (size_t)sent;
        else if (errno == EPIPE || errno == ECONNRESET)
            unsent->sent = unsent->size; /* What it sent before it hung up still counts. */
        else if (errno != EAGAIN && errno != EINTR)
            framed_socket_break(connection, strerrordesc_np(errno));
        if (unsent->sent < unsent->size)
            break;
        unsent_free(connection, unsent);
    }
}

void framed_socket_send(struct framed_socket *connection, const ProtobufCMessage *message,
                        const int *fds, size_t fd_count)
{
    if (connection->broken)
        return;
    if (connection->unsent_cost > connection->handler->most_unsent) {
        framed_socket_break(connection, "it does not read what it is sent");
        return;
    }
    size_t size = frame_size(message);
    struct unsent *unsent = malloc(sizeof *unsent + size);
    if (!unsent) {
        framed_socket_break(connection, "colld is out of memory");
        return;
    }
    *unsent = (struct unsent){.cost = sizeof *unsent + size + fd_count * FD_COST, .size = size};
    frame_pack(message, unsent->bytes);
    for (; unsent->fd_count < fd_count; unsent->fd_count++)
        if ((unsent->fds[unsent->fd_count] = fcntl(fds[unsent->fd_count], F_DUPFD_CLOEXEC, 0)) < 0)
            framed_socket_break(connection, "colld has too many open files");
    bool first = list_empty(&connection->unsent);
    list_append(&connection->unsent, &unsent->node);
    connection->unsent_cost += unsent->cost;
    if (!first || connection->broken)
        return;
    framed_socket_flush(connection);
    if (!list_empty(&connection->unsent))
        uv_poll_start(&connection->poll, UV_READABLE | UV_WRITABLE, on_ready);
}

static void framed_socket_lose(struct framed_socket *connection, const char *why)
{
    connection->handler->lost(connection->context, connection->broken ? connection->broken : why);
}

/* Returns the size of the frame that is still incomplete, as far as it is known. */
static size_t framed_socket_dispatch(struct framed_socket *connection)
{
    size_t done = 0, size = 0;
    while (connection->handler && connection->input_used - done >= FRAME_HEADER_BYTES) {
        size = FRAME_HEADER_BYTES + frame_payload_size(connection->input + done);
        if (size > connection->frame_limit) {
            framed_socket_lose(connection, "it sent an oversized message");
            return 0;
        }
        if (size > connection->input_used - done)
            break;
        ProtobufCMessage *message =
            protobuf_c_message_unpack(connection->handler->type, NULL, size - FRAME_HEADER_BYTES,
                                      connection->input + done + FRAME_HEADER_BYTES);
        if (!message) {
            framed_socket_lose(connection, "it sent a malformed message");
            return 0;
        }
        connection->handler->message(connection->context, message);
        protobuf_c_message_free_unpacked(message, NULL);
        done += size;
        size = 0;
    }
    connection->input_used -= done;
    memmove(connection->input, connection->input + done, connection->input_used);
    return size;
}

static void framed_socket_read(struct framed_socket *connection, int reads)
{
    while (connection->handler && reads--) {
        ssize_t got = recv(connection->socket, connection->input + connection->input_used,
                           connection->input_room - connection->input_used, MSG_DONTWAIT);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (got <= 0 || connection->broken) {
            const char *why = got < 0 && errno != ECONNRESET ? strerror(errno) : NULL;
            framed_socket_lose(connection, connection->input_used ? "it sent half a message" : why);
            return;
        }
        connection->input_used += (size_t)got;
        size_t room = max_u64(framed_socket_dispatch(connection), READ_BYTES);
        if (!connection->handler || room == connection->input_room)
            continue;
        uint8_t *input = realloc(connection->input, room);
        if (!input) {
            framed_socket_lose(connection, "colld is out of memory");
            return;
        }
        connection->input = input;
        connection->input_room = room;
    }
}

void framed_socket_drain(struct framed_socket *connection)
{
    framed_socket_read(connection, READS_TO_DRAIN);
}

bool framed_socket_is_behind(const struct framed_socket *connection)
{
    return !list_empty(&connection->unsent);
}

void framed_socket_pump(struct framed_socket *connection)
{
    framed_socket_flush(connection);
    framed_socket_drain(connection);
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    struct framed_socket *connection = CONTAINER_OF(poll, struct framed_socket, poll);
    if (status < 0) { /* libuv has stopped polling. */
        framed_socket_drain(connection);
        if (connection->handler)
            framed_socket_lose(connection, NULL);
        return;
    }
    if (events & UV_WRITABLE) {
        framed_socket_flush(connection);
        if (list_empty(&connection->unsent))
            uv_poll_start(poll, UV_READABLE, on_ready);
    }
    if (events & UV_READABLE)
        framed_socket_read(connection, READS_PER_TURN);
}

struct framed_socket *framed_socket_new(uv_loop_t *loop, int socket,
                                        const struct framed_socket_handler *handler, void *context)
{
    struct framed_socket *connection = calloc(1, sizeof *connection);
    uint8_t *input = malloc(READ_BYTES);
    if (!connection || !input || uv_poll_init(loop, &connection->poll, socket)) {
        free(connection);
        free(input);
        close(socket);
        return NULL;
    }
    connection->socket = socket;
    connection->handler = handler;
    connection->context = context;
    connection->frame_limit = MAX_GREETING_BYTES;
    connection->input = input;
    connection->input_room = READ_BYTES;
    list_init(&connection->unsent);
    uv_poll_start(&connection->poll, UV_READABLE, on_ready);
    return connection;
}

void framed_socket_allow(struct framed_socket *connection, size_t frame_bytes)
{
    connection->frame_limit = frame_bytes;
}

static void on_closed(uv_handle_t *handle)
{
    struct framed_socket *connection = CONTAINER_OF(handle, struct framed_socket, poll);
    list_for_each(struct unsent, unsent, &connection->unsent, node)
        unsent_free(connection, unsent);
    free(connection->input);
    free(connection);
}

void framed_socket_close(struct framed_socket *connection)
{
    if (!connection)
        return;
    connection->handler = NULL;
    uv_close((uv_handle_t *)&connection->poll, on_closed);
    close_fd(&connection->socket);
}
