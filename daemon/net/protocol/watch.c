/*
 * Watches the links that have something under way: it sees that packets are acknowledged even if
 * nothing flows the other way, and cuts a link that has fallen silent. An idle link costs nothing.
 * Silence is counted in ticks, so a stall of this daemon's own is not held against its peers.
 */
#include "daemon/net/protocol/state.h"

/* An answer may have to wait behind a whole chunk. So a link must carry this much, in bytes. */
#define SLOWEST_RATE_PER_SECOND MIB

void watch_start(struct path *path)
{
    struct progress_thread *thread = path->thread;
    if (!list_empty(&path->in_watched))
        return;
    if (list_empty(&thread->watched))
        thread->next_watch = thread->now + thread->net->limits.watch_time;
    path->flow.silent_time = 0;
    list_append(&thread->watched, &path->in_watched);
}

static bool path_expects_answer(struct path *path)
{
    if ((int32_t)(path->flow.last_with_frames - path->flow.acknowledged) > 0 ||
        !list_empty(&path->unacked) || !list_empty(&path->bulk))
        return true;
    if (path->flow.may_have_orphans)
        op_for_each(receive, &path->awaited)
            if (op_is_orphan(receive))
                return true;
    return path->flow.may_have_orphans = false;
}

static uint64_t path_patience(const struct path *path)
{
    const struct list *lists[] = {&path->awaited, &path->unacked};
    uint64_t largest = 0;
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        op_for_each(op, lists[i])
            if (op->cts.writable)
                largest = max_u64(largest, op->chunk.bytes);
    return path->thread->net->limits.silence_time + largest * SECOND / SLOWEST_RATE_PER_SECOND;
}

static void path_watch(struct path *path, const struct net_limits *limits)
{
    struct flow *flow = &path->flow;
    if (flow->owes_acknowledgement)
        transmit_acknowledge(path);
    flow->silent_time = flow->has_heard ? 0 : flow->silent_time + limits->watch_time;
    flow->has_heard = false;
    if (!path_expects_answer(path))
        list_remove(&path->in_watched);
    else if (flow->silent_time > limits->silence_time && flow->silent_time > path_patience(path))
        path_cut(path, "it has fallen silent");
}

void watch_tick(struct progress_thread *thread)
{
    list_for_each(struct path, path, &thread->watched, in_watched)
        path_watch(path, &thread->net->limits);
    thread->next_watch =
        list_empty(&thread->watched) ? NEVER : thread->now + thread->net->limits.watch_time;
}
