#include "libclient/api/group.h"

#include "libclient/api/admission.h"
#include "libclient/api/overlap.h"
#include "libclient/comm/failure.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/p2p/quiet.h"
#include "libclient/progress/fusion.h"
#include "libclient/progress/phases.h"
#include "libclient/progress/progress.h"
#include "libclient/stream/enqueue.h"
#include "libclient/stream/start.h"

/* A send to and a receive from each of so many neighbours. */
#define MOST_DEFERRED (2 * 16)

struct deferred {
    struct coll_comm *comm;
    struct list in_comm; /* empty once that has been left, which drops the attempts */
    size_t count;
    struct attempt attempts[MOST_DEFERRED];
};

static _Thread_local struct group {
    uint32_t depth, count;
    coll_status refusal;
    struct list calls;
    struct gpu_pointer known[SIDE_COUNT];
    struct deferred deferred;
} group;

/* Each use of `group` calls into the dynamic linker, unless the compiler cannot tell what it is. */
static struct group *group_locate(void)
{
    struct group *own = &group;
    __asm__("" : "+r"(own));
    return own;
}

bool group_is_open(void)
{
    return group.depth;
}

const struct call *group_last_call(void)
{
    const struct group *own = group_locate();
    return own->depth && own->count ? CONTAINER_OF(own->calls.previous, struct call, in_queue)
                                    : NULL;
}

struct gpu_pointer *group_known_memory(void)
{
    return group.known;
}

static void group_forget_memory(struct group *own)
{
    own->known[SIDE_INPUT].exportable = own->known[SIDE_OUTPUT].exportable = false;
}

coll_status group_add(struct call *call, struct error *err)
{
    struct group *own = group_locate();
    if (call && own->count < MAX_GROUP_CALLS) {
        call->spec.place = ++own->count;
        call->spec.after = 0;
        list_append(&own->calls, &call->in_queue);
        return COLL_OK;
    }
    if (call)
        error_format(err, COLL_ERR_LIMIT, "a group may have at most %d calls", MAX_GROUP_CALLS);
    group_forget_memory(own); /* A refused call's buffers may be freed at once. */
    own->refusal = own->refusal ? own->refusal : err->status;
    return err->status;
}

/* Returns how many attempts the caller now has to deal with. */
static size_t deferred_take(struct deferred *deferred)
{
    size_t count = list_empty(&deferred->in_comm) ? 0 : deferred->count;
    list_remove(&deferred->in_comm);
    deferred->count = 0;
    return count;
}

/* Turns the attempts into calls, unless they may run now and succeed. */
static void deferred_settle(struct deferred *deferred, bool may_run)
{
    size_t count = deferred_take(deferred);
    if (!count || (may_run && attempts_run(deferred->comm, deferred->attempts, count)))
        return;
    struct error err;
    comm_lock(deferred->comm);
    for (size_t i = 0; i < count; i++)
        group_add(attempt_to_call(deferred->comm, &deferred->attempts[i], &err), &err);
    comm_unlock(deferred->comm);
}

static bool deferred_add(struct deferred *deferred, struct coll_comm *comm,
                         const struct arguments *arguments)
{
    struct attempt *attempt = &deferred->attempts[deferred->count];
    if (deferred->count == MOST_DEFERRED ||
        (deferred->count && (list_empty(&deferred->in_comm) || deferred->comm != comm)) ||
        !attempt_prepare(attempt, comm, arguments))
        return false;
    for (const struct attempt *other = deferred->attempts; other < attempt; other++)
        if (!attempts_are_apart(attempt, other))
            return false;
    if (!deferred->count++)
        list_append(&comm->op_queues.deferring, &deferred->in_comm);
    deferred->comm = comm;
    return true;
}

enum deferral group_defer(struct coll_comm *comm, const struct arguments *arguments)
{
    struct group *own = group_locate();
    if (!own->depth)
        return DEFERRAL_NO_GROUP;
    if (!own->count && deferred_add(&own->deferred, comm, arguments))
        return DEFERRAL_DONE;
    if (own->deferred.count)
        deferred_settle(&own->deferred, false);
    return DEFERRAL_DECLINED;
}

coll_status coll_group_start(void)
{
    struct group *own = group_locate();
    if (!own->depth++) {
        own->count = 0;
        own->refusal = COLL_OK;
        list_init(&own->calls);
        list_init(&own->deferred.in_comm);
        own->deferred.count = 0;
        group_forget_memory(own);
    }
    return COLL_OK;
}

/* A group's calls and communicators. Fusion can only make the calls fewer. */
struct group_launch {
    struct call **on_streams, **blocking;
    struct coll_comm **comms;
    size_t stream_count, blocking_count, comm_count;
};

static void launch_collect(struct group_launch *launch)
{
    bool uses_streams = false;
    list_for_each(struct call, call, &group.calls, in_queue) {
        if (!call->comm->calls.in_starting_group) {
            comm_lock(call->comm);
            call->comm->calls.in_starting_group = true;
            launch->comms[launch->comm_count++] = call->comm;
        }
        call->started = true;
        if (call->spec.mode == MODE_BLOCKING)
            launch->blocking[launch->blocking_count++] = call;
        uses_streams |= call->spec.mode == MODE_STREAM;
    }
    if (uses_streams)
        quiet_respect(launch->comms, launch->comm_count);
}

static void launch_start(struct group_launch *launch)
{
    struct call *previous = NULL;
    fuse_calls(&group.calls);
    stream_survey(&group.calls);
    list_for_each(struct call, call, &group.calls, in_queue) {
        list_remove(&call->in_queue);
        if (call->spec.mode == MODE_STREAM) {
            launch->on_streams[launch->stream_count++] = previous = stream_start(call, previous);
        } else {
            call_start(call);
        }
    }
    for (size_t i = 0; i < launch->comm_count; i++)
        comm_progress(launch->comms[i]);
}

/* While this thread drives one communicator, the progress thread drives the others. */
static coll_status launch_finish(struct group_launch *launch, struct error *err)
{
    bool only_waits = launch->blocking_count && !launch->stream_count;
    struct coll_comm *held = only_waits ? launch->blocking[0]->comm : NULL;
    for (size_t i = 0; i < launch->comm_count; i++) {
        launch->comms[i]->calls.in_starting_group = false;
        if (launch->comms[i] != held)
            comm_unlock(launch->comms[i]);
    }
    coll_status status = COLL_OK;
    if (launch->stream_count)
        status = stream_enqueue(launch->on_streams, launch->stream_count, err);
    for (size_t i = 0; i < launch->blocking_count; i++) {
        struct call *call = launch->blocking[i];
        if (call->comm != held) {
            if (held)
                comm_unlock(held);
            comm_lock(held = call->comm);
        }
        comm_drive(held, &call->done);
        if (!status && (status = call->err.status))
            *err = call->err;
        call_free(call);
    }
    if (held)
        comm_unlock(held);
    return status;
}

/* Refused calls keep their places. Without memory to start them, their peers must not wait. */
static coll_status group_abandon(struct error *err)
{
    list_for_each(struct call, call, &group.calls, in_queue) {
        struct coll_comm *comm = call->comm;
        struct error own = *err;
        comm_lock(comm);
        if (err->status == COLL_ERR_INVALID)
            refusal_count(comm, call->op_queue->number);
        else
            comm_fail(comm, &own);
        call->started = true;
        call_complete(call, &own);
        if (call->spec.mode != MODE_REQUEST)
            call_free(call);
        comm_unlock(comm);
    }
    return err->status;
}

static coll_status group_launch(struct error *err)
{
    void *few[3 * 32];
    size_t count = group.count;
    CLEANUP(free_pointer) void **many = NULL;
    if (count > 1 && overlaps_check(&group.calls, err))
        return group_abandon(err);
    if (3 * count > ARRAY_SIZE(few) && !(many = calloc(3 * count, sizeof *many))) {
        error_format(err, COLL_ERR_NO_MEMORY, "out of memory");
        return group_abandon(err);
    }
    void **room = many ? many : few;
    struct group_launch launch = {.on_streams = (struct call **)room,
                                  .blocking = (struct call **)room + count,
                                  .comms = (struct coll_comm **)room + 2 * count};
    launch_collect(&launch);
    launch_start(&launch);
    return launch_finish(&launch, err);
}

static const struct coll_comm *group_first_comm(const struct group *own)
{
    const struct call *first = list_first(&own->calls, struct call, in_queue);
    return first ? first->comm : list_empty(&own->deferred.in_comm) ? NULL : own->deferred.comm;
}

coll_status coll_group_end(void)
{
    struct group *own = group_locate();
    if (!own->depth)
        return last_error_set(COLL_ERR_INVALID, "coll_group_end: no group is open");
    if (--own->depth)
        return COLL_OK;
    const struct coll_comm *comm = group_first_comm(own);
    if (comm && comm_check(comm, "coll_group_end"))
        return COLL_ERR_INVALID;
    deferred_settle(&own->deferred, true);
    struct error err;
    /* A refusal is still this thread's last error. */
    return !list_empty(&own->calls) && group_launch(&err) ? last_error_publish(&err) : own->refusal;
}
