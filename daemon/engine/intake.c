/* How calls reach their chairs: from the board, from the socket, or from a graph's replay. */
#include "daemon/engine/internal.h"

#include <search.h>

#define LOOKS_PER_TURN 4

static int call_compare(const void *left, const void *right)
{
    const struct call *a = left, *b = right;
    return (a->request.id > b->request.id) - (a->request.id < b->request.id);
}

static struct watch *member_watch(struct member *member, uint32_t gate)
{
    if (!member->watch_at && !(member->watch_at = calloc(BOARD_GATES, sizeof(struct watch *))))
        return NULL;
    struct watch *watch = member->watch_at[gate];
    if (!watch && (watch = member->watch_at[gate] = calloc(1, sizeof *watch))) {
        watch->gate = gate;
        list_init(&watch->calls);
        list_append(&member->watches, &watch->node);
    }
    return watch;
}

static void member_keep(struct member *member, struct call *call)
{
    struct watch *watch = member_watch(member, call->request.gate);
    if (!watch || !tsearch(call, &watch->calls_by_id, call_compare)) {
        call_free(call);
        team_fail_with(member->team, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return;
    }
    call->watch = watch;
    list_append(&watch->calls, &call->in_list);
}

void member_intake(struct member *member, struct call *call)
{
    struct team *team = member->team;
    struct fault fault;
    if (team->failed) {
        call_destroy(call);
    } else if (call_check(call, &fault)) {
        call_free(call);
        /* A dead rank's memory may go before its last request is read; its death says more. */
        if (!member->died)
            team_fail_with(team, fault.status, "\"%s\": colld refused a request of rank %u: %s",
                           team->roster->name, member->rank, fault.text);
    } else if (call->request.flags & REQUEST_PERSISTENT) {
        member_keep(member, call);
    } else {
        track_enqueue(call);
    }
}

static bool member_read_board(struct member *member)
{
    struct desk *desk = member->desk;
    uint32_t submitted = atomic_load_explicit(&desk->submitted, memory_order_acquire);
    if (submitted == member->accepted)
        return false;
    if (submitted - member->accepted > BOARD_QUEUE)
        team_fail_with(member->team, COLL_ERR_INVALID, "\"%s\": rank %u overwrote its board",
                       member->team->roster->name, member->rank);
    while (member->accepted != submitted && !member->team->failed) {
        struct fault fault;
        struct call *call = list_first(&member->spare_calls, struct call, in_list);
        if (!call && !(call = call_new(member, 0, &fault))) {
            team_fail(member->team, &fault);
            break;
        }
        list_remove(&call->in_list);
        call->from_board = true;
        memcpy(&call->request, &desk->queue[member->accepted++ % BOARD_QUEUE],
               sizeof call->request);
        atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
        member_intake(member, call);
    }
    atomic_store_explicit(&desk->accepted, member->accepted, memory_order_release);
    board_wake(member->team->board, member_bit(member->index));
    return true;
}

/* A replay follows the calls that have finished, and those that were issued before its launch. */
static uint64_t replay_ticket(const struct call *call)
{
    const struct board *board = call->member->team->board;
    uint32_t member = call->member->index, track = call->request.track;
    uint64_t retired = atomic_load(&board_seat(board, member, track)->retired);
    int32_t ahead = (int32_t)(atomic_load(board_claim(board, member, track)) - (uint32_t)retired);
    return retired + (ahead > 0 ? (uint64_t)ahead : 0);
}

/* An unknown id is no error: its request may still be on the socket. */
static bool watch_poll(struct watch *watch, const struct gate *gate)
{
    uint32_t id = watch->arrived ? 0 : atomic_load_explicit(&gate->arrived, memory_order_acquire);
    if (!id)
        return false;
    struct call **found =
        tfind(&(struct call){.request.id = id}, &watch->calls_by_id, call_compare);
    if (!found)
        return false;
    watch->arrived = *found;
    watch->arrived->request.ticket = replay_ticket(*found);
    track_enqueue(*found);
    return true;
}

static bool member_poll_watches(struct member *member)
{
    bool arrived = false;
    list_for_each(struct watch, watch, &member->watches, node)
        arrived |= !member->team->failed &&
                   watch_poll(watch, board_gate(member->team->board, member->index, watch->gate));
    return arrived;
}

bool member_progress(struct member *member)
{
    if (member->gone)
        return false;
    bool moved = member_read_board(member);
    /* A group arrives at several gates in turn; looking again keeps its calls in order. */
    int looks = 0;
    while (looks < LOOKS_PER_TURN && member_poll_watches(member))
        looks++;
    member->team->arriving |= looks == LOOKS_PER_TURN;
    member->team->polling |= !list_empty(&member->watches);
    return moved || looks;
}

static void keep(UNUSED void *call)
{
}

static void watch_free(struct watch *watch)
{
    tdestroy(watch->calls_by_id, keep);
    list_for_each(struct call, call, &watch->calls, in_list) {
        list_remove(&call->in_list);
        call->watch = NULL;
        if (!call->seated)
            call_free(call);
    }
    list_remove(&watch->node);
    free(watch);
}

void member_forget(struct member *member, uint32_t gate)
{
    if (gate >= BOARD_GATES || !member->watch_at || !member->watch_at[gate])
        return;
    watch_free(member->watch_at[gate]);
    member->watch_at[gate] = NULL;
}

void member_clear(struct member *member)
{
    list_for_each(struct watch, watch, &member->watches, node)
        watch_free(watch);
    list_for_each(struct call, call, &member->spare_calls, in_list)
        call_destroy(call);
    free(member->watch_at);
    member->watch_at = NULL;
    free(member->chairs);
    member->chairs = NULL;
}
