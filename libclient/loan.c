#include "libclient/loan.h"

#include "libclient/direct.h"

/* Revoked pages are staged from then on, so borrowers get this long to let go by themselves. */
#define PATIENCE (1 * SECOND)

static struct byte_range operand_range(const struct call *call, enum side side)
{
    return (struct byte_range){call->order.operands[side].base, call->order.operands[side].span};
}

bool loan_open(struct call *call, enum side side)
{
    call->lent[side] = call->order.operands[side].region &&
                       (call->order.way != WAY_STREAM || call->held_gate) &&
                       !memory_is_revoked(call->comm->client, operand_range(call, side));
    return call->lent[side];
}

bool loan_check(struct call *call)
{
    if (!call->lent[SIDE_OUTPUT] ||
        !memory_is_revoked(call->comm->client, operand_range(call, SIDE_OUTPUT)))
        return true;
    comm_fail(call->comm,
              &(struct fault){COLL_ERR_ABORTED, "its output shares a page with a buffer of a call "
                                                "that failed on another communicator"});
    return false;
}

static bool borrowers_have_let_go(struct call *call)
{
    if (call->gate)
        return comm_daemon_has_let_go(call->comm, USE_HOST);
    return !call->track->peers || direct_peers_have_let_go(call);
}

bool loan_reclaim(struct call *call)
{
    if (!(call->lent[SIDE_INPUT] || call->lent[SIDE_OUTPUT]) || borrowers_have_let_go(call))
        return true;
    if (comm_halted_for(call->comm) < PATIENCE)
        return false;
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call->lent[side] && !memory_revoke(call->comm->client, operand_range(call, side)))
            return false;
    return true;
}
