/*
 * The entry points of dispatch and combine. On a GPU all steps go on a stream: the caller's, the
 * default one for a blocking call, or a side stream for one that only sends.
 */
#include "libclient/comm/failure.h"
#include "libclient/experts/arguments.h"
#include "libclient/experts/steps.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/quiet.h"

#define PER_THREAD_STREAM 2 /* for both vendors */

static struct started *started_find(struct coll_experts *experts, const void *handle)
{
    for (struct started *started = experts->started; started < experts->started + MOST_STARTED;
         started++)
        if (started->handle == handle)
            return started;
    return NULL;
}

/* --- On the host --- */

static coll_status host_resume(struct coll_experts *experts, struct error *err)
{
    return experts->request_count ? steps_run(experts, &experts->paused, err) : COLL_OK;
}

static coll_status host_run(struct coll_experts *experts, struct experts_run *run, bool only_sends,
                            struct error *err)
{
    run->call.flags = 0;
    run->call.stream = NULL;
    run->pauses = only_sends;
    run->job.at[AT_FAULT] = (char *)experts->fault;
    run->job.at[AT_HALTED] = (char *)&experts->comm->shm.header->halted;
    experts->paused = *run;
    return steps_run(experts, &experts->paused, err);
}

/* --- On a GPU, which is current --- */

static int event_record(const struct gpu_driver *driver, void **event, void *stream)
{
    return (*event ? 0 : driver->event_create(event)) ?: driver->event_record(*event, stream);
}

static int side_stream_take(struct coll_experts *experts, struct side_streams *side, void **stream)
{
    return side_streams_fork(side, experts->device, experts->device, SIDE_SENDS, stream);
}

/* Calls share the buffers, so each follows the last one, which may have been in a replay. */
static int plain_call_begin(struct coll_experts *experts, void **stream, bool only_sends)
{
    const struct gpu_driver *driver = experts->device->driver;
    int error = only_sends ? side_stream_take(experts, &experts->side, stream) : 0;
    uint64_t last = experts->last_stream;
    experts->last_stream = driver->stream_identify(*stream);
    if (error || (last && last == experts->last_stream && !experts->capture.id))
        return error;
    return driver->stream_wait_event(*stream, experts->attachment.event);
}

static int captured_call_begin(struct coll_experts *experts, uint64_t id, void **stream,
                               bool only_sends)
{
    const struct gpu_driver *driver = experts->device->driver;
    struct experts_capture *capture = &experts->capture;
    bool is_first = capture->id != id;
    int error = is_first ? driver->capture_wait_event(*stream, experts->attachment.event) : 0;
    if (!error && only_sends)
        error = side_stream_take(experts, &capture->side, stream);
    if (!error && !is_first &&
        (capture->stream != *stream || (uintptr_t)*stream == PER_THREAD_STREAM))
        error = driver->stream_wait_event(*stream, capture->event);
    capture->record = is_first ? (struct gpu_record_node){0} : capture->record;
    capture->id = id;
    capture->stream = *stream;
    return error;
}

static int call_end(struct coll_experts *experts, void *stream, bool captured)
{
    const struct gpu_driver *driver = experts->device->driver;
    struct experts_capture *capture = &experts->capture;
    if (!captured)
        return driver->event_record(experts->attachment.event, stream);
    return driver->capture_record_event(stream, experts->attachment.event, &capture->record)
               ?: event_record(driver, &capture->event, stream);
}

static coll_status gpu_prepare(struct coll_experts *experts, struct experts_job *job,
                               struct error *err)
{
    struct coll_comm *comm = experts->comm;
    comm_lock(comm);
    coll_status status = halted_map(comm, experts->device, err);
    comm_unlock(comm);
    job->at[AT_FAULT] = experts->mapped_fault;
    job->at[AT_HALTED] = (char *)comm->streams.mapped_halted;
    job->at[AT_FAILED] = comm->device_comm ? (char *)&comm->device_comm->table.failed : NULL;
    return status;
}

static coll_status gpu_check(struct coll_experts *experts, int error, struct error *err)
{
    return device_check(experts->device, error, "enqueue on the stream", err)
               ? comm_fail(experts->comm, err)
               : COLL_OK;
}

static coll_status gpu_wait(struct coll_experts *experts, struct error *err)
{
    if (gpu_check(experts, experts->device->driver->stream_synchronize(NULL), err))
        return err->status;
    return shm_halted(&experts->comm->shm) ? comm_verdict(experts->comm, err) : COLL_OK;
}

/* A call that has failed gets no receive, so the caller's stream follows it at once. */
static coll_status gpu_enqueue(struct coll_experts *experts, struct experts_run *run,
                               struct started *started, struct error *err)
{
    const struct gpu_driver *driver = experts->device->driver;
    void *own = run->call.stream, **stream = &run->call.stream;
    uint64_t capture = 0;
    int error = driver->capture_describe(own, &capture, NULL)
                    ?: capture ? captured_call_begin(experts, capture, stream, started)
                               : plain_call_begin(experts, stream, started);
    if (gpu_check(experts, error, err))
        return err->status;
    if (capture)
        comm_note_capture(experts->comm);
    coll_status status = steps_run(experts, run, err);
    error = call_end(experts, *stream, capture);
    if (!error && started)
        error = event_record(driver, &started->event, *stream);
    if (!error && started && status)
        error = driver->stream_wait_event(own, started->event);
    return status ? status : gpu_check(experts, error, err);
}

static coll_status gpu_run(struct coll_experts *experts, struct experts_run *run,
                           struct started *started, struct error *err)
{
    bool blocks = !(run->call.flags & COLL_ON_STREAM);
    run->call.flags = COLL_ON_STREAM;
    DEVICE_GUARD(guard, experts->device);
    if (gpu_check(experts, guard.error, err))
        return err->status;
    if (gpu_prepare(experts, &run->job, err))
        return comm_fail(experts->comm, err);
    quiet_begin_launches(experts->comm);
    coll_status status = gpu_enqueue(experts, run, started, err);
    quiet_end_launches(experts->comm);
    return blocks && (status || !started) ? gpu_wait(experts, err) : status;
}

static coll_status gpu_receive(struct coll_experts *experts, const struct started *started,
                               const coll_call *call, struct error *err)
{
    DEVICE_GUARD(guard, experts->device);
    if (gpu_check(experts,
                  guard.error ?: guard.driver->stream_wait_event(call->stream, started->event),
                  err))
        return err->status;
    return call->flags & COLL_ON_STREAM ? COLL_OK : gpu_wait(experts, err);
}

/* --- Either --- */

static coll_status stream_check(const struct coll_experts *experts, void *stream, struct error *err)
{
    int ordinal;
    if (!experts->device || (uintptr_t)stream <= PER_THREAD_STREAM ||
        (!experts->device->driver->stream_device(stream, &ordinal) &&
         ordinal == experts->device->ordinal))
        return COLL_OK;
    return error_set(err, COLL_ERR_INVALID, "the stream is not on device %d",
                     experts->device->ordinal);
}

static coll_status handle_check(struct coll_experts *experts, const void *handle, uint32_t flags,
                                struct error *err)
{
    if (started_find(experts, handle))
        return error_set(err, COLL_ERR_INVALID,
                         "the handle's last call needs coll_experts_receive() first");
    if (flags & COLL_SEND_ONLY && !started_find(experts, NULL))
        return error_set(err, COLL_ERR_LIMIT, "%d calls with COLL_SEND_ONLY are under way already",
                         MOST_STARTED);
    return COLL_OK;
}

static coll_status experts_ready(struct coll_experts *experts, struct error *err)
{
    if (host_resume(experts, err))
        return err->status;
    if (shm_halted(&experts->comm->shm))
        return comm_verdict(experts->comm, err);
    if (experts->memory && experts->comm_id == experts->comm->id)
        return COLL_OK;
    error_format(err, COLL_ERR_INVALID,
                 "it did not call coll_experts_repair() after coll_comm_repair()");
    return comm_fail(experts->comm, err);
}

static coll_status experts_call(struct coll_experts *experts, const char *name,
                                __typeof__(dispatch_read) *read, const void *args,
                                const coll_call *call)
{
    struct error err;
    if (!experts)
        return last_error_null(name, "experts");
    if (comm_check(experts->comm, name))
        return COLL_ERR_INVALID;
    struct experts_run run = {0};
    struct experts_request request;
    if (call_read(experts, call, &run.call, &err) || stream_check(experts, run.call.stream, &err))
        return experts_refuse(experts->comm, name, &err);
    if (experts_ready(experts, &err))
        return last_error_publish(&err);
    run.job = experts->job;
    if (read(experts, args, &run.job, &request, &err) ||
        handle_check(experts, run.job.at[AT_HANDLE], request.flags, &err))
        return experts_refuse(experts->comm, name, &err);
    if (request.token_count > experts->options.max_tokens) {
        error_format(&err, COLL_ERR_LIMIT, "it passed %zu tokens to %s, but max_tokens is %zu",
                     request.token_count, name, experts->options.max_tokens);
        comm_fail(experts->comm, &err);
        return last_error_publish(&err);
    }
    run.job.token_count = (u32)request.token_count;
    run.job.number = experts->routing += run.job.routes;
    struct started *started = request.flags & COLL_SEND_ONLY ? started_find(experts, NULL) : NULL;
    if (experts->device ? gpu_run(experts, &run, started, &err)
                        : host_run(experts, &run, started, &err))
        return last_error_publish(&err);
    if (started)
        started->handle = run.job.at[AT_HANDLE];
    return COLL_OK;
}

coll_status coll_dispatch(coll_experts *experts, const coll_dispatch_args *args,
                          const coll_call *call)
{
    return experts_call(experts, "dispatch", dispatch_read, args, call);
}

coll_status coll_combine(coll_experts *experts, const coll_combine_args *args,
                         const coll_call *call)
{
    return experts_call(experts, "combine", combine_read, args, call);
}

coll_status coll_experts_receive(coll_experts *experts, const void *handle, const coll_call *call)
{
    struct error err;
    coll_call options;
    if (!experts)
        return last_error_null(__func__, "experts");
    if (comm_check(experts->comm, __func__))
        return COLL_ERR_INVALID;
    if (call_read(experts, call, &options, &err))
        return last_error_set(err.status, "%s: %s", __func__, err.text);
    struct started *started = handle ? started_find(experts, handle) : NULL;
    if (!started)
        return coll_comm_error(experts->comm)
                   ?: last_error_set(COLL_ERR_INVALID, "%s: no call with this handle is under way",
                                     __func__);
    started->handle = NULL;
    if (experts->device ? gpu_receive(experts, started, &options, &err)
                        : experts->paused.job.at[AT_HANDLE] == handle && host_resume(experts, &err))
        return last_error_publish(&err);
    return coll_comm_error(experts->comm);
}
