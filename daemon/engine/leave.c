#include "daemon/engine/leave.h"

#include "base/text.h"
#include "daemon/engine/state/engine_call.h"
#include "daemon/engine/state/failure.h"
#include "proto/recorder.h"

#define LAST_CALLS_GRACE (1 * SECOND)

static uint64_t queue_head_finished(const struct queue_head *head)
{
    uint64_t seq = atomic_load(&head->seq);
    return seq - (seq && atomic_load(&head->taken));
}

static void engine_comm_fail_for(struct engine_comm *comm, const struct leave_event *event,
                                 char *text, size_t size)
{
    text_append(text, size, ": ");
    rank_map_describe(comm->rank_map, event->rank, text, size);
    engine_comm_fail_with(comm, COLL_ERR_PEER_LOST, "%s %s", text, leave_reason(event->died));
}

static void engine_comm_fail_without_call(struct engine_comm *comm, const struct leave_event *event)
{
    char text[ERROR_TEXT_SIZE] = "";
    text_append(text, sizeof text, "\"%s\"", comm->rank_map->name);
    engine_comm_fail_for(comm, event, text, sizeof text);
}

void member_queue_check_leaves(const struct member_queue *member_queue)
{
    struct engine_comm *comm = member_queue->member->comm;
    const struct leave_event *event = comm->leaves.first_gone;
    uint32_t theirs = COLLECTIVE_OP_QUEUE;
    if (member_queue->number != COLLECTIVE_OP_QUEUE) {
        event = comm->leaves.of_rank[op_queue_peer(member_queue->number)];
        theirs = op_queue_opposite(member_queue->number, member_queue->member->rank);
    }
    if (!event || member_queue->current->seq <= leave_event_finished(event, theirs))
        return;
    char text[ERROR_TEXT_SIZE] = "";
    engine_call_describe(member_queue->current, text, sizeof text);
    engine_comm_fail_for(comm, event, text, sizeof text);
}

static bool member_has_caught_up(const struct member *member, const struct leave_event *event)
{
    for (size_t i = 0; !member->gone && i < event->count; i++) {
        uint32_t op_queue = event->op_queues[i];
        if (op_queue != COLLECTIVE_OP_QUEUE && op_queue_peer(op_queue) != member->rank)
            continue;
        uint32_t own =
            op_queue == COLLECTIVE_OP_QUEUE ? op_queue : op_queue_opposite(op_queue, event->rank);
        if (queue_head_finished(shm_queue_head(member->comm->shm, member->index, own)) <
            event->finished[i])
            return false;
    }
    return true;
}

/* A leave event counts no kernels' calls. With kernel logs, a member's number is its rank. */
static bool kernels_have_caught_up(const struct member *member, uint32_t dead)
{
    const struct shm *shm = member->comm->shm;
    const uint32_t op_queues[] = {COLLECTIVE_OP_QUEUE, op_queue_with(dead, false),
                                  op_queue_with(dead, true)};
    for (size_t i = 0; !member->gone && shm_has_kernel_logs(shm) && i < ARRAY_SIZE(op_queues); i++)
        if (shm_kernels_finished(shm, member->index, op_queues[i]) <
            shm_kernels_finished(
                shm, dead, i ? op_queue_opposite(op_queues[i], member->rank) : COLLECTIVE_OP_QUEUE))
            return false;
    return true;
}

void engine_comm_check_dead(struct engine_comm *comm)
{
    bool caught_up = true;
    for (uint32_t member = 0; caught_up && member < comm->member_count; member++)
        caught_up = member_has_caught_up(&comm->members[member], comm->leaves.dead) &&
                    kernels_have_caught_up(&comm->members[member], comm->leaves.dead->rank);
    if (!comm->failed && (caught_up || clock_now() > comm->leaves.fail_by)) {
        comm->to_control.failure_is_local = true;
        engine_comm_fail_without_call(comm, comm->leaves.dead);
    }
    comm->schedule.polling = true;
}

void engine_comm_note_leave(struct engine_comm *comm, struct leave_event *event)
{
    if (!comm->leaves.of_rank)
        comm->leaves.of_rank = calloc(comm->shm->size, sizeof(struct leave_event *));
    if (!comm->leaves.of_rank || comm->leaves.of_rank[event->rank]) {
        engine_comm_fail_without_call(comm, event);
        free(event);
        return;
    }
    comm->leaves.of_rank[event->rank] = event;
    if (!comm->leaves.first_gone ||
        leave_event_finished(event, COLLECTIVE_OP_QUEUE) <
            leave_event_finished(comm->leaves.first_gone, COLLECTIVE_OP_QUEUE))
        comm->leaves.first_gone = event;
    if (event->died && !comm->leaves.dead) {
        comm->leaves.dead = event;
        comm->leaves.fail_by = clock_now() + LAST_CALLS_GRACE;
    }
}

static struct leave_event *member_count_calls(const struct member *member)
{
    const struct shm *shm = member->comm->shm;
    size_t used = 0;
    for (uint32_t op_queue = 0; op_queue < op_queue_count(shm->size); op_queue++)
        used += queue_head_finished(shm_queue_head(shm, member->index, op_queue)) > 0;
    struct leave_event *event = leave_event_new(used);
    if (!event)
        return NULL;
    event->count = 0;
    for (uint32_t op_queue = 0; op_queue < op_queue_count(shm->size) && event->count < used;
         op_queue++) {
        uint64_t finished = queue_head_finished(shm_queue_head(shm, member->index, op_queue));
        event->op_queues[event->count] = op_queue;
        event->finished[event->count] = finished;
        event->count += finished > 0;
    }
    return event;
}

void member_leave(struct member *member)
{
    struct engine_comm *comm = member->comm;
    member->gone = true;
    atomic_store(&member->rank_block->left, 1);
    shm_wake(comm->shm, EVERY_MEMBER);

    struct leave_event *event = comm->failed ? NULL : member_count_calls(member);
    struct leave_event brief = {.rank = member->rank, .died = member->shared.died};
    if (!event) {
        engine_comm_fail_without_call(comm, &brief);
        return;
    }
    event->rank = brief.rank;
    event->died = brief.died;
    engine_comm_note_leave(comm, event);
    if (!comm->failed)
        member->to_control.event = event;
}
