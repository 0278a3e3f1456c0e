/*
 * The private header of tcp.c, which makes and ends connections, and stream.c, which carries their
 * traffic. The caller sends its private data, and the other side answers with a refusal:1. If that
 * is 0, records follow in both directions:
 *
 *   packet   length:4, its complement:4, and the packet
 *   write    zero:4, immediate data:4, and as many bytes as the receiver has asked for
 */
#pragma once

#include "base/list.h"
#include "daemon/net/tcp/tcp.h"

struct tcp_port {
    struct link_port base; /* its fd is an epoll set of the sockets */
    const struct link_events *events;
    void *context;
    int listener;
    uint64_t accept_time; /* when to try the listener next */
    unsigned polls_since_events;

    struct list open, callers, ended; /* connections; callers have not yet sent their request */
    size_t open_count, caller_count;
    struct list sending; /* connections that have sent or queued something since the last poll */
    struct list spare_buffers;
    size_t spare_count;
};

enum tcp_stage {
    STAGE_CONNECTING,
    STAGE_AWAITING_ANSWER,
    STAGE_AWAITING_REQUEST,
    STAGE_UP,
    STAGE_ENDED
};

struct tcp_connection {
    struct link base;
    struct tcp_port *port;
    struct list in_port, in_sending;
    enum tcp_stage stage;
    int fd;
    bool awaits_room; /* epoll watches for that too */
    uint8_t refusal;
    char why[NET_WHY_BYTES];

    uint8_t request[LINK_PRIVATE_DATA_BYTES];
    size_t request_bytes; /* that a caller has sent */
    uint64_t deadline;    /* for the rest */

    struct list queue; /* records to send */
    struct tcp_record *acquired;
    unsigned packets, writes; /* in the queue */
    size_t write_bytes;

    struct tcp_record *input; /* only while a part of a record is in it */
    struct iovec landing;     /* the rest of a write that is arriving */
    uint32_t imm_data;
};

static inline struct tcp_connection *tcp_connection_of(struct link *link)
{
    return CONTAINER_OF(link, struct tcp_connection, base);
}

/* tcp.c */
void tcp_end(struct tcp_connection *connection, const char *why);
void tcp_fail(struct tcp_connection *connection, int error); /* 0 for the end of the stream */
void tcp_await_room(struct tcp_connection *connection, bool awaits);

/* stream.c; those that return bool say whether any bytes moved */
uint8_t *stream_acquire_packet(struct link *link);
void stream_send(struct link *link, size_t bytes);
void stream_send_with_gap(struct link *link, size_t bytes, struct packet_gap gap);
int stream_write(struct link *link, const struct link_source *source,
                 const struct link_target *target, void *cookie);
bool stream_flush(struct tcp_connection *connection);
bool stream_read(struct tcp_connection *connection);
void stream_drop(struct tcp_connection *connection);
void stream_free_spares(struct tcp_port *port);
