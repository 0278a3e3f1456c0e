/* NCCL's functions that give back a communicator's GPU memory for a while, and that count it. */
#include "libclient/nccl/api/group.h"

#include <collclient_private.h>

static coll_status task_set_suspended(struct task *task, bool suspended)
{
    ncclComm_t comm = task->comm;
    if (task_check_revoked(task) ||
        task_note(task, (suspended ? colld_comm_suspend : colld_comm_resume)(comm->joined)))
        return task->err.status;
    comm->suspended = suspended;
    return COLL_OK;
}

static coll_status suspend_run(struct task *task)
{
    return task_set_suspended(task, true);
}

static coll_status resume_run(struct task *task)
{
    return task_set_suspended(task, false);
}

static ncclResult_t task_add(coll_status (*run)(struct task *), ncclComm_t comm)
{
    struct task *task = task_new(run, comm, 0);
    return task ? group_add_task(task) : result_no_memory();
}

/* As in NCCL, other flags do nothing. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    HOLD_OR_RETURN(comm);
    ncclResult_t result = communicator_check_ready(comm, __func__);
    if (!result && flags & NCCL_SUSPEND_MEM &&
        !(result = communicator_check_active(comm, __func__)))
        result = task_add(suspend_run, comm);
    return group_note(result);
}
WITH_PROFILING_NAME(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    HOLD_OR_RETURN(comm);
    ncclResult_t result = communicator_check_ready(comm, __func__);
    if (!result && !comm->suspended)
        result = result_set(ncclInvalidUsage, "%s: the communicator is not suspended", __func__);
    return group_note(result ? result : task_add(resume_run, comm));
}
WITH_PROFILING_NAME(ncclCommResume);

/* As in NCCL, the sizes stay the same while it is suspended. */
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value)
{
    HOLD_OR_RETURN(comm);
    if (!value)
        return result_null("value");
    ncclResult_t result = communicator_check_ready(comm, __func__);
    if (result)
        return result;
    struct comm_memory memory = colld_comm_memory(comm->joined);
    const uint64_t values[] = {[ncclStatGpuMemSuspend] = memory.suspendable,
                               [ncclStatGpuMemSuspended] = comm->suspended,
                               [ncclStatGpuMemPersist] = memory.kept,
                               [ncclStatGpuMemTotal] = memory.suspendable + memory.kept};
    if ((unsigned)stat >= ARRAY_SIZE(values))
        return result_set(ncclInvalidArgument, "%s: %d is not a statistic", __func__, (int)stat);
    *value = values[stat];
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommMemStats);
