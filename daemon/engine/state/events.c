#include "daemon/engine/state/events.h"

#include "daemon/engine/state/thread.h"

/* --- On the control loop --- */

static void deliver_opened(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_control.opened);
    comm->control.listener->opened(comm->control.context);
}

static void deliver_failed(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_control.failed);
    if (!comm->control.failure_posted) {
        comm->control.failure_posted = true;
        comm->control.listener->failed(comm->control.context, &comm->to_control.err,
                                       !comm->to_control.failure_is_local);
    }
}

static void deliver_stalled(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_control.stalled);
    comm->control.listener->stalled(comm->control.context, comm->to_control.stall.member,
                                    comm->to_control.stall.op_queue,
                                    comm->to_control.stall.timeout_ms);
}

static void deliver_passed(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_control.passed);
    comm->control.listener->passed(comm->control.context, comm->to_control.found);
}

static void deliver_left(struct message *message)
{
    struct member *member = CONTAINER_OF(message, struct member, to_control.left);
    member->comm->control.listener->left(member->comm->control.context, member->to_control.event);
}

static void deliver_closed(struct message *message)
{
    struct engine_comm *comm = COMM_OF(message, to_control.closed);
    for (uint32_t rank = 0; comm->leaves.of_rank && rank < comm->shm->size; rank++)
        free(comm->leaves.of_rank[rank]);
    free(comm->leaves.of_rank);
    free(comm->backlog.sent);
    comm->control.listener->closed(comm->control.context);
    free(comm);
}

/* --- On the engine's thread --- */

static void engine_comm_tell(const struct engine_comm *comm, struct message *message,
                             void (*run)(struct message *))
{
    mailbox_post_to(engine_thread.control, account_share(comm->rank_map->account, THREAD_CONTROL),
                    message, run);
}

void engine_comm_tell_opened(struct engine_comm *comm)
{
    engine_comm_tell(comm, &comm->to_control.opened, deliver_opened);
}

void engine_comm_tell_failed(struct engine_comm *comm)
{
    engine_comm_tell(comm, &comm->to_control.failed, deliver_failed);
}

void engine_comm_tell_closed(struct engine_comm *comm)
{
    engine_comm_tell(comm, &comm->to_control.closed, deliver_closed);
}

void engine_comm_tell_passed(struct engine_comm *comm, bool found)
{
    comm->to_control.found = found;
    engine_comm_tell(comm, &comm->to_control.passed, deliver_passed);
}

void member_tell_left(struct member *member)
{
    engine_comm_tell(member->comm, &member->to_control.left, deliver_left);
}

void engine_comm_tell_stalled(struct engine_comm *comm, const struct engine_call *call)
{
    if (comm->stalled)
        return;
    comm->stalled = true;
    comm->to_control.stall.member = call->member->index;
    comm->to_control.stall.op_queue = call->request.op_queue;
    comm->to_control.stall.timeout_ms = call->request.timeout_ms;
    engine_comm_tell(comm, &comm->to_control.stalled, deliver_stalled);
}
