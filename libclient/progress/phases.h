/*
 * The first phases of a call that the host drives. It waits for earlier GPU work, takes the queue
 * head, publishes its envelope and chooses a lane. direct/direct.c and proxy/proxy.c have the
 * phases that follow. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* Gives the call its place in its op queue. It completes exactly once, if only as failed. */
void call_start(struct call *call);

/* False while it waits for this rank's own GPU work, and once it has failed. */
bool call_can_time_out(const struct call *call);
