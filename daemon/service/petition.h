/*
 * A node's side of shrinking: it keeps a communicator's council (see council.h) informed. When the
 * coordinator is lost, every node tries the other nodes in the same order, so those that can reach
 * each other meet at the first.
 */
#pragma once

#include "daemon/service/communicator.h"

struct petition {
    uv_timer_t timer;
    struct communicator *communicator;
    struct uplink *uplink; /* NULL if no daemon is left to ask */
    struct list of_uplink;
    uint32_t host; /* the node that the uplink leads to; past the last if it has no ranks */
    uint32_t next; /* the node to try after it */
    bool moved[MAX_LOCAL_RANKS];
    uint32_t node_count;
    struct candidate {
        char *address;
        bool dead;
    } candidates[];
};

/* NULL if memory runs out. */
struct petition *petition_new(struct communicator *communicator, const Colld__Peer__Form *form);
void petition_free(struct petition *petition);

/* Takes along the ranks that are waiting for an answer. */
void petition_attach(struct petition *petition, struct uplink *uplink);

/* Its uplink is lost. */
void petition_move_on(struct petition *petition);
void petition_note_death(struct petition *petition);

void petition_note_move(struct petition *petition, uint32_t member);

/* Tells the council how things stand, if it can be reached yet. Takes NULL. */
void petition_send(struct petition *petition);
