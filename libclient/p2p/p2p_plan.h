/* Which calls take the gpu-direct lane, and their plans over the p2p buffers. */
#pragma once

#include "libclient/call/call.h"

/* Depends only on what the ranks must agree on. */
bool p2p_suits(const struct call *call);
enum direct_algorithm p2p_algorithm(const struct call *call);
uint64_t p2p_chunk_bytes(const struct call *call); /* unless all ranks have device plans */

/* Completes runner->executor.execution. Returns false if memory runs out. */
bool p2p_plan(struct call *call, struct runner *runner);
