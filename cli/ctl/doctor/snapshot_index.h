/*
 * The snapshots that two RAS queries returned, some time apart, arranged by communicator and rank.
 * The index points into the two documents, which must outlive it. Any part of them may be missing.
 */
#pragma once

#include "cli/ctl/common/output.h"

struct rank_view {
    const json_t *now,
        *before; /* its entries in the snapshots; now is NULL if its node was not reached */
    const json_t *snapshot; /* of its node */
    size_t process;         /* the same for the ranks of one process, in any communicator */
};

struct comm_view {
    const char *id, *name;  /* or its description */
    const char *error;      /* or NULL */
    const json_t *snapshot; /* of one of its nodes */
    uint32_t size;
    struct rank_view *ranks; /* [rank] */
    uint32_t *global_ranks;  /* [rank] */
    bool stuck;              /* set by the diagnosis */
};

struct snapshot_index {
    struct comm_view *comms;
    size_t comm_count, process_count;
    json_t *comm_indices; /* by id */
};

void snapshot_index_init(struct snapshot_index *index, const json_t *before, const json_t *now);
void snapshot_index_clear(struct snapshot_index *index);
struct comm_view *snapshot_index_find(const struct snapshot_index *index, const char *id);

/* The "global_ranks" of a snapshot or a join, or else 0, 1, 2... The caller frees them. */
uint32_t *global_ranks_read(const json_t *object, uint32_t size);

static inline uint32_t number_at(const json_t *array, size_t position)
{
    return (uint32_t)json_integer_value(json_array_get(array, position));
}

static inline bool rank_view_is_present(const struct rank_view *view)
{
    return view->now && !is_set_at(view->now, "left");
}

bool rank_view_is_stopped(const struct rank_view *view);
const json_t *entry_last_call(const json_t *entry); /* of a rank; or NULL */
