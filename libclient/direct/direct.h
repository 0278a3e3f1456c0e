/*
 * The direct lane: the ranks of one node run a plan over host memory that they all map, without the
 * daemon. Each publishes an envelope that says where its data is, and reads those of the others. If
 * they disagree, the call goes to the daemon, which runs it or names the mismatch. The communicator
 * is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* After a halt: whether the other ranks have stopped using the call's buffers for good. */
bool direct_peers_have_let_go(struct call *call);

/* Awaits the others' envelopes. Unless all agree on the call and the lane, the proxy takes over. */
enum call_progress direct_begin(struct call *call);
