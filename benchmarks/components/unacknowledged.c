#include "benchmarks/components/unacknowledged.h"

#include "daemon/net/protocol/state.h"

atomic_bool unacknowledged;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
__typeof__(resend_copies_first) __real_resend_copies_first, __wrap_resend_copies_first;
__typeof__(resend_retain) __real_resend_retain, __wrap_resend_retain;
__typeof__(transmit_queue) __real_transmit_queue, __wrap_transmit_queue;
__typeof__(transmit_flush) __real_transmit_flush, __wrap_transmit_flush;

bool __wrap_resend_copies_first(const struct path *path, const struct op *op)
{
    return !unacknowledged && __real_resend_copies_first(path, op);
}

void __wrap_resend_retain(struct path *path, struct op *op)
{
    if (unacknowledged)
        op_finish(op, true);
    else
        __real_resend_retain(path, op);
}

void __wrap_transmit_queue(struct path *path, struct op *op)
{
    if (unacknowledged && op->frame_type == FRAME_DONE)
        op_finish(op, true);
    else
        __real_transmit_queue(path, op);
}

bool __wrap_transmit_flush(struct progress_thread *thread)
{
    bool moved = __real_transmit_flush(thread);
    if (!moved || !unacknowledged)
        return moved;
    list_for_each(struct path, path, &thread->open, in_open) {
        op_for_each(send, &path->unacked) {
            send->acked = true;
            if (!send->writing)
                op_finish(send, true);
        }
    }
    return true;
}
// NOLINTEND(bugprone-reserved-identifier)
