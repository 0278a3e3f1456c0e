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

static void join_params_place(struct join_params *params, const struct coll_comm *parent,
                              const struct split_choice *choices)
{
    const struct split_choice *own = &choices[parent->rank];
    params->rank = params->size = 0;
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        const struct split_choice *other = &choices[rank];
        if (other->color != own->color)
            continue;
        params->size++;
        params->rank += other->key < own->key || (other->key == own->key && rank < parent->rank);
    }
    memcpy(params->coordinator, parent->params.coordinator, sizeof params->coordinator);
    snprintf(params->name, sizeof params->name, "%.200s/%d", parent->params.name, own->color);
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
    if (split_check(color, options, part, &params, &err)) {
        refusal_count(comm, COLLECTIVE_OP_QUEUE);
        return last_error_set(err.status, "split of \"%s\": %s", comm->name, err.text);
    }
    *part = NULL;
    comm->splits++;
    CLEANUP(free_pointer) struct split_choice *choices = calloc(comm->size, sizeof *choices);
    if (!choices) {
        error_format(&err, COLL_ERR_NO_MEMORY, "out of memory");
        comm_fail(comm, &err);
        return last_error_publish(&err);
    }
    coll_status status =
        coll_allgather(comm, &(struct split_choice){color, key}, choices, 2, COLL_INT32, NULL);
    if (status || color == COLL_NO_COLOR)
        return status;
    join_params_place(&params, comm, choices);
    char token[64];
    snprintf(token, sizeof token, "split %llu of %016llx", (unsigned long long)comm->splits,
             (unsigned long long)comm->id);
    struct join_mode join_mode = {.parent = comm->handle, .token = token};
    return comm_join(comm->client, &params, join_mode, part, &err) ? last_error_publish(&err)
                                                                   : COLL_OK;
}
