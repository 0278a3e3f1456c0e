/* A communicator's lock, its waits and its failure. */
#include "libclient/comm/comm.h"

#include "libclient/comm/release.h"

#include <sys/eventfd.h>

/* Longer than the daemons take to ask each other who is late. */
#define VERDICT_TIME (5 * SECOND)

void comm_lock(struct coll_comm *comm)
{
    if (!pthread_mutex_trylock(&comm->lock))
        return;
    comm->wanted = true;
    pthread_mutex_lock(&comm->lock);
    comm->wanted = false;
}

bool comm_try_lock(struct coll_comm *comm)
{
    return !comm->wanted && !pthread_mutex_trylock(&comm->lock);
}

void comm_unlock(struct coll_comm *comm)
{
    bool busy = comm_is_busy(comm);
    atomic_store_explicit(&comm->needs_helper, busy, memory_order_relaxed);
    pthread_mutex_unlock(&comm->lock);
    if (busy)
        helper_wake(comm->client);
}

void comm_ring(struct coll_comm *comm)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&comm->board.header->daemon_asleep, memory_order_relaxed))
        eventfd_write(comm->doorbell, 1);
}

void comm_pause(struct coll_comm *comm, struct wait *wait, uint64_t until, bool rings)
{
    if (!wait->prepared) {
        wait->prepared = !patience_pause(&wait->patience);
        if (wait->prepared)
            wait->bell = board_prepare_sleep(&comm->board, comm->member);
        return;
    }
    if (!rings)
        until = min_u64(until, wait->patience.now + patience_nap(&wait->patience));
    struct dial *dial = &comm->client->dial;
    if (wait->patience.now - wait->patience.since >= dial->pulse_interval)
        dial_take_pulse(dial);
    until = min_u64(until, wait->patience.now + dial->pulse_interval);
    board_sleep(&comm->board, comm->member, wait->bell, until);
    wait->prepared = false;
}

bool comm_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                uint64_t deadline, bool rings)
{
    struct wait wait = {0};
    while (!holds(context)) {
        if (board_halted(&comm->board) || wait.patience.now > deadline)
            return false;
        comm_pause(comm, &wait, deadline, rings);
    }
    return true;
}

/* Settles on the daemon's verdict if there is one, else on the proposal, which may be NULL. */
static coll_status comm_settle(struct coll_comm *comm, const struct fault *proposal,
                               struct fault *fault)
{
    const struct board_header *header = comm->board.header;
    pthread_mutex_lock(&comm->fault_lock);
    coll_status status = atomic_load(&header->status);
    if (!comm->fault.status && status)
        fault_format(&comm->fault, status, "%.*s", FAULT_TEXT_SIZE - 1, header->text);
    else if (!comm->fault.status && proposal)
        comm->fault = *proposal;
    *fault = comm->fault;
    pthread_mutex_unlock(&comm->fault_lock);
    return fault->status;
}

void comm_halt(struct coll_comm *comm, const struct fault *fault)
{
    struct fault settled;
    comm_settle(comm, fault, &settled);
    atomic_store(&comm->board.header->halted, 1);
    board_wake(&comm->board, EVERY_MEMBER);
}

uint64_t comm_halted_for(struct coll_comm *comm)
{
    uint64_t now = clock_now(), since = 0;
    return atomic_compare_exchange_strong(&comm->halted_at, &since, now) || now < since
               ? 0
               : now - since;
}

bool comm_daemon_has_let_go(const struct coll_comm *comm, enum daemon_use use)
{
    atomic_thread_fence(memory_order_seq_cst);
    return !atomic_load(&comm->board.header->in_use[use]) ||
           dial_daemon_has_exited(&comm->client->dial);
}

static coll_status comm_report(struct coll_comm *comm, const char *verb, struct fault *fault)
{
    struct fault said, own;
    fault_format(&said, fault->status, "%s%s", verb, fault->text);
    fault_format(&own, fault->status, "\"%s\": rank %u %s", comm->name, comm->rank, said.text);
    comm_halt(comm, &own);
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm->handle;
    report.status = said.status;
    report.text = said.text;
    client_tell(comm->client, ASK(REPORT), &report, NULL);
    return comm_settle(comm, NULL, fault);
}

coll_status comm_fail(struct coll_comm *comm, struct fault *fault)
{
    if (board_halted(&comm->board))
        return comm_verdict(comm, fault);
    return comm_report(comm, "failed: ", fault);
}

static void comm_give_up_on_daemon(struct coll_comm *comm)
{
    struct fault fault;
    fault_format(&fault, COLL_ERR_DAEMON,
                 "\"%s\": colld at %s does not answer: see `systemctl status colld`", comm->name,
                 comm->client->dial.path);
    comm_halt(comm, &fault);
}

bool comm_has_verdict(struct coll_comm *comm)
{
    struct fault fault;
    if (comm_settle(comm, NULL, &fault))
        return true;
    if (comm_halted_for(comm) < VERDICT_TIME)
        return false;
    comm_give_up_on_daemon(comm);
    return true;
}

coll_status comm_verdict(struct coll_comm *comm, struct fault *fault)
{
    struct wait wait = {0};
    while (!comm_has_verdict(comm))
        comm_pause(comm, &wait, comm->halted_at + VERDICT_TIME, true);
    return comm_settle(comm, NULL, fault);
}

void comm_report_timeout(struct coll_comm *comm, uint32_t track, uint64_t timeout_ms)
{
    if (comm->verdict_by) {
        if (clock_now() > comm->verdict_by)
            comm_give_up_on_daemon(comm);
        return;
    }
    comm->verdict_by = clock_now() + VERDICT_TIME;
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm->handle;
    report.status = COLL_ERR_TIMEOUT;
    report.track = track;
    report.timeout_ms = timeout_ms;
    client_tell(comm->client, ASK(REPORT), &report, NULL);
}

int coll_comm_rank(const coll_comm *comm)
{
    return comm ? (int)comm->rank : -1;
}

int coll_comm_size(const coll_comm *comm)
{
    return comm ? (int)comm->size : -1;
}

int coll_comm_node_count(const coll_comm *comm)
{
    return comm ? (int)comm->nodes : -1;
}

coll_status coll_comm_error(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_error"))
        return COLL_ERR_INVALID;
    comm->visitors++;
    coll_status status =
        board_halted(&comm->board) ? comm_verdict(comm, error_of_thread()) : COLL_OK;
    comm->visitors--;
    return status;
}

coll_status coll_comm_abort(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_abort"))
        return COLL_ERR_INVALID;
    comm->visitors++;
    if (!board_halted(&comm->board)) /* Else it could overtake the real cause on another node. */
        comm_report(comm, "", &(struct fault){COLL_ERR_ABORTED, "aborted the communicator"});
    comm->aborted = true;
    release_end_hold(comm);
    comm->visitors--;
    return COLL_OK;
}
