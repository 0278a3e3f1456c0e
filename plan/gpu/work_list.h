/*
 * Writes the work of one launch (kernels/direct/work.h), op queue by op queue, and gives each its
 * blocks. An op queue gets a further batch whenever one is full, or a call must wait for it.
 */
#pragma once

#include "plan/gpu/gpu.h"

struct listed_call {
    struct device_call *call; /* the list sets its extents */
    const struct signature *signature;
    const struct shape *shapes; /* [side] */
    uint64_t serial;
    bool waits; /* for the op queue's earlier calls, whose memory it uses */
};

struct work_list {
    u64 *words, *base;
    size_t count;
    bool has_base;
    bool stays;      /* blocks come back to it, so it must be in GPU memory */
    uint32_t opened; /* op queues */

    /* Of the open op queue. */
    struct device_batch *first, *last;
    struct queue_needs {
        uint64_t chunks;         /* of sends or receives */
        uint32_t channels, span; /* of collectives: the most of one call, and of one batch */
        bool has_bulk, has_scripts, may_pull, only_offers;
    } needs;
    uint32_t entries[BATCH_MOST_CALLS + 1];
    struct tally tallies[KERNEL_COLLECTIVES];

    u64 few[2 * WORK_WORDS]; /* spares a short list the heap */
};

/* For so many op queues, and at most so many calls and extents. False if memory runs out. */
bool work_list_init(struct work_list *list, uint32_t queues, size_t calls, size_t extents);
void work_list_clear(struct work_list *list);

/* Takes the batch's comm, ticket, op queue, peer and flags. */
void work_list_open(struct work_list *list, struct device_batch batch);
void work_list_add(struct work_list *list, const struct listed_call *listed);

/*
 * Sends or receives get at most `share` blocks. Only where sends may be offered do the receives get
 * more than their ring can use.
 */
void work_list_close(struct work_list *list, const struct inbox_layout *layout, uint32_t share,
                     bool expects_offers);

static inline bool work_list_needs_upload(const struct work_list *list)
{
    return list->count > WORK_WORDS || list->stays;
}
