#include "libclient/progress/phases.h"

#include "libclient/call/gpu_work.h"
#include "libclient/comm/failure.h"
#include "libclient/direct/direct.h"
#include "libclient/direct/eager.h"
#include "libclient/direct/shown.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/p2p/host.h"
#include "libclient/p2p/quiet.h"
#include "libclient/progress/fusion.h"
#include "libclient/proxy/proxy.h"
#include "proto/recorder.h"

static enum lane call_lane(const struct call *call)
{
    if (call_touches_gpu(call))
        return p2p_suits(call) ? LANE_GPU_DIRECT : LANE_DAEMON;
    /* Its peers may be in kernels, which the daemon cannot stand in for. */
    bool direct = call->comm->direct &&
                  (!comm_reaches_switch_point(call->comm, SWITCH_DAEMON_LANE_HOST,
                                              &call->spec.signature, call->op_queue->size) ||
                   p2p_suits(call));
    return direct ? LANE_DIRECT : LANE_DAEMON;
}

/* Whether it is timed from its start. Other calls are timed once they have had to wait. */
static bool call_is_timed(const struct call *call)
{
    return call->host.bytes > EAGER_BYTES || call->spec.mode != MODE_BLOCKING ||
           shm_is_traced(&call->comm->shm);
}

/* Such a send does not wake the daemon, so its receiver goes there only once it has seen it. */
static bool call_may_meet_buffered_send(const struct call *call)
{
    return call_strand(call) == STRAND_RECEIVES && call->comm->direct && !call->comm->p2p;
}

static enum call_progress phase_choose_lane(struct call *call)
{
    call->host.will_be_woken = false; /* A kernel wakes nobody. */
    switch (p2p_choose_lane(call)) {
    case LANE_DIRECT:
        return direct_begin(call);
    case LANE_DAEMON:
        return proxy_begin(call);
    case LANE_GPU_DIRECT:
        return quiet_is_held() ? PROGRESS_NONE : p2p_begin(call);
    default:
        return PROGRESS_NONE;
    }
}

static enum call_progress phase_queue_head(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    const struct call_spec *spec = &call->spec;
    if (!(call->host.seq = queue_head_acquire(op_queue->head, call->host.ticket)))
        return PROGRESS_NONE;
    if (call_is_packed(call))
        fused_pack(call);
    enum lane lane = call_lane(call);
    call->host.bytes = shapes_bytes(spec->shapes, spec->signature.dtype);
    call->host.direct = false;
    call->host.timing =
        (struct timing){.started = lane == LANE_DIRECT && call_is_timed(call) ? clock_now() : 0};
    struct error err;
    if (op_queue->peers) {
        struct envelope *envelope =
            op_queue_envelope(op_queue, op_queue->local_self, call->host.seq);
        if (lane == LANE_DIRECT && shown_offer(call, envelope, &err)) {
            comm_fail(call->comm, &err);
            return PROGRESS_NONE;
        }
        if (call->comm->p2p)
            envelope->kernel_calls = (uint32_t)shm_kernels_finished(
                &call->comm->shm, call->comm->member, op_queue->number);
        envelope_publish(envelope, call->host.seq, &spec->signature, spec->factor, lane,
                         lane == LANE_DIRECT && call_is_buffered(call));
        call->comm->calls.owes_wake = true;
    }
    struct call_record record =
        shm_record_of(&call->comm->shm, call->comm->member, op_queue->number, &spec->signature,
                      call->host.seq, lane);
    call->host.record = rank_block_record(call->comm->rank_block, &record, call->host.bytes);
    call->host.all_lanes_seq = record.seq;
    if (!op_queue->peers) /* It needs no kernel, which might have to wait for long. */
        return lane == LANE_DIRECT ? direct_begin(call) : proxy_begin(call);
    if (p2p_suits(call))
        return call_enter(call, phase_choose_lane);
    return lane == LANE_DIRECT || call_may_meet_buffered_send(call) ? direct_begin(call)
                                                                    : proxy_begin(call);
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
    call->host.will_be_woken = false;
    if (call->host.after_serial &&
        !op_queue_kernels_passed(call->comm, call->op_queue, call->host.after_serial))
        return PROGRESS_NONE;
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
        call->host.phase = phase_earlier_work;
        call_gpu_ok(call, devices[i], call_record_event(call, i, devices[i], NULL),
                    "follow the default stream");
    }
}

static void call_follow_replays(struct call *call)
{
    const struct replay_order *replay_order = &call->op_queue->replay_order;
    if (!replay_order->graphs || call->host.held_sync_point)
        return;
    call->host.phase = phase_earlier_work;
    int error = replay_order_fence(call);
    call_gpu_ok(call, replay_order->device,
                error ? error : replay_order_note_host(call->comm, call->op_queue),
                "follow a graph's replays");
}

static enum call_progress phase_stream_arrival(struct call *call)
{
    call->host.will_be_woken = false;
    if (!atomic_load_explicit(&call->host.held_sync_point->arrived, memory_order_acquire))
        return PROGRESS_NONE;
    return call_enter(call, phase_queue_head);
}

static void call_resume(struct call *call)
{
    const struct started_call *early = &call->host.early;
    call->host.phase = direct_begin;
    call->host.seq = early->seq;
    call->host.record = early->record;
    call->host.bytes = shapes_bytes(call->spec.shapes, call->spec.signature.dtype);
    call->host.direct = false;
    call->host.timing = (struct timing){.started = early->waited_since};
}

static bool call_outlasts_failure(const struct call *call)
{
    return call_strand(call) == STRAND_RECEIVES && call->spec.mode != MODE_STREAM &&
           !call_touches_gpu(call) &&
           eager_outlasts_failure(call->comm, op_queue_peer(call->op_queue->number));
}

void call_start(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct op_queue *op_queue = call->op_queue;
    call->host.phase = call->host.held_sync_point ? phase_stream_arrival : phase_queue_head;
    call->serial = ++comm->calls.last_serial;
    call->host.will_be_woken = true;
    call_follow_default_streams(call);
    call_follow_replays(call);
    call->host.after_serial = call->host.held_sync_point ? 0 : op_queue->kernels.serial;
    if (call->host.after_serial)
        call->host.phase = phase_earlier_work;
    struct error err;
    if (call->host.early.seq) {
        call_resume(call);
    } else if (shm_halted(&comm->shm) && !call_outlasts_failure(call)) {
        comm_verdict(comm, &err);
        call_complete(call, &err);
        return;
    }
    call->host.ticket = op_queue->tickets++;
    list_append(&op_queue->calls, &call->in_queue);
    if (list_empty(&op_queue->in_active))
        list_append(&comm->op_queues.active, &op_queue->in_active);
}

bool call_can_time_out(const struct call *call)
{
    return call->host.phase != phase_earlier_work && call->host.phase != phase_stream_arrival &&
           call->host.phase != phase_failed;
}
