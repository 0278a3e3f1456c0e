#include "daemon/engine/progress.h"

#include "daemon/engine/engine_queue.h"
#include "daemon/engine/intake.h"
#include "daemon/engine/leave.h"
#include "daemon/engine/release.h"
#include "daemon/engine/state/events.h"
#include "daemon/engine/state/thread.h"

static enum comm_progress engine_comm_wind_down(struct engine_comm *comm)
{
    list_for_each(struct engine_queue, queue, &comm->queues, in_comm)
        if (engine_queue_is_quiet(queue))
            engine_queue_free(queue);
    if ((comm->failed && !engine_comm_release_streams(comm)) || !list_empty(&comm->queues))
        return PROGRESS_NONE;
    for (uint32_t member = 0; member < comm->member_count; member++)
        member_clear(&comm->members[member]);
    if (!comm->closing || comm->net_holds)
        return PROGRESS_NONE;
    engine_thread_remove(comm);
    engine_comm_tell_closed(comm);
    return PROGRESS_CLOSED;
}

enum comm_progress engine_comm_progress(struct engine_comm *comm)
{
    comm->schedule.polling = comm->schedule.arriving = false;
    if (comm->failed || comm->closing)
        return engine_comm_wind_down(comm);
    bool moved = false;
    for (uint32_t member = 0; member < comm->member_count; member++)
        moved |= member_progress(&comm->members[member]);
    list_for_each(struct engine_queue, queue, &comm->active_queues, in_active)
        moved |= !comm->failed && !comm->schedule.arriving && engine_queue_progress(queue);
    /* The first op queue may have used up the allowance, so another comes first next time. */
    if (comm->schedule.allowance <= 0 && !list_empty(&comm->active_queues)) {
        struct list *first = comm->active_queues.next;
        list_remove(first);
        list_append(&comm->active_queues, first);
    }
    for (uint32_t member = 0; comm->leaves.of_rank && member < comm->member_count; member++)
        member_answer_about_leaves(&comm->members[member]);
    if (comm->leaves.dead)
        engine_comm_check_dead(comm);
    return moved || comm->failed ? PROGRESS_SOME : PROGRESS_NONE;
}
