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

struct job {
    const char *id, *name;
    const char *error;      /* or NULL */
    const json_t *snapshot; /* of one of its nodes */
    uint32_t size;
    struct rank_view *rank_views; /* [rank] */
    bool stuck;                   /* set by the diagnosis */
};

struct snapshot_index {
    struct job *jobs;
    size_t job_count, process_count;
    json_t *job_numbers; /* by id */
    json_t *findings;
};

void snapshot_index_init(struct snapshot_index *snapshot_index, const json_t *before,
                         const json_t *now);
void snapshot_index_clear(struct snapshot_index *snapshot_index);
struct job *snapshot_index_find(const struct snapshot_index *snapshot_index, const char *id);

/* The ranks are an array, which it takes. Returns the finding. */
json_t *snapshot_index_note(struct snapshot_index *snapshot_index, const char *kind,
                            const struct job *job, json_t *ranks, const char *text);
void finding_add_detail(json_t *finding, const char *text);

static inline bool rank_view_is_present(const struct rank_view *rank_view)
{
    return rank_view->now && !is_set_at(rank_view->now, "left");
}

bool rank_view_is_stopped(const struct rank_view *rank_view);
const json_t *entry_last_call(const json_t *entry); /* of a rank; or NULL */

/* These append to a sentence. */
void say_rank(char *text, const struct job *job, uint32_t rank); /* "rank 3 (node b, pid 7)" */
void say_ranks(char *text, const json_t *ranks);                 /* "ranks 0-2, 5" */
void say_call(char *text, const json_t *call);                   /* "send #3 to rank 1" */
#define say(text, ...) text_append(text, SENTENCE_SIZE, __VA_ARGS__)

/* Zeroed. Ends the program if memory runs out. */
void *snapshot_index_allocate(size_t count, size_t size);
