#include "libclient/progress/fusion.h"

#define LARGEST_PIECE (16 * KIB)
#define LARGEST_FUSED (512 * KIB)

static uint64_t piece_bytes(const struct call *call)
{
    return call->order.operands[SIDE_INPUT].span;
}

static bool call_is_piece(const struct call *call)
{
    const struct signature *signature = &call->order.signature;
    return signature->collective == COLLECTIVE_ALLREDUCE && signature->op != COLL_PREMUL_SUM &&
           piece_bytes(call) && piece_bytes(call) <= LARGEST_PIECE;
}

static bool call_extends(const struct call *run, const struct call *call)
{
    const struct order *a = &run->order, *b = &call->order;
    return a->signature.dtype == b->signature.dtype && a->signature.op == b->signature.op &&
           a->signature.refused == b->signature.refused && b->after < a->place &&
           (a->way == WAY_STREAM) == (b->way == WAY_STREAM) && a->stream == b->stream &&
           piece_bytes(run) + piece_bytes(call) <= LARGEST_FUSED;
}

static void fused_add(struct call *fused, struct call *piece)
{
    struct order *order = &fused->order;
    list_remove(&piece->in_queue);
    list_append(&fused->pieces, &piece->in_queue);
    order->signature.count += piece->order.signature.count;
    order->signature.digest =
        (uint32_t)hash_mix(order->signature.digest, piece->order.signature.count) | 1;
    order->timeout_ms = min_u64(order->timeout_ms, piece->order.timeout_ms);
    for (int side = 0; side < SIDE_COUNT; side++) {
        order->shapes[side].count = order->signature.count;
        order->operands[side].span += piece_bytes(piece);
        if (piece->order.operands[side].device)
            order->operands[side].device = piece->order.operands[side].device;
    }
}

/* Takes the first piece's place in the list. */
static struct call *fused_new(struct call *first)
{
    struct call *fused = call_new(first->comm);
    if (!fused)
        return NULL;
    if (!fused->packed && !(fused->packed = malloc(LARGEST_FUSED))) {
        call_free(fused);
        return NULL;
    }
    fused->packed_bytes = LARGEST_FUSED;
    fused->track = first->track;
    fused->device = first->device;
    fused->order = first->order;
    fused->order.way = first->order.way == WAY_STREAM ? WAY_STREAM : WAY_REQUEST;
    fused->order.signature.count = 0;
    for (int side = 0; side < SIDE_COUNT; side++)
        fused->order.operands[side] = (struct operand){.base = fused->packed};
    list_append(&first->in_queue, &fused->in_queue);
    fused_add(fused, first);
    return fused;
}

void fused_pack(struct call *fused)
{
    char *packed = fused->packed;
    list_for_each(struct call, piece, &fused->pieces, in_queue)
        packed = mempcpy(packed, piece->order.operands[SIDE_INPUT].base, piece_bytes(piece));
}

void fused_unpack(struct call *fused)
{
    const char *packed = fused->packed;
    list_for_each(struct call, piece, &fused->pieces, in_queue) {
        memcpy(piece->order.operands[SIDE_OUTPUT].base, packed, piece_bytes(piece));
        packed += piece_bytes(piece);
    }
}

void fuse_calls(struct list *calls)
{
    list_for_each(struct call, call, calls, in_queue)
        call->track->open_run = NULL;
    list_for_each(struct call, call, calls, in_queue) {
        struct call **run = &call->track->open_run;
        if (!call_is_piece(call) || !*run || !call_extends(*run, call)) {
            *run = call_is_piece(call) ? call : NULL;
        } else if (!list_empty(&(*run)->pieces) || (*run = fused_new(*run))) {
            fused_add(*run, call);
        } else {
            comm_fail(call->comm, &(struct fault){COLL_ERR_NO_MEMORY, "out of memory"});
        }
    }
}
