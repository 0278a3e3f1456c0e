#include "daemon/engine/operation/backend.h"

#include "daemon/device/gpu.h"
#include "daemon/device/host.h"
#include "daemon/engine/operation/staging.h"
#include "daemon/engine/operation/transfer.h"
#include "daemon/engine/state/failure.h"
#include "daemon/engine/state/thread.h"

void backend_finished(struct device_user *user, const struct error *err)
{
    struct engine_operation *operation = CONTAINER_OF(user, struct engine_operation, user);
    struct engine_comm *comm = operation->queue->comm;
    operation->outstanding--;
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
static bool step_reaches_output(const struct engine_operation *operation, const struct step *step)
{
    const struct ref *ref = step_outputs(&operation->plan, step);
    int16_t output = operation->views[ref->member].of[ref->buffer].device;
    return output == PLAN_HOST || output == step->device ||
           gpu_device_connect(gpus_find(step->device), gpus_find(output));
}

static bool compute_start(struct engine_operation *operation, const struct work *work)
{
    struct engine_comm *comm = operation->queue->comm;
    struct error err;
    struct device *device = device_find(work->step->device);
    bool on_gpu = device != &host_device;
    if (on_gpu && !step_reaches_output(operation, work->step)) {
        comm->schedule.polling = true;
        return false;
    }
    enum device_start start = DEVICE_FULL;
    if (!on_gpu || engine_comm_begin_use(comm, USE_GPU))
        start = device->ops->start(device, work, &operation->user, &err);
    if (on_gpu && start != DEVICE_PENDING)
        engine_comm_end_use(comm, USE_GPU);
    if (start == DEVICE_PENDING) {
        operation->outstanding++;
    } else if (start == DEVICE_FULL) {
        comm->schedule.polling = true;
    } else if (start == DEVICE_FAILED) {
        engine_comm_fail(comm, &err);
    }
    return start == DEVICE_DONE || start == DEVICE_PENDING;
}

bool backend_start(void *context, const struct work *work)
{
    struct engine_operation *operation = context;
    if (operation->queue->comm->failed || operation->broken ||
        shm_halted(operation->queue->comm->shm))
        return false;
    uint32_t waves = operation->plan.layout.waves;
    switch (work->step->kind) {
    case STEP_WAIT:
        return staging_is_filled(operation, work->round / waves + 1);
    case STEP_SIGNAL:
        staging_signal_done(operation, (work->round + 1) / waves);
        return true;
    case STEP_SEND:
    case STEP_RECEIVE:
        return transfer_start(operation, work);
    default:
        return compute_start(operation, work);
    }
}
