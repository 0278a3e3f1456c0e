/*
 * Runs a call through p2p buffers as one kernel, which executes the whole plan (see
 * kernels/gpu/device_plan.h). The alternative, stream flags and a launch for each step, costs
 * several microseconds a step in every round. The thread that enqueues the call runs these.
 */
#pragma once

#include "libclient/call/call.h"

/* Depends on this rank alone. The daemon tells the kernel whether all ranks have one. */
bool device_plan_suits(const struct call *call);

/*
 * Enqueues it on the current GPU; with `arrives`, it also arrives at the sync point. Returns false,
 * and fails the communicator, if it cannot.
 */
bool device_plan_enqueue(struct call *call, bool arrives);
