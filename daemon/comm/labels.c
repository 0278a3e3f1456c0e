#include "daemon/comm/labels.h"

#include <stdio.h>
#include <string.h>

coll_status labels_check(const Colld__Join *join, struct error *err)
{
    const Colld__Labels *given = join->labels;
    if (!given)
        return COLL_OK;
    if (strlen(given->description) > MAX_NAME_BYTES || strlen(given->job) > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID, "description and job must have at most %d bytes",
                         MAX_NAME_BYTES);
    if (given->n_global_ranks && given->n_global_ranks != join->size)
        return error_set(err, COLL_ERR_INVALID, "%u ranks cannot have %zu global ranks", join->size,
                         given->n_global_ranks);
    return COLL_OK;
}

void labels_init(struct labels *labels, const Colld__Labels *given)
{
    *labels = (struct labels){0};
    if (!given)
        return;
    snprintf(labels->description, sizeof labels->description, "%s", given->description);
    snprintf(labels->job, sizeof labels->job, "%s", given->job);
    size_t bytes = given->n_global_ranks * sizeof *given->global_ranks;
    if (bytes && (labels->global_ranks = malloc(bytes)))
        memcpy(labels->global_ranks, given->global_ranks, bytes);
    labels->numbered = bytes ? labels->global_ranks != NULL : given->numbered;
}

void labels_extend(struct labels *labels, const uint32_t *old, uint32_t old_size, uint32_t size)
{
    labels_clear(labels);
    labels->global_ranks = old ? calloc(size, sizeof *old) : NULL;
    labels->numbered = labels->global_ranks;
    for (uint32_t rank = 0, next = 0; labels->numbered && rank < size; rank++) {
        labels->global_ranks[rank] = rank < old_size ? old[rank] : next;
        next = (uint32_t)max_u64(next, (uint64_t)labels->global_ranks[rank] + 1);
    }
}

void labels_clear(struct labels *labels)
{
    free(labels->global_ranks);
    labels->global_ranks = NULL;
}
