#include "libclient/proxy/proxy.h"

#include "libclient/call/gpu_work.h"
#include "libclient/comm/failure.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/proxy/steps.h"
#include "libclient/proxy/submit.h"

static bool host_move(struct call *call, const struct work *work)
{
    if (!call->device) {
        op_queue_run_work(call->op_queue, work);
        return true;
    }
    DEVICE_GUARD(guard, call->device);
    return call_gpu_ok(call, call->device, guard.error ? guard.error : proxy_move(call, work),
                       "move data on the GPU");
}

static bool host_step(void *context, const struct work *work)
{
    struct call *call = context;
    if (work->step->kind == STEP_COPY)
        return host_move(call, work);
    struct proxy_flag flag = proxy_flag(work, call->proxy.sync_point);
    if (work->step->kind == STEP_WAIT) {
        call->host.will_be_woken = true;
        return atomic_load_explicit(flag.word, memory_order_acquire) >= flag.value;
    }
    if (!call_work_finished(call))
        return false;
    atomic_store_explicit(flag.word, flag.value, memory_order_release);
    comm_wake_daemon(call->comm);
    return true;
}

static bool sync_point_is_released(struct call *call)
{
    call->host.will_be_woken = true;
    return atomic_load_explicit(&call->proxy.sync_point->go.value, memory_order_acquire) == GO_DONE;
}

static enum call_progress phase_move(struct call *call)
{
    struct executor *executor = &call->op_queue->on_host.executor;
    if (executor_advance(executor))
        return PROGRESS_SOME;
    if (!executor_done(executor) || !call_work_finished(call) || !sync_point_is_released(call))
        return PROGRESS_NONE;
    atomic_store_explicit(&call->proxy.sync_point->go.value, 0, memory_order_relaxed);
    sync_point_return(call->comm, call->proxy.request.sync_point);
    return PROGRESS_DONE;
}

static enum call_progress proxy_fail(struct call *call, struct error *err)
{
    comm_fail(call->comm, err);
    return call_enter(call, phase_failed);
}

static enum call_progress phase_submit(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct request *request = &call->proxy.request;
    struct error err;
    if (sync_point_take(comm, &request->sync_point, &err))
        return proxy_fail(call, &err);
    call->host.will_be_woken = false;
    if (request->sync_point == NO_SYNC_POINT)
        return PROGRESS_NONE;
    call->proxy.sync_point = shm_sync_point(&comm->shm, comm->member, request->sync_point);
    if (proxy_submit(call, &err) || proxy_plan(call, &call->op_queue->on_host, host_step, &err))
        return proxy_fail(call, &err);
    return call_enter(call, phase_move);
}

enum call_progress proxy_begin(struct call *call)
{
    struct error err;
    call->host.record->lane = LANE_DAEMON;
    /* No rank has used what the call offered to the direct lane. */
    call->host.leased[SIDE_INPUT] = call->host.leased[SIDE_OUTPUT] = false;
    if (proxy_prepare(call, &err))
        return proxy_fail(call, &err);
    return call_enter(call, phase_submit);
}
