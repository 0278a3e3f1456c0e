/*
 * Ranks that leave or die. Either way, calls that the rank had finished still complete elsewhere,
 * and a call that needs more of it fails at once. A death also fails the communicator unasked, as
 * soon as those finished calls are through.
 */
#include "base/text.h"
#include "daemon/engine/internal.h"

#define LAST_CALLS_GRACE (1 * SECOND)

struct leave_event *leave_event_new(size_t count)
{
    struct leave_event *leave_event =
        calloc(1, sizeof *leave_event + count * (sizeof(uint64_t) + sizeof(uint32_t)));
    if (leave_event) {
        leave_event->count = count;
        leave_event->finished = (void *)(leave_event + 1);
        leave_event->op_queues = (void *)(leave_event->finished + count);
    }
    return leave_event;
}

static uint64_t leave_event_finished(const struct leave_event *leave_event, uint32_t op_queue)
{
    for (size_t i = 0; i < leave_event->count; i++)
        if (leave_event->op_queues[i] == op_queue)
            return leave_event->finished[i];
    return 0;
}

static uint64_t queue_head_finished(const struct queue_head *head)
{
    uint64_t seq = atomic_load(&head->seq);
    return seq - (seq && atomic_load(&head->taken));
}

static void engine_comm_fail_for(struct engine_comm *engine_comm,
                                 const struct leave_event *leave_event, char *text, size_t size)
{
    text_append(text, size, ": ");
    rank_map_describe(engine_comm->rank_map, leave_event->rank, text, size);
    engine_comm_fail_with(engine_comm, COLL_ERR_PEER_LOST, "%s %s", text,
                          leave_event->died ? "exited or was killed without leaving"
                                            : "has left the communicator");
}

static void engine_comm_fail_without_call(struct engine_comm *engine_comm,
                                          const struct leave_event *leave_event)
{
    char text[ERROR_TEXT_SIZE] = "";
    text_append(text, sizeof text, "\"%s\"", engine_comm->rank_map->name);
    engine_comm_fail_for(engine_comm, leave_event, text, sizeof text);
}

void member_queue_check_leave_events(const struct member_queue *member_queue)
{
    struct engine_comm *engine_comm = member_queue->member->engine_comm;
    const struct leave_event *leave_event = engine_comm->first_gone;
    uint32_t theirs = COLLECTIVE_OP_QUEUE;
    if (member_queue->number != COLLECTIVE_OP_QUEUE) {
        leave_event = engine_comm->leave_events[op_queue_peer(member_queue->number)];
        theirs = op_queue_opposite(member_queue->number, member_queue->member->rank);
    }
    if (!leave_event || member_queue->current->seq <= leave_event_finished(leave_event, theirs))
        return;
    char text[ERROR_TEXT_SIZE] = "";
    call_describe(member_queue->current, text, sizeof text);
    engine_comm_fail_for(engine_comm, leave_event, text, sizeof text);
}

static bool member_has_caught_up(const struct member *member, const struct leave_event *leave_event)
{
    for (size_t i = 0; !member->gone && i < leave_event->count; i++) {
        uint32_t op_queue = leave_event->op_queues[i];
        if (op_queue != COLLECTIVE_OP_QUEUE && op_queue_peer(op_queue) != member->rank)
            continue;
        uint32_t own = op_queue == COLLECTIVE_OP_QUEUE
                           ? op_queue
                           : op_queue_opposite(op_queue, leave_event->rank);
        if (queue_head_finished(shm_queue_head(member->engine_comm->shm, member->index, own)) <
            leave_event->finished[i])
            return false;
    }
    return true;
}

void engine_comm_check_dead(struct engine_comm *engine_comm)
{
    bool caught_up = true;
    for (uint32_t member = 0; caught_up && member < engine_comm->member_count; member++)
        caught_up = member_has_caught_up(&engine_comm->members[member], engine_comm->dead);
    if (!engine_comm->failed && (caught_up || clock_now() > engine_comm->fail_by)) {
        engine_comm->failure_is_local = true;
        engine_comm_fail_without_call(engine_comm, engine_comm->dead);
    }
    engine_comm->polling = true;
}

void engine_comm_note_leave_event(struct engine_comm *engine_comm, struct leave_event *leave_event)
{
    if (!engine_comm->leave_events)
        engine_comm->leave_events = calloc(engine_comm->shm->size, sizeof(struct leave_event *));
    if (!engine_comm->leave_events || engine_comm->leave_events[leave_event->rank]) {
        engine_comm_fail_without_call(engine_comm, leave_event);
        free(leave_event);
        return;
    }
    engine_comm->leave_events[leave_event->rank] = leave_event;
    if (!engine_comm->first_gone ||
        leave_event_finished(leave_event, COLLECTIVE_OP_QUEUE) <
            leave_event_finished(engine_comm->first_gone, COLLECTIVE_OP_QUEUE))
        engine_comm->first_gone = leave_event;
    if (leave_event->died && !engine_comm->dead) {
        engine_comm->dead = leave_event;
        engine_comm->fail_by = clock_now() + LAST_CALLS_GRACE;
    }
}

static struct leave_event *member_count_calls(const struct member *member)
{
    const struct shm *shm = member->engine_comm->shm;
    size_t used = 0;
    for (uint32_t op_queue = 0; op_queue < op_queue_count(shm->size); op_queue++)
        used += queue_head_finished(shm_queue_head(shm, member->index, op_queue)) > 0;
    struct leave_event *leave_event = leave_event_new(used);
    if (!leave_event)
        return NULL;
    leave_event->count = 0;
    for (uint32_t op_queue = 0; op_queue < op_queue_count(shm->size) && leave_event->count < used;
         op_queue++) {
        uint64_t finished = queue_head_finished(shm_queue_head(shm, member->index, op_queue));
        leave_event->op_queues[leave_event->count] = op_queue;
        leave_event->finished[leave_event->count] = finished;
        leave_event->count += finished > 0;
    }
    return leave_event;
}

void member_depart(struct member *member)
{
    struct engine_comm *engine_comm = member->engine_comm;
    engine_comm_progress(engine_comm); /* Its stream may have just passed its last sync point. */
    member->gone = true;
    atomic_store(&member->rank_block->left, 1);
    shm_wake(engine_comm->shm, EVERY_MEMBER);

    struct leave_event *leave_event = engine_comm->failed ? NULL : member_count_calls(member);
    struct leave_event brief = {.rank = member->rank, .died = member->died};
    if (!leave_event) {
        engine_comm_fail_without_call(engine_comm, &brief);
        return;
    }
    leave_event->rank = brief.rank;
    leave_event->died = brief.died;
    engine_comm_note_leave_event(engine_comm, leave_event);
    if (!engine_comm->failed)
        member->leave_event = leave_event;
}
