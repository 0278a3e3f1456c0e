/* Calls of one group that use the same memory. */
#pragma once

#include "libclient/call/call.h"

/*
 * Fails if one call writes what another uses, and nothing puts the two in order. Otherwise sets
 * each call's order.after.
 */
coll_status overlaps_check(struct list *calls, struct error *err);
