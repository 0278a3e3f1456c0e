#include "libclient/comm/release.h"

/* An idle hardware queue answers much sooner. */
#define PROBE_TIME (20 * MILLISECOND)

void release_add_hold(struct coll_comm *comm)
{
    atomic_fetch_add(&comm->desk->holds, 1);
}

static void release_prompt(struct coll_comm *comm)
{
    if (!board_halted(&comm->board))
        return;
    comm_ring(comm);
    if (!release_progress(comm, false))
        helper_wake(comm->client);
}

void release_drop_hold(struct coll_comm *comm)
{
    atomic_fetch_sub(&comm->desk->holds, 1);
    release_prompt(comm);
}

void release_end_hold(struct coll_comm *comm)
{
    if (atomic_exchange(&comm->holding, false))
        release_drop_hold(comm);
    else
        release_prompt(comm);
}

/*
 * A stream may share its hardware queue with the one that waits at the gate, and then its work
 * would run only after the release. Returns whether this one runs now.
 */
static bool stream_is_free(struct coll_comm *comm, void *stream, uint32_t gate)
{
    const struct gpu_driver *driver = comm->device->driver;
    int error = driver->stream_write32(stream, &comm->mapped_gates[gate].filled, 0);
    for (uint64_t end = clock_now() + PROBE_TIME;
         !error && driver->stream_query(stream) == GPU_NOT_READY; usleep(100))
        if (clock_now() > end)
            return false;
    return true;
}

/* A GPU that gives errors computes nothing more, so they end the order too. */
static void order_carry_out(struct coll_comm *comm, uint32_t gate, uint32_t state)
{
    struct poison_order *order = board_poison_order(&comm->board, comm->member, gate);
    void *stream = NULL;
    VISIT(visit, comm->device);
    bool usable = !visit.error && !visit.driver->stream_create(&stream);
    if ((!usable || stream_is_free(comm, stream, gate)) &&
        atomic_compare_exchange_strong(&order->state, &state, POISON_BY_RANK)) {
        for (size_t i = 0; usable && i < ARRAY_SIZE(order->ranges); i++)
            if (order->ranges[i].count)
                visit.driver->memory_fill((char *)(uintptr_t)order->address +
                                              order->ranges[i].offset,
                                          UINT8_MAX, order->ranges[i].count, stream);
        if (usable)
            visit.driver->stream_synchronize(stream);
        board_release_gate(&comm->board, comm->member, gate);
    }
    if (usable)
        visit.driver->stream_destroy(stream);
}

static bool order_is_orphaned(const struct coll_comm *comm, uint32_t state)
{
    if (state == POISON_BY_DAEMON)
        return dial_daemon_has_exited(&comm->client->dial);
    return state == POISON_REFUSED || (state == POISON_DUE && comm->client->lost);
}

/* A program that aborts knows of the failure, and that is its way out if no queue is free. */
static bool orders_progress(struct coll_comm *comm, bool may_block)
{
    bool done = true;
    for (uint32_t gate = 0; gate < board_gates_used(&comm->board, comm->member); gate++) {
        struct poison_order *order = board_poison_order(&comm->board, comm->member, gate);
        uint32_t state = atomic_load(&order->state);
        bool orphaned = order_is_orphaned(comm, state);
        if (orphaned && comm->aborted) {
            if (atomic_compare_exchange_strong(&order->state, &state, POISON_BY_RANK))
                board_release_gate(&comm->board, comm->member, gate);
        } else if (orphaned && may_block &&
                   atomic_load(&board_gate(&comm->board, comm->member, gate)->arrived)) {
            order_carry_out(comm, gate, state);
        }
        done &= !atomic_load(&order->state);
    }
    if (!done && may_block)
        dial_take_pulse(&comm->client->dial);
    return done;
}

bool release_progress(struct coll_comm *comm, bool may_block)
{
    if (!board_halted(&comm->board) || comm->released || atomic_load(&comm->desk->holds) ||
        !comm->mapped_gates)
        return true;
    if (!comm_daemon_has_let_go(comm, USE_GPU))
        return false;
    board_release_streams(&comm->board, comm->member);
    if (!orders_progress(comm, may_block))
        return false;
    comm->released = true;
    return true;
}

void release_await(struct coll_comm *comm)
{
    struct wait wait = {0};
    while (!release_progress(comm, true))
        comm_pause(comm, &wait, UINT64_MAX, false);
}
