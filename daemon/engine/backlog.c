#include "daemon/engine/backlog.h"

#include "daemon/engine/state/events.h"
#include "daemon/engine/state/failure.h"
#include "proto/collective/flags.h"
#include "proto/recorder.h"

/* Of a rank on another node, only its leave event tells. */
static uint64_t sends_finished(const struct member *receiver, uint32_t sender)
{
    const struct engine_comm *comm = receiver->comm;
    const struct leave_event *event = comm->leaves.of_rank[sender];
    uint32_t op_queue = op_queue_with(receiver->rank, false);
    if (event)
        return leave_event_finished(event, op_queue);
    return rank_map_is_local(comm->rank_map, sender)
               ? shm_calls_finished(comm->shm, comm->rank_map->placement.member_of[sender],
                                    op_queue)
               : 0;
}

static void member_count_messages(const struct member *receiver, uint64_t *sent)
{
    const struct engine_comm *comm = receiver->comm;
    for (uint32_t sender = 0; sender < comm->shm->size; sender++)
        sent[sender] = sends_finished(receiver, sender);
    if (comm->net_comm && comm->rank_map->flags & COMM_BUFFERS_SENDS)
        net_comm_held_sends(comm->net_comm, receiver->index, sent);
}

static bool member_has_taken_messages(const struct member *receiver, struct backlog *backlog)
{
    const struct shm *shm = receiver->comm->shm;
    if (!backlog->counted)
        member_count_messages(receiver, backlog->sent);
    backlog->counted = true;
    for (; backlog->sender < shm->size; backlog->sender++) {
        uint64_t sent = backlog->sent[backlog->sender];
        if (sent &&
            shm_calls_finished(shm, receiver->index, op_queue_with(backlog->sender, true)) < sent)
            return false;
    }
    return true;
}

/* Returns whether the pass is at its end. */
static bool pass_advance(struct engine_comm *comm)
{
    struct backlog *backlog = &comm->backlog;
    for (; backlog->receiver < comm->member_count; backlog->receiver++) {
        const struct member *receiver = &comm->members[backlog->receiver];
        if (!receiver->gone && !member_has_taken_messages(receiver, backlog)) {
            backlog->found = true;
            return false;
        }
        backlog->sender = 0;
        backlog->counted = false;
    }
    return true;
}

void backlog_end_pass(struct engine_comm *comm, bool again)
{
    struct backlog *backlog = &comm->backlog;
    *backlog = (struct backlog){.phase = again ? BACKLOG_IN_PASS : BACKLOG_OVER,
                                .passes = backlog->passes + 1,
                                .sent = backlog->sent};
}

bool backlog_advance(struct engine_comm *comm)
{
    struct backlog *backlog = &comm->backlog;
    if (!backlog->sent && !(backlog->sent = calloc(comm->shm->size, sizeof *backlog->sent))) {
        engine_comm_fail_with(comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return false;
    }
    if (backlog->phase != BACKLOG_IN_PASS || !pass_advance(comm))
        return backlog->phase == BACKLOG_OVER;
    backlog->phase = BACKLOG_AWAITS_NODES;
    if (comm->rank_map->placement.node_count > 1)
        engine_comm_tell_passed(comm, backlog->found);
    else
        backlog_end_pass(comm, backlog->found && backlog->passes < comm->shm->size);
    return backlog->phase == BACKLOG_OVER;
}
