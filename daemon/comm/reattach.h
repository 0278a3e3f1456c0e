/*
 * Ranks of one node that move their own data outlive a daemon that is killed, and bring their shm
 * segment to the next. The first to come makes it build a communicator around that, under a new id.
 * The others are awaited for as long as they live, since one may be stopped. Their locks on the
 * segment's file tell whether they do. Meanwhile they count as present, and as late in any call.
 *
 * Members are those who bring the same file and have one user. What they have written there can
 * mislead only themselves. The communicator owns this state, on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

coll_status reattach_check(const struct session *session, const Colld__Join *join,
                           struct error *err);

/* Answers the new membership's Join, whose descriptor it takes. The coordinator is this daemon. */
void reattach_start(struct membership *membership, struct coord_conn *coord_conn);

bool reattach_awaits(const struct communicator *communicator, uint32_t member);
