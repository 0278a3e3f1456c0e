/*
 * Finds the slow link. If a communicator spends its time in calls that all ranks have reached, this
 * node's daemon pings its other nodes one by one, and the rates are compared.
 */
#pragma once

#include "cli/ctl/common/command.h"
#include "cli/ctl/doctor/snapshot_index.h"

/* Adds the rates to the first such finding, and a finding for each slow link. */
void links_measure(const struct invocation *invocation, const struct snapshot_index *index,
                   const char *own_daemons, json_t *findings);
