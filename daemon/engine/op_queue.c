/* Admits each member's calls in order, and finishes them once their operation has succeeded. */
#include "daemon/engine/internal.h"

static const struct placement *pair_placement(bool one_node)
{
    static uint32_t zeroes[] = {0, 0}, ascending[] = {0, 1, 2}, both[] = {0, 2};
    static const struct placement together = {2, 1, zeroes, ascending, ascending, both};
    static const struct placement apart = {2, 2, ascending, zeroes, ascending, ascending};
    return one_node ? &together : &apart;
}

static bool track_add_chair(struct track *track, uint32_t rank, uint32_t number)
{
    struct team *team = track->team;
    const struct placement *placement = &team->roster->placement;
    struct member *member = &team->members[placement->member_of[rank]];
    if (!member->chairs)
        member->chairs = calloc(track_count(placement->size), sizeof(struct chair *));
    if (!member->chairs)
        return false;
    struct chair *chair = member->chairs[number] = &track->chairs[track->chair_count++];
    *chair = (struct chair){.track = track,
                            .member = member,
                            .number = number,
                            .seat = board_seat(team->board, member->index, number)};
    if (track->placement->node_count == 1) {
        uint32_t local = number;
        if (track->is_pair)
            local = track_with(placement->member_of[track_peer(number)], track_receives(number));
        chair->posts = board_posts(team->board, member->index, local);
    }
    return true;
}

static bool track_create(struct member *member, uint32_t number)
{
    struct team *team = member->team;
    const struct roster *roster = team->roster;
    bool is_pair = number != COLLECTIVE_TRACK;
    struct track *track =
        calloc(1, sizeof *track + (is_pair ? 2 : team->member_count) * sizeof *track->chairs);
    if (!track)
        return false;
    *track = (struct track){
        .team = team, .placement = &roster->placement, .self = roster->self, .is_pair = is_pair};
    list_append(&team->tracks, &track->in_team);
    list_init(&track->in_active);

    bool complete = true;
    if (!is_pair) {
        for (uint32_t index = 0; complete && index < team->member_count; index++)
            complete = track_add_chair(track, team->members[index].rank, number);
        return complete;
    }
    bool receives = track_receives(number), one_node = roster_is_local(roster, track_peer(number));
    track->pair[receives] = member->rank;
    track->pair[!receives] = track_peer(number);
    track->placement = pair_placement(one_node);
    track->self = one_node ? 0 : receives;
    for (int end = 0; complete && end < 2; end++)
        if (roster_is_local(roster, track->pair[end]))
            complete = track_add_chair(track, track->pair[end], track_with(track->pair[!end], end));
    return complete;
}

static bool call_is(const struct call *call, enum request_flag flag)
{
    return call->request.flags & flag;
}

/*
 * A call that its rank drives already holds the seat. A replay comes before the call whose ticket
 * it was given as it arrived.
 */
static bool call_precedes(const struct call *a, const struct call *b)
{
    if (call_is(a, REQUEST_ON_STREAM) != call_is(b, REQUEST_ON_STREAM))
        return call_is(b, REQUEST_ON_STREAM);
    if (a->request.ticket != b->request.ticket)
        return a->request.ticket < b->request.ticket;
    if (call_is(a, REQUEST_PERSISTENT) != call_is(b, REQUEST_PERSISTENT))
        return call_is(a, REQUEST_PERSISTENT);
    return (int32_t)(a->request.id - b->request.id) < 0;
}

/* Skew heaps, since the order in which calls come is the client's choice. */
static struct call *heaps_merge(struct call *a, struct call *b)
{
    struct call *root = NULL, **place = &root;
    while (a && b) {
        struct call *first = call_precedes(b, a) ? b : a;
        b = first == a ? b : a;
        a = first->right;
        first->right = first->left;
        *place = first;
        place = &first->left;
    }
    *place = a ? a : b;
    return root;
}

static struct call *chair_take_first(struct chair *chair)
{
    struct call *call = chair->waiting;
    chair->waiting = heaps_merge(call->left, call->right);
    return call;
}

static void call_unseat(struct call *call)
{
    call->seated = false;
    if (call->watch)
        call->watch->arrived = NULL;
    else
        call_free(call);
}

void track_enqueue(struct call *call)
{
    struct member *member = call->member;
    uint32_t number = call->request.track;
    if (((!member->chairs || !member->chairs[number]) && !track_create(member, number)) ||
        !member->chairs) {
        call_unseat(call);
        team_fail_with(member->team, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return;
    }
    struct chair *chair = member->chairs[number];
    call->left = call->right = NULL;
    chair->waiting = heaps_merge(chair->waiting, call);
    call->seated = true;
    if (list_empty(&chair->track->in_active))
        list_append(&member->team->active_tracks, &chair->track->in_active);
}

static uint64_t call_ticket(const struct call *call)
{
    return call_is(call, REQUEST_PERSISTENT) ? NO_TICKET : call->request.ticket;
}

static struct record call_record(const struct call *call)
{
    return (struct record){call->request.signature, call->turn, call->request.track,
                           call_is(call, REQUEST_GPU_DIRECT) ? LANE_GPU_DIRECT : LANE_DAEMON};
}

/* Does for a stream what a rank does for the calls that it drives itself. */
static bool chair_take_seat(struct chair *chair, struct call *call)
{
    struct request *request = &call->request;
    if (atomic_load_explicit(&call->gate->arrived, memory_order_acquire) != request->id ||
        atomic_load_explicit(&chair->seat->retired, memory_order_acquire) < request->ticket ||
        !(call->turn = seat_take(chair->seat, call_ticket(call))))
        return false;
    if (call_is(call, REQUEST_PERSISTENT))
        request->signature.refused = atomic_load(&chair->seat->refused);
    call->deadline = clock_now() + min_u64(request->timeout_ms, MAX_TIMEOUT_MS) * MILLISECOND;

    struct record record = call_record(call);
    desk_record(chair->member->desk, &record, shapes_bytes(call->shapes, request->signature.dtype));
    if (request_is_staged(request))
        atomic_store_explicit(&call->gate->go.value, GO_START, memory_order_release);
    if (chair->posts) {
        post_publish(&chair->posts[call->turn % 2], call->turn, &request->signature, 0,
                     record.lane);
        board_wake(chair->member->team->board, EVERY_MEMBER);
    }
    return true;
}

static bool chair_admit(struct chair *chair)
{
    struct call *call = chair->waiting;
    if (!call || chair->member->gone)
        return false;
    if (!call_is(call, REQUEST_ON_STREAM))
        call->turn = atomic_load(&chair->seat->turn);
    else if (!chair_take_seat(chair, call))
        return false;
    call->factor = call_is(call, REQUEST_FACTOR_IN_GATE) ? atomic_load(&call->gate->factor)
                                                         : call->request.factor;
    chair->current = chair_take_first(chair);
    chair->timing = (struct timing){.started = clock_now()};
    return true;
}

static void chair_retire(struct chair *chair)
{
    struct call *call = chair->current;
    if (call_is(call, REQUEST_ON_STREAM))
        seat_release(chair->seat, call_ticket(call));
    struct record record = call_record(call);
    ledger_enter(chair->member->team->board, chair->member->index, &record,
                 shapes_bytes(call->shapes, record.signature.dtype), chair->timing);
    chair->current = NULL;
    chair->draining = false;
    call_unseat(call);
}

static void chair_finish(struct chair *chair, uint32_t go)
{
    struct call *call = chair->current;
    struct gate *gate = call->gate;
    /* A replay may come back to the gate at once, so it is reset before the stream is let go. */
    atomic_store_explicit(&gate->arrived, 0, memory_order_relaxed);
    atomic_store_explicit(&gate->filled, 0, memory_order_relaxed);
    if (call_is(call, REQUEST_ON_STREAM))
        atomic_store_explicit(&board_poison_order(chair->member->team->board, chair->member->index,
                                                  call->request.gate)
                                   ->state,
                              POISON_NONE, memory_order_relaxed);
    atomic_store_explicit(&gate->go.value, go, memory_order_release);
    chair->draining = call_is(call, REQUEST_ON_STREAM) &&
                      (request_is_staged(&call->request) || call_is(call, REQUEST_GPU_DIRECT));
    if (!chair->draining)
        chair_retire(chair);
}

static bool chair_progress(struct chair *chair)
{
    struct team *team = chair->member->team;
    bool moved = chair->draining && atomic_load(&chair->current->gate->go.value) < GO_DONE;
    if (moved) {
        chair_retire(chair);
        board_wake(team->board, EVERY_MEMBER);
    }
    moved |= !chair->current && chair_admit(chair);
    const struct call *call = chair->current;
    if (call && team->departures)
        chair_check_departures(chair);
    /* Ranks time the calls that they drive. */
    if (call && call_is(call, REQUEST_ON_STREAM) && clock_now() > call->deadline)
        team_stall(team, call);
    team->polling |=
        !chair->member->gone && (chair->waiting || (call && call_is(call, REQUEST_ON_STREAM)));
    return moved;
}

static void track_finish(struct track *track)
{
    uint32_t members = 0, go = GO_SCRIPTED;
    operation_free(track->operation);
    track->operation = NULL;
    for (uint32_t i = 0; i < track->chair_count; i++)
        if (!call_is(track->chairs[i].current, REQUEST_SCRIPTED))
            go = GO_DONE;
    for (uint32_t i = 0; i < track->chair_count; i++) {
        members |= member_bit(track->chairs[i].member->index);
        chair_finish(&track->chairs[i], go);
    }
    board_wake(track->team->board, members);
}

void track_note_meeting(struct track *track)
{
    uint64_t now = clock_now();
    for (uint32_t i = 0; i < track->chair_count; i++)
        track->chairs[i].timing.met = now;
}

bool track_progress(struct track *track)
{
    bool moved = false, all_ready = true, any_calls = false;
    for (uint32_t i = 0; i < track->chair_count; i++) {
        struct chair *chair = &track->chairs[i];
        moved |= chair_progress(chair);
        all_ready &= chair->current && !chair->draining;
        any_calls |= chair->current || chair->waiting;
    }
    if (!any_calls)
        list_remove(&track->in_active);
    if (!all_ready || track->team->failed)
        return moved;
    if (!track->operation && !(track->operation = operation_start(track)))
        return true;
    moved |= operation_advance(track->operation);
    if (!operation_succeeded(track->operation))
        return moved;
    /* A gate must not open for a call that its stream has already taken for failed. */
    bool live = team_begin_use(track->team, USE_GPU);
    if (live)
        track_finish(track);
    team_end_use(track->team, USE_GPU);
    return moved || live;
}

/* Returns whether nothing uses the track's buffers any more. */
bool track_is_quiet(struct track *track)
{
    return !track->operation || operation_is_quiet(track->operation);
}

void track_free(struct track *track)
{
    operation_free(track->operation);
    for (uint32_t i = 0; i < track->chair_count; i++) {
        struct chair *chair = &track->chairs[i];
        if (chair->current)
            call_unseat(chair->current);
        while (chair->waiting)
            call_unseat(chair_take_first(chair));
    }
    list_remove(&track->in_team);
    list_remove(&track->in_active);
    free(track);
}
