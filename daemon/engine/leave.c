#include "daemon/engine/leave.h"

#include "base/text.h"
#include "daemon/engine/backlog.h"
#include "daemon/engine/state/engine_call.h"
#include "daemon/engine/state/failure.h"
#include "proto/recorder.h"

#define LAST_CALLS_GRACE (1 * SECOND)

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

/* This goes by the counts, since the calls of other op queues may have displaced the record. */
void member_check_leaves(const struct member *member, uint32_t op_queue)
{
    struct engine_comm *comm = member->comm;
    const struct leave_event *event = comm->leaves.first_gone;
    uint32_t theirs = COLLECTIVE_OP_QUEUE;
    if (op_queue != COLLECTIVE_OP_QUEUE) {
        event = comm->leaves.of_rank[op_queue_peer(op_queue)];
        theirs = op_queue_opposite(op_queue, member->rank);
    }
    uint64_t first = event ? shm_seq_under_way(comm->shm, member->index, op_queue) : 0;
    uint64_t needed = first ? max_u64(first, leave_event_finished(event, theirs) + 1) : 0;
    if (!first || member->gone || shm_seq_started(comm->shm, member->index, op_queue) < needed)
        return;
    char text[ERROR_TEXT_SIZE] = "";
    struct call_record call;
    if (shm_find_call(comm->shm, member->index, op_queue, needed, &call))
        rank_map_describe_call(comm->rank_map, &call, text, sizeof text);
    else
        text_append(text, sizeof text, "a call of %s on \"%s\"",
                    RANK_NAME(comm->rank_map->global_ranks, member->rank), comm->rank_map->name);
    engine_comm_fail_for(comm, event, text, sizeof text);
}

void member_answer_about_leaves(const struct member *member)
{
    const struct engine_comm *comm = member->comm;
    if (!atomic_load(&member->rank_block->asks_about_leaves))
        return;
    atomic_store(&member->rank_block->asks_about_leaves, 0);
    for (uint32_t op_queue = 0; !comm->failed && op_queue < op_queue_count(comm->shm->size);
         op_queue++)
        member_check_leaves(member, op_queue);
}

static bool member_has_caught_up(const struct member *member, const struct leave_event *event)
{
    for (size_t i = 0; !member->gone && i < event->count; i++) {
        uint32_t op_queue = event->op_queues[i];
        if (op_queue != COLLECTIVE_OP_QUEUE && op_queue_peer(op_queue) != member->rank)
            continue;
        uint32_t own =
            op_queue == COLLECTIVE_OP_QUEUE ? op_queue : op_queue_opposite(op_queue, event->rank);
        if (shm_calls_finished(member->comm->shm, member->index, own) < event->finished[i])
            return false;
    }
    return true;
}

static bool members_have_caught_up(const struct engine_comm *comm, const struct leave_event *event)
{
    for (uint32_t member = 0; event && member < comm->member_count; member++)
        if (!member_has_caught_up(&comm->members[member], event))
            return false;
    return true;
}

/* A call that has met its peers in the direct lane does not ask whether they have gone since. */
static void members_check_calls_with(const struct member *dead)
{
    const struct engine_comm *comm = dead->comm;
    const uint32_t op_queues[] = {COLLECTIVE_OP_QUEUE, op_queue_with(dead->rank, false),
                                  op_queue_with(dead->rank, true)};
    for (uint32_t member = 0; member < comm->member_count; member++)
        for (size_t i = 0; !comm->members[member].gone && i < ARRAY_SIZE(op_queues); i++)
            member_check_leaves(&comm->members[member], op_queues[i]);
}

void engine_comm_check_dead(struct engine_comm *comm)
{
    const struct comm_leaves *leaves = &comm->leaves;
    comm->schedule.polling = true;
    bool caught_up =
        members_have_caught_up(comm, leaves->dead) && members_have_caught_up(comm, leaves->crashed);
    if (comm->failed || (!caught_up && clock_now() <= leaves->grace_ends))
        return;
    if (leaves->crashed || backlog_advance(comm)) {
        comm->to_control.failure_is_local = true;
        engine_comm_fail_without_call(comm, leaves->crashed ? leaves->crashed : leaves->dead);
        return;
    }
    for (uint32_t member = 0; member < comm->member_count; member++)
        if (comm->members[member].gone && comm->members[member].shared.died)
            members_check_calls_with(&comm->members[member]);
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
    if (event->died && !comm->leaves.dead)
        comm->leaves.dead = event;
    if (event->died && !event->exited_well && !comm->leaves.crashed)
        comm->leaves.crashed = event;
    if (event == comm->leaves.dead || event == comm->leaves.crashed)
        comm->leaves.grace_ends = clock_now() + LAST_CALLS_GRACE;
    atomic_fetch_add(&comm->shm->header->leaves, 1);
    shm_wake(comm->shm, EVERY_MEMBER);
}

static struct leave_event *member_count_calls(const struct member *member)
{
    const struct shm *shm = member->comm->shm;
    size_t used = 0;
    for (uint32_t op_queue = 0; op_queue < op_queue_count(shm->size); op_queue++)
        used += shm_calls_finished(shm, member->index, op_queue) > 0;
    struct leave_event *event = leave_event_new(used);
    if (!event)
        return NULL;
    event->count = 0;
    for (uint32_t op_queue = 0; op_queue < op_queue_count(shm->size) && event->count < used;
         op_queue++) {
        uint64_t finished = shm_calls_finished(shm, member->index, op_queue);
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
    event->exited_well = brief.died && atomic_load(&member->rank_block->exits_well);
    engine_comm_note_leave(comm, event);
    if (!comm->failed)
        member->to_control.event = event;
}
