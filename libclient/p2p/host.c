#include "libclient/p2p/host.h"

#include "libclient/call/gpu_work.h"
#include "libclient/comm/failure.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/launch.h"
#include "libclient/p2p/network.h"
#include "libclient/p2p/staging.h"
#include "libclient/p2p/watch.h"

/*
 * A peer's envelope may belong to a later call, since its sends need not wait. And a peer that has
 * finished this call may have started a kernel since, so the log is read first.
 */
static enum lane peer_lane(const struct call *call, uint32_t peer, bool *on_stream)
{
    const struct coll_comm *comm = call->comm;
    const struct op_queue *op_queue = call->op_queue;
    uint32_t member = op_queue->peers[peer].member, number = op_queue->number;
    if (number != COLLECTIVE_OP_QUEUE && peer != op_queue->self)
        number = op_queue_opposite(number, comm->rank);
    bool left = atomic_load(&comm->shm.rank_blocks[member].left);
    uint64_t own = shm_read(&p2p_progress(call)->finished);
    uint64_t started = shm_read(&log_progress(shm_kernel_log(&comm->shm, member), number)->started);
    const struct envelope *envelope = op_queue_envelope(op_queue, peer, call->host.seq);
    if (atomic_load(&envelope->seq) == call->host.seq &&
        (envelope->lane == LANE_DAEMON || envelope->kernel_calls == (uint32_t)own))
        return signature_equal(&envelope->signature, &call->spec.signature) ? envelope->lane
                                                                            : LANE_DAEMON;
    *on_stream |= started > own;
    return started > own ? LANE_GPU_DIRECT : left ? LANE_DAEMON : LANE_COUNT;
}

/* The daemon explains what is wrong with a call, and copies between two ranks without a kernel. */
enum lane p2p_choose_lane(const struct call *call)
{
    bool seen[LANE_COUNT + 1] = {false}, on_stream = false;
    for (uint32_t peer = 0; peer < call->op_queue->locals; peer++)
        seen[min_u64(peer_lane(call, peer, &on_stream), LANE_COUNT)] = true;
    if (seen[LANE_DAEMON] || seen[LANE_COUNT])
        return seen[LANE_DAEMON] ? LANE_DAEMON : LANE_COUNT;
    if (!seen[LANE_GPU_DIRECT])
        return LANE_DIRECT;
    return on_stream || call->op_queue->number == COLLECTIVE_OP_QUEUE ? LANE_GPU_DIRECT
                                                                      : LANE_DAEMON;
}

static bool stream_has_drained(struct call *call)
{
    DEVICE_GUARD(guard, call->comm->device);
    int error =
        guard.error ? guard.error : guard.driver->stream_query(call->op_queue->kernels.stream);
    call->host.will_be_woken = false;
    return error != GPU_NOT_READY && call_gpu_ok(call, call->comm->device, error, "run a kernel");
}

static enum call_progress phase_copy_out(struct call *call)
{
    return stream_has_drained(call) ? PROGRESS_DONE : PROGRESS_NONE;
}

static enum call_progress phase_kernel(struct call *call)
{
    if (!stream_has_drained(call) || shm_read(&p2p_progress(call)->finished) < call->kernel.count)
        return PROGRESS_NONE;
    if (!call->kernel.is_staged)
        return PROGRESS_DONE;
    DEVICE_GUARD(guard, call->comm->device);
    int error = guard.error ? guard.error : staging_copy_out(call, call->op_queue->kernels.stream);
    return call_enter(call, call_gpu_ok(call, call->comm->device, error, "copy from the GPU")
                                ? phase_copy_out
                                : phase_failed);
}

/* Peers on streams count the call among their kernels', so this rank must too. */
static void call_withdraw(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    atomic_store(&op_queue_envelope(op_queue, op_queue->local_self, call->host.seq)->seq, 0);
    atomic_store(&op_queue->head->seq, call->host.seq - 1);
    rank_block_withdraw(call->comm->rank_block, call->host.record, call->host.bytes);
    call->host.leased[SIDE_INPUT] = call->host.leased[SIDE_OUTPUT] = false;
}

enum call_progress p2p_begin(struct call *call)
{
    void **stream = &call->op_queue->kernels.stream;
    struct error err;
    if (op_queue_crosses_nodes(call->op_queue) && network_prepare_kernel(call, &err)) {
        comm_fail(call->comm, &err);
        return call_enter(call, phase_failed);
    }
    call->kernel.count = shm_read(&p2p_progress(call)->finished) + 1;
    call_withdraw(call);
    staging_decide(call);
    exports_offer(call);
    p2p_watch_call(call);
    DEVICE_GUARD(guard, call->comm->device);
    int error = guard.error || *stream ? guard.error : guard.driver->stream_create(stream);
    call->kernel.launched = !error;
    call->kernel.serial = 0;
    if (!error)
        error = staging_reserve(&call, 1);
    if (!error)
        error = staging_copy_in(call, *stream);
    if (!error)
        error = launch_calls(&call, 1, LAUNCH_WHOLE, *stream);
    return call_enter(call, call_gpu_ok(call, call->comm->device, error, "launch a kernel")
                                ? phase_kernel
                                : phase_failed);
}

bool p2p_reclaim(struct call *call)
{
    if (!call->kernel.launched)
        return true;
    __atomic_store_n(&shm_kernel_log(&call->comm->shm, call->comm->member)->host_calls_released, 1,
                     __ATOMIC_SEQ_CST);
    DEVICE_GUARD(guard, call->comm->device);
    return guard.error ||
           guard.driver->stream_query(call->op_queue->kernels.stream) != GPU_NOT_READY;
}
