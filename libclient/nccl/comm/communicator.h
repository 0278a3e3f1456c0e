/*
 * What an ncclComm_t points to. Any thread may abort a communicator, which also frees it, while
 * others are inside a call. So every call looks the handle up and holds a reference, as do groups
 * and tasks, and the last to let go leaves the communicator.
 */
#pragma once

#include "base/list.h"
#include "libclient/nccl/config.h"
#include "libclient/nccl/connection.h"

#include <pthread.h>
#include <stdatomic.h>

struct ncclComm {
    struct list node; /* among the valid handles */
    struct list in_watchdog;
    atomic_uint references;
    struct nccl_connection *connection;
    int device;
    struct nccl_config config;
    bool fp8_is_fnuz;

    _Atomic(coll_comm *) joined; /* NULL until the join has succeeded */
    atomic_bool finalized, revoked, aborted, suspended, announced;
    atomic_uint calls; /* that threads are making, or that their groups keep back */

    /* Its tasks run one at a time, in the order in which they were queued. */
    pthread_mutex_t lock;
    pthread_cond_t task_done;
    atomic_uint tasks_queued, tasks_done;
    ncclResult_t failure; /* of a task; set before that counts as done */
    char failure_text[ERROR_TEXT_SIZE];

    /* Under the lock. */
    struct list factors, registrations;
    coll_id grow_id; /* from ncclCommGetUniqueId(), until a grow has used it; or zeros */
};

/* The new handle is valid, and has the reference that communicator_close() drops. */
ncclComm_t communicator_new(struct nccl_connection *connection, int device,
                            struct nccl_config config);
void communicator_close(ncclComm_t comm);

/* These take a reference. The last two give NULL for a handle that is not valid. */
ncclComm_t communicator_hold(ncclComm_t comm);
ncclComm_t communicator_find(ncclComm_t handle);
ncclComm_t communicator_get(ncclComm_t handle, const char *function); /* and explains */
void communicator_drop(ncclComm_t *comm);

/* Holds the handle `comm` until the function ends, or returns from it. */
#define HOLD_OR_RETURN(comm)                                                                       \
    CLEANUP(communicator_drop) ncclComm_t held = communicator_get(comm, __func__);                 \
    if (!held)                                                                                     \
    return ncclInvalidArgument

/* As coll_comm_error(), unless this rank is done with it. The first to see an error prints it. */
coll_status communicator_verdict(ncclComm_t comm);

/* ncclInProgress, the sticky error with its explanation, or ncclSuccess. */
ncclResult_t communicator_state(ncclComm_t comm);

/* Fails unless the communicator has joined and no task is using it. */
ncclResult_t communicator_check_ready(ncclComm_t comm, const char *function);

/* Fails if it has been finalized, revoked or suspended. */
ncclResult_t communicator_check_active(ncclComm_t comm, const char *function);

/* As communicator_revoke(), but a rank that has finished only leaves, which fails no last call. */
void communicator_abort(ncclComm_t comm);

/* Stops what it is doing, on every rank, even if it has yet to join. */
void communicator_revoke(ncclComm_t comm);
void communicator_set_joined(ncclComm_t comm, coll_comm *joined);

/* Waits until so many of its tasks are done. */
void communicator_await_tasks(ncclComm_t comm, unsigned position);
void communicator_end_task(ncclComm_t comm);
void communicator_fail(ncclComm_t comm, ncclResult_t result, const char *text);
