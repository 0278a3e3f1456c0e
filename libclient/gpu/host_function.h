/* Functions that the driver calls on the host, in a stream's order, for a call or its replays. */
#pragma once

#include "libclient/call/call.h"

/*
 * Takes over the argument, which is from malloc(), and frees it once the function cannot run again.
 * In a graph, that makes a tie (see capture.h). The call's GPU is current. Returns the driver's
 * error.
 */
int host_function_enqueue(const struct call *call, void *stream, void (*function)(void *),
                          void *argument);
