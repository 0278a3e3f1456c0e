/*
 * What a rendezvous knows and decides besides, if it repairs a communicator. Three kinds of rank
 * meet there:
 *
 * - *Survivors* have shrunk the communicator, and so are the only side that may go on.
 * - *Orphans* have lost their daemon, and come back through its successor. They count as dead in
 *   the shrink, and take their own places here unless spares have, or they are excluded.
 * - Spares take the other places, once the orphans have had peer_timeout to come.
 *
 * Without survivors, the orphans go ahead if all of them are there. A majority will do if the
 * communicator had only one daemon and that has exited, and no rank can reattach it
 * (daemon/comm/reattach.h), since then nobody can shrink it. If that daemon
 * exited during an earlier repair, that may have reached only some ranks. Those who were in it then
 * vote apart from the others, whose numbers spares may have by now.
 *
 * The rendezvous owns the struct, on the control loop.
 */
#pragma once

#include "base/error.h"
#include "proto/peer.pb-c.h"

enum repair_role {
    ROLE_ABSENT,
    ROLE_SURVIVOR,
    ROLE_ORPHAN, /* the next two are orphans with a vote */
    ROLE_VOTER,
    ROLE_VOTER_IN_DOUBT,
    ROLE_COUNT
};

struct repair {
    uint64_t survivors; /* their communicator; 0 until one has come */
    uint32_t size, vacancies, orphans;
    uint32_t come[ROLE_COUNT];
    bool keeps_placement;
    bool impatient; /* the orphans' time is up */
    uint8_t *roles; /* [rank], in the same block */
    struct exclusion {
        uint32_t count;
        bool *has; /* [rank], likewise */
    } by_survivors, by_orphans;
    uint32_t node_of[];
};

bool repair_request_is_valid(const Colld__Peer__JoinRequest *request);

/* NULL if memory runs out. */
struct repair *repair_new(const Colld__Peer__JoinRequest *request);

/* Returns false if the rank survived another shrink than the others. */
bool repair_admit(struct repair *repair, const Colld__Peer__JoinRequest *request);

/* Returns false, and does nothing, if the rank is a survivor. */
bool repair_dismiss_orphan(struct repair *repair, uint32_t rank);

/* The orphans have a say in that only if they go ahead without survivors. */
bool repair_excludes(const struct repair *repair, uint32_t rank);

/* Whether those who have come may go on without the rest. */
bool repair_has_quorum(const struct repair *repair);

bool repair_awaits_orphans(const struct repair *repair);
