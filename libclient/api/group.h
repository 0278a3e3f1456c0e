/* The calling thread's open group. */
#pragma once

#include "libclient/call/call.h"

bool group_is_open(void);

/* Takes note of a call, or if that is NULL, of a refusal. */
coll_status group_add(struct call *call, struct error *err);
