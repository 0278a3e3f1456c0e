/*
 * A call's inputs, and the check of every bit of its outputs. The data is colld-bench's, but it is
 * spread and compared on the GPU: moving it all through the host would take most of a run.
 */
#pragma once

#include "benchmarks/race/calls.h"

/* Writes inputs that no earlier call had, and poisons the outputs. All ranks load equally often. */
void data_load(const struct race_call *call);

/* Waits for the stream. Once for each load. */
bool data_is_right(const struct race_call *call);
