/*
 * This node's side of a shrink. It keeps the communicator's shrink agreement (shrink_agreement.h)
 * informed of the local ranks. When the coordinator is lost, every node tries the other nodes in
 * the same order, so nodes that can reach each other meet at the same one. Each communicator owns
 * one, on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

struct shrink_client {
    uv_timer_t timer;
    struct communicator *communicator;
    struct coord_conn *coord_conn; /* NULL if no daemon is left to ask */
    struct list of_coord_conn;
    uint32_t host; /* the node that coord_conn leads to; past the last if that has no ranks */
    uint32_t next; /* the node to try after it */
    struct shrink_member { /* as in a RankState */
        bool moved, abandoned;
        uint32_t descendant_size;
        uint64_t descendant;
    } *members;
    uint32_t journal_entry;
    bool *passed_over; /* [rank]; this and spares are as in a ShrinkState */
    uint32_t spares;
    uint32_t *left_out; /* by the shrink that made this communicator, as ranks of the old one */
    size_t left_out_count;
    uint32_t orphans; /* among those */
    uint32_t node_count;
    struct shrink_candidate {
        char *address;
        uint64_t daemon;
        bool lost, dead;
        struct successor_query *query;
    } candidates[];
};

/* NULL if memory runs out. */
struct shrink_client *shrink_client_new(struct communicator *communicator,
                                        const Colld__Peer__Form *form);
void shrink_client_free(struct shrink_client *client);

/* Moves it to the connection, with the memberships that are waiting for the shrink. */
void shrink_client_attach(struct shrink_client *client, struct coord_conn *coord_conn);

/* Its connection is lost or silent, so it tries the next node. */
void shrink_client_move_on(struct shrink_client *client);

/* Returns false if the message is invalid. */
bool shrink_client_ask_successors(struct shrink_client *client,
                                  const Colld__Peer__Missing *missing);

/* From the start until a rank takes part in a later communicator, a successor may vouch for all. */
void shrink_client_note_start(struct shrink_client *client);
void shrink_client_note_proposal(struct shrink_client *client);

/* The member may be part of a later communicator, and never counts as dead in this one. */
void shrink_client_note_move(struct shrink_client *client, uint32_t member);

/* A communicator that was shrunk or grown from this one may go on, whatever this one decides. */
void shrink_client_note_rival(struct shrink_client *client, const struct shrink_client *rival);

/* The member may be part of a communicator that is two or more steps on from this one. */
void shrink_client_note_descendant(struct shrink_client *client, uint32_t member,
                                   const struct communicator *descendant);

/* Tells the shrink agreement how things stand, if it can be reached yet. Takes NULL. */
void shrink_client_send(struct shrink_client *client);
