/*
 * Turns calls into a launch of the gpu-direct lane's kernel (kernels/direct/work.h). The thread
 * that drives or enqueues the calls runs these, with their GPU current.
 */
#pragma once

#include "libclient/p2p/p2p.h"

enum launch_kind {
    LAUNCH_WHOLE,
    LAUNCH_ONE_DIRECTION, /* sends or receives, which leave half of the blocks to the others */
    LAUNCH_ONLY_WAITS,    /* the kernel ends as soon as the calls could start */
};

/*
 * In both functions, the calls of one op queue are next to each other, and in order.
 *
 * How many of the first calls fit one launch; at least one. That is all, unless a call uses an
 * earlier one's memory and staging copies must come between the two.
 */
size_t launch_capacity(struct call *const *calls, size_t count);

/* Launches them, after staging_copy_in(). Returns the driver's error. */
int launch_calls(struct call *const *calls, size_t count, enum launch_kind kind, void *stream);
