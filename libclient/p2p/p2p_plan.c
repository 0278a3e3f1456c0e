#include "libclient/p2p/p2p_plan.h"

#include "libclient/p2p/p2p_buffer.h"

bool p2p_suits(const struct call *call)
{
    const struct p2p_buffer *p2p = call->comm->p2p;
    const struct signature *signature = &call->spec.signature;
    if (!p2p || call->op_queue->number != COLLECTIVE_OP_QUEUE || signature->op == COLL_PREMUL_SUM)
        return false;
    if (signature_traits(signature)->counts == COUNTS_PRIVATE)
        return p2p->most_bytes == UINT64_MAX;
    uint64_t blocks = signature_most_blocks(signature, call->op_queue->size);
    return signature->count &&
           blocks * signature->count * dtype_size(signature->dtype) <= p2p->most_bytes;
}

enum direct_algorithm p2p_algorithm(const struct call *call)
{
    const struct signature *signature = &call->spec.signature;
    return direct_choose(signature->collective, ACCESS_P2P,
                         signature->count * dtype_size(signature->dtype) * (call->comm->size - 1));
}

uint64_t p2p_chunk_bytes(const struct call *call)
{
    return plan_chunk_bytes(&call->spec.signature, call->comm->size, P2P_BUFFER_SLOT_BYTES);
}

bool p2p_plan(struct call *call, struct runner *runner)
{
    const struct coll_comm *comm = call->comm;
    const struct signature *signature = &call->spec.signature;
    struct execution *run = &runner->executor.execution;
    run->count = shapes_longest(call->spec.shapes);
    run->chunk_bytes = p2p_chunk_bytes(call);
    for (int side = 0; side < SIDE_COUNT; side++) {
        runner->views[comm->member].of[side] = call_own_view(call, side);
        for (uint32_t member = 0; member < comm->size; member++)
            runner->views[member].of[BUFFER_SHOWN_INPUT + side] =
                (struct view){.base = p2p_buffer_side(comm->p2p, member, side),
                              .ring_bytes = RING_SLOTS * run->chunk_bytes};
    }
    return runner_plan(runner, &(struct direct_shape){comm->size, comm->member, signature->root,
                                                      signature->collective,
                                                      (uint8_t)p2p_algorithm(call), ACCESS_P2P, 0});
}
