/*
 * Packets and writes over a TCP connection. A write goes from its source into the socket, and from
 * there to its target. Buffers belong to the port, so an idle connection holds none.
 */
#include "daemon/net/tcp/connection.h"

#include <endian.h>
#include <errno.h>
#include <string.h>

#define HEADER_BYTES 8
#define PACKETS_PER_LINK 4
#define QUEUED_WRITE_BYTES MIB /* the socket holds more */
#define SPARE_BUFFERS 32
#define READS_PER_POLL 8
/* Past the end of a large record. It is moved to the buffer's start, so it should be little. */
#define READ_AHEAD_BYTES 512
#define BUFFER_BYTES (HEADER_BYTES + LINK_PACKET_BYTES + READ_AHEAD_BYTES)

/* One that is to be sent, or the buffer that records are read into. */
struct tcp_record {
    struct list in_list;
    size_t bytes, sent;        /* of the buffer; of that and the source together */
    struct link_source source; /* of a write, whose buffer has only the header */
    void *cookie;
    uint8_t buffer[];
};

static struct tcp_record *buffer_take(struct tcp_connection *connection)
{
    struct tcp_port *port = connection->port;
    struct tcp_record *record = list_first(&port->spare_buffers, struct tcp_record, in_list);
    if (record) {
        list_remove(&record->in_list);
        port->spare_count--;
    } else if (!(record = malloc(sizeof(*record) + BUFFER_BYTES))) {
        tcp_fail(connection, ENOMEM);
        return NULL;
    }
    *record = (struct tcp_record){0};
    return record;
}

/* It goes to the front, where the next taker finds it still in the cache. */
static void buffer_return(struct tcp_port *port, struct tcp_record **record)
{
    if (*record && port->spare_count < SPARE_BUFFERS) {
        port->spare_count++;
        list_append(port->spare_buffers.next, &(*record)->in_list);
    } else {
        free(*record);
    }
    *record = NULL;
}

void stream_free_spares(struct tcp_port *port)
{
    list_for_each(struct tcp_record, record, &port->spare_buffers, in_list)
        free(record);
}

/* --- Sending --- */

static void header_write(struct tcp_record *record, uint32_t length, uint32_t second)
{
    uint32_t words[] = {htole32(length), htole32(second)};
    memcpy(record->buffer, words, sizeof(words));
    record->bytes = HEADER_BYTES + length;
}

static void stream_mark_sending(struct tcp_connection *connection)
{
    if (list_empty(&connection->in_sending) && connection->stage == STAGE_UP)
        list_append(&connection->port->sending, &connection->in_sending);
}

uint8_t *stream_acquire_packet(struct link *link)
{
    struct tcp_connection *connection = tcp_connection_of(link);
    if (connection->stage != STAGE_UP || connection->packets >= PACKETS_PER_LINK)
        return NULL;
    if (!connection->acquired)
        connection->acquired = buffer_take(connection);
    return connection->acquired ? connection->acquired->buffer + HEADER_BYTES : NULL;
}

static ssize_t packet_send(int fd, struct tcp_record *packet, struct packet_gap gap)
{
    if (!gap.bytes)
        return send(fd, packet->buffer, packet->bytes, MSG_NOSIGNAL);
    size_t start = HEADER_BYTES + gap.at, end = start + gap.bytes;
    struct iovec parts[] = {{packet->buffer, start},
                            {(void *)gap.data, gap.bytes},
                            {packet->buffer + end, packet->bytes - end}};
    return sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)},
                   MSG_NOSIGNAL);
}

/* The first packet since the last poll leaves at once. Those after it share a system call. */
void stream_send_with_gap(struct link *link, size_t bytes, struct packet_gap gap)
{
    struct tcp_connection *connection = tcp_connection_of(link);
    struct tcp_record *packet = connection->acquired;
    header_write(packet, (uint32_t)bytes, ~(uint32_t)bytes);
    if (list_empty(&connection->in_sending) && list_empty(&connection->queue)) {
        ssize_t sent = packet_send(connection->fd, packet, gap);
        packet->sent = sent > 0 ? (size_t)sent : 0;
    }
    stream_mark_sending(connection);
    if (packet->sent == packet->bytes) {
        buffer_return(connection->port, &connection->acquired);
        return;
    }
    if (gap.bytes)
        memcpy(packet->buffer + HEADER_BYTES + gap.at, gap.data, gap.bytes);
    list_append(&connection->queue, &packet->in_list);
    connection->acquired = NULL;
    connection->packets++;
}

void stream_send(struct link *link, size_t bytes)
{
    stream_send_with_gap(link, bytes, (struct packet_gap){0});
}

int stream_write(struct link *link, const struct link_source *source,
                 const struct link_target *target, void *cookie)
{
    struct tcp_connection *connection = tcp_connection_of(link);
    if (connection->stage != STAGE_UP || connection->writes >= LINK_WRITES ||
        connection->write_bytes >= QUEUED_WRITE_BYTES)
        return -EAGAIN;
    struct tcp_record *write = malloc(sizeof(*write) + HEADER_BYTES);
    if (!write)
        return -ENOMEM;
    *write = (struct tcp_record){.source = *source, .cookie = cookie};
    header_write(write, 0, target->imm_data);
    list_append(&connection->queue, &write->in_list);
    connection->writes++;
    connection->write_bytes += source->bytes;
    stream_mark_sending(connection);
    return 0;
}

static void record_finish(struct tcp_connection *connection, struct tcp_record *record,
                          const char *error)
{
    struct tcp_port *port = connection->port;
    list_remove(&record->in_list);
    if (record->cookie) {
        connection->writes--;
        connection->write_bytes -= record->source.bytes;
        port->events->wrote(record->cookie, error);
        free(record);
        return;
    }
    connection->packets--;
    buffer_return(port, &record);
    if (!error)
        port->events->sent(connection->base.owner, NULL);
}

static ssize_t queue_send(const struct tcp_connection *connection)
{
    struct iovec parts[PACKETS_PER_LINK + 2 * LINK_WRITES];
    size_t count = 0;
    list_for_each(struct tcp_record, record, &connection->queue, in_list) {
        size_t skip = min_u64(record->sent, record->bytes), beyond = record->sent - skip;
        parts[count++] = (struct iovec){record->buffer + skip, record->bytes - skip};
        if (record->cookie)
            parts[count++] = (struct iovec){(void *)(record->source.data + beyond),
                                            record->source.bytes - beyond};
    }
    return sendmsg(connection->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count},
                   MSG_NOSIGNAL);
}

/* After an error, what the other side had sent is still delivered. */
bool stream_flush(struct tcp_connection *connection)
{
    if (connection->stage != STAGE_UP || list_empty(&connection->queue))
        return false;
    ssize_t sent = queue_send(connection);
    if (sent < 0 && errno != EAGAIN) {
        int error = errno;
        while (stream_read(connection))
            continue;
        tcp_fail(connection, error);
        return true;
    }
    for (size_t left = sent > 0 ? (size_t)sent : 0; left > 0;) {
        struct tcp_record *record = list_first(&connection->queue, struct tcp_record, in_list);
        size_t rest = record->bytes + record->source.bytes - record->sent;
        size_t step = min_u64(left, rest);
        record->sent += step;
        left -= step;
        if (step == rest)
            record_finish(connection, record, NULL);
    }
    tcp_await_room(connection, !list_empty(&connection->queue));
    return sent > 0;
}

void stream_drop(struct tcp_connection *connection)
{
    list_for_each(struct tcp_record, record, &connection->queue, in_list)
        record_finish(connection, record, connection->why);
    buffer_return(connection->port, &connection->acquired);
    buffer_return(connection->port, &connection->input);
}

/* --- Receiving --- */

static uint32_t word_read(const uint8_t *bytes)
{
    uint32_t word = 0;
    memcpy(&word, bytes, sizeof(word));
    return le32toh(word);
}

/* Of so many bytes that have come, returns how many were the write's. They may be in place. */
static size_t landing_advance(struct tcp_connection *connection, const uint8_t *data, size_t bytes)
{
    struct iovec *landing = &connection->landing;
    size_t step = min_u64(bytes, landing->iov_len);
    if (!step)
        return 0;
    if (data)
        memcpy(landing->iov_base, data, step);
    *landing = (struct iovec){(uint8_t *)landing->iov_base + step, landing->iov_len - step};
    if (!landing->iov_len)
        connection->port->events->written(connection->port->context, connection->imm_data);
    return step;
}

/* Returns how many bytes it has used: 0 if they are too few, or make no sense. */
static size_t record_take(struct tcp_connection *connection, uint8_t *data, size_t bytes)
{
    const struct tcp_port *port = connection->port;
    if (bytes < HEADER_BYTES || connection->stage != STAGE_UP)
        return 0;
    uint32_t length = word_read(data), second = word_read(data + sizeof(length));
    if (!length && port->events->locate(connection->base.owner, second, &connection->landing)) {
        connection->imm_data = second;
        return HEADER_BYTES +
               landing_advance(connection, data + HEADER_BYTES, bytes - HEADER_BYTES);
    }
    if (!length || length > LINK_PACKET_BYTES || second != ~length) {
        tcp_end(connection, "a packet was damaged");
        return 0;
    }
    if (bytes < HEADER_BYTES + length)
        return 0;
    port->events->received(port->context, connection->base.owner, data + HEADER_BYTES, length);
    return HEADER_BYTES + length;
}

static void input_take(struct tcp_connection *connection, struct tcp_record *input)
{
    size_t at = 0;
    for (size_t used; (used = record_take(connection, input->buffer + at, input->bytes - at));)
        at += used;
    input->bytes -= at;
    if (at)
        memmove(input->buffer, input->buffer + at, input->bytes);
}

/* A header that is still in the buffer is a packet's, and has been checked. */
static size_t input_room(const struct tcp_connection *connection, const struct tcp_record *input)
{
    if (connection->landing.iov_len)
        return READ_AHEAD_BYTES;
    if (input->bytes < HEADER_BYTES)
        return BUFFER_BYTES - input->bytes;
    return HEADER_BYTES + word_read(input->buffer) + READ_AHEAD_BYTES - input->bytes;
}

/* Returns whether more may be waiting, and sets *moved if any came. */
static bool input_read(struct tcp_connection *connection, struct tcp_record *input, bool *moved)
{
    struct iovec parts[] = {connection->landing,
                            {input->buffer + input->bytes, input_room(connection, input)}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)};
    ssize_t bytes = parts[0].iov_len ? recvmsg(connection->fd, &message, 0)
                                     : recv(connection->fd, parts[1].iov_base, parts[1].iov_len, 0);
    if (bytes <= 0) {
        if (!bytes || errno != EAGAIN)
            tcp_fail(connection, bytes ? errno : 0);
        return false;
    }
    *moved = true;
    input->bytes += (size_t)bytes - landing_advance(connection, NULL, (size_t)bytes);
    input_take(connection, input);
    return (size_t)bytes == parts[0].iov_len + parts[1].iov_len;
}

bool stream_read(struct tcp_connection *connection)
{
    bool moved = false;
    if (connection->stage != STAGE_UP ||
        (!connection->input && !(connection->input = buffer_take(connection))))
        return false;
    for (int i = 0; i < READS_PER_POLL && connection->stage == STAGE_UP; i++)
        if (!input_read(connection, connection->input, &moved))
            break;
    if (!connection->input->bytes)
        buffer_return(connection->port, &connection->input);
    return moved;
}
