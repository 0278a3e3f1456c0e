/*
 * Avoids a deadlock between a stream and a call that the host drives. Work behind a stream's wait
 * holds one of the GPU's hardware queues, and the driver does not know what the wait is for. If an
 * earlier call that the host drives still needs that queue, neither ends. So in two cases the
 * caller's thread finishes the earlier calls first:
 *
 * MPS gives a process two queues for kernels, so only one stream may wait behind such a call on its
 * op queue. With CUDA_DEVICE_MAX_CONNECTIONS=1, none may.
 *
 * Copies to and from the host share one queue, and those of pageable memory block the driver. A
 * call that makes them must not wait behind such a call at all, on its op queue or among the
 * collectives.
 */
#pragma once

#include "libclient/call/call.h"

/* For a call on a stream that has just started. Sets call->stream.yields. */
void hardware_queues_note(struct call *call);

/*
 * Drives the calls that it yields to, as far as they came before this serial, until they are done.
 * The communicator is not locked.
 */
void hardware_queues_yield(struct call *call, uint64_t serial);
