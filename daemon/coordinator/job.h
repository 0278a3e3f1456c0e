/*
 * Tells jobs apart when neither a token nor a launcher does. Such ranks are called ambiguous. Once
 * they have formed a communicator together they count as one job, whatever subgroups they join
 * later, and they never meet ranks of another job.
 *
 * A process in its first join may be of a new job, or may replace a rank of an old one. So a job is
 * whole, and takes no such process, until one of its own has ended or one of its communicators has
 * failed or shrunk. A process may outlive its connection, so only a roll call of the job's nodes
 * shows that it has ended.
 *
 * The module remembers the jobs of recent communicators, on the control loop.
 */
#pragma once

#include "daemon/coordinator/roster.h"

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

/* The job's processes, or NULL unless it is whole. */
const struct roster *job_roster(struct job_identity job);

/* The job, or that of the communicator, is no longer whole. */
void job_open(struct job_identity job);
void job_open_by_communicator(uint64_t communicator);

/* Starts a roll call, unless one is under way. A node that is lost or silent opens the job. */
void job_call_roll(struct job_identity job);
void job_take_roll(const Colld__Peer__RollCall *answer);
