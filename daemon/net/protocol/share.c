/*
 * Shares a path between users, and one user's part between weights. A link sends in order, so what
 * counts is how much it is given. While only one user and weight send, ops go straight to the
 * path's lists. Once another comes, they wait here, in a *share* for each. Frames then leave in
 * turns, and each user has only a window of bulk data under way, which its shares fill by their
 * weights.
 */
#include "daemon/net/protocol/state.h"

#define RIVALRY_LINGERS (100 * MILLISECOND)
#define FRAME_BYTES_PER_TURN (64 * KIB)
#define LEAST_FRAME_COST KIB
#define LEAST_CHUNK_COST (16 * KIB)
#define SMALLEST_WINDOW (512 * KIB)
#define WINDOW_MICROSECONDS 100 /* at the path's speed */

struct share {
    struct list in_path, frames, bulk;
    struct net_sharer sharer;
    uint64_t served; /* bytes divided by the weight, ahead of the user's other shares */
};

#define share_for_each(item, path) list_for_each(struct share, item, &(path)->shares, in_path)

static struct net_sharer op_sharer(const struct op *op)
{
    return op->member->net_comm->options.sharer;
}

static bool sharers_equal(struct net_sharer a, struct net_sharer b)
{
    return a.user == b.user && a.weight == b.weight;
}

/* Without memory for a share, the op stays where it is. */
static void share_take(struct path *path, struct op *op, bool is_bulk)
{
    struct share *found = NULL;
    share_for_each(share, path) found = sharers_equal(share->sharer, op_sharer(op)) ? share : found;
    if (!found) {
        if (!(found = calloc(1, sizeof(*found))))
            return;
        found->sharer = op_sharer(op);
        list_init(&found->frames);
        list_init(&found->bulk);
        list_append(&path->shares, &found->in_path);
    }
    list_remove(&op->message.node);
    list_append(is_bulk ? &found->bulk : &found->frames, &op->message.node);
}

static bool path_has_rivals(const struct path *path)
{
    return path->thread->now < path->rivals_until;
}

void shares_gather(struct path *path)
{
    if (!path_has_rivals(path))
        return;
    op_for_each(op, &path->frames)
        if (op->member)
            share_take(path, op, false);
    op_for_each(send, &path->bulk)
        if (!send->moved)
            share_take(path, send, true);
}

void shares_release(struct path *path)
{
    share_for_each(share, path)
    {
        list_splice(&path->frames, &share->frames);
        list_splice(&path->bulk, &share->bulk);
        list_remove(&share->in_path);
        free(share);
    }
}

void shares_note(struct path *path, struct op *op, bool is_bulk)
{
    if (!sharers_equal(op_sharer(op), path->last_sharer)) {
        if (path->last_sharer.weight)
            path->rivals_until = path->thread->now + RIVALRY_LINGERS;
        path->last_sharer = op_sharer(op);
    }
    if (list_empty(&path->shares))
        shares_gather(path);
    else
        share_take(path, op, is_bulk);
}

static uint64_t send_cost(const struct op *send)
{
    return max_u64(send->chunk.bytes, LEAST_CHUNK_COST);
}

static bool user_has_room(const struct path *path, uint32_t user)
{
    const struct list *lists[] = {&path->unacked, &path->bulk};
    uint64_t room = max_u64(SMALLEST_WINDOW, (uint64_t)path->megabits * WINDOW_MICROSECONDS / 8);
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
        op_for_each(send, lists[i]) {
            if (op_sharer(send).user != user)
                continue;
            if (send_cost(send) >= room)
                return false;
            room -= send_cost(send);
        }
    }
    return true;
}

/* Whether none of the user's other shares has a better claim to the window. */
static bool share_is_next(const struct path *path, const struct share *share)
{
    share_for_each(other, path) if (other->sharer.user == share->sharer.user &&
                                    !list_empty(&other->bulk) &&
                                    other->served < share->served) return false;
    return true;
}

/* A share that had nothing to send saves nothing up. */
static void share_admit_send(struct path *path, struct share *share)
{
    struct op *send = list_first(&share->bulk, struct op, message.node);
    uint64_t least = share->served;
    share_for_each(other, path) if (other->sharer.user == share->sharer.user) other->served -=
        min_u64(other->served, least);
    share->served = send_cost(send) / max_u64(share->sharer.weight, 1);
    list_remove(&send->message.node);
    list_append(&path->bulk, &send->message.node);
}

static void share_admit_frames(struct path *path, struct share *share)
{
    uint64_t cost = 0;
    op_for_each(op, &share->frames) {
        if (cost >= FRAME_BYTES_PER_TURN)
            break;
        cost += LEAST_FRAME_COST + (op->kind == OP_SEND ? op->chunk.bytes : 0);
        list_remove(&op->message.node);
        list_append(&path->frames, &op->message.node);
    }
}

bool shares_admit(struct path *path)
{
    bool has_room = list_empty(&path->frames), any = false;
    unsigned waiting = 0;
    share_for_each(share, path)
    {
        any |= has_room && !list_empty(&share->frames);
        if (has_room)
            share_admit_frames(path, share);
        if (!list_empty(&share->bulk) && share_is_next(path, share) &&
            user_has_room(path, share->sharer.user)) {
            share_admit_send(path, share);
            any = true;
        }
        waiting += !list_empty(&share->frames) || !list_empty(&share->bulk);
    }
    if (list_empty(&path->shares) || waiting > 1 || path_has_rivals(path))
        return any;
    shares_release(path);
    return true;
}
