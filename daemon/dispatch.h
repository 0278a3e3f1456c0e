/*
 * Routes each RPC of a client (proto/client.proto) to its handler, and each query to the handler of
 * its topic. Add a new RPC or topic to dispatch.c. Handlers run on the control loop. Each replies
 * or refuses once, either at once or later through a pending_rpc.
 */
#pragma once

#include "daemon/session/session.h"

void dispatch_rpc(struct session *session, const Colld__Rpc *rpc);
