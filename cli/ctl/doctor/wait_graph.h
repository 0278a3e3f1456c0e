/*
 * Who waits for whom. A wait is a call that was pending at both queries. It leads to the ranks that
 * have not made their matching call, and each of those leads on to the waits that its process is
 * in. A cycle is a deadlock. All ranks in one collective share a wait, which keeps the graph as
 * small as the job.
 */
#pragma once

#include "cli/ctl/doctor/snapshot_index.h"

/* Adds a finding for each cycle and each wait, and marks their communicators as stuck. */
void wait_graph_diagnose(struct snapshot_index *index, json_t *findings);
