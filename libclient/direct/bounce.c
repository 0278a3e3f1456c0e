#include "libclient/direct/bounce.h"

#include "plan/direct.h"

/* A signal costs about so much more when it has to wait for a turn on a core. */
#define SHARED_CORE_FACTOR 4

static bool annex_suits(const struct call *call)
{
    const struct signature *signature = &call->order.signature;
    const struct operand *input = &call->order.operands[SIDE_INPUT];
    if (!call->comm->board.annexes || signature_traits(signature)->counts != COUNTS_UNIFORM ||
        input->span > ANNEX_BYTES || (input->span && input->region && !call->order.overwrites))
        return false;
    if (direct_choose(signature->collective, ACCESS_STAGED, 0) == DIRECT_PULL)
        return true;
    struct call_size size = {signature->collective, call->track->size, 1,
                             input->span / (patience_core_is_shared() ? SHARED_CORE_FACTOR : 1)};
    return !table_switches(&call->comm->table, SWITCH_LARGE_POST, &size);
}

bool annex_offer(struct call *call, const struct post *post)
{
    if (!annex_suits(call))
        return false;
    struct track *track = call->track;
    const struct operand *input = &call->order.operands[SIDE_INPUT];
    char *annex = board_annex(&call->comm->board, post);
    /* Nobody else reads a rank's own block. */
    bool per_rank = signature_traits(&call->order.signature)->per_rank[SIDE_INPUT];
    uint64_t own = per_rank ? input->span / track->size : 0;
    uint64_t before = own * track->self, after = before + own;
    if (before)
        filler_copy(&track->filler, annex, input->base, before);
    if (after < input->span)
        filler_copy(&track->filler, annex + after, input->base + after, input->span - after);
    return true;
}

bool annex_bind(struct call *call)
{
    struct track *track = call->track;
    for (uint32_t peer = 0; peer < track->size; peer++) {
        const struct post *post = track_post(track, peer, call->turn);
        if (!post->annexed)
            return false;
        track->on_host.views[peer].of[BUFFER_SHOWN_INPUT] =
            (struct view){.base = board_annex(&call->comm->board, post),
                          .shape = {.count = call->order.signature.count}};
    }
    return true;
}
