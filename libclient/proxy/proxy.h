/*
 * The phases of a call that the host drives and the daemon takes part in. It takes a sync point,
 * submits its request, does the rank's part in moving the data, and ends when the daemon releases
 * the sync point. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* For a call that the host drives, and that has its queue head. */
enum call_progress proxy_begin(struct call *call);
