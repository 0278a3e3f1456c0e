#include "libclient/gates.h"

#include "libclient/progress.h"

#define RELEASE_TIME (1 * SECOND)

struct gates {
    struct list free, lent;
    uint32_t used; /* those beyond were never touched */
    struct device *pinned_for;
    struct gate *mapped;
    struct loan {
        struct list node;
        const struct track *track;
        uint64_t ticket;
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

coll_status gate_await(struct coll_comm *comm, uint64_t timeout_ms, uint32_t *gate,
                       struct fault *fault)
{
    if (gate_take(comm, gate, fault) || *gate != NO_GATE)
        return comm->gates ? COLL_OK : fault->status;
    if (list_empty(&comm->gates->lent))
        return fault_set(fault, COLL_ERR_LIMIT,
                         "a communicator can have at most %d graphs and grouped calls at once",
                         BOARD_GATES);
    if (!comm_await(comm, some_gate_is_free, comm, deadline_after(timeout_ms), false))
        return fault_set(fault, COLL_ERR_TIMEOUT, "its streams ran none of %d calls in %llu ms",
                         BOARD_GATES, (unsigned long long)timeout_ms);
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
    list_append(&comm->gates->lent, &loan->node);
}

coll_status gates_map(struct coll_comm *comm, struct device *device, struct gate **mapped,
                      struct fault *fault)
{
    if (gates_create(comm, fault))
        return fault->status;
    struct gates *gates = comm->gates;
    if (!gates->pinned_for) {
        int error = device->driver->host_register(board_gate(&comm->board, comm->member, 0),
                                                  BOARD_GATES * sizeof(struct gate),
                                                  (void **)&gates->mapped);
        if (device_check(device, error, "pin the communicator's board", fault))
            return fault->status;
        gates->pinned_for = device;
    }
    *mapped = gates->mapped;
    return COLL_OK;
}

void gate_await_release(struct coll_comm *comm, const struct gate *gate)
{
    struct wait wait = {0};
    uint64_t deadline = clock_now() + RELEASE_TIME;
    while (!(comm->board.header->status && gate->go.failed) && !comm->client->lost &&
           wait.patience.now < deadline)
        comm_pause(comm, &wait, deadline, true);
}

static bool streams_have_passed(void *context)
{
    struct coll_comm *comm = context;
    gates_reap(comm, false);
    return list_empty(&comm->gates->lent);
}

void gates_await_streams(struct coll_comm *comm)
{
    uint64_t timeout_ms = comm->invitation.options.timeout_ms;
    /* The daemon times the calls that the streams have reached, and names the culprits. */
    while (comm->gates && !board_halted(&comm->board) &&
           !comm_await(comm, streams_have_passed, comm,
                       comm->verdict_by ? comm->verdict_by : deadline_after(timeout_ms), false))
        if (!board_halted(&comm->board))
            comm_report_timeout(
                comm, list_first(&comm->gates->lent, struct loan, node)->track->number, timeout_ms);
}

/* Unpinning waits for the streams, so none may still wait here. */
void gates_clear(struct coll_comm *comm)
{
    struct gates *gates = comm->gates;
    if (gates && gates->pinned_for) {
        struct gate *first = board_gate(&comm->board, comm->member, 0);
        if (board_halted(&comm->board))
            board_release_waits(&comm->board, comm->member);
        for (uint32_t gate = 0; gate < gates->used; gate++)
            atomic_store(&first[gate].go.failed, 1);
        VISIT(visit, gates->pinned_for);
        if (!visit.error)
            visit.driver->host_unregister(first);
    }
    free(gates);
}
