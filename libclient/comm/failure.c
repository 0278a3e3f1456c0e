#include "libclient/comm/failure.h"

#include "libclient/comm/wait.h"

/* Longer than the daemons take to ask each other who is late. */
#define VERDICT_TIME (5 * SECOND)

/* Settles on the daemon's verdict if there is one, else on the proposal, which may be NULL. */
static coll_status comm_settle_error(struct coll_comm *comm, const struct error *proposal,
                                     struct error *err)
{
    pthread_mutex_lock(&comm->failure.lock);
    bool settled = comm->failure.err.status;
    if (!settled &&
        !shm_read_error(&comm->shm, comm->client->lost && !proposal, &comm->failure.err) &&
        proposal)
        comm->failure.err = *proposal;
    char job[SHOWN_NAME_BYTES];
    if (!settled && comm->failure.err.status && *comm->params.job)
        text_append(comm->failure.err.text, ERROR_TEXT_SIZE, " (job %s)",
                    text_escape(job, sizeof job, comm->params.job));
    *err = comm->failure.err;
    pthread_mutex_unlock(&comm->failure.lock);
    return err->status;
}

void comm_halt(struct coll_comm *comm, const struct error *err)
{
    struct error settled;
    comm_settle_error(comm, err, &settled);
    shm_post_error(&comm->shm, err);
    atomic_store(&comm->shm.header->halted, 1);
    shm_wake(&comm->shm, EVERY_MEMBER);
}

uint64_t comm_halted_for(struct coll_comm *comm)
{
    uint64_t now = clock_now(), since = 0;
    return atomic_compare_exchange_strong(&comm->failure.halted_at, &since, now) || now < since
               ? 0
               : now - since;
}

bool comm_daemon_has_let_go(const struct coll_comm *comm, enum daemon_use use)
{
    atomic_thread_fence(memory_order_seq_cst);
    return !atomic_load(&comm->shm.header->in_use[use]) || comm_is_orphaned(comm) ||
           rpc_daemon_has_exited(&comm->client->rpc);
}

void comm_send_report(struct coll_comm *comm, struct error *err)
{
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm_handle(comm);
    report.status = err->status;
    report.text = err->text;
    client_send(comm->client, RPC(REPORT), &report, NULL);
}

coll_status comm_report_failure(struct coll_comm *comm, const char *verb, struct error *err)
{
    struct error said, own;
    error_format(&said, err->status, "%s%s", verb, err->text);
    error_format(&own, err->status, "\"%s\": %s %s", comm->name,
                 RANK_NAME(comm->global_ranks, comm->rank), said.text);
    comm_halt(comm, &own);
    comm_send_report(comm, &said);
    return comm_settle_error(comm, NULL, err);
}

coll_status comm_fail(struct coll_comm *comm, struct error *err)
{
    if (shm_halted(&comm->shm))
        return comm_verdict(comm, err);
    return comm_report_failure(comm, "failed: ", err);
}

static void comm_give_up_on_daemon(struct coll_comm *comm)
{
    struct error err;
    error_format(&err, COLL_ERR_DAEMON,
                 "\"%s\": colld at %s does not answer: see `systemctl status colld`", comm->name,
                 comm->client->rpc.path);
    comm_halt(comm, &err);
}

void comm_watch_daemon(struct coll_comm *comm, uint64_t since)
{
    struct error err;
    rpc_heartbeat(&comm->client->rpc);
    if (client_is_overdue(comm->client, since) && client_lost(comm->client, &err))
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

bool comm_loss_is_untold(struct coll_comm *comm)
{
    const struct shm_header *header = comm->shm.header;
    pthread_mutex_lock(&comm->failure.lock);
    bool told = comm->failure.err.status;
    pthread_mutex_unlock(&comm->failure.lock);
    /* If no rank has halted it, the daemon is just writing its verdict. */
    uint32_t status = atomic_load(&header->status);
    return !told &&
           (status ? status == COLL_ERR_PEER_LOST : !atomic_load(&header->first_error.claimed));
}

coll_status comm_verdict(struct coll_comm *comm, struct error *err)
{
    struct comm_wait wait = {0};
    while (!comm_has_verdict(comm))
        comm_pause(comm, &wait, comm->failure.halted_at + VERDICT_TIME, true);
    return comm_settle_error(comm, NULL, err);
}

void comm_report_timeout(struct coll_comm *comm, uint32_t op_queue, uint64_t timeout_ms)
{
    uint32_t generation = comm->client->rpc.generation;
    if (comm->failure.verdict_by && comm->failure.reported_on == generation) {
        if (clock_now() > comm->failure.verdict_by)
            comm_give_up_on_daemon(comm);
        return;
    }
    comm->failure.verdict_by = clock_now() + VERDICT_TIME;
    comm->failure.reported_on = generation;
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm_handle(comm);
    report.status = COLL_ERR_TIMEOUT;
    report.op_queue = op_queue;
    report.timeout_ms = timeout_ms;
    client_send(comm->client, RPC(REPORT), &report, NULL);
}
