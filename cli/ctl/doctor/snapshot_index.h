/*
 * The snapshots of two examinations, some time apart, arranged by communicator and rank. Everything
 * points into the two documents, any part of which may be missing.
 */
#pragma once

#include "base/text.h"
#include "cli/ctl/common/output.h"

#define SENTENCE_SIZE 1024

struct rank_view {
    const json_t *now, *before; /* its entries; now is NULL if its node was not reached */
    const char *node;
    size_t process; /* the same for the ranks of one process, in any communicator */
};

struct comm_view {
    const char *id, *name;
    const char *error;      /* or NULL */
    const json_t *snapshot; /* of one of its nodes */
    uint32_t size;
    struct rank_view *ranks; /* [rank] */
    bool stuck;              /* set by the diagnosis */
};

struct snapshot_index {
    struct comm_view *comms;
    size_t comm_count, process_count;
    json_t *comm_indices; /* by id */
    json_t *findings;
};

void snapshot_index_init(struct snapshot_index *index, const json_t *before, const json_t *now);
void snapshot_index_clear(struct snapshot_index *index);
struct comm_view *snapshot_index_find(const struct snapshot_index *index, const char *id);

/* The ranks are an array, which it takes. Returns the finding. */
json_t *snapshot_index_note(struct snapshot_index *index, const char *kind,
                            const struct comm_view *comm, json_t *ranks, const char *text);
void finding_add_detail(json_t *finding, const char *text);

static inline bool rank_view_is_present(const struct rank_view *view)
{
    return view->now && !is_set_at(view->now, "left");
}

bool rank_view_is_stopped(const struct rank_view *view);
const json_t *entry_last_call(const json_t *entry); /* of a rank; or NULL */

/* These append to a sentence. */
void say_rank(char *text, const struct comm_view *comm,
              uint32_t rank);                    /* "rank 3 (node b, pid 7)" */
void say_ranks(char *text, const json_t *ranks); /* "ranks 0-2, 5" */
void say_call(char *text, const json_t *call);   /* "send #3 to rank 1" */
#define say(text, ...) text_append(text, SENTENCE_SIZE, __VA_ARGS__)

/* Zeroed. Ends the program if memory runs out. */
void *calloc_or_exit(size_t count, size_t size);
