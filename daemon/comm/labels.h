/*
 * What errors, logs and colld-ctl call a joining rank and its communicator. The labels lie in a
 * membership, on the control loop. Once the communicator has formed, its rank map has them.
 */
#pragma once

#include "base/error.h"
#include "proto/client.pb-c.h"
#include "proto/limits.h"

struct labels {
    char description[MAX_NAME_BYTES + 1], job[MAX_NAME_BYTES + 1]; /* empty if there is none */
    bool numbered;                                                 /* the ranks have global ranks */
    uint32_t *global_ranks; /* [rank] of the join; NULL if they equal the ranks */
};

coll_status labels_check(const Colld__Join *join, struct error *err);

/* `given` may be NULL. If memory runs out, the ranks go without global ranks. */
void labels_init(struct labels *labels, const Colld__Labels *given);

/* For a grow: the old ranks keep their global ranks, and spares take the next higher ones. */
void labels_extend(struct labels *labels, const uint32_t *old, uint32_t old_size, uint32_t size);
void labels_clear(struct labels *labels);
