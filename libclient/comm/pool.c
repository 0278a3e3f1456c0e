#include "libclient/comm/pool.h"

coll_status pool_add(struct coll_comm *comm, const struct allocation *allocation, uint8_t *index,
                     struct error *err)
{
    Colld__AddPool add = COLLD__ADD_POOL__INIT;
    add.handle = comm_handle(comm);
    add.region = allocation->region;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (client_call(comm->client, RPC(ADD_POOL), &add, RPC_TIMEOUT, REPLY(POOL), &reply, err))
        return err->status;
    *index = (uint8_t)reply.reply->pool->index;
    return COLL_OK;
}

coll_status pool_add_gpu(struct coll_comm *comm, size_t bytes, struct gpu_pool *pool,
                         struct error *err)
{
    Colld__AddPool add = COLLD__ADD_POOL__INIT;
    add.handle = comm_handle(comm);
    add.gpu_bytes = bytes;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    *pool = (struct gpu_pool){0};
    if (client_call(comm->client, RPC(ADD_POOL), &add, RPC_TIMEOUT, REPLY(POOL), &reply, err))
        return err->status;
    const Colld__Pool *added = reply.reply->pool;
    pool->index = (uint8_t)added->index;
    memcpy(pool->handle, added->ipc_handle.data, min_u64(added->ipc_handle.len, GPU_HANDLE_BYTES));
    DEVICE_GUARD(guard, comm->device);
    int error = guard.error ? guard.error
                            : comm->device->driver->ipc_open(pool->handle, &pool->base, &bytes);
    return device_check(comm->device, error, "import colld's GPU memory", err);
}

void pool_close_gpu(struct coll_comm *comm, struct gpu_pool *pool)
{
    if (!pool->base)
        return;
    DEVICE_GUARD(guard, comm->device);
    if (!guard.error)
        comm->device->driver->ipc_close(pool->base);
    pool->base = NULL;
}
