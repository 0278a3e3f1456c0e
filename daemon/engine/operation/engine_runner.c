#include "daemon/engine/operation/engine_runner.h"

#include "daemon/device/gpu.h"
#include "daemon/device/host.h"
#include "daemon/device/scratch.h"
#include "daemon/engine/operation/staging.h"
#include "daemon/engine/operation/transfer.h"
#include "daemon/engine/state/failure.h"
#include "daemon/engine/state/thread.h"

static void device_finished(struct device_user *user, const struct error *err)
{
    struct engine_runner *runner = CONTAINER_OF(user, struct engine_runner, user);
    struct engine_comm *comm = runner->queue->comm;
    runner->outstanding--;
    if (err)
        engine_comm_fail(comm, err);
    engine_comm_end_use(comm, USE_GPU);
    engine_thread_wake(comm);
}

static struct device *device_find(int number)
{
    return number == PLAN_HOST ? &host_device : gpus_find(number);
}

/* A step that writes to another GPU has only that output. */
static bool runner_reaches_output(const struct engine_runner *runner, const struct step *step)
{
    int16_t output = engine_runner_device(runner, step_outputs(&runner->plan, step));
    return output == PLAN_HOST || output == step->device ||
           gpu_device_connect(gpus_find(step->device), gpus_find(output));
}

static bool runner_compute(struct engine_runner *runner, const struct work *work)
{
    struct engine_comm *comm = runner->queue->comm;
    if (runner->purpose == PURPOSE_SIGNATURE_CHECK) {
        signature_check_merge(work->job.outputs[0], work->job.inputs[0], work->job.inputs[1]);
        return true;
    }
    struct error err;
    struct device *device = device_find(work->step->device);
    bool on_gpu = device != &host_device;
    if (on_gpu && !runner_reaches_output(runner, work->step)) {
        comm->schedule.polling = true;
        return false;
    }
    enum device_start start = DEVICE_FULL;
    if (!on_gpu || engine_comm_begin_use(comm, USE_GPU))
        start = device->ops->start(device, work, &runner->user, &err);
    if (on_gpu && start != DEVICE_PENDING)
        engine_comm_end_use(comm, USE_GPU);
    if (start == DEVICE_PENDING) {
        runner->outstanding++;
    } else if (start == DEVICE_FULL) {
        comm->schedule.polling = true;
    } else if (start == DEVICE_FAILED) {
        engine_comm_fail(comm, &err);
    }
    return start == DEVICE_DONE || start == DEVICE_PENDING;
}

static bool runner_step(void *context, const struct work *work)
{
    struct engine_runner *runner = context;
    if (runner->queue->comm->failed || runner->broken || shm_halted(runner->queue->comm->shm))
        return false;
    switch (work->step->kind) {
    case STEP_WAIT:
        return runner->purpose != PURPOSE_DATA || staging_is_filled(runner, work->round);
    case STEP_SIGNAL:
        if (runner->purpose == PURPOSE_DATA)
            staging_signal_done(runner, work->round);
        return true;
    case STEP_SEND:
    case STEP_RECEIVE:
        return transfer_start(runner, work);
    default:
        return runner_compute(runner, work);
    }
}

void engine_runner_start(struct engine_runner *runner, struct engine_queue *queue,
                         enum runner_purpose purpose, bool planned,
                         const struct execution *execution)
{
    runner->queue = queue;
    runner->purpose = purpose;
    runner->user = (struct device_user){.finished = device_finished};
    struct execution *own = &runner->executor.execution;
    *own = *execution;
    own->plan = &runner->plan;
    own->pipeline = &runner->pipeline;
    own->backend = runner_step;
    own->context = runner;
    executor_start(&runner->executor);
    size_t bytes = planned ? executor_scratch_bytes(&runner->executor) : 0;
    if (!planned || (bytes && !(runner->user.scratch = scratch_take(bytes)))) {
        engine_comm_fail_with(queue->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return;
    }
    own->scratch = bytes ? runner->user.scratch->base : NULL;
    runner->started = true;
}

void engine_runner_stop(struct engine_runner *runner)
{
    scratch_return(runner->user.scratch);
    runner->user.scratch = NULL;
    runner->started = runner->broken = false;
}
