/*
 * Finds the calls of one group that use the same memory. That is an error if one writes it and they
 * could run at once.
 */
#pragma once

#include "libclient/call/call.h"

/*
 * Fails if one call writes what another uses, and nothing puts the two in order. Otherwise sets
 * each call's spec.after.
 */
coll_status overlaps_check(struct list *calls, struct error *err);
