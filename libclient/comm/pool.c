#include "libclient/comm/pool.h"

coll_status pool_add(struct coll_comm *comm, const struct allocation *allocation, uint8_t *index,
                     struct error *err)
{
    Colld__AddPool add = COLLD__ADD_POOL__INIT;
    add.handle = comm->handle;
    add.region = allocation->region;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (client_call(comm->client, RPC(ADD_POOL), &add, RPC_TIMEOUT, REPLY(POOL), &reply, err))
        return err->status;
    *index = (uint8_t)reply.reply->pool->index;
    return COLL_OK;
}
