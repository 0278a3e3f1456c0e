/* Asks the late ranks of a diagnosis where they are, through their daemons. */
#pragma once

#include "cli/ctl/common/command.h"
#include "cli/ctl/doctor/snapshot_index.h"

/* Adds "stacks" to the findings that have a late rank. It waits for a few seconds at most. */
void stacks_add(const struct invocation *invocation, const struct snapshot_index *index,
                json_t *findings);
