/*
 * Who waits for whom, for `colld-ctl top`. A collective holds each rank until the last has come. So
 * if one rank waits longer than another in the same collectives, the difference is the time by
 * which the other came later. That needs no common clock. A stalled send or receive names its peer.
 */
#pragma once

#include "cli/ctl/common/output.h"

/* Gives each rank "waits_for", from its "collectives_waiting_percent" and its stall. */
void waits_add(json_t *ranks);

/* The greatest percentage in them. */
double waits_greatest(const json_t *ranks);

/* Draws a row for each rank, and a column for each that it may wait for. */
void waits_draw(const json_t *communicator);

/* How many lines that takes. */
size_t waits_height(const json_t *communicator);
