#include "daemon/engine/intake.h"

#include "daemon/engine/engine_queue.h"
#include "daemon/engine/state/engine_call.h"
#include "daemon/engine/state/failure.h"

#include <search.h>

#define LOOKS_PER_TURN 4

static int call_compare(const void *left, const void *right)
{
    const struct engine_call *a = left, *b = right;
    return (a->request.id > b->request.id) - (a->request.id < b->request.id);
}

static struct replay_watch *member_get_watch(struct member *member, uint32_t sync_point)
{
    if (!member->watch_at &&
        !(member->watch_at = calloc(SHM_SYNC_POINTS, sizeof(struct replay_watch *))))
        return NULL;
    struct replay_watch *watch = member->watch_at[sync_point];
    if (!watch && (watch = member->watch_at[sync_point] = calloc(1, sizeof *watch))) {
        watch->sync_point = sync_point;
        list_init(&watch->calls);
        list_append(&member->watches, &watch->node);
    }
    return watch;
}

static void member_keep_persistent(struct member *member, struct engine_call *call)
{
    struct replay_watch *watch = member_get_watch(member, call->request.sync_point);
    struct engine_call **kept = watch ? tsearch(call, &watch->calls_by_id, call_compare) : NULL;
    if (kept && *kept == call) {
        call->watch = watch;
        list_append(&watch->calls, &call->in_list);
        return;
    }
    engine_call_free(call);
    if (kept)
        engine_comm_fail_with(member->comm, COLL_ERR_INVALID,
                              "\"%s\": %s captured two calls under one id",
                              member->comm->rank_map->name,
                              RANK_NAME(member->comm->rank_map->global_ranks, member->rank));
    else
        engine_comm_fail_with(member->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
}

void member_intake(struct member *member, struct engine_call *call)
{
    struct engine_comm *comm = member->comm;
    struct error err;
    if (comm->failed) {
        engine_call_destroy(call);
    } else if (engine_call_check(call, &err)) {
        engine_call_free(call);
        /* A dead rank's memory may go before its last request is read; its death says more. */
        if (!member->shared.died)
            engine_comm_fail_with(comm, err.status, "\"%s\": colld refused a request of %s: %s",
                                  comm->rank_map->name,
                                  RANK_NAME(comm->rank_map->global_ranks, member->rank), err.text);
    } else if (call->request.flags & REQUEST_PERSISTENT) {
        member_keep_persistent(member, call);
    } else {
        engine_queue_add(call);
    }
}

static bool member_read_shm(struct member *member)
{
    struct rank_block *rank_block = member->rank_block;
    uint32_t submitted = atomic_load_explicit(&rank_block->submitted, memory_order_acquire);
    if (submitted == member->accepted)
        return false;
    if (submitted - member->accepted > SHM_QUEUE)
        engine_comm_fail_with(member->comm, COLL_ERR_INVALID,
                              "\"%s\": %s overwrote its shared memory",
                              member->comm->rank_map->name,
                              RANK_NAME(member->comm->rank_map->global_ranks, member->rank));
    while (member->accepted != submitted && !member->comm->failed) {
        struct error err;
        struct engine_call *call = list_first(&member->spare_calls, struct engine_call, in_list);
        if (!call && !(call = engine_call_new(member, 0, &err))) {
            engine_comm_fail(member->comm, &err);
            break;
        }
        list_remove(&call->in_list);
        call->from_shm = true;
        memcpy(&call->request, &rank_block->queue[member->accepted++ % SHM_QUEUE],
               sizeof call->request);
        atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
        member_intake(member, call);
    }
    atomic_store_explicit(&rank_block->accepted, member->accepted, memory_order_release);
    shm_wake(member->comm->shm, member_bit(member->index));
    return true;
}

/* A replay follows the calls that have finished, and those that were issued before its launch. */
static uint64_t replay_ticket(const struct engine_call *call)
{
    const struct shm *shm = call->member->comm->shm;
    uint32_t member = call->member->index, op_queue = call->request.op_queue;
    uint64_t retired = atomic_load(&shm_queue_head(shm, member, op_queue)->retired);
    int32_t ahead =
        (int32_t)(atomic_load(shm_replay_fence(shm, member, op_queue)) - (uint32_t)retired);
    return retired + (ahead > 0 ? (uint64_t)ahead : 0);
}

static struct engine_call *watch_find(const struct replay_watch *watch, uint32_t id)
{
    struct engine_call **found =
        tfind(&(struct engine_call){.request.id = id}, &watch->calls_by_id, call_compare);
    return found ? *found : NULL;
}

/* An unknown id is no error: its request may still be on the socket. */
static bool watch_poll(struct replay_watch *watch, const struct sync_point *sync_point)
{
    uint32_t id =
        watch->arrived ? 0 : atomic_load_explicit(&sync_point->arrived, memory_order_acquire);
    struct engine_call *call = id ? watch_find(watch, id) : NULL;
    if (!call)
        return false;
    watch->arrived = call;
    call->request.ticket = replay_ticket(call);
    engine_queue_add(call);
    return true;
}

static bool member_poll_watches(struct member *member)
{
    bool arrived = false;
    list_for_each(struct replay_watch, watch, &member->watches, node)
        arrived |=
            !member->comm->failed &&
            watch_poll(watch, shm_sync_point(member->comm->shm, member->index, watch->sync_point));
    return arrived;
}

bool member_progress(struct member *member)
{
    if (member->gone || !member->comm->rank_map->owners[member->index])
        return false;
    bool moved = member_read_shm(member);
    /* A group arrives at several sync points in turn; looking again keeps its calls in order. */
    int looks = 0;
    while (looks < LOOKS_PER_TURN && member_poll_watches(member))
        looks++;
    member->comm->schedule.arriving |= looks == LOOKS_PER_TURN;
    member->comm->schedule.polling |= !list_empty(&member->watches);
    return moved || looks;
}

/* A call that is in a queue is freed from there. */
static void watch_remove(struct replay_watch *watch, struct engine_call *call)
{
    tdelete(call, &watch->calls_by_id, call_compare);
    list_remove(&call->in_list);
    call->watch = NULL;
    if (watch->arrived == call)
        watch->arrived = NULL;
    if (!call->queued)
        engine_call_free(call);
}

static void watch_free(struct replay_watch *watch)
{
    list_for_each(struct engine_call, call, &watch->calls, in_list)
        watch_remove(watch, call);
    list_remove(&watch->node);
    free(watch);
}

void member_forget(struct member *member, uint32_t sync_point, uint32_t id)
{
    struct replay_watch *watch =
        sync_point < SHM_SYNC_POINTS && member->watch_at ? member->watch_at[sync_point] : NULL;
    struct engine_call *call = watch ? watch_find(watch, id) : NULL;
    if (!call)
        return;
    watch_remove(watch, call);
    if (list_empty(&watch->calls)) {
        watch_free(watch);
        member->watch_at[sync_point] = NULL;
    }
}

void member_clear(struct member *member)
{
    list_for_each(struct replay_watch, watch, &member->watches, node)
        watch_free(watch);
    list_for_each(struct engine_call, call, &member->spare_calls, in_list)
        engine_call_destroy(call);
    free(member->watch_at);
    member->watch_at = NULL;
    free(member->member_queues);
    member->member_queues = NULL;
}
