/*
 * Copies within host memory that the CPU makes in a stream's order, in one function that the driver
 * calls. A graph owns those that it has captured. The thread that enqueues the call runs these, and
 * they return the driver's error.
 */
#pragma once

#include "libclient/call/call.h"

/* *copies starts as NULL, and is so again after an error. */
int host_copies_add(struct host_copies **copies, void *to, const void *from, size_t bytes);

/* Takes the copies over, if there are any. The call's GPU is current. */
int host_copies_enqueue(struct host_copies **copies, const struct call *call, void *stream);
