/*
 * Replaces a communicator's last rank, whose process then takes its own place as the new one. That
 * process has its GPU open already, as a spare would. A time is a survivor's, up to the end of the
 * first allreduce afterwards. All ranks run this together, on the main thread.
 */
#pragma once

#include "benchmarks/race/timing.h"

/* With ncclCommShrink and ncclCommGrow. The extra is the time with coll_comm_repair(), or 0. */
void timing_replacement(struct timing *timing);
