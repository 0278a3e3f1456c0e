/*
 * Frees what aborted communicators leave behind, on a thread for each. Freeing waits for all of a
 * GPU's streams, and one of those may be stuck in a communicator that is to be aborted next. Any
 * thread may call these.
 */
#pragma once

#include "libclient/nccl/connection.h"

/* Takes over the communicator, which may be NULL, and the reference, unless it returns false. */
bool reaper_start(coll_comm *joined, struct nccl_connection *connection);

/* Waits a moment for all reapers, so that the memory is usually free when an abort returns. */
void reapers_await(void);
