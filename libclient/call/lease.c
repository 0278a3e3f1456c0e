#include "libclient/call/lease.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/release.h"
#include "libclient/memory/memory.h"

/* Revocation would leave the GPU with the old pages. */
static bool range_is_pinned(struct byte_range range)
{
    const struct gpu_driver *driver = gpu_driver_in_use();
    struct gpu_pointer first, last;
    if (!driver || !range.bytes)
        return false;
    driver->pointer_describe(range.start, &first);
    driver->pointer_describe(range.start + range.bytes - 1, &last);
    return first.memory == GPU_MEMORY_PINNED || last.memory == GPU_MEMORY_PINNED;
}

static bool lease_begin(struct call *call)
{
    if (call->spec.mode == MODE_STREAM && !call->host.held_sync_point)
        return false;
    /* A later call on a stream may write to this buffer as soon as a failure releases it. */
    if (call->spec.mode == MODE_REQUEST && !call->host.holds_streams) {
        call->host.holds_streams = true;
        release_add_hold(call->comm);
    }
    return true;
}

bool lease_open(struct call *call, enum side side)
{
    struct byte_range range = operand_range(call, side);
    return call->host.leased[side] = call->spec.operands[side].region &&
                                     !memory_is_revoked(call->comm->client, range) &&
                                     !range_is_pinned(range) && lease_begin(call);
}

bool lease_open_private(struct call *call)
{
    return call->host.single_copy = lease_begin(call);
}

void lease_close(struct call *call)
{
    if (call->host.holds_streams)
        release_drop_hold(call->comm);
    call->host.holds_streams = false;
}

bool lease_check(struct call *call)
{
    if (!call->host.leased[SIDE_OUTPUT] ||
        !memory_is_revoked(call->comm->client, operand_range(call, SIDE_OUTPUT)))
        return true;
    comm_fail(call->comm,
              &(struct error){COLL_ERR_ABORTED, "its output shares a page with a buffer of a call "
                                                "that failed on another communicator"});
    return false;
}
