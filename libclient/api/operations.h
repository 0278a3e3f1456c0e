/* The operations that only the library itself calls. They are used as the public ones are. */
#pragma once

#include "libclient/comm/comm.h"

/*
 * A send or a receive of bytes. The gpu-direct lane's kernel reads *length, in GPU memory, when it
 * runs, and moves only so many; both ends must find the same. Other lanes, and a NULL length, move
 * the capacity. In a group it must be the only call on its op queue.
 */
coll_status transfer_measured(coll_comm *comm, void *buf, size_t capacity, const uint64_t *length,
                              uint32_t peer, bool receives, const coll_call *call);
