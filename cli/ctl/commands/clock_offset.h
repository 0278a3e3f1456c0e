/*
 * Turns another node's times into this node's, from readings of its clock that the daemon took in
 * the two halves of a trace (daemon/telemetry/trace.h).
 */
#pragma once

#include "cli/ctl/common/output.h"

/* Nanoseconds. Between the readings the offset changes evenly. */
long long clock_to_here(const json_t *readings, long long there);

/* The most by which a reading can be off: half its round trip. -1 without a reading. */
long long clock_error(const json_t *readings);
