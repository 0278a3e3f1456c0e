#include "daemon/coordinator/name_guard.h"

#define CLAIM_MS 5000
#define REMEMBERED_COMMUNICATORS 4096

struct holder {
    uint64_t daemon;
    uint32_t pid;
};

struct claim {
    struct list node;
    uint64_t communicator, expires;
    struct rendezvous rendezvous;
    uint32_t size;
    struct holder holders[]; /* [rank] */
};

static struct list claims = {&claims, &claims}; /* the recent ones */

struct claim *claim_new(uint64_t communicator, const struct proposal *proposal)
{
    const struct enrolment *enrolments = proposal->enrolments;
    uint32_t size = proposal->size;
    struct claim *claim = malloc(sizeof *claim + size * sizeof *claim->holders);
    if (!claim)
        return NULL;
    *claim = (struct claim){.communicator = communicator,
                            .expires = uv_now(&service.loop) + CLAIM_MS,
                            .rendezvous = *proposal->claims,
                            .size = size};
    for (uint32_t rank = 0; rank < size; rank++)
        claim->holders[rank] =
            (struct holder){enrolments[rank].downlink->peer.daemon, enrolments[rank].pid};
    list_append(&claims, &claim->node);
    return claim;
}

void claim_free(struct claim *claim)
{
    if (claim)
        list_remove(&claim->node);
    free(claim);
}

/* A job's own processes may use a name again at any time, in any order. */
static bool claim_includes(const struct claim *claim, struct holder process, uint32_t likely_rank)
{
    for (uint32_t i = 0; i < claim->size; i++) {
        const struct holder *holder = &claim->holders[(likely_rank + i) % claim->size];
        if (holder->daemon == process.daemon && holder->pid == process.pid)
            return true;
    }
    return false;
}

uint64_t claim_contested(const struct rendezvous *rendezvous, const struct downlink *downlink,
                         const Colld__Peer__Enrol *enrol)
{
    struct holder process = {downlink->peer.daemon, enrol->pid};
    list_for_each(struct claim, claim, &claims, node) {
        if (uv_now(&service.loop) >= claim->expires) {
            list_remove(&claim->node);
        } else if (claim->size == enrol->size && rendezvous_equal(&claim->rendezvous, rendezvous) &&
                   !claim_includes(claim, process, enrol->rank)) {
            list_remove(&claim->node);
            return claim->communicator;
        }
    }
    return 0;
}

/* A ring, since a process may have left its last communicator long before it joins the next. */
static struct lineage {
    uint64_t communicator;
    struct job job;
} lineages[REMEMBERED_COMMUNICATORS];
static uint64_t lineage_count;

struct job job_of(const Colld__Peer__Enrol *enrol)
{
    uint64_t kept = enrol->together ? min_u64(lineage_count, ARRAY_SIZE(lineages)) : 0;
    for (uint64_t age = 1; age <= kept; age++) {
        const struct lineage *lineage = &lineages[(lineage_count - age) % ARRAY_SIZE(lineages)];
        /* What is too small to fill this communicator was only a part of the job. */
        if (lineage->communicator == enrol->together)
            return lineage->job.size < enrol->size ? (struct job){0} : lineage->job;
    }
    /* In doubt ranks stay apart: a time-out is better than a mixed sum. */
    return (struct job){enrol->together, enrol->size};
}

/* Named after its processes, so that first joins made by several threads at once give one job. */
static struct job job_new(const struct proposal *proposal)
{
    struct job job = {.size = proposal->size};
    for (uint32_t rank = 0; rank < proposal->size; rank++) {
        const struct enrolment *enrolment = &proposal->enrolments[rank];
        /* A daemon sees no pid for a process outside its namespace. */
        job.id += hash_mix(enrolment->downlink->peer.daemon,
                           enrolment->pid ? enrolment->pid : proposal->id);
    }
    return job;
}

void job_note(const struct proposal *proposal, struct job job)
{
    lineages[lineage_count++ % ARRAY_SIZE(lineages)] =
        (struct lineage){proposal->id, job.id ? job : job_new(proposal)};
}
