/* How calls reach their chairs: from the board, from the socket, or from a graph's replay. */
#include "daemon/engine/internal.h"

static struct watch *member_find_watch(struct member *member, uint32_t gate)
{
    list_for_each(struct watch, watch, &member->watches, node)
        if (watch->gate == gate)
            return watch;
    return NULL;
}

static void member_keep(struct member *member, struct call *call)
{
    struct watch *watch = member_find_watch(member, call->request.gate);
    if (!watch) {
        watch = calloc(1, sizeof *watch);
        if (!watch) {
            call_free(call);
            team_fail_with(member->team, COLL_ERR_NO_MEMORY, "colld is out of memory");
            return;
        }
        watch->gate = call->request.gate;
        list_init(&watch->calls);
        list_append(&member->watches, &watch->node);
    }
    call->watch = watch;
    list_append(&watch->calls, &call->in_watch);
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
        struct call *call = list_first(&member->spare_calls, struct call, in_queue);
        if (!call && !(call = call_new(member, 0, &fault))) {
            team_fail(member->team, &fault);
            break;
        }
        list_remove(&call->in_queue);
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

/* An unknown id is no error: its request may still be on the socket. */
static bool watch_poll(struct watch *watch, const struct gate *gate)
{
    uint32_t id = watch->arrived ? 0 : atomic_load_explicit(&gate->arrived, memory_order_acquire);
    if (!id)
        return false;
    list_for_each(struct call, call, &watch->calls, in_watch) {
        if (call->request.id != id)
            continue;
        list_remove(&call->in_watch);
        list_append(&watch->calls, &call->in_watch);
        watch->arrived = call;
        track_enqueue(call);
        return true;
    }
    return false;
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
    while (member_poll_watches(member))
        moved = true;
    member->team->polling |= !list_empty(&member->watches);
    return moved;
}

static void watch_free(struct watch *watch)
{
    list_for_each(struct call, call, &watch->calls, in_watch) {
        list_remove(&call->in_watch);
        call->watch = NULL;
        if (!call->seated)
            call_free(call);
    }
    list_remove(&watch->node);
    free(watch);
}

void member_forget(struct member *member, uint32_t gate)
{
    struct watch *watch = member_find_watch(member, gate);
    if (watch)
        watch_free(watch);
}

void member_clear(struct member *member)
{
    list_for_each(struct watch, watch, &member->watches, node)
        watch_free(watch);
    list_for_each(struct call, call, &member->spare_calls, in_queue)
        call_destroy(call);
    free(member->chairs);
    member->chairs = NULL;
}
