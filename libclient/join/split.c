/* A split is an allgather of colours and keys, and then an ordinary join. */
#include "libclient/api/group.h"

#include <stdio.h>

struct choice {
    int32_t color, key;
};

static void invitation_place(struct invitation *invitation, const struct coll_comm *parent,
                             const struct choice *choices)
{
    const struct choice *own = &choices[parent->rank];
    invitation->rank = invitation->size = 0;
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        const struct choice *other = &choices[rank];
        if (other->color != own->color)
            continue;
        invitation->size++;
        invitation->rank +=
            other->key < own->key || (other->key == own->key && rank < parent->rank);
    }
    memcpy(invitation->coordinator, parent->invitation.coordinator, sizeof invitation->coordinator);
    snprintf(invitation->name, sizeof invitation->name, "%.200s/%d", parent->invitation.name,
             own->color);
}

static coll_status split_check(int color, const coll_comm_options *options, coll_comm **part,
                               struct invitation *invitation, struct fault *fault)
{
    if (!part)
        return fault_set(fault, COLL_ERR_INVALID, "part is NULL");
    if (color < COLL_NO_COLOR)
        return fault_set(fault, COLL_ERR_INVALID, "color %d is negative, and not COLL_NO_COLOR",
                         color);
    if (group_is_open())
        return fault_set(fault, COLL_ERR_INVALID, "it cannot be part of a group");
    return options ? invitation_init(invitation, options, fault) : COLL_OK;
}

coll_status coll_comm_split(coll_comm *comm, int color, int key, const coll_comm_options *options,
                            coll_comm **part)
{
    if (comm_check(comm, "coll_comm_split"))
        return COLL_ERR_INVALID;
    struct fault fault;
    struct invitation invitation = comm->invitation;
    if (split_check(color, options, part, &invitation, &fault)) {
        comm_count_refusal(comm);
        return error_set(fault.status, "split of \"%s\": %s", comm->name, fault.text);
    }
    *part = NULL;
    comm->splits++;
    CLEANUP(free_pointer) struct choice *choices = calloc(comm->size, sizeof *choices);
    if (!choices) {
        fault_format(&fault, COLL_ERR_NO_MEMORY, "out of memory");
        comm_fail(comm, &fault);
        return error_publish(&fault);
    }
    coll_status status =
        coll_allgather(comm, &(struct choice){color, key}, choices, 2, COLL_INT32, NULL);
    if (status || color == COLL_NO_COLOR)
        return status;
    invitation_place(&invitation, comm, choices);
    char token[64];
    snprintf(token, sizeof token, "split %llu of %016llx", (unsigned long long)comm->splits,
             (unsigned long long)comm->id);
    struct admission admission = {.parent = comm->handle, .token = token};
    return comm_join(comm->client, &invitation, admission, part, &fault) ? error_publish(&fault)
                                                                         : COLL_OK;
}
