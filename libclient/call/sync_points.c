#include "libclient/call/sync_points.h"

#include "libclient/progress/progress.h"
#include <collclient_private.h>

struct gates {
    struct list free, lent;
    uint32_t used; /* those beyond were never touched */
    struct device *pinned_for;
    struct loan {
        struct list node;
        const struct track *track;
        uint64_t ticket, mark;
    } loans[BOARD_GATES];
};

static struct gate *gate_of(const struct coll_comm *comm, const struct loan *loan)
{
    return board_gate(&comm->board, comm->member, (uint32_t)(loan - comm->gates->loans));
}

/* The daemon opens the gate before it retires the ticket, so a zero now is the stream's. */
static bool loan_is_over(const struct coll_comm *comm, const struct loan *loan)
{
    return (int64_t)(atomic_load(&loan->track->seat->retired) - loan->ticket) > 0 &&
           !atomic_load(&gate_of(comm, loan)->go.value);
}

static bool gates_reap(struct coll_comm *comm, bool thoroughly)
{
    struct gates *gates = comm->gates;
    list_for_each(struct loan, loan, &gates->lent, node) {
        if (loan_is_over(comm, loan))
            gate_return(comm, (uint32_t)(loan - gates->loans));
        else if (!thoroughly)
            break;
    }
    return !list_empty(&gates->free);
}

static coll_status gates_create(struct coll_comm *comm, struct fault *fault)
{
    if (comm->gates)
        return COLL_OK;
    if (!(comm->gates = malloc(sizeof *comm->gates)))
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    memset(comm->gates, 0, offsetof(struct gates, loans));
    list_init(&comm->gates->free);
    list_init(&comm->gates->lent);
    return COLL_OK;
}

coll_status gate_take(struct coll_comm *comm, uint32_t *gate, struct fault *fault)
{
    if (gates_create(comm, fault))
        return fault->status;
    struct gates *gates = comm->gates;
    if (!list_empty(&gates->free) || gates_reap(comm, gates->used == BOARD_GATES)) {
        *gate = (uint32_t)(list_first(&gates->free, struct loan, node) - gates->loans);
        list_remove(&gates->loans[*gate].node);
    } else if (gates->used < BOARD_GATES) {
        *gate = gates->used++;
        atomic_store(&comm->desk->gates_used, gates->used);
        list_init(&gates->loans[*gate].node);
    } else {
        *gate = NO_GATE;
    }
    return COLL_OK;
}

/* The streams' calls may be behind ones that the host drives. */
static bool some_gate_is_free(void *comm)
{
    while (comm_progress(comm))
        continue;
    return gates_reap(comm, true);
}

coll_status gate_await(struct coll_comm *comm, uint32_t *gate, struct fault *fault)
{
    if (gate_take(comm, gate, fault) || *gate != NO_GATE)
        return comm->gates ? COLL_OK : fault->status;
    if (list_empty(&comm->gates->lent))
        return fault_set(fault, COLL_ERR_LIMIT,
                         "a communicator can have at most %d graphs and grouped calls at once",
                         BOARD_GATES);
    if (!comm_await(comm, some_gate_is_free, comm, UINT64_MAX, false))
        return comm_verdict(comm, fault);
    return gate_take(comm, gate, fault);
}

void gate_return(struct coll_comm *comm, uint32_t gate)
{
    struct list *node = &comm->gates->loans[gate].node;
    list_remove(node);
    list_append(comm->gates->free.next, node);
}

void gate_lend(struct coll_comm *comm, uint32_t gate, const struct track *track, uint64_t ticket)
{
    struct loan *loan = &comm->gates->loans[gate];
    loan->track = track;
    loan->ticket = ticket;
    loan->mark = ++comm->calls_enqueued;
    list_append(&comm->gates->lent, &loan->node);
}

int colld_stream_marks(coll_comm *comm, struct stream_marks *marks)
{
    if (comm_check(comm, "a call on a stream"))
        return true;
    comm_lock(comm);
    *marks = (struct stream_marks){comm->calls_enqueued, comm->calls_captured};
    comm_unlock(comm);
    return board_halted(&comm->board);
}

static bool loans_are_over(const struct coll_comm *comm, uint64_t after, uint64_t until)
{
    list_for_each(struct loan, loan, &comm->gates->lent, node) {
        if (loan->mark > until)
            break;
        if (loan->mark > after && !loan_is_over(comm, loan))
            return false;
    }
    return true;
}

int colld_streams_passed(coll_comm *comm, uint64_t after, uint64_t until)
{
    if (comm_check(comm, "a call on a stream"))
        return false;
    comm_lock(comm);
    bool passed = !comm->gates || loans_are_over(comm, after, until);
    comm_unlock(comm);
    return passed && !board_halted(&comm->board);
}

coll_status gates_map(struct coll_comm *comm, struct device *device, struct fault *fault)
{
    if (gates_create(comm, fault))
        return fault->status;
    if (comm->gates->pinned_for)
        return COLL_OK;
    void *mapped;
    int error = device->driver->host_register(board_gate(&comm->board, comm->member, 0),
                                              comm->board.gates_bytes, &mapped);
    if (device_check(device, error, "pin the communicator's board", fault))
        return fault->status;
    comm->gates->pinned_for = device;
    comm->mapped_gates = mapped;
    return COLL_OK;
}

static bool gates_have_arrival(const struct coll_comm *comm)
{
    for (uint32_t gate = 0; gate < comm->gates->used; gate++)
        if (atomic_load(&board_gate(&comm->board, comm->member, gate)->arrived))
            return true;
    return false;
}

bool gates_hold_a_stream(const struct coll_comm *comm)
{
    return comm->gates && !board_halted(&comm->board) && gates_have_arrival(comm);
}

/* A replay shows only once it has arrived: then at its gate, in its seat, and at its gate again. */
static bool streams_have_passed(void *context)
{
    struct coll_comm *comm = context;
    gates_reap(comm, false);
    if (!list_empty(&comm->gates->lent) || gates_have_arrival(comm))
        return false;
    list_for_each(struct track, track, &comm->all_tracks, in_comm)
        if (atomic_load(&track->seat->taken))
            return false;
    for (uint32_t gate = 0; gate < comm->gates->used; gate++)
        if (atomic_load(&board_gate(&comm->board, comm->member, gate)->go.value))
            return false;
    return true;
}

void gates_await_streams(struct coll_comm *comm)
{
    if (comm->mapped_gates)
        comm_await(comm, streams_have_passed, comm, UINT64_MAX, false);
}

/* Unpinning waits for the streams, so none may still wait here. */
void gates_clear(struct coll_comm *comm)
{
    struct gates *gates = comm->gates;
    if (gates && gates->pinned_for) {
        struct gate *first = board_gate(&comm->board, comm->member, 0);
        for (uint32_t gate = 0; gate < gates->used; gate++)
            atomic_store(&first[gate].go.failed, 1);
        VISIT(visit, gates->pinned_for);
        if (!visit.error)
            visit.driver->host_unregister(first);
    }
    free(gates);
}
