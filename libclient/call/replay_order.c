#include "libclient/call/replay_order.h"

#include "libclient/call/call.h"

static _Atomic uint32_t *claim_of(const struct call *call)
{
    return board_claim(&call->comm->board, call->comm->member, call->track->number);
}

/* Sets *later if earlier replays are still under way, so that the claim lands after them. */
static int claim_tickets(const struct call *call, uint64_t tickets, bool *later)
{
    struct replays *replays = &call->track->replays;
    VISIT(visit, replays->device);
    int error = visit.error ? visit.error : visit.driver->event_query(replays->event);
    if (!error)
        atomic_store(claim_of(call), (uint32_t)tickets);
    if (!(*later = error == GPU_NOT_READY))
        return error;
    uint32_t *mapped = (uint32_t *)&call->comm->mapped_gates[BOARD_GATES] + call->track->number;
    error = replays->stream ? 0 : visit.driver->stream_create(&replays->stream);
    if (!error)
        error = visit.driver->stream_wait_event(replays->stream, replays->event);
    if (!error)
        error = visit.driver->stream_write32(replays->stream, mapped, (uint32_t)tickets);
    return error ? error : visit.driver->event_record(replays->event, replays->stream);
}

int replays_add_graph(struct call *call)
{
    struct replays *replays = &call->track->replays;
    const struct gpu_driver *driver = call->device->driver;
    int error = replays->event ? 0 : driver->event_create(&replays->event);
    if (!replays->device)
        replays->device = call->device;
    /* Calls that came while no graph lived have not recorded the event. */
    if (!replays->graphs++ && !error)
        error = claim_tickets(call, call->track->tickets, &(bool){false});
    return error ? error : driver->capture_wait_event(call->order.stream, replays->event);
}

int replays_follow(struct call *call)
{
    /* A claim that fell 2^31 calls behind would seem to be ahead. */
    uint32_t claim = atomic_load(claim_of(call));
    uint32_t retired = (uint32_t)atomic_load(&call->track->seat->retired);
    if ((int32_t)(claim - retired) < 0)
        atomic_compare_exchange_strong(claim_of(call), &claim, retired);
    return call->device->driver->stream_wait_event(call->order.stream, call->track->replays.event);
}

/* Only a stream of its own GPU can record an event. */
int replays_precede(struct call *call)
{
    const struct replays *replays = &call->track->replays;
    if (call->device != replays->device)
        return claim_tickets(call, call->request.ticket + 1, &(bool){false});
    return call->device->driver->event_record(replays->event, call->order.stream);
}

int replays_claim(struct call *call)
{
    const struct replays *replays = &call->track->replays;
    bool later = false;
    int error = claim_tickets(call, call->track->tickets + 1, &later);
    return error || !later
               ? error
               : call_record_event(call, CALL_REPLAYS, replays->device, replays->stream);
}

void replays_clear(struct replays *replays)
{
    if (!replays->device)
        return;
    VISIT(visit, replays->device);
    if (visit.error)
        return;
    visit.driver->event_destroy(replays->event);
    visit.driver->stream_destroy(replays->stream);
}
