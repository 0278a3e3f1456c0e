/*
 * Tells jobs apart when neither a token nor a launcher does. Such ranks are called ambiguous. Once
 * they have formed a communicator together they count as one job, whatever subgroups they join
 * later, and they never meet ranks of another job. The module remembers the jobs of recent
 * communicators, on the control loop.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

struct job_identity {
    uint64_t id; /* 0 if it is not known */
    uint32_t size;
};

static inline bool jobs_differ(struct job_identity first, struct job_identity second)
{
    return first.id && second.id && first.id != second.id;
}

/* The job of the last communicator that the rank's process joined. */
struct job_identity job_of(const Colld__Peer__JoinRequest *request);

/* Records the job of a new communicator. If the job is not known, its ranks become a new one. */
void job_note(struct job_identity job, uint64_t communicator, const struct joiner *joiners,
              uint32_t size);
