/*
 * The rendezvous that exist, and the ranks that wait in each. rendezvous.c decides who may come and
 * when the wait ends. This module owns them, on the control loop.
 */
#pragma once

#include "daemon/coordinator/job.h"
#include "daemon/coordinator/repair.h"
#include "plan/tuning.h"

#define FLAGS_ADVICE "give all the same flags and COLL_ORDER"

struct rendezvous {
    uv_timer_t timer; /* runs while it is exclusive or awaits orphans, in the grace period, and
                         after a conflict */
    struct list node;
    struct rendezvous_key key;
    struct charge charge;
    bool spare; /* it holds one spare, and is never complete */
    char shown[SHOWN_NAME_SIZE];
    uint32_t size, flags, vacancies, first_rank, arrived;
    uint32_t identity;       /* the weakest among its ranks */
    struct job_identity job; /* of the ranks that are known to have one */
    bool has_newcomers;      /* it has ranks whose job is not known */
    bool has_first_joins;    /* some are ambiguous, and have joined nothing before */
    bool exclusive;          /* its job was whole, so first joins wait in a rival rendezvous */
    uint64_t part_of;        /* as in its first JoinRequest */
    bool spans_jobs;         /* another differs in that */
    struct error conflict;   /* if set, it is empty and refuses all who come */
    struct error failure;    /* if set, a rank's node has no network; all are refused with this */
    struct tuning tuning;
    struct repair *repair;   /* or NULL */
    uint32_t *global_ranks;  /* [rank], from the first rank that has them; or NULL */
    struct joiner joiners[]; /* [rank] */
};

/* The oldest comes first. */
struct list *rendezvous_all(void);

/* NULL if memory runs out, or too many ranks are awaited. */
struct rendezvous *rendezvous_new(const struct rendezvous_key *key,
                                  const Colld__Peer__JoinRequest *request);

void rendezvous_place(struct rendezvous *rendezvous, uint32_t rank, struct joiner arrival);

/* With an error, these three refuse the ranks that they remove. */
void joiner_remove(struct joiner *joiner, const struct error *err);
void rendezvous_empty(struct rendezvous *rendezvous, const struct error *err);
void rendezvous_free(struct rendezvous *rendezvous, const struct error *err);
