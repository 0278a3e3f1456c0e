#include "daemon/coordinator/job.h"

#define REMEMBERED_COMMUNICATORS 4096

/* A ring, since a process may have left its last communicator long before it joins the next. */
static struct lineage {
    uint64_t communicator;
    struct job_identity job;
} lineages[REMEMBERED_COMMUNICATORS];
static uint64_t lineage_count;

struct job_identity job_of(const Colld__Peer__JoinRequest *request)
{
    uint64_t kept = request->together ? min_u64(lineage_count, ARRAY_SIZE(lineages)) : 0;
    for (uint64_t age = 1; age <= kept; age++) {
        const struct lineage *lineage = &lineages[(lineage_count - age) % ARRAY_SIZE(lineages)];
        /* What is too small to fill this communicator was only a part of the job. */
        if (lineage->communicator == request->together)
            return lineage->job.size < request->size ? (struct job_identity){0} : lineage->job;
    }
    /* In doubt ranks stay apart: a time-out is better than a mixed sum. */
    return (struct job_identity){request->together, request->size};
}

/* Named after its processes, so that first joins made by several threads at once give one job. */
static struct job_identity job_new(uint64_t communicator, const struct joiner *joiners,
                                   uint32_t size)
{
    struct job_identity job = {.size = size};
    for (uint32_t rank = 0; rank < size; rank++) {
        const struct joiner *joiner = &joiners[rank];
        /* A daemon sees no pid for a process outside its namespace. */
        job.id +=
            hash_mix(joiner->node_conn->conn.daemon, joiner->pid ? joiner->pid : communicator);
    }
    return job;
}

void job_note(struct job_identity job, uint64_t communicator, const struct joiner *joiners,
              uint32_t size)
{
    lineages[lineage_count++ % ARRAY_SIZE(lineages)] =
        (struct lineage){communicator, job.id ? job : job_new(communicator, joiners, size)};
}
