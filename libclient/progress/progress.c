#include "libclient/progress/progress.h"

#include "libclient/call/lease.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/wait.h"
#include "libclient/p2p/quiet.h"
#include "libclient/p2p/watch.h"
#include "libclient/progress/failure.h"
#include "libclient/progress/fusion.h"
#include "libclient/progress/phases.h"
#include "proto/recorder.h"

/* Before the ticket retires, as gpu/sync_points.c expects. */
static void call_release_stream(struct call *call)
{
    atomic_store_explicit(&call->host.held_sync_point->arrived, 0, memory_order_relaxed);
    atomic_store_explicit(&call->host.held_sync_point->go.value, GO_DONE, memory_order_release);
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
    list_for_each(struct call, call, &op_queue->calls, in_queue) {
        call->host.phase = phase_failed;
        call->host.will_be_woken = false;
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
    struct call *call = list_first(&op_queue->calls, struct call, in_queue);
    enum call_progress progress = call->host.phase(call);
    if (progress == PROGRESS_DONE && !lease_check(call)) {
        call->host.phase = phase_failed;
    } else if (progress == PROGRESS_DONE) {
        if (call_is_packed(call))
            fused_unpack(call);
        lease_close(call);
        if (call->host.held_sync_point)
            call_release_stream(call);
        queue_head_release(op_queue->head, call->host.ticket);
        if (call->host.direct) {
            struct call_record record =
                shm_record_of(&comm->shm, comm->member, op_queue->number, &call->spec.signature,
                              call->host.seq, LANE_DIRECT);
            stats_record(&comm->shm, comm->member, &record, call->host.bytes, call->host.timing);
        }
        call_complete(call, NULL);
    } else if (progress == PROGRESS_NONE && shm_halted(&comm->shm)) {
        if (!(call->host.will_be_woken = comm_has_verdict(comm)) || !op_queue_fail(comm, op_queue))
            return false;
    } else {
        return progress;
    }
    if (list_empty(&op_queue->calls))
        list_remove(&op_queue->in_active);
    return true;
}

bool comm_progress(struct coll_comm *comm)
{
    bool moved = false;
    list_for_each(struct op_queue, op_queue, &comm->op_queues.active, in_active)
        moved |= op_queue_progress(comm, op_queue);
    if (comm->calls.owes_wake) {
        comm->calls.owes_wake = false;
        shm_wake(&comm->shm, EVERY_MEMBER);
    }
    return moved;
}

/* A call's time starts when it first has to wait, which spares quick calls the clock. */
uint64_t comm_watch_deadlines(struct coll_comm *comm)
{
    uint64_t now = clock_now(), next = UINT64_MAX;
    if (comm->p2p && p2p_watch(comm))
        next = now + P2P_WATCH_INTERVAL;
    list_for_each(struct op_queue, op_queue, &comm->op_queues.active, in_active) {
        struct call *call = list_first(&op_queue->calls, struct call, in_queue);
        if (!call_can_time_out(call))
            continue;
        if (!call->host.deadline)
            call->host.deadline = now + call->spec.timeout_ms * MILLISECOND;
        uint64_t began = call->host.deadline - call->spec.timeout_ms * MILLISECOND;
        if (now - began >= comm->client->rpc.heartbeat_interval)
            comm_watch_daemon(comm, began);
        if (now > call->host.deadline)
            comm_report_timeout(comm, op_queue->number, call->spec.timeout_ms);
        next = min_u64(next,
                       now > call->host.deadline ? comm->failure.verdict_by : call->host.deadline);
    }
    return next;
}

static bool comm_will_be_woken(const struct coll_comm *comm)
{
    list_for_each(struct op_queue, op_queue, &comm->op_queues.active, in_active)
        if (!list_first(&op_queue->calls, struct call, in_queue)->host.will_be_woken)
            return false;
    return true;
}

static void comm_note_wait(struct coll_comm *comm, uint64_t since)
{
    list_for_each(struct op_queue, op_queue, &comm->op_queues.active, in_active) {
        struct call *call = list_first(&op_queue->calls, struct call, in_queue);
        if (!call->host.timing.started)
            call->host.timing.started = since;
    }
}

static void comm_sleep(struct coll_comm *comm, struct comm_wait *wait)
{
    uint64_t until = comm_watch_deadlines(comm);
    quiet_rest(comm);
    comm_pause(comm, wait, until, comm_will_be_woken(comm));
    quiet_end_rest(comm);
}

void comm_drive(struct coll_comm *comm, const bool *done)
{
    struct comm_wait wait = {0};
    while (done ? !*done : comm_is_busy(comm)) {
        if (comm_progress(comm))
            wait = (struct comm_wait){0};
        else if (wait.prepared)
            comm_sleep(comm, &wait);
        else
            comm_pause(comm, &wait, 0, true);
        if (wait.backoff.since)
            comm_note_wait(comm, wait.backoff.since);
    }
}
