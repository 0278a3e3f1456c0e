/*
 * Suspending a communicator and resuming it. The ranks agree after each step through an allreduce
 * of host memory, which needs no inbox. The caller's thread runs it.
 */
#include "libclient/p2p/suspend.h"

#include <collclient_private.h>

#define NOBODY INT32_MAX

/* Sets *failed to the first rank that has not succeeded, or to NOBODY. */
static coll_status ranks_agree(struct coll_comm *comm, bool succeeded, int32_t *failed)
{
    int32_t own = succeeded ? NOBODY : (int32_t)comm->rank;
    return coll_allreduce(comm, &own, failed, 1, COLL_INT32, COLL_MIN, NULL);
}

static coll_status step_failed(const struct coll_comm *comm, int32_t rank, const char *what)
{
    return last_error_set(COLL_ERR_NO_MEMORY,
                          "\"%s\": %s could not %s: memory has run out, or its GPU has failed",
                          comm->name, RANK_NAME(comm->global_ranks, (uint32_t)rank), what);
}

static void saved_inbox_free(struct coll_comm *comm)
{
    free(comm->saved_inbox);
    comm->saved_inbox = NULL;
}

/* A peer's kernel may write to this rank's inbox until it ends, so all ranks must be idle. */
static coll_status ranks_drain(struct coll_comm *comm)
{
    coll_status status = coll_comm_flush(comm);
    return status ? status : ranks_agree(comm, true, &(int32_t){0});
}

coll_status colld_comm_suspend(coll_comm *comm)
{
    if (comm_check(comm, "suspend"))
        return COLL_ERR_INVALID;
    int32_t failed;
    coll_status status = ranks_drain(comm);
    if (status || !inbox_gpu_bytes(comm))
        return status;
    status = ranks_agree(comm, inbox_save(comm), &failed);
    if (status || failed != NOBODY) {
        saved_inbox_free(comm);
        return status ? status : step_failed(comm, failed, "copy its inbox to the host");
    }
    inboxes_release(comm);
    /* An inbox is free once its last importer has let go. An error here is sticky, and shows. */
    ranks_agree(comm, true, &failed);
    return COLL_OK;
}

coll_status colld_comm_resume(coll_comm *comm)
{
    if (comm_check(comm, "resume"))
        return COLL_ERR_INVALID;
    if (!comm->saved_inbox || shm_halted(&comm->shm))
        return coll_comm_error(comm);
    int32_t lacking, failed = NOBODY;
    coll_status status = ranks_agree(comm, inbox_recreate(comm), &lacking);
    if (!status)
        status = ranks_agree(comm, inboxes_restore(comm, lacking == NOBODY), &failed);
    if (!status && failed == NOBODY) {
        saved_inbox_free(comm);
        return COLL_OK;
    }
    inboxes_release(comm);
    return status ? status
                  : step_failed(comm, lacking == NOBODY ? failed : lacking, "get its inbox back");
}

struct comm_memory colld_comm_memory(coll_comm *comm)
{
    struct comm_memory memory = {0};
    if (comm_check(comm, "a count of memory"))
        return memory;
    comm_lock(comm);
    memory.suspendable = inbox_gpu_bytes(comm);
    memory.kept = comm->device_comm ? sizeof *comm->device_comm : 0;
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        for (const struct ring *ring = op_queue->rings; ring < op_queue->rings + RING_KIND_COUNT;
             ring++)
            memory.kept += ring->memory.device ? ring->memory.bytes : 0;
    comm_unlock(comm);
    return memory;
}
