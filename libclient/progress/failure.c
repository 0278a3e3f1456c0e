#include "libclient/progress/failure.h"

#include "libclient/call/gpu_work.h"
#include "libclient/call/lease.h"
#include "libclient/comm/failure.h"
#include "libclient/direct/direct.h"
#include "libclient/direct/single_copy.h"
#include "libclient/gpu/poison.h"
#include "libclient/memory/memory.h"
#include "libclient/p2p/host.h"

/* Revoked pages are staged from then on, so borrowers get this long to let go by themselves. */
#define REVOKE_AFTER (1 * SECOND)

static bool borrowers_have_let_go(struct call *call)
{
    if (call->proxy.sync_point)
        return comm_daemon_has_let_go(call->comm, USE_HOST);
    return direct_peers_have_let_go(call);
}

/* Returns whether the leased buffers are the caller's again. */
static bool lease_reclaim(struct call *call)
{
    if (call->host.single_copy)
        anchor_close(call->comm);
    if (!(call->host.leased[SIDE_INPUT] || call->host.leased[SIDE_OUTPUT] ||
          call->host.single_copy) ||
        borrowers_have_let_go(call))
        return true;
    if (comm_halted_for(call->comm) < REVOKE_AFTER ||
        (call->host.single_copy && single_copy_is_being_read(call)))
        return false;
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call->host.leased[side] &&
            !memory_revoke(call->comm->client, operand_range(call, side)))
            return false;
    return true;
}

static bool call_lends_gpu_memory(const struct call *call)
{
    for (int side = 0; call->proxy.sync_point && side < SIDE_COUNT; side++)
        if (call->spec.operands[side].device && call->spec.operands[side].region)
            return true;
    return false;
}

static bool call_reclaim(struct call *call)
{
    if (call_lends_gpu_memory(call) && !comm_daemon_has_let_go(call->comm, USE_GPU))
        return false;
    if (!p2p_reclaim(call) || !lease_reclaim(call))
        return false;
    lease_close(call);
    call_drop_events(call);
    if (call->device && call_record_event(call, 0, call->device, call->device->stream))
        call_drop_events(call);
    return true;
}

static bool pieces_have_ended(struct call *call)
{
    list_for_each(struct call, piece, &call->pieces, in_queue)
        if (!call_events_ended(piece))
            return false;
    return call_events_ended(call);
}

/* A stream that waits for the call poisons the output itself, when it gets there. */
static void call_poison(struct call *call)
{
    if (!comm_poisons(call->comm) || call->host.held_sync_point)
        return;
    list_for_each(struct call, piece, &call->pieces, in_queue)
        poison_now(piece);
    if (list_empty(&call->pieces))
        poison_now(call);
}

bool failure_reclaim(struct call *call)
{
    if (call->host.failure == FAILURE_FRESH && call_reclaim(call))
        call->host.failure = FAILURE_DRAINING;
    return call->host.failure != FAILURE_FRESH;
}

bool failure_settle(struct call *call)
{
    if (call->host.failure == FAILURE_DRAINING && call_events_ended(call)) {
        call_poison(call);
        call->host.failure = FAILURE_POISONING;
    }
    return call->host.failure == FAILURE_POISONING && pieces_have_ended(call);
}
