/*
 * A call through p2p buffers as one kernel, which runs the whole plan (see
 * kernels/gpu/device_plan.h). Stream flags and a launch for each step cost several microseconds
 * apiece, in every round.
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
