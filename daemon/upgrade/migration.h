/*
 * Moves a client that waits in a join to the sibling that has the rest of its ranks (claim.h),
 * with its socket, its host memory and its joins. All that the client learns is which process to
 * watch from now on.
 *
 * While there are siblings, a join is held until they have seen its claim, so that it does not
 * form before their clients have moved. One that was sent earlier is recalled from its coordinator
 * first. Ranks that cannot move still meet at a coordinator on the network, as two nodes. All of
 * this runs on the control loop.
 */
#pragma once

#include "daemon/upgrade/claim.h"

/* Moves the clients that should, and sends the others' joins. `serial` is of the latest report. */
void migration_review(const struct claims *own, uint64_t serial);

void migration_take_region(struct sibling *from, const Colld__Sibling__Region *message);
void migration_take_session(struct sibling *from, const Colld__Sibling__Session *message);

/* Drops what has arrived of a session. */
void migration_clear(struct sibling *from);
