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
    comm->lock_wanted = true;
    pthread_mutex_lock(&comm->lock);
    comm->lock_wanted = false;
}

bool comm_try_lock(struct coll_comm *comm)
{
    return !comm->lock_wanted && !pthread_mutex_trylock(&comm->lock);
}

void comm_unlock(struct coll_comm *comm)
{
    bool busy = comm_is_busy(comm);
    atomic_store_explicit(&comm->needs_progress_thread, busy, memory_order_relaxed);
    pthread_mutex_unlock(&comm->lock);
    if (busy)
        client_wake_progress_thread(comm->client);
}

void comm_wake_daemon(struct coll_comm *comm)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&comm->shm.header->daemon_asleep, memory_order_relaxed))
        eventfd_write(comm->doorbell, 1);
}

void comm_pause(struct coll_comm *comm, struct comm_wait *wait, uint64_t until, bool will_be_woken)
{
    if (!wait->prepared) {
        wait->prepared = !backoff_pause(&wait->backoff);
        if (wait->prepared)
            wait->bell = shm_prepare_sleep(&comm->shm, comm->member);
        return;
    }
    if (!will_be_woken)
        until = min_u64(until, wait->backoff.now + backoff_nap(&wait->backoff));
    struct rpc_client *rpc = &comm->client->rpc;
    if (wait->backoff.now - wait->backoff.since >= rpc->heartbeat_interval)
        rpc_heartbeat(rpc);
    until = min_u64(until, wait->backoff.now + rpc->heartbeat_interval);
    shm_sleep(&comm->shm, comm->member, wait->bell, until);
    wait->prepared = false;
}

bool comm_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                uint64_t deadline, bool will_be_woken)
{
    struct comm_wait wait = {0};
    while (!holds(context)) {
        if (shm_halted(&comm->shm) || wait.backoff.now > deadline)
            return false;
        comm_pause(comm, &wait, deadline, will_be_woken);
    }
    return true;
}

/* Settles on the daemon's verdict if there is one, else on the proposal, which may be NULL. */
static coll_status comm_settle_error(struct coll_comm *comm, const struct error *proposal,
                                     struct error *err)
{
    const struct shm_header *header = comm->shm.header;
    pthread_mutex_lock(&comm->error_lock);
    coll_status status = atomic_load(&header->status);
    if (!comm->err.status && status)
        error_format(&comm->err, status, "%.*s", ERROR_TEXT_SIZE - 1, header->text);
    else if (!comm->err.status && proposal)
        comm->err = *proposal;
    *err = comm->err;
    pthread_mutex_unlock(&comm->error_lock);
    return err->status;
}

void comm_halt(struct coll_comm *comm, const struct error *err)
{
    struct error settled;
    comm_settle_error(comm, err, &settled);
    atomic_store(&comm->shm.header->halted, 1);
    shm_wake(&comm->shm, EVERY_MEMBER);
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
    return !atomic_load(&comm->shm.header->in_use[use]) ||
           rpc_daemon_has_exited(&comm->client->rpc);
}

static coll_status comm_report(struct coll_comm *comm, const char *verb, struct error *err)
{
    struct error said, own;
    error_format(&said, err->status, "%s%s", verb, err->text);
    error_format(&own, err->status, "\"%s\": rank %u %s", comm->name, comm->rank, said.text);
    comm_halt(comm, &own);
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm->handle;
    report.status = said.status;
    report.text = said.text;
    client_send(comm->client, RPC(REPORT), &report, NULL);
    return comm_settle_error(comm, NULL, err);
}

coll_status comm_fail(struct coll_comm *comm, struct error *err)
{
    if (shm_halted(&comm->shm))
        return comm_verdict(comm, err);
    return comm_report(comm, "failed: ", err);
}

static void comm_give_up_on_daemon(struct coll_comm *comm)
{
    struct error err;
    error_format(&err, COLL_ERR_DAEMON,
                 "\"%s\": colld at %s does not answer: see `systemctl status colld`", comm->name,
                 comm->client->rpc.path);
    comm_halt(comm, &err);
}

bool comm_has_verdict(struct coll_comm *comm)
{
    struct error err;
    if (comm_settle_error(comm, NULL, &err))
        return true;
    if (comm_halted_for(comm) < VERDICT_TIME)
        return false;
    comm_give_up_on_daemon(comm);
    return true;
}

coll_status comm_verdict(struct coll_comm *comm, struct error *err)
{
    struct comm_wait wait = {0};
    while (!comm_has_verdict(comm))
        comm_pause(comm, &wait, comm->halted_at + VERDICT_TIME, true);
    return comm_settle_error(comm, NULL, err);
}

void comm_report_timeout(struct coll_comm *comm, uint32_t op_queue, uint64_t timeout_ms)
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
    report.op_queue = op_queue;
    report.timeout_ms = timeout_ms;
    client_send(comm->client, RPC(REPORT), &report, NULL);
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
    comm->other_threads++;
    coll_status status =
        shm_halted(&comm->shm) ? comm_verdict(comm, last_error_of_thread()) : COLL_OK;
    comm->other_threads--;
    return status;
}

coll_status coll_comm_abort(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_abort"))
        return COLL_ERR_INVALID;
    comm->other_threads++;
    if (!shm_halted(&comm->shm)) /* Else it could overtake the real cause on another node. */
        comm_report(comm, "", &(struct error){COLL_ERR_ABORTED, "aborted the communicator"});
    comm->aborted = true;
    release_end_hold(comm);
    comm->other_threads--;
    return COLL_OK;
}
