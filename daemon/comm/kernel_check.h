/*
 * Finds out whether a kernel in the gpu-direct lane waits in vain. Its rank asks when it has waited
 * for a while. The engine does the same for the calls that it sees. It runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* Fails the communicator if a peer has left before the call, or has made a different one. */
void kernel_check(struct communicator *communicator, uint32_t member, uint32_t op_queue);
