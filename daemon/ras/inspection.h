/* What a communicator's ranks on this node are doing now: the facts for `colld-ctl doctor`. */
#pragma once

#include "daemon/ras/snapshot.h"

void examinations_init(void);

/*
 * Appends the communicator's chart with those facts, and the charts of the others that its ranks'
 * processes are in, but none twice for one question. For watch_ms from now on, it then samples
 * which ranks are inside a collective.
 */
void examination_run(struct communicator *communicator, uint64_t question, uint64_t watch_ms,
                     json_t *charts);

/* "running", "stopped", "traced" or "uninterruptible"; NULL if the process cannot be seen. */
const char *process_state(uint32_t pid);
