/* A split is an allgather of colours and keys, and then an ordinary join. */
#include "libclient/api/group.h"
#include "libclient/comm/failure.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/join/join.h"
#include "libclient/join/params.h"

#include <stdio.h>

struct split_choice {
    int32_t color, key;
};

static int ranks_compare(const void *first, const void *second, void *context)
{
    const struct split_choice *choices = context;
    int a = *(const int *)first, b = *(const int *)second;
    return choices[a].key == choices[b].key ? a - b : choices[a].key < choices[b].key ? -1 : 1;
}

/* `ranks` has room for the parent's, and gets the part's global ranks. */
static void join_params_place(struct join_params *params, const struct coll_comm *parent,
                              struct split_choice *choices, int *ranks)
{
    int color = choices[parent->rank].color;
    params->size = 0;
    for (uint32_t rank = 0; rank < parent->size; rank++)
        if (choices[rank].color == color)
            ranks[params->size++] = (int)rank;
    qsort_r(ranks, (size_t)params->size, sizeof *ranks, ranks_compare, choices);
    for (int rank = 0; rank < params->size; rank++) {
        if (ranks[rank] == (int)parent->rank)
            params->rank = rank;
        ranks[rank] = (int)global_rank(parent->global_ranks, (uint32_t)ranks[rank]);
    }
    params->options.global_ranks = ranks;
    memcpy(params->coordinator, parent->params.coordinator, sizeof params->coordinator);
    memcpy(params->job, parent->params.job, sizeof params->job);
    snprintf(params->name, sizeof params->name, "%.200s/%d", parent->params.name, color);
    if (!*params->description && *parent->params.description)
        snprintf(params->description, sizeof params->description, "%.200s/%d",
                 parent->params.description, color);
}

static coll_status split_check(int color, const coll_comm_options *options, coll_comm **part,
                               struct join_params *params, struct error *err)
{
    if (!part)
        return error_set(err, COLL_ERR_INVALID, "part is NULL");
    if (color < COLL_NO_COLOR)
        return error_set(err, COLL_ERR_INVALID, "color %d is negative, and not COLL_NO_COLOR",
                         color);
    if (group_is_open())
        return error_set(err, COLL_ERR_INVALID, "it cannot be part of a group");
    return options ? join_params_init(params, options, err) : COLL_OK;
}

coll_status coll_comm_split(coll_comm *comm, int color, int key, const coll_comm_options *options,
                            coll_comm **part)
{
    if (comm_check(comm, "coll_comm_split"))
        return COLL_ERR_INVALID;
    struct error err;
    struct join_params params = comm->params;
    *params.description = '\0';
    if (split_check(color, options, part, &params, &err)) {
        refusal_count(comm, COLLECTIVE_OP_QUEUE);
        return last_error_set(err.status, "split of \"%s\": %s", comm->name, err.text);
    }
    *part = NULL;
    comm->splits++;
    CLEANUP(free_pointer) struct split_choice *choices = calloc(comm->size, sizeof *choices);
    CLEANUP(free_pointer) int *ranks = calloc(comm->size, sizeof *ranks);
    if (!choices || !ranks) {
        error_format(&err, COLL_ERR_NO_MEMORY, "out of memory");
        comm_fail(comm, &err);
        return last_error_publish(&err);
    }
    coll_status status =
        coll_allgather(comm, &(struct split_choice){color, key}, choices, 2, COLL_INT32, NULL);
    if (status || color == COLL_NO_COLOR)
        return status;
    join_params_place(&params, comm, choices, ranks);
    char token[64];
    snprintf(token, sizeof token, "split %llu of %016llx", (unsigned long long)comm->splits,
             (unsigned long long)comm->id);
    struct join_mode join_mode = {
        .parent = comm_handle(comm), .persists = comm->reattaches, .token = token};
    return comm_join(comm->client, &params, join_mode, part, &err) ? last_error_publish(&err)
                                                                   : COLL_OK;
}
