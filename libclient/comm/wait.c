#include "libclient/comm/wait.h"

void comm_pause(struct coll_comm *comm, struct comm_wait *wait, uint64_t until, bool will_be_woken)
{
    if (!wait->prepared) {
        wait->prepared = !backoff_pause(&wait->backoff);
        if (wait->prepared)
            wait->futex_value = shm_prepare_sleep(&comm->shm, comm->member);
        return;
    }
    if (!will_be_woken)
        until = min_u64(until, wait->backoff.now + backoff_nap(&wait->backoff));
    struct rpc_client *rpc = &comm->client->rpc;
    if (wait->backoff.now - wait->backoff.since >= rpc->heartbeat_interval)
        rpc_heartbeat(rpc);
    until = min_u64(until, wait->backoff.now + rpc->heartbeat_interval);
    shm_sleep(&comm->shm, comm->member, wait->futex_value, until);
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
