/*
 * Which processes took the ranks of a communicator that has no job id. If another process asks for
 * one of those ranks just afterwards, two jobs use the name, and the communicator may hold ranks of
 * both. A conference owns its claim.
 */
#pragma once

#include "daemon/coordinator/coordinator.h"

struct name_guard;

/* NULL if memory runs out. */
struct name_guard *name_guard_new(uint64_t communicator, const struct proposal *proposal);
void name_guard_free(struct name_guard *name_guard);

/* The communicator whose claim the enrolment contests, or 0. Each is returned once. */
uint64_t name_guard_contested(const struct rendezvous_key *key, const struct node_conn *node_conn,
                              const Colld__Peer__JoinRequest *join_request);

/*
 * Ambiguous ranks that have formed a communicator are one job from then on, whatever subgroups they
 * join. Ranks of different jobs do not meet.
 */
struct job {
    uint64_t id; /* 0 if it is not known */
    uint32_t size;
};

static inline bool jobs_differ(struct job first, struct job second)
{
    return first.id && second.id && first.id != second.id;
}

struct job job_of(const Colld__Peer__JoinRequest *join_request);

/* The communicator is that job's. If the job is not known, its ranks become one. */
void job_note(const struct proposal *proposal, struct job job);
