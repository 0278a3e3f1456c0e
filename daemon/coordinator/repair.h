/*
 * What a rendezvous knows and decides besides, if it repairs a communicator. Three kinds of rank
 * meet there:
 *
 * - *Survivors* have shrunk the communicator, and so are the only side that may go on.
 * - *Orphans* have lost their daemon, and come back through its successor. They count as dead in
 *   the shrink, and take their own places here unless spares have.
 * - Spares take the other places, once the orphans have had peer_timeout to come.
 *
 * Without survivors, the orphans go ahead if all of them are there. A majority will do if the
 * communicator had only one daemon and that has exited, since then nobody can shrink it.
 *
 * The rendezvous owns the struct, on the control loop.
 */
#pragma once

#include "base/error.h"
#include "proto/peer.pb-c.h"

struct repair {
    uint64_t survivors; /* their communicator; 0 until one has come */
    uint32_t size, vacancies, orphans;
    uint32_t survivors_come, orphans_come, votes;
    bool lowest_votes;
    bool keeps_placement;
    bool impatient; /* the orphans' time is up */
    uint32_t node_of[];
};

bool repair_request_is_valid(const Colld__Peer__JoinRequest *request);

/* NULL if memory runs out. */
struct repair *repair_new(const Colld__Peer__JoinRequest *request);

/* Returns false if the rank survived another shrink than the others. */
bool repair_admit(struct repair *repair, const Colld__Peer__JoinRequest *request);

/* Whether those who have come may go on without the rest. */
bool repair_has_quorum(const struct repair *repair);

static inline bool repair_awaits_orphans(const struct repair *repair)
{
    return !repair->impatient && (!repair->survivors || repair->orphans_come < repair->orphans);
}
