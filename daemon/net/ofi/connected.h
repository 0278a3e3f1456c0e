/*
 * The back end for FI_EP_MSG, where each link is a connected endpoint. This is the private header
 * of connected.c, which makes and ends links, and connected_io.c, which carries their traffic.
 */
#pragma once

#include "base/list.h"
#include "daemon/net/link.h"
#include "daemon/net/ofi/fabric.h"
#include "daemon/net/ofi/port.h"

#define RECEIVES_PER_LINK 4
#define SHARED_RECEIVES 256
#define TRANSMITS_PER_LINK 128

struct connected_port {
    struct link_port base;
    struct fabric fabric;
    struct fid_eq *event_queue;
    struct fid_cq *completions;
    struct fid_pep *listener;
    /* On RDMA cards, where receives are pinned: a connection of no link, whose receives all use. */
    struct msg_connection *shared;
    unsigned transmits; /* that the provider has */
    const struct link_events *events;
    void *context;

    struct list open;    /* connections with an endpoint */
    struct list ended;   /* connections that the completion queue may still name */
    struct list stalled; /* connections with operations that the provider had no room for */
    size_t handshakes;   /* open connections that are not yet up */
    unsigned polls_since_events;

    struct list spare_packets, spare_writes;
    size_t spare_packet_count;
};

struct msg_connection {
    struct link base;
    struct connected_port *port;
    struct fid_ep *endpoint;
    struct list in_port, in_stalled;
    bool up, ended;
    bool is_cut; /* so packets that have arrived are dropped too */
    uint8_t refusal;
    char why[NET_WHY_BYTES];

    /* Every operation is on one of these lists, or is the acquired packet. */
    struct list waiting_receives, waiting_transmits, posted;
    struct msg_operation *acquired;
    unsigned packets, writes; /* under way */
    size_t write_bytes;
    unsigned injected; /* packets since the last one that had a completion */
};

static inline struct connected_port *connected_port_of(struct link_port *port)
{
    return CONTAINER_OF(port, struct connected_port, base);
}

static inline struct msg_connection *connection_of(struct link *link)
{
    return CONTAINER_OF(link, struct msg_connection, base);
}

/* connected.c */
void connection_mark_up(struct msg_connection *connection);
void connection_end(struct msg_connection *connection, const char *why);
void connection_fail(struct msg_connection *connection, int error);

/* connected_io.c */
int connection_start_receiving(struct msg_connection *connection, size_t count);
void connected_fill_shared(struct connected_port *port);
void connection_drop_operations(struct msg_connection *connection);
bool connected_retry(struct connected_port *port);
bool connected_read_completions(struct connected_port *port);
void connected_free_spares(struct connected_port *port);

uint8_t *connected_acquire_packet(struct link *link);
void connected_send(struct link *link, size_t bytes);
int connected_write(struct link *link, const struct link_source *source,
                    const struct link_target *target, void *cookie);
