/*
 * Turns a call into a request to the daemon, and sends it. The daemon uses in place the buffers
 * that it can reach, and the others go through a staging ring. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/*
 * Fills in call->proxy.request but for its sync point and id: imports what can be shared and stages
 * the rest. A call on a stream has its device set.
 */
coll_status proxy_prepare(struct call *call, struct error *err);

/* Through the rank block's queue if the request fits there, else over the socket. */
coll_status proxy_submit(struct call *call, struct error *err);

/* Gives a repaired communicator's daemon the requests of all captured calls. */
coll_status proxy_resubmit_graphs(struct coll_comm *comm, struct error *err);
