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
        return window_suits(call) ? LANE_GPU_DIRECT : LANE_DAEMON;
    /* Ranks on GPUs choose windows without a look at the posts, so this one must see theirs first.
     */
    bool direct = call->comm->direct && call->track->peers &&
                  (!comm_switches(call->comm, SWITCH_DAEMON_LANE_HOST, &call->order.signature,
                                  call->track->size) ||
                   window_suits(call));
    return direct ? LANE_DIRECT : LANE_DAEMON;
}

/* From its start. Others are timed once they have had to wait. */
static bool call_is_timed(const struct call *call)
{
    return call->bytes > POST_BYTES || call->order.way != WAY_BLOCKING ||
           board_is_traced(&call->comm->board);
}

static enum progress phase_seat(struct call *call)
{
    struct track *track = call->track;
    const struct order *order = &call->order;
    if (!(call->turn = seat_take(track->seat, call->ticket)))
        return PROGRESS_NONE;
    if (call_is_packed(call))
        fused_pack(call);
    enum lane lane = call_lane(call);
    call->bytes = shapes_bytes(order->shapes, order->signature.dtype);
    call->direct = false;
    call->timing =
        (struct timing){.started = lane == LANE_DIRECT && call_is_timed(call) ? clock_now() : 0};
    struct fault fault;
    if (track->peers) {
        struct post *post = track_post(track, track->self, call->turn);
        if (lane == LANE_DIRECT && direct_offer(call, post, &fault)) {
            comm_fail(call->comm, &fault);
            return PROGRESS_NONE;
        }
        post_publish(post, call->turn, &order->signature, order->factor, lane);
        call->comm->owes_wake = true;
    }
    struct record record = {order->signature, call->turn, track->number, lane};
    call->record = desk_record(call->comm->desk, &record, call->bytes);
    return lane == LANE_DIRECT ? direct_begin(call) : relay_begin(call, lane);
}

static bool call_fetch_factor(struct call *call)
{
    struct order *order = &call->order;
    struct device *device = order->factor_device;
    VISIT(visit, device);
    int error = visit.error;
    if (!error)
        error = visit.driver->stream_copy(device->stream, &order->factor, order->device_factor,
                                          dtype_size(order->signature.dtype));
    if (!error)
        error = visit.driver->stream_synchronize(device->stream);
    return call_gpu_ok(call, device, error, "read the factor");
}

static enum progress phase_earlier_work(struct call *call)
{
    if (!call_events_passed(call) || (call->order.device_factor && !call_fetch_factor(call)))
        return PROGRESS_NONE;
    return call_enter(call, phase_seat);
}

static void call_follow_default_streams(struct call *call)
{
    const struct order *order = &call->order;
    struct device *devices[CALL_DEFAULT_STREAMS] = {order->operands[SIDE_INPUT].device,
                                                    order->operands[SIDE_OUTPUT].device,
                                                    order->factor_device};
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
    const struct replays *replays = &call->track->replays;
    if (!replays->graphs || call->held_gate)
        return;
    call->phase = phase_earlier_work;
    call_gpu_ok(call, replays->device, replays_claim(call), "follow a graph's replays");
}

static enum progress phase_stream(struct call *call)
{
    call->rings = false;
    if (!atomic_load_explicit(&call->held_gate->arrived, memory_order_acquire))
        return PROGRESS_NONE;
    return call_enter(call, phase_seat);
}

/* Before the ticket retires, as gates.c expects. */
static void call_release_stream(struct call *call)
{
    atomic_store_explicit(&call->held_gate->arrived, 0, memory_order_relaxed);
    atomic_store_explicit(&call->held_gate->go.value, GO_DONE, memory_order_release);
}

void call_start(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct track *track = call->track;
    call->phase = call->held_gate ? phase_stream : phase_seat;
    call->serial = ++comm->last_serial;
    call->rings = true;
    call_follow_default_streams(call);
    call_follow_replays(call);
    struct fault fault;
    if (board_halted(&comm->board)) {
        comm_verdict(comm, &fault);
        call_complete(call, &fault);
        return;
    }
    call->ticket = track->tickets++;
    list_append(&track->queue, &call->in_queue);
    if (list_empty(&track->in_active))
        list_append(&comm->active_tracks, &track->in_active);
}

void call_resume(struct call *call, const struct claim *claim)
{
    call_start(call);
    call->phase = direct_begin;
    call->turn = claim->turn;
    call->record = claim->record;
    call->bytes = shapes_bytes(call->order.shapes, call->order.signature.dtype);
    call->direct = false;
    call->timing = (struct timing){.started = claim->waited_since};
}

/*
 * A call's output may be an earlier call's input, so none is poisoned while others may still read
 * those. Then each ends by itself: one may wait for a hardware queue that another's stream holds.
 */
static bool track_fail(struct coll_comm *comm, struct track *track)
{
    struct fault fault;
    comm_verdict(comm, &fault);
    bool moved = false, reclaimed = true;
    list_for_each(struct call, call, &track->queue, in_queue) {
        call->phase = phase_failed;
        call->rings = false;
        reclaimed = reclaimed && failure_reclaim(call);
        if (reclaimed && failure_settle(call)) {
            call_complete(call, &fault);
            moved = true;
        }
    }
    return moved;
}

/* A call that has all it needs succeeds even if the communicator has failed since. */
static bool track_progress(struct coll_comm *comm, struct track *track)
{
    struct call *call = list_first(&track->queue, struct call, in_queue);
    enum progress progress = call->phase(call);
    if (progress == PROGRESS_DONE && !loan_check(call)) {
        call->phase = phase_failed;
    } else if (progress == PROGRESS_DONE) {
        if (call_is_packed(call))
            fused_unpack(call);
        loan_close(call);
        if (call->held_gate)
            call_release_stream(call);
        seat_release(track->seat, call->ticket);
        if (call->direct)
            ledger_enter(
                &comm->board, comm->member,
                &(struct record){call->order.signature, call->turn, track->number, LANE_DIRECT},
                call->bytes, call->timing);
        call_complete(call, NULL);
    } else if (progress == PROGRESS_NONE && board_halted(&comm->board)) {
        if (!(call->rings = comm_has_verdict(comm)) || !track_fail(comm, track))
            return false;
    } else {
        return progress;
    }
    if (list_empty(&track->queue))
        list_remove(&track->in_active);
    return true;
}

bool comm_progress(struct coll_comm *comm)
{
    bool moved = false;
    list_for_each(struct track, track, &comm->active_tracks, in_active)
        moved |= track_progress(comm, track);
    if (comm->owes_wake) {
        comm->owes_wake = false;
        board_wake(&comm->board, EVERY_MEMBER);
    }
    return moved;
}

/* A call's time starts when it first has to wait, which spares quick calls the clock. */
uint64_t comm_watch_deadlines(struct coll_comm *comm)
{
    uint64_t now = clock_now(), next = UINT64_MAX;
    list_for_each(struct track, track, &comm->active_tracks, in_active) {
        struct call *call = list_first(&track->queue, struct call, in_queue);
        if (call->phase == phase_earlier_work || call->phase == phase_stream ||
            call->phase == phase_failed)
            continue;
        if (!call->deadline)
            call->deadline = now + call->order.timeout_ms * MILLISECOND;
        uint64_t began = call->deadline - call->order.timeout_ms * MILLISECOND;
        if (now - began >= comm->client->dial.pulse_interval)
            dial_take_pulse(&comm->client->dial);
        if (now > call->deadline)
            comm_report_timeout(comm, track->number, call->order.timeout_ms);
        next = min_u64(next, now > call->deadline ? comm->verdict_by : call->deadline);
    }
    return next;
}

static bool comm_will_be_woken(const struct coll_comm *comm)
{
    list_for_each(struct track, track, &comm->active_tracks, in_active)
        if (!list_first(&track->queue, struct call, in_queue)->rings)
            return false;
    return true;
}

static void comm_note_wait(struct coll_comm *comm, uint64_t since)
{
    list_for_each(struct track, track, &comm->active_tracks, in_active) {
        struct call *call = list_first(&track->queue, struct call, in_queue);
        if (!call->timing.started)
            call->timing.started = since;
    }
}

void comm_drive(struct coll_comm *comm, const bool *done)
{
    struct wait wait = {0};
    while (done ? !*done : comm_is_busy(comm)) {
        if (comm_progress(comm))
            wait = (struct wait){0};
        else if (wait.prepared)
            comm_pause(comm, &wait, comm_watch_deadlines(comm), comm_will_be_woken(comm));
        else
            comm_pause(comm, &wait, 0, true);
        if (wait.patience.since)
            comm_note_wait(comm, wait.patience.since);
    }
}
