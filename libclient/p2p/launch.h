/*
 * Turns calls into a launch of the gpu-direct lane's kernel (kernels/direct/work.h). The thread
 * that drives or enqueues the calls runs these, with their GPU current.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/*
 * How many of the first calls fit one launch; at least one. It keeps a send with the receive that
 * follows it, and parts a call from an earlier one whose memory it uses.
 */
size_t launch_capacity(struct call *const *calls, size_t count);

/*
 * Launches them, after staging_copy_in(). If it `only_waits`, the kernel ends as soon as the calls
 * could start. Returns the driver's error.
 */
int launch_calls(struct call *const *calls, size_t count, bool only_waits, void *stream);
