/*
 * A process's memory from coll_mem_alloc(), which it reuses for the whole round, as programs do. A
 * buffer is filled as soon as its call is over, and watched until the next: a late write shows
 * here, and a late read as a wrong result on another rank.
 */
#pragma once

#include "tests/support/buffer.h"

extern const struct memory memory_reused;

/* If the daemon is gone, the buffers come from malloc, and the call that follows says so. */
void pool_open(coll_client *client, size_t bytes_each);

/* Fails if anything has written to an idle buffer. */
void pool_check(void);

/* Checks it for the last time, before its client disconnects. */
void pool_close(void);
