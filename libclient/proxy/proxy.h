/* Calls that need the daemon: what to ask of it, and this rank's part in moving the data. */
#pragma once

#include "libclient/call/call.h"

/* For a call that the host drives, and that has its queue head. */
enum call_progress proxy_begin(struct call *call, enum lane lane);
