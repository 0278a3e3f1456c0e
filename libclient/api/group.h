/*
 * The calls between coll_group_start() and coll_group_end(). Each thread has its own group. At its
 * end the calls are checked for overlaps, fused, and started together.
 */
#pragma once

#include "libclient/call/call.h"

bool group_is_open(void);

/* NULL if the thread has no group, or an empty one. */
const struct call *group_last_call(void);

/* Takes note of a call, or if that is NULL, of a refusal. */
coll_status group_add(struct call *call, struct error *err);

/* For arguments_read(). */
struct gpu_pointer *group_known_memory(void);
