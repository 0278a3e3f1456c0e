/*
 * A job that starts during an upgrade has ranks at two processes, and so has one that takes a
 * spare afterwards. But the ranks of a node must have one daemon. So each process claims the joins
 * that its clients wait in, and clients move (migration.h) to the process with the best claim: one
 * that has a rank that cannot move, or else the oldest. A spare moves to where it is wanted.
 *
 * This module makes this process's claims, and compares them, on the control loop.
 */
#pragma once

#include "daemon/comm/membership.h"
#include "daemon/core/sibling.h"

/* Its holder frees `claims`. */
struct claims {
    Colld__Sibling__Claim **claims;
    size_t count;
};

/* Whether the membership waits for ranks that could be at another process. */
static inline bool membership_seeks_ranks(const struct membership *membership)
{
    return membership->join.coord_conn && !membership->shrink.from &&
           !membership_is_split(membership);
}

/* Whether it has state that cannot move, such as a communicator or GPU memory. */
bool session_is_pinned(const struct session *session);

/* In the order that a report needs. Returns false if memory runs out. */
bool claims_make(struct claims *own);

/* The sibling whose claim to the join is better than this process's, or NULL. */
struct sibling *claims_find_better(const struct claims *own, const struct membership *membership);

/* A sibling whose ranks of this join cannot move here, while these cannot move there; or NULL. */
const struct sibling *claims_find_rival(const struct claims *own,
                                        const struct membership *membership);
