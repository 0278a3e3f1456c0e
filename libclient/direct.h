/* The direct lane on the host: the ranks of one node run a plan over memory that they all map. */
#pragma once

#include "libclient/call.h"

/* Fills in the post, but for what post_publish() writes. */
coll_status direct_offer(struct call *call, struct post *post, struct fault *fault);

/* After a failure: gives the others a moment to stop writing to this rank's output. */
void direct_await_writers(struct call *call);

/* Waits for the others' posts. Unless all agree on the call and the lane, the daemon takes over. */
enum progress direct_begin(struct call *call);
