/*
 * coll_comm_repair(). The survivors first shrink the communicator, so that only one side goes on.
 * Then they join a new one of the old size under their old numbers, with the orphans and spares
 * (daemon/coordinator/repair.h), and the handle takes that over. It has a new id and a new shm
 * segment, so a rank that was replaced reaches nothing of it. The caller's thread runs this.
 */
#include "libclient/comm/failure.h"
#include "libclient/comm/release.h"
#include "libclient/comm/wait.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/join/join.h"
#include "libclient/join/leave.h"
#include "libclient/join/params.h"
#include "libclient/join/rebind.h"
#include "libclient/join/reconnect.h"
#include "libclient/join/resize.h"
#include "libclient/p2p/enqueue.h"
#include "proto/recorder.h"

#include <stdio.h>

#define RETRY_PAUSE_US 5000

struct repair {
    struct coll_comm *comm;
    struct join_params spares;   /* where they wait; the name is empty without any */
    coll_shrink_options options; /* its time-out holds for each phase */
};

/* Whether a stream may be waiting at one of its calls. */
static bool comm_keeps_gpu_waiting(struct coll_comm *comm)
{
    if (!comm->streams.mapped_sync_points || comm->failure.released)
        return false;
    if (!comm_try_lock(comm))
        return true;
    bool waiting = false;
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        waiting |= shm_seq_under_way(&comm->shm, comm->member, op_queue->number) != 0;
    comm_unlock(comm);
    return waiting;
}

/* Freeing GPU memory waits for every stream, and nothing but an abort would end that wait. */
static coll_status client_check_holds(const struct coll_comm *comm, struct error *err)
{
    coll_status status = COLL_OK;
    pthread_mutex_lock(&comm->client->comms_lock);
    list_for_each(struct coll_comm, other, &comm->client->comms, node)
        if (other != comm && other->failure.holding && shm_halted(&other->shm) &&
            comm_keeps_gpu_waiting(other))
            status = error_set(
                err, COLL_ERR_INVALID,
                "\"%s\" has failed too, and holds a stream: abort it before repairing \"%s\"",
                other->name, comm->name);
    pthread_mutex_unlock(&comm->client->comms_lock);
    return status;
}

static coll_status comm_check_repairable(struct coll_comm *comm, struct error *err)
{
    bool in_group = !list_empty(&comm->op_queues.deferring);
    comm_lock(comm);
    list_for_each(struct call, call, &comm->calls.live, in_comm)
        in_group |= !call->started;
    comm_unlock(comm);
    if (in_group || comm->saved_inbox)
        return error_set(err, COLL_ERR_INVALID, "\"%s\" cannot be repaired while %s", comm->name,
                         in_group ? "a group has calls on it" : "it is suspended");
    return COLL_OK;
}

static bool comm_has_drained(struct coll_comm *comm)
{
    return (!comm->p2p || p2p_is_idle(comm)) && replay_orders_are_idle(comm) &&
           comm_daemon_has_let_go(comm, USE_HOST);
}

/* Ends its calls on all ranks, and waits until nothing works for this one's. */
static coll_status repair_drain(const struct repair *repair, struct error *err)
{
    struct coll_comm *comm = repair->comm;
    if (!shm_halted(&comm->shm))
        comm_report_failure(comm, "", &(struct error){COLL_ERR_ABORTED, "began a repair"});
    release_end_hold(comm);
    comm_flush(comm);
    comm_lock(comm);
    struct comm_wait wait = {0};
    uint64_t deadline = deadline_after(repair->options.timeout_ms);
    bool drained;
    while (!(drained = comm_has_drained(comm)) && clock_now() < deadline &&
           !comm->failure.ends_repair)
        comm_pause(comm, &wait, deadline, false);
    comm_unlock(comm);
    if (!drained)
        return error_set(
            err, COLL_ERR_TIMEOUT,
            "repair of \"%s\" timed out: a stream or the daemon is still at one of its calls",
            comm->name);
    return client_check_holds(comm, err);
}

static void repair_describe(const struct repair *repair, const struct coll_comm *survivors,
                            struct join_params *params, Colld__Repair *message)
{
    struct coll_comm *comm = repair->comm;
    const char *coordinator = *repair->spares.name ? repair->spares.coordinator : comm->home;
    if (survivors && survivors->size == comm->size)
        coordinator = survivors->params.coordinator;
    *params = comm->params;
    snprintf(params->coordinator, sizeof params->coordinator, "%s", coordinator);
    /* All ranks need one name, for later splits. Messages go on showing the old one. */
    if (!*params->description)
        memcpy(params->description, comm->params.name, sizeof params->description);
    if (*repair->spares.name)
        memcpy(params->name, repair->spares.name, sizeof params->name);
    params->tuning = comm->tuning;
    params->options.global_ranks = (const int *)comm->global_ranks;
    params->options.join_timeout_ms = repair->options.timeout_ms;
    message->survivors = survivors ? survivors->id : 0;
    message->orphans = survivors ? survivors->orphans : 0;
    message->daemon_exited = comm->daemon_exited;
    message->in_doubt = comm->in_doubt;
    message->n_node_of = comm->nodes > 1 ? comm->size : 0;
    message->node_of = comm->placement.node_of;
    message->keeps_placement = comm_has_graphs(comm);
    message->n_exclude = repair->options.exclude_count;
    message->exclude = (uint32_t *)repair->options.exclude;
}

/* `survivors` is NULL for an orphan. */
static coll_status repair_meet(const struct repair *repair, const struct coll_comm *survivors,
                               struct coll_comm **formed, struct error *err)
{
    struct coll_comm *comm = repair->comm;
    uint32_t vacancies = survivors ? comm->size - survivors->size : 0;
    if (survivors && vacancies > survivors->orphans && !*repair->spares.name)
        return error_set(
            err, COLL_ERR_INVALID,
            "\"%s\" has lost %u of its ranks, so a repair needs the name under which spares wait",
            comm->name, vacancies - survivors->orphans);
    struct join_params params;
    Colld__Repair message = COLLD__REPAIR__INIT;
    repair_describe(repair, survivors, &params, &message);
    struct join_mode join_mode = {.repair = &message,
                                  .vacancies = vacancies,
                                  .parent = survivors ? survivors->handle : 0,
                                  .launch = comm->id,
                                  .cancelled = &comm->failure.ends_repair,
                                  /* Ranks that joined by an id may differ in their tokens. */
                                  .token = *repair->spares.name ? NULL : ""};
    coll_status status = comm_form(comm->client, &params, join_mode, formed, err);
    comm->in_doubt |= status == COLL_ERR_DAEMON && vacancies;
    return status;
}

static coll_status repair_attempt(struct repair *repair, struct error *err)
{
    static const struct error gave_up = {COLL_ERR_PEER_LOST, "its repair was aborted"};
    struct coll_comm *comm = repair->comm, *survivors = NULL, *formed = NULL;
    if (repair_drain(repair, err) || client_reconnect(comm->client, err))
        return err->status;
    if (!comm_is_orphaned(comm) && comm_shrink(comm, &repair->options, true, &survivors, err))
        return comm_is_orphaned(comm) ? rpc_lost(&comm->client->rpc, err) : err->status;
    coll_status status = repair_meet(repair, survivors, &formed, err);
    /* The others may be waiting for this rank. */
    if (status && status != COLL_ERR_INVALID && status != COLL_ERR_TIMEOUT && survivors) {
        struct error said = comm->failure.ends_repair ? gave_up : *err;
        comm_fail(survivors, &said);
    }
    if (survivors)
        comm_leave(survivors);
    return status ? status : comm_rebind(comm, formed, err);
}

static bool repair_may_pass(coll_status status)
{
    return status == COLL_ERR_PEER_LOST || status == COLL_ERR_DAEMON || status == COLL_ERR_NETWORK;
}

static coll_status repair_run(struct repair *repair, struct error *err)
{
    struct coll_comm *comm = repair->comm;
    uint64_t deadline = deadline_after(repair->options.timeout_ms), id = comm->id;
    while (repair_attempt(repair, err)) {
        if (comm->failure.ends_repair)
            return error_set(err, COLL_ERR_ABORTED, "repair of \"%s\": %s aborted the communicator",
                             comm->name, RANK_NAME(comm->global_ranks, comm->rank));
        if (!repair_may_pass(err->status) || clock_now() >= deadline)
            return err->status;
        if (comm->id != id) /* Spares have the excluded ranks' numbers by now. */
            repair->options.exclude_count = 0;
        usleep(RETRY_PAUSE_US);
    }
    /* Another thread's abort may have met the old communicator, and must not be lost with it. */
    if (!comm->failure.ends_repair)
        return COLL_OK;
    coll_comm_abort(comm);
    return comm_verdict(comm, err);
}

coll_status coll_comm_repair(coll_comm *comm, const char *name, const coll_shrink_options *given)
{
    if (comm_check(comm, "coll_comm_repair"))
        return COLL_ERR_INVALID;
    struct error err;
    struct repair repair = {.comm = comm};
    comm->failure.ends_repair = false;
    if (shrink_read(given, &repair.options, &err) || comm_check_repairable(comm, &err) ||
        (name && join_params_address(&repair.spares, name, &err)))
        return last_error_publish(&err);
    repair.options.timeout_ms = shrink_timeout_ms(comm, &repair.options);
    return repair_run(&repair, &err) ? last_error_publish(&err) : COLL_OK;
}
