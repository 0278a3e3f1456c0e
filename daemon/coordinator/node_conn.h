/*
 * A node's control connection, as its coordinator sees it. It lists all that the node takes part
 * in, so that losing the node can fail each of those. coordinator.c owns these objects, on the
 * control loop.
 */
#pragma once

#include "base/hash_table.h"
#include "daemon/cluster/conn/control_conn.h"
#include "daemon/net/net.h"

struct node_conn {
    struct control_conn conn;
    struct list node;
    uint64_t route;       /* a number of its own, by which late answers find it */
    struct list stranger; /* on the list of connections that are not authenticated yet */
    struct list joiners, comm_nodes, voting_nodes;
    struct hash_table comm_nodes_by_id, voting_nodes_by_id;
    size_t joiner_count;
    bool has_joined; /* unlike the connection of a ping */
    struct net_address net_address;
    char address[HOST_PORT_TEXT_SIZE]; /* where the node would coordinate */
    struct ping_server *ping_server;   /* if the connection serves a ping */
};

/* For a zeroed one. Call node_conn_clear() whether or not it succeeds. */
bool node_conn_init(struct node_conn *node_conn);
void node_conn_clear(struct node_conn *node_conn);

/* A connection on which that daemon has joined ranks, or NULL. */
struct node_conn *node_conn_find(uint64_t daemon);

/* Records how to reach the node. Returns false if an address is invalid. */
bool node_conn_set_addresses(struct node_conn *node_conn, const ProtobufCBinaryData *net_address,
                             const char *address);

/* Whether the node would reach a newer process, if it called this one's address again. */
bool node_conn_is_superseded(const struct node_conn *node_conn);

/* Refuses one of the node's join requests. With COLL_OK, the node is to send it again. */
void node_conn_refuse(struct node_conn *node_conn, uint64_t join_id, const struct error *err);
