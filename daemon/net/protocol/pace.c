/*
 * Keeps a slow path from setting a job's pace. A collective waits for its last chunk, so even a
 * few on such a path hold up all. The sender therefore times its chunks, and a path that is much
 * slower than the others to its peer *rests* at both ends: no new chunk takes it. Then it is tried
 * again, and rests twice as long if it is no better.
 */
#include "daemon/net/protocol/state.h"

#define SMALLEST_TIMED (32 * KIB) /* a smaller chunk shows latency, not speed */
#define SLOWER_BY 3
#define SLOW_SAMPLES 2 /* in a row, since one may have met a busy core */
#define FRESH_TIME (1 * SECOND)
#define SHORTEST_REST (250 * MILLISECOND)
#define LONGEST_REST (8 * SECOND)

static void path_set_resting(struct path *path, bool is_resting)
{
    struct net *net = path->thread->net;
    pthread_mutex_lock(&net->lock);
    path->is_resting = is_resting;
    path->peer->usable = route_usable(path->peer);
    if (is_resting && path->pace.rest == 2 * SHORTEST_REST)
        path_note(path, "is much slower than the others, and is spared", "");
    pthread_mutex_unlock(&net->lock);
}

void pace_rest(struct path *path, uint64_t time)
{
    path->pace.rest_end = clock_now() + min_u64(time, LONGEST_REST);
    path_set_resting(path, true);
    watch_start(path);
}

bool pace_keeps_resting(struct path *path)
{
    if (path->is_resting && path->pace.rest_end <= path->thread->now)
        path_set_resting(path, false);
    return path->is_resting;
}

static uint64_t sample_speed(struct sample sample)
{
    return sample.bytes * MILLISECOND / max_u64(sample.time, 1);
}

/* Than at least half of those on other NICs. */
static bool path_is_slower(const struct path *path, uint64_t speed, uint64_t now)
{
    const struct rails *rails = &path->thread->net->rails;
    uint32_t others = path->peer->usable & ~route_with_streams(rails, thread_bit(path->thread));
    unsigned rivals = 0, faster = 0;
    for (; others; others &= others - 1) {
        const struct measured *other = &path->peer->measured[__builtin_ctz(others)];
        bool is_fresh = other->time + FRESH_TIME > now;
        rivals += is_fresh;
        faster += is_fresh && other->speed > SLOWER_BY * speed;
    }
    return faster && 2 * faster >= rivals;
}

static void pace_judge(struct path *path, uint64_t now)
{
    struct pace *pace = &path->pace;
    pace->last = pace->sample;
    pace->sample = (struct sample){0};
    if (path->is_resting)
        return;
    if (!path_is_slower(path, sample_speed(pace->last), now)) {
        pace->rest = pace->slow_samples = 0;
    } else if (++pace->slow_samples >= SLOW_SAMPLES) {
        pace->rest = min_u64(max_u64(2 * pace->rest, SHORTEST_REST), LONGEST_REST);
        transmit_control(path, FRAME_REST, (uint32_t)(pace->rest / MILLISECOND));
        pace_rest(path, pace->rest);
    }
}

void pace_note_start(struct path *path)
{
    if (list_empty(&path->bulk) && list_empty(&path->unacked))
        path->pace.since = clock_now();
}

void pace_note_done(struct path *path, size_t bytes)
{
    struct pace *pace = &path->pace;
    uint64_t now = clock_now(), time = now - pace->since;
    pace->since = now;
    if (bytes < SMALLEST_TIMED)
        return;
    pace->sample.bytes += bytes;
    pace->sample.time += time;
    struct measured *shown = &path->peer->measured[path->thread->rail->index];
    struct sample both = {pace->last.bytes + pace->sample.bytes,
                          pace->last.time + pace->sample.time};
    atomic_store_explicit(&shown->speed, sample_speed(both), memory_order_relaxed);
    atomic_store_explicit(&shown->time, now, memory_order_relaxed);
    if (pace->sample.time >= path->thread->net->limits.sample_time)
        pace_judge(path, now);
}
