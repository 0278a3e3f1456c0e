/*
 * Describes what a communicator's ranks on this node are doing now, for `colld-ctl doctor`: their
 * pending calls, the state of their processes, and how often they are found inside a collective. It
 * runs on the control loop.
 */
#pragma once

#include "daemon/ras/snapshot.h"

void inspections_init(void);

/*
 * The communicator's snapshot with those facts. For watch_ms from now on, it then samples which
 * ranks are inside a collective. `asked_here` adds all ranks' global ranks, as the first node does.
 */
json_t *inspection_run(struct communicator *communicator, uint64_t watch_ms, bool asked_here);
