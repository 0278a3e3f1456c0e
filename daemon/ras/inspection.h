/*
 * Describes what a communicator's ranks on this node are doing now, for `colld-ctl doctor`: their
 * pending calls, the state of their processes, and how often they are found inside a collective. It
 * runs on the control loop.
 */
#pragma once

#include "daemon/ras/snapshot.h"

void inspections_init(void);

/*
 * Appends the communicator's snapshot with those facts, and the snapshots of the others that its
 * ranks' processes are in, but none twice for one question. For watch_ms from now on, it then
 * samples which ranks are inside a collective.
 */
void inspection_run(struct communicator *communicator, uint64_t question, uint64_t watch_ms,
                    json_t *snapshots);
