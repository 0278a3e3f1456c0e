/*
 * Work that waits for other ranks: a join, a split, a flush and the like. Those ranks may belong to
 * the same thread, so each task of a group gets a thread, as does a non-blocking one. A task holds
 * references to its communicators, and is freed when it has run.
 */
#pragma once

#include "libclient/nccl/comm/communicator.h"

struct task {
    struct list node;
    /* Blocks. On failure, explains in task->err. */
    coll_status (*run)(struct task *task);
    struct error err;
    ncclResult_t result;

    ncclComm_t comm;       /* what it works on; NULL for a join */
    ncclComm_t new_comm;   /* what it makes, if anything */
    ncclComm_t *handle;    /* where the caller keeps that */
    unsigned position;     /* how many of comm's tasks come before it */
    bool follows_new_comm; /* whose config says if it blocks, and which the program polls */
    bool blocking, has_thread;
    pthread_t thread;

    coll_id id;
    int rank, size, color, key;
    int exclude_count, exclude[];
};

/* Holds comm, which may be NULL. */
struct task *task_new(coll_status (*run)(struct task *), ncclComm_t comm, int exclude_count);
void task_free(struct task *task);

/* From now on, its communicators are in progress. */
void task_enqueue(struct task *task);

/* Takes over the thread's last error from libcollclient, if status is one. */
coll_status task_note(struct task *task, coll_status status);

/* For a task that makes calls on its communicator, which an abort may have left since. */
coll_status task_check_revoked(struct task *task);

/* These consume the tasks. The first waits for the blocking ones. */
ncclResult_t tasks_run(struct list *tasks);
void tasks_cancel(struct list *tasks);
