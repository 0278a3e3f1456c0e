/*
 * Takes a closed net comm's ops off a thread's paths. Those whose memory a write may still touch
 * stay behind as *orphans*, until the other side answers or the link ends.
 */
#include "daemon/net/protocol/state.h"

static bool op_belongs(const struct op *op, const struct net_comm *net_comm)
{
    return op->member && op->member->net_comm == net_comm;
}

/* Returns whether a write may still come. */
static bool path_forsake_receives(struct path *path, const struct net_comm *net_comm)
{
    bool any = false, waits = false;
    op_for_each(receive, &path->awaited) {
        if (!op_belongs(receive, net_comm))
            continue;
        any = true;
        waits |= receive->cts.writable;
        if (!receive->cts.writable) {
            arrival_forget(receive);
            op_abandon(receive, NULL);
        }
    }
    struct op *revoke = any ? op_new_control(FRAME_REVOKE, 0) : NULL;
    if (revoke) {
        revoke->net_comm_id = net_comm->options.id;
        transmit_queue(path, revoke);
    }
    return waits;
}

/* Returns whether the provider still has a write. */
static bool path_forsake_sends(struct path *path, const struct net_comm *net_comm)
{
    bool waits = false;
    op_for_each(send, &path->bulk) {
        if (op_belongs(send, net_comm)) {
            transmit_control(path, FRAME_CANCEL, send->cts.target.imm_data);
            op_abandon(send, NULL);
        }
    }
    op_for_each(send, &path->unacked) {
        waits |= op_belongs(send, net_comm) && send->writing;
        if (op_belongs(send, net_comm) && !send->writing)
            op_abandon(send, NULL);
    }
    return waits;
}

/* Answers every CTS that the net comm has taken, and asks for the answers to those that it gave. */
void paths_forsake(struct progress_thread *thread, const struct net_comm *net_comm)
{
    list_for_each(struct path, path, &thread->open, in_open) {
        bool was_shared = !list_empty(&path->shares);
        shares_release(path);
        op_for_each(op, &path->frames)
            if (op_belongs(op, net_comm))
                op_abandon(op, NULL);
        bool waits = path_forsake_receives(path, net_comm);
        waits |= path_forsake_sends(path, net_comm);
        path->flow.may_have_orphans |= waits;
        if (waits)
            watch_start(path);
        shares_gather(path);
        if (was_shared)
            transmit_mark_busy(path);
    }
}
