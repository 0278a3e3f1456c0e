#include "daemon/ras/job.h"

#include "daemon/ras/selector.h"

static bool communicator_has_process(const struct communicator *communicator,
                                     const struct session *session)
{
    for (uint32_t member = 0; member < communicator->rank_map.shm.members; member++) {
        const struct membership *membership = communicator->memberships[member];
        if (membership && (membership->session == session ||
                           (session->pid && membership->session->pid == session->pid)))
            return true;
    }
    return false;
}

bool communicators_share_process(const struct communicator *first,
                                 const struct communicator *second)
{
    if (first == second || first->user != second->user)
        return first == second;
    for (uint32_t member = 0; member < first->rank_map.shm.members; member++)
        if (first->memberships[member] &&
            communicator_has_process(second, first->memberships[member]->session))
            return true;
    return false;
}

bool selector_picks_job(const char *selector, const struct communicator *communicator)
{
    if (selector_picks(selector, communicator))
        return true;
    list_for_each(struct communicator, other, communicators_all(), node)
        if (selector_picks(selector, other) && communicators_share_process(communicator, other))
            return true;
    return false;
}
