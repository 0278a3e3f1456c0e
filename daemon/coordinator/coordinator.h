/*
 * The coordinator's part. Ranks that enrol at one rendezvous are a *rendezvous*. Once
 * it is complete it becomes a *conference* of their nodes, and the name is free again.
 */
#pragma once

#include "daemon/cluster/conn/control_conn.h"

#include <string.h>

/* A node, as its coordinator sees it. */
struct node_conn {
    struct control_conn conn;
    struct list node;
    struct list stranger; /* until it has greeted */
    struct list joiners, comm_nodes, voting_nodes;
    size_t joiner_count;
    struct net_address net_address;
    char address[HOST_PORT_TEXT_SIZE]; /* where it would coordinate */
    struct ping_server *ping_server;   /* if the connection serves a ping */
};

/* Takes note of how to reach the node. Returns false if that is invalid. */
bool node_conn_introduce(struct node_conn *node_conn, const ProtobufCBinaryData *net_address,
                         const char *address);

/* Answers the wish with this ticket. */
void node_conn_refuse(struct node_conn *node_conn, uint64_t join_id, const struct error *err);

/* These take the socket. */
bool coordinator_accept(int socket);
void coordinator_accept_remote(int socket);
void coordinator_close(void);

/* How other nodes reach this daemon, as a connector takes it; empty if it does not listen. */
const char *coordinator_address(char text[HOST_PORT_TEXT_SIZE]);

/* What ranks must have in common to meet. */
struct rendezvous_key {
    uint64_t launch; /* as in Enrol; spares have none, and suit any */
    uint32_t user;
    bool remote;
    char name[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
};

static inline bool rendezvous_key_equal_but_for_launch(const struct rendezvous_key *first,
                                                       const struct rendezvous_key *second)
{
    return first->user == second->user && first->remote == second->remote &&
           !strcmp(first->name, second->name) && !strcmp(first->token, second->token);
}

static inline bool rendezvous_key_equal(const struct rendezvous_key *first,
                                        const struct rendezvous_key *second)
{
    return first->launch == second->launch && rendezvous_key_equal_but_for_launch(first, second);
}

struct joiner {
    struct list of_node_conn;
    struct node_conn *node_conn; /* NULL until the rank has enrolled */
    struct rendezvous *rendezvous;
    uint64_t join_id;
    uint32_t pid;
};

/* gathering.c */
bool rendezvous_join(struct node_conn *node_conn, const Colld__Peer__JoinRequest *join_request);
void rendezvous_withdraw(struct node_conn *node_conn, const Colld__Peer__Withdraw *withdraw);
void rendezvous_answer(struct node_conn *node_conn, const Colld__Peer__Question *question);
void rendezvous_lose_node(struct node_conn *node_conn, const char *why);

/* A communicator that is ready to form. */
struct proposal {
    uint64_t id;
    const char *name;
    const struct joiner *joiners; /* [rank] */
    uint32_t size;
    struct tuning wishes;
    uint32_t *left_out; /* by a shrink, as ranks of the old communicator */
    size_t left_out_count;
    const struct rendezvous_key *guarded; /* unless its ranks are sure to be one job; see claim.h */
};

/* conference.c */
coll_status coord_comm_form(const struct proposal *proposal, struct error *err);
/* Fails it for good, and returns true, unless it has failed or lost a rank already. */
bool coord_comm_contest(uint64_t id, const struct error *err);
bool coord_comm_receive(struct node_conn *node_conn, const Colld__Peer__Message *message);
void coord_comms_lose(struct node_conn *node_conn, const char *why);
