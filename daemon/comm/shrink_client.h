/*
 * A node's side of shrinking: it keeps a communicator's council (see council.h) informed. When the
 * coordinator is lost, every node tries the other nodes in the same order, so those that can reach
 * each other meet at the first.
 */
#pragma once

#include "daemon/comm/communicator.h"

struct petition {
    uv_timer_t timer;
    struct communicator *communicator;
    struct uplink *uplink; /* NULL if no daemon is left to ask */
    struct list of_uplink;
    uint32_t host; /* the node that the uplink leads to; past the last if it has no ranks */
    uint32_t next; /* the node to try after it */
    bool moved[MAX_LOCAL_RANKS];
    uint32_t journal_entry;
    bool *passed_over; /* [rank]; this and spares are as in a Standing */
    uint32_t spares;
    uint32_t *left_out; /* by the shrink that made this communicator, as ranks of the old one */
    size_t left_out_count;
    uint32_t node_count;
    struct candidate {
        char *address;
        bool lost, dead;
        struct successor_query *query;
    } candidates[];
};

/* NULL if memory runs out. */
struct petition *petition_new(struct communicator *communicator, const Colld__Peer__Form *form);
void petition_free(struct petition *petition);

/* Takes along the ranks that are waiting for an answer. */
void petition_attach(struct petition *petition, struct uplink *uplink);

/* Its uplink is lost. */
void petition_move_on(struct petition *petition);

/* Returns false if the message is invalid. */
bool petition_ask_successors(struct petition *petition, const Colld__Peer__Missing *missing);

/* From the start until a rank takes part in a later communicator, a successor may vouch for all. */
void petition_note_start(struct petition *petition);
void petition_note_proposal(struct petition *petition);

/* The member may be part of a later communicator, and never counts as dead in this one. */
void petition_note_move(struct petition *petition, uint32_t member);

/* A communicator that was shrunk or grown from this one may go on, whatever this one decides. */
void petition_note_rival(struct petition *petition, const struct petition *rival);

/* Tells the council how things stand, if it can be reached yet. Takes NULL. */
void petition_send(struct petition *petition);
