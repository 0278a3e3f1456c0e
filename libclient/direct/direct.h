/* The direct lane on the host: the ranks of one node run a plan over memory that they all map. */
#pragma once

#include "libclient/call/call.h"

/* Fills in the envelope, but for what envelope_publish() writes. */
coll_status direct_offer(struct call *call, struct envelope *envelope, struct error *err);

/* The shm segment is halted. Whether the other ranks have stopped using the call's buffers, for
 * good. */
bool direct_peers_have_let_go(struct call *call);

/* Waits for the others' posts. Unless all agree on the call and the lane, the daemon takes over. */
enum call_progress direct_begin(struct call *call);
