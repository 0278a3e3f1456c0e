/* NCCL's functions that end a communicator: finalize, destroy, abort and revoke. */
#include "libclient/nccl/api/group.h"

static coll_status finalize_run(struct task *task)
{
    coll_status status = task_note(task, coll_comm_flush(task->comm->joined));
    task->comm->finalized = !status;
    return status;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    HOLD_OR_RETURN(comm);
    ncclResult_t result = communicator_check_ready(comm, __func__);
    if (!result && (comm->finalized || comm->revoked))
        result = result_set(ncclInvalidArgument, "%s: the communicator has been %s already",
                            __func__, comm->revoked ? "revoked" : "finalized");
    if (result)
        return group_note(result);
    struct task *task = task_new(finalize_run, comm, 0);
    return group_note(task ? group_add_task(task) : result_no_memory());
}
WITH_PROFILING_NAME(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    HOLD_OR_RETURN(comm);
    /* The process may end next. In a group, its tasks may not have started. */
    if (!group_is_open())
        communicator_await_tasks(comm, comm->tasks_queued);
    communicator_close(comm);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    ncclComm_t held = communicator_get(comm, __func__);
    if (!held)
        return ncclInvalidArgument;
    communicator_abort(comm);
    communicator_close(comm);
    communicator_drop(&held);
    group_await_reapers();
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommAbort);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm)
        return ncclSuccess;
    HOLD_OR_RETURN(comm);
    if (flags)
        return result_set(ncclInvalidArgument, "%s: revokeFlags must be 0", __func__);
    communicator_revoke(comm);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommRevoke);
