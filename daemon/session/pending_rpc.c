#include "daemon/session/pending_rpc.h"

#define MAX_PENDING_RPCS 256

void *pending_rpc_new(struct session *session, uint64_t rpc_id, size_t size)
{
    static const struct error too_many = {COLL_ERR_LIMIT, "the client has too many requests open"};
    bool allowed = session->pending_count < MAX_PENDING_RPCS;
    struct pending_rpc *pending = allowed ? calloc(1, size) : NULL;
    if (!pending) {
        session_refuse(session, rpc_id, allowed ? &out_of_memory : &too_many);
        return NULL;
    }
    pending->work_item.account = session->account;
    pending->session = session;
    pending->rpc_id = rpc_id;
    session->pending_count++;
    session_hold(session);
    return pending;
}

void pending_rpc_free(struct pending_rpc *pending)
{
    pending->session->pending_count--;
    session_release(pending->session);
    free(pending);
}
