#include "libclient/progress/progress.h"

#include "libclient/call/lease.h"
#include "libclient/direct/direct.h"
#include "libclient/p2p/p2p_buffer.h"
#include "libclient/progress/failure.h"
#include "libclient/progress/fusion.h"
#include "libclient/proxy/proxy.h"

static enum lane call_lane(const struct call *call)
{
    if (call_touches_gpu(call))
        return p2p_suits(call) ? LANE_GPU_DIRECT : LANE_DAEMON;
    /* Ranks on GPUs choose p2p buffers without a look at the envelopes, so this one must see theirs
     * first.
     */
    bool direct = call->comm->direct && call->op_queue->peers &&
                  (!comm_reaches_switch_point(call->comm, SWITCH_DAEMON_LANE_HOST,
                                              &call->spec.signature, call->op_queue->size) ||
                   p2p_suits(call));
    return direct ? LANE_DIRECT : LANE_DAEMON;
}

/* From its start. Others are timed once they have had to wait. */
static bool call_is_timed(const struct call *call)
{
    return call->bytes > EAGER_BYTES || call->spec.mode != MODE_BLOCKING ||
           shm_is_traced(&call->comm->shm);
}

static enum call_progress phase_queue_head(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    const struct call_spec *spec = &call->spec;
    if (!(call->seq = queue_head_acquire(op_queue->head, call->ticket)))
        return PROGRESS_NONE;
    if (call_is_packed(call))
        fused_pack(call);
    enum lane lane = call_lane(call);
    call->bytes = shapes_bytes(spec->shapes, spec->signature.dtype);
    call->direct = false;
    call->timing =
        (struct timing){.started = lane == LANE_DIRECT && call_is_timed(call) ? clock_now() : 0};
    struct error err;
    if (op_queue->peers) {
        struct envelope *envelope = op_queue_envelope(op_queue, op_queue->self, call->seq);
        if (lane == LANE_DIRECT && direct_offer(call, envelope, &err)) {
            comm_fail(call->comm, &err);
            return PROGRESS_NONE;
        }
        envelope_publish(envelope, call->seq, &spec->signature, spec->factor, lane);
        call->comm->owes_wake = true;
    }
    struct call_record record = {spec->signature, call->seq, op_queue->number, lane};
    call->record = rank_block_record(call->comm->rank_block, &record, call->bytes);
    return lane == LANE_DIRECT ? direct_begin(call) : proxy_begin(call, lane);
}

static bool call_fetch_factor(struct call *call)
{
    struct call_spec *spec = &call->spec;
    struct client_device *device = spec->factor_device;
    DEVICE_GUARD(guard, device);
    int error = guard.error;
    if (!error)
        error = guard.driver->stream_copy(device->stream, &spec->factor, spec->device_factor,
                                          dtype_size(spec->signature.dtype));
    if (!error)
        error = guard.driver->stream_synchronize(device->stream);
    return call_gpu_ok(call, device, error, "read the factor");
}

static enum call_progress phase_earlier_work(struct call *call)
{
    if (!call_events_passed(call) || (call->spec.device_factor && !call_fetch_factor(call)))
        return PROGRESS_NONE;
    return call_enter(call, phase_queue_head);
}

static void call_follow_default_streams(struct call *call)
{
    const struct call_spec *spec = &call->spec;
    struct client_device *devices[CALL_DEFAULT_STREAMS] = {
        spec->operands[SIDE_INPUT].device, spec->operands[SIDE_OUTPUT].device, spec->factor_device};
    for (int i = 0; i < CALL_DEFAULT_STREAMS; i++) {
        if (!devices[i] || (i && devices[i] == devices[i - 1]))
            continue;
        call->phase = phase_earlier_work;
        call_gpu_ok(call, devices[i], call_record_event(call, i, devices[i], NULL),
                    "follow the default stream");
    }
}

static void call_follow_replays(struct call *call)
{
    const struct replay_order *replay_order = &call->op_queue->replay_order;
    if (!replay_order->graphs || call->held_sync_point)
        return;
    call->phase = phase_earlier_work;
    call_gpu_ok(call, replay_order->device, replay_order_fence(call), "follow a graph's replays");
}

static enum call_progress phase_stream_arrival(struct call *call)
{
    call->will_be_woken = false;
    if (!atomic_load_explicit(&call->held_sync_point->arrived, memory_order_acquire))
        return PROGRESS_NONE;
    return call_enter(call, phase_queue_head);
}

/* Before the ticket retires, as gates.c expects. */
static void call_release_stream(struct call *call)
{
    atomic_store_explicit(&call->held_sync_point->arrived, 0, memory_order_relaxed);
    atomic_store_explicit(&call->held_sync_point->go.value, GO_DONE, memory_order_release);
}

void call_start(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct op_queue *op_queue = call->op_queue;
    call->phase = call->held_sync_point ? phase_stream_arrival : phase_queue_head;
    call->serial = ++comm->last_serial;
    call->will_be_woken = true;
    call_follow_default_streams(call);
    call_follow_replays(call);
    struct error err;
    if (shm_halted(&comm->shm)) {
        comm_verdict(comm, &err);
        call_complete(call, &err);
        return;
    }
    call->ticket = op_queue->tickets++;
    list_append(&op_queue->queue, &call->in_queue);
    if (list_empty(&op_queue->in_active))
        list_append(&comm->active_op_queues, &op_queue->in_active);
}

void call_resume(struct call *call, const struct started_call *started)
{
    call_start(call);
    call->phase = direct_begin;
    call->seq = started->seq;
    call->record = started->record;
    call->bytes = shapes_bytes(call->spec.shapes, call->spec.signature.dtype);
    call->direct = false;
    call->timing = (struct timing){.started = started->waited_since};
}

/*
 * A call's output may be an earlier call's input, so none is poisoned while others may still read
 * those. Then each ends by itself: one may wait for a hardware queue that another's stream holds.
 */
static bool op_queue_fail(struct coll_comm *comm, struct op_queue *op_queue)
{
    struct error err;
    comm_verdict(comm, &err);
    bool moved = false, reclaimed = true;
    list_for_each(struct call, call, &op_queue->queue, in_queue) {
        call->phase = phase_failed;
        call->will_be_woken = false;
        reclaimed = reclaimed && failure_reclaim(call);
        if (reclaimed && failure_settle(call)) {
            call_complete(call, &err);
            moved = true;
        }
    }
    return moved;
}

/* A call that has all it needs succeeds even if the communicator has failed since. */
static bool op_queue_progress(struct coll_comm *comm, struct op_queue *op_queue)
{
    struct call *call = list_first(&op_queue->queue, struct call, in_queue);
    enum call_progress progress = call->phase(call);
    if (progress == PROGRESS_DONE && !lease_check(call)) {
        call->phase = phase_failed;
    } else if (progress == PROGRESS_DONE) {
        if (call_is_packed(call))
            fused_unpack(call);
        lease_close(call);
        if (call->held_sync_point)
            call_release_stream(call);
        queue_head_release(op_queue->head, call->ticket);
        if (call->direct)
            stats_record(&comm->shm, comm->member,
                         &(struct call_record){call->spec.signature, call->seq, op_queue->number,
                                               LANE_DIRECT},
                         call->bytes, call->timing);
        call_complete(call, NULL);
    } else if (progress == PROGRESS_NONE && shm_halted(&comm->shm)) {
        if (!(call->will_be_woken = comm_has_verdict(comm)) || !op_queue_fail(comm, op_queue))
            return false;
    } else {
        return progress;
    }
    if (list_empty(&op_queue->queue))
        list_remove(&op_queue->in_active);
    return true;
}

bool comm_progress(struct coll_comm *comm)
{
    bool moved = false;
    list_for_each(struct op_queue, op_queue, &comm->active_op_queues, in_active)
        moved |= op_queue_progress(comm, op_queue);
    if (comm->owes_wake) {
        comm->owes_wake = false;
        shm_wake(&comm->shm, EVERY_MEMBER);
    }
    return moved;
}

/* A call's time starts when it first has to wait, which spares quick calls the clock. */
uint64_t comm_watch_deadlines(struct coll_comm *comm)
{
    uint64_t now = clock_now(), next = UINT64_MAX;
    list_for_each(struct op_queue, op_queue, &comm->active_op_queues, in_active) {
        struct call *call = list_first(&op_queue->queue, struct call, in_queue);
        if (call->phase == phase_earlier_work || call->phase == phase_stream_arrival ||
            call->phase == phase_failed)
            continue;
        if (!call->deadline)
            call->deadline = now + call->spec.timeout_ms * MILLISECOND;
        uint64_t began = call->deadline - call->spec.timeout_ms * MILLISECOND;
        if (now - began >= comm->client->rpc.heartbeat_interval)
            rpc_heartbeat(&comm->client->rpc);
        if (now > call->deadline)
            comm_report_timeout(comm, op_queue->number, call->spec.timeout_ms);
        next = min_u64(next, now > call->deadline ? comm->verdict_by : call->deadline);
    }
    return next;
}

static bool comm_will_be_woken(const struct coll_comm *comm)
{
    list_for_each(struct op_queue, op_queue, &comm->active_op_queues, in_active)
        if (!list_first(&op_queue->queue, struct call, in_queue)->will_be_woken)
            return false;
    return true;
}

static void comm_note_wait(struct coll_comm *comm, uint64_t since)
{
    list_for_each(struct op_queue, op_queue, &comm->active_op_queues, in_active) {
        struct call *call = list_first(&op_queue->queue, struct call, in_queue);
        if (!call->timing.started)
            call->timing.started = since;
    }
}

void comm_drive(struct coll_comm *comm, const bool *done)
{
    struct comm_wait wait = {0};
    while (done ? !*done : comm_is_busy(comm)) {
        if (comm_progress(comm))
            wait = (struct comm_wait){0};
        else if (wait.prepared)
            comm_pause(comm, &wait, comm_watch_deadlines(comm), comm_will_be_woken(comm));
        else
            comm_pause(comm, &wait, 0, true);
        if (wait.backoff.since)
            comm_note_wait(comm, wait.backoff.since);
    }
}
