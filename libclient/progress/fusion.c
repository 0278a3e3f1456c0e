#include "libclient/progress/fusion.h"

#include "libclient/comm/failure.h"

#define LARGEST_PIECE (16 * KIB)
#define LARGEST_FUSED (512 * KIB)

static uint64_t piece_bytes(const struct call *call)
{
    return call->spec.operands[SIDE_INPUT].span;
}

/*
 * In the gpu-direct lane, a group's calls run side by side in one kernel instead. All ranks must
 * fuse alike, and another node may use that lane.
 */
static bool comm_fuses(const struct coll_comm *comm)
{
    return comm->nodes == 1 ? !comm->p2p : !comm->has_gpus;
}

static bool call_is_piece(const struct call *call)
{
    const struct signature *signature = &call->spec.signature;
    return signature->collective == COLLECTIVE_ALLREDUCE && signature->op != COLL_PREMUL_SUM &&
           comm_fuses(call->comm) && piece_bytes(call) && piece_bytes(call) <= LARGEST_PIECE;
}

static bool call_extends(const struct call *run, const struct call *call)
{
    const struct call_spec *a = &run->spec, *b = &call->spec;
    return a->signature.dtype == b->signature.dtype && a->signature.op == b->signature.op &&
           a->signature.refused == b->signature.refused && b->after < a->place &&
           (a->mode == MODE_STREAM) == (b->mode == MODE_STREAM) && a->stream == b->stream &&
           piece_bytes(run) + piece_bytes(call) <= LARGEST_FUSED;
}

static void fused_add(struct call *fused, struct call *piece)
{
    struct call_spec *spec = &fused->spec;
    list_remove(&piece->in_queue);
    list_append(&fused->pieces, &piece->in_queue);
    spec->signature.count += piece->spec.signature.count;
    spec->signature.digest =
        (uint32_t)hash_mix(spec->signature.digest, piece->spec.signature.count) | 1;
    spec->timeout_ms = min_u64(spec->timeout_ms, piece->spec.timeout_ms);
    for (int side = 0; side < SIDE_COUNT; side++) {
        spec->shapes[side].count = spec->signature.count;
        spec->operands[side].span += piece_bytes(piece);
        if (piece->spec.operands[side].device)
            spec->operands[side].device = piece->spec.operands[side].device;
    }
}

/* Takes the first piece's place in the list. */
static struct call *fused_new(struct call *first)
{
    struct call *fused = call_new(first->comm);
    if (!fused)
        return NULL;
    if (!fused->reused.packed && !(fused->reused.packed = malloc(LARGEST_FUSED))) {
        call_free(fused);
        return NULL;
    }
    fused->reused.packed_bytes = LARGEST_FUSED;
    fused->op_queue = first->op_queue;
    fused->device = first->device;
    fused->spec = first->spec;
    fused->spec.mode = first->spec.mode == MODE_STREAM ? MODE_STREAM : MODE_REQUEST;
    fused->spec.signature.count = 0;
    for (int side = 0; side < SIDE_COUNT; side++)
        fused->spec.operands[side] = (struct operand){.base = fused->reused.packed};
    list_append(&first->in_queue, &fused->in_queue);
    fused_add(fused, first);
    return fused;
}

void fused_pack(struct call *fused)
{
    char *packed = fused->reused.packed;
    list_for_each(struct call, piece, &fused->pieces, in_queue)
        packed = mempcpy(packed, piece->spec.operands[SIDE_INPUT].base, piece_bytes(piece));
}

void fused_unpack(struct call *fused)
{
    const char *packed = fused->reused.packed;
    list_for_each(struct call, piece, &fused->pieces, in_queue) {
        memcpy(piece->spec.operands[SIDE_OUTPUT].base, packed, piece_bytes(piece));
        packed += piece_bytes(piece);
    }
}

void fuse_calls(struct list *calls)
{
    list_for_each(struct call, call, calls, in_queue)
        call->op_queue->open_run = NULL;
    list_for_each(struct call, call, calls, in_queue) {
        struct call **run = &call->op_queue->open_run;
        if (!call_is_piece(call) || !*run || !call_extends(*run, call)) {
            *run = call_is_piece(call) ? call : NULL;
        } else if (!list_empty(&(*run)->pieces) || (*run = fused_new(*run))) {
            fused_add(*run, call);
        } else {
            comm_fail(call->comm, &(struct error){COLL_ERR_NO_MEMORY, "out of memory"});
        }
    }
}
