#include "daemon/engine/engine_comm.h"

#include "daemon/engine/backlog.h"
#include "daemon/engine/intake.h"
#include "daemon/engine/leave.h"
#include "daemon/engine/progress.h"
#include "daemon/engine/state/engine_call.h"
#include "daemon/engine/state/events.h"
#include "daemon/engine/state/failure.h"
#include "daemon/engine/state/net_side.h"
#include "daemon/engine/state/thread.h"

/* --- On the engine's thread --- */

static void handle_open(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_engine.open);
    const struct rank_map *rank_map = comm->rank_map;
    if (!engine_thread_add(comm))
        engine_comm_fail_with(comm, COLL_ERR_NO_MEMORY, "colld cannot watch another communicator");
    else if (rank_map->placement.node_count == 1 || engine_comm_open_net(comm))
        engine_comm_tell_opened(comm);
}

static void handle_submit(struct message *message)
{
    struct engine_call *call = CONTAINER_OF(message, struct engine_call, message);
    engine_thread_wake(call->member->comm);
    member_intake(call->member, call);
}

static void handle_leave(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, to_engine.leave);
    engine_thread_wake(member->comm);
    engine_comm_progress(member->comm); /* Its stream may have just passed its last sync point. */
    member_leave(member);
    member_tell_left(member);
}

static void handle_passed(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_engine.passed);
    engine_thread_wake(comm);
    backlog_end_pass(comm, comm->to_engine.again);
}

static void handle_fail(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_engine.fail);
    engine_comm_fail(comm, &comm->to_engine.err);
}

static void handle_close(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_engine.close);
    comm->closing = true;
    net_comm_close(comm->net_comm);
    comm->net_comm = NULL;
    engine_thread_wake(comm);
}

/* For the messages that may be posted many times: a leave event, or else a Forget. */
struct posted_message {
    struct message message;
    struct engine_comm *comm;
    struct leave_event *event;
    uint32_t member, sync_point, id;
};

static void handle_posted(struct message *message)
{
    CLEANUP(free_pointer)
    struct posted_message *posted = CONTAINER_OF(message, struct posted_message, message);
    engine_thread_wake(posted->comm);
    if (posted->event)
        engine_comm_note_leave(posted->comm, posted->event);
    else
        member_forget(&posted->comm->members[posted->member], posted->sync_point, posted->id);
}

/* --- On the control loop --- */

static void engine_comm_send(const struct engine_comm *comm, struct message *message,
                             void (*run)(struct message *))
{
    mailbox_post_to(&engine_thread.mailbox, account_share(comm->rank_map->account, THREAD_ENGINE),
                    message, run);
}

struct engine_comm *engine_comm_open(const struct rank_map *rank_map,
                                     const struct engine_comm_listener *listener, void *context)
{
    uint32_t count = rank_map->shm.members;
    struct engine_comm *comm = calloc(1, sizeof *comm + count * sizeof *comm->members);
    if (!comm)
        return NULL;
    comm->rank_map = rank_map;
    comm->shm = &rank_map->shm;
    comm->control.listener = listener;
    comm->control.context = context;
    comm->member_count = count;
    list_init(&comm->queues);
    list_init(&comm->active_queues);
    for (uint32_t index = 0; index < count; index++) {
        struct member *member = &comm->members[index];
        member->comm = comm;
        member->index = index;
        member->rank = rank_map_rank(rank_map, index);
        member->rank_block = &rank_map->shm.rank_blocks[index];
        member->accepted = member->rank_block->accepted;
        list_init(&member->watches);
        list_init(&member->spare_calls);
    }
    engine_comm_send(comm, &comm->to_engine.open, handle_open);
    return comm;
}

void engine_comm_post_failure(struct engine_comm *comm, const struct error *err)
{
    if (comm->control.failure_posted)
        return;
    comm->control.failure_posted = true;
    comm->to_engine.err = *err;
    engine_comm_send(comm, &comm->to_engine.fail, handle_fail);
}

/* For when a message could not be posted. */
static void engine_comm_fail_from_control(struct engine_comm *comm, const struct error *err)
{
    bool first = !comm->control.failure_posted;
    engine_comm_post_failure(comm, err);
    if (first)
        comm->control.listener->failed(comm->control.context, err, true);
}

struct engine_call *engine_comm_decode_call(struct engine_comm *comm, uint32_t member,
                                            const Colld__Submit *submit)
{
    struct error err;
    struct engine_call *call = engine_call_decode(&comm->members[member], submit, &err);
    if (!call)
        engine_comm_fail_from_control(comm, &err);
    return call;
}

void engine_comm_post_call(struct engine_call *call)
{
    engine_comm_send(call->member->comm, &call->message, handle_submit);
}

static void engine_comm_post(struct posted_message posted)
{
    struct posted_message *copy = malloc(sizeof *copy);
    if (!copy) {
        free(posted.event);
        engine_comm_fail_from_control(
            posted.comm, &(struct error){COLL_ERR_NO_MEMORY, "colld is out of memory"});
        return;
    }
    *copy = posted;
    engine_comm_send(posted.comm, &copy->message, handle_posted);
}

void engine_comm_post_forget(struct engine_comm *comm, uint32_t member, uint32_t sync_point,
                             uint32_t id)
{
    engine_comm_post((struct posted_message){
        .comm = comm, .member = member, .sync_point = sync_point, .id = id});
}

void engine_comm_post_leave_event(struct engine_comm *comm, struct leave_event *event)
{
    engine_comm_post((struct posted_message){.comm = comm, .event = event});
}

void engine_comm_post_leave(struct engine_comm *comm, uint32_t member, bool died)
{
    comm->members[member].shared.died = died;
    engine_comm_send(comm, &comm->members[member].to_engine.leave, handle_leave);
}

void engine_comm_post_passed(struct engine_comm *comm, bool again)
{
    comm->to_engine.again = again;
    engine_comm_send(comm, &comm->to_engine.passed, handle_passed);
}

bool engine_comm_first_timeout(struct engine_comm *comm, uint32_t member)
{
    bool first = !comm->members[member].control.timed_out;
    comm->members[member].control.timed_out = true;
    return first;
}

void engine_comm_post_close(struct engine_comm *comm)
{
    engine_comm_send(comm, &comm->to_engine.close, handle_close);
}
