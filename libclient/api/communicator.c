/*
 * The API's functions that ask about a communicator, or abort it. Any thread may call them, since
 * they do not take its lock.
 */
#include "libclient/comm/failure.h"
#include "libclient/comm/release.h"

#include <sched.h>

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

static void comm_enter(struct coll_comm *comm)
{
    for (comm->other_threads++; comm->shuts_out_threads; comm->other_threads++) {
        comm->other_threads--;
        sched_yield();
    }
}

coll_status coll_comm_error(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_error"))
        return COLL_ERR_INVALID;
    comm_enter(comm);
    coll_status status =
        shm_halted(&comm->shm) ? comm_verdict(comm, last_error_of_thread()) : COLL_OK;
    comm->other_threads--;
    return status;
}

coll_status coll_comm_abort(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_abort"))
        return COLL_ERR_INVALID;
    comm_enter(comm);
    /* After a failure, another node might hear of the abort first and give it as the cause. */
    if (!shm_halted(&comm->shm))
        comm_report_failure(comm, "",
                            &(struct error){COLL_ERR_ABORTED, "aborted the communicator"});
    comm->failure.aborted = true;
    comm->failure.ends_repair = true;
    rpc_cancel(&comm->client->rpc, &comm->failure.ends_repair);
    release_end_hold(comm);
    comm->other_threads--;
    return COLL_OK;
}
