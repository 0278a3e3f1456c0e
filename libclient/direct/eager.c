#include "libclient/direct/eager.h"

#define CACHE_LINE 64

struct attempt {
    struct coll_comm *comm;
    struct track *track;
    struct signature signature;
    uint64_t spans[SIDE_COUNT];
    uint64_t turn;
    uint32_t posts_seen;
    struct patience patience;
};

void posted_bind(struct track *track, uint64_t turn, uint64_t count)
{
    for (uint32_t peer = 0; peer < track->size; peer++)
        track->on_host.views[peer].of[BUFFER_SHOWN_INPUT] = (struct view){
            .base = (char *)track_post(track, peer, turn)->input, .shape = {.count = count}};
}

static bool buffer_is_plain(struct coll_client *client, const char *base, uint64_t span)
{
    struct allocation allocation;
    return !span || (base && span <= UINTPTR_MAX - (uintptr_t)base &&
                     (!memory_find_host(client, base, &allocation) ||
                      span <= (uint64_t)(allocation.base + allocation.bytes - base)));
}

static bool buffers_are_plain(struct attempt *attempt, const struct arguments *arguments)
{
    const struct signature *signature = &attempt->signature;
    const struct track *track = attempt->track;
    const struct collective_traits *traits = signature_traits(signature);
    uint64_t block = signature->count * dtype_size(signature->dtype), *spans = attempt->spans;
    uintptr_t starts[SIDE_COUNT], own[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++) {
        spans[side] = block * signature_blocks(signature, side, track->self, track->size);
        starts[side] = (uintptr_t)arguments->buffers[side];
        own[side] = starts[side] + block * collective_block(traits, side, track->self);
        if (!buffer_is_plain(attempt->comm->client, arguments->buffers[side], spans[side]))
            return false;
    }
    bool in_place = own[SIDE_INPUT] == own[SIDE_OUTPUT] &&
                    !(traits->per_rank[SIDE_INPUT] && traits->per_rank[SIDE_OUTPUT]);
    return in_place || starts[SIDE_INPUT] + spans[SIDE_INPUT] <= starts[SIDE_OUTPUT] ||
           starts[SIDE_OUTPUT] + spans[SIDE_OUTPUT] <= starts[SIDE_INPUT];
}

static bool attempt_is_plain(struct attempt *attempt, const struct arguments *arguments)
{
    const struct coll_comm *comm = attempt->comm;
    const struct signature *signature = &attempt->signature;
    struct fault ignored;
    if (signature->count > POST_BYTES || signature->dtype >= DTYPE_COUNT ||
        signature->op == COLL_PREMUL_SUM || signature_check(signature, comm->size, &ignored))
        return false;
    return posted_suits(comm, signature, comm->size) &&
           !comm_switches(comm, SWITCH_DAEMON_LANE_HOST, signature, comm->size) &&
           !board_is_traced(&comm->board) && !gpu_driver_in_use() &&
           buffers_are_plain(attempt, arguments);
}

/* Returns false if a rank wants something else, or takes so long that this one should sleep. */
static bool attempt_meet(struct attempt *attempt)
{
    for (; attempt->posts_seen < attempt->track->size; attempt->posts_seen++) {
        const struct post *post = track_post(attempt->track, attempt->posts_seen, attempt->turn);
        while (atomic_load_explicit(&post->turn, memory_order_acquire) != attempt->turn)
            if (!patience_pause(&attempt->patience))
                return false;
        if (post->lane != LANE_DIRECT || !signature_equal(&post->signature, &attempt->signature))
            return false;
    }
    return true;
}

/* All have read the last turn's post. Taking its lines back now keeps that out of the next call. */
static void attempt_reclaim_post(const struct attempt *attempt)
{
    const struct post *next = track_post(attempt->track, attempt->track->self, attempt->turn + 1);
    for (size_t at = 0; at < offsetof(struct post, input) + attempt->spans[SIDE_INPUT];
         at += CACHE_LINE)
        prefetch_for_writing((const char *)next + at);
}

/* It waits only here, so that the executor's own work is done while the posts are on their way. */
static bool attempt_step(void *context, const struct work *work)
{
    if (!attempt_meet(context))
        return false;
    work_run_on_cpu(work);
    return true;
}

static bool attempt_run(struct attempt *attempt, const struct arguments *arguments)
{
    const struct signature *signature = &attempt->signature;
    struct track *track = attempt->track;
    struct runner *runner = &track->on_host;
    if (!runner_plan(runner,
                     &(struct direct_shape){track->size, track->self, signature->root,
                                            signature->collective, DIRECT_PULL, ACCESS_POSTED, 0}))
        return false;
    posted_bind(track, attempt->turn, signature->count);
    for (int side = 0; side < SIDE_COUNT; side++)
        runner->views[track->self].of[side] = (struct view){
            .base = (char *)arguments->buffers[side], .shape = {.count = signature->count}};
    runner->executor.run = (struct execution){
        .plan = &runner->plan,
        .views = runner->views,
        .arithmetic = {signature->dtype, signature->op, track->size, false, NULL},
        .count = signature->count,
        .chunk_bytes = POST_BYTES,
        .backend = attempt_step,
        .context = attempt};
    executor_start(&runner->executor);
    executor_advance(&runner->executor);
    return executor_done(&runner->executor) && attempt_meet(attempt);
}

bool posted_try(struct coll_comm *comm, const struct arguments *arguments, struct claim *claim)
{
    struct track *track = comm->tracks[COLLECTIVE_TRACK];
    if (arguments->options || arguments->collective == COLLECTIVE_TRANSFER || !comm->direct ||
        !track || !track->peers || comm_is_busy(comm))
        return false;
    struct attempt attempt = {comm, track, .signature = arguments_signature(arguments, comm)};
    attempt.signature.count = arguments->count;
    if (!attempt_is_plain(&attempt, arguments) ||
        !(attempt.turn = seat_take(track->seat, track->tickets)))
        return false;

    struct post *post = track_post(track, track->self, attempt.turn);
    if (attempt.spans[SIDE_INPUT])
        memcpy(post->input, arguments->buffers[SIDE_INPUT], attempt.spans[SIDE_INPUT]);
    post_publish(post, attempt.turn, &attempt.signature, 0, LANE_DIRECT);
    struct record record = {attempt.signature, attempt.turn, COLLECTIVE_TRACK, LANE_DIRECT};
    uint64_t bytes = max_u64(attempt.spans[SIDE_INPUT], attempt.spans[SIDE_OUTPUT]);
    struct record *entry = desk_record(comm->desk, &record, bytes);
    board_wake(&comm->board, EVERY_MEMBER);

    if (!attempt_run(&attempt, arguments)) {
        *claim = (struct claim){attempt.turn, entry, attempt.patience.since};
        return false;
    }
    attempt_reclaim_post(&attempt);
    seat_release(track->seat, track->tickets++);
    ledger_enter(&comm->board, comm->member, &record, bytes,
                 (struct timing){attempt.patience.since, attempt.patience.now});
    return true;
}
