/*
 * An RPC whose reply comes later, after a timer, another daemon or the worker thread. Its handler
 * owns it. It keeps the session's memory valid, but the session may end meanwhile, and a reply then
 * does nothing. Create and free it on the control loop.
 */
#pragma once

#include "daemon/core/work_item.h"
#include "daemon/session/session.h"

struct pending_rpc {
    struct work_item work_item; /* for handlers that need the worker thread */
    struct session *session;
    uint64_t rpc_id;
};

/* `size` zeroed bytes that start with a pending_rpc; or NULL, after refusing the RPC. */
void *pending_rpc_new(struct session *session, uint64_t rpc_id, size_t size);
void pending_rpc_free(struct pending_rpc *pending);
