/*
 * The direct lane across nodes. Each rank runs its own part of the node's plan (plan/node/node.h).
 * It shares values with its node's ranks through scratch, and hands chunks for other nodes to the
 * daemon through its net queue. Nobody else ever touches its buffers. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* The node's ranks have agreed on the call. `longest` is the longest of all their blocks. */
enum call_progress network_begin(struct call *call, uint64_t longest);
