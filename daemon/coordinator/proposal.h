/*
 * Forms a communicator from ranks that a rendezvous or a shrink agreement has brought together. It
 * groups them by node, creates the coord comm and its shrink agreement, and sends each node a Form.
 * The proposal stays the caller's. It runs on the control loop.
 */
#pragma once

#include "daemon/coordinator/joiner.h"
#include "plan/tuning.h"

struct proposal {
    uint64_t id;
    const char *name;
    const struct joiner *joiners; /* [rank] */
    const uint32_t *global_ranks; /* [rank], or NULL */
    uint32_t size;
    struct tuning tuning; /* what rank 0 asked for */
    uint32_t *left_out;   /* by a shrink, as ranks of the old communicator */
    size_t left_out_count;
    uint32_t orphans;                     /* those of them whose daemon was lost */
    const struct rendezvous_key *guarded; /* see name_guard.h; NULL if they are surely one job */
};

coll_status proposal_form(const struct proposal *proposal, struct error *err);
