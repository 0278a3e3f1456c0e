/* Why jobs are stuck or slow: a pure function of two answers to the topic "examine". */
#pragma once

#include "cli/ctl/doctor/snapshot_index.h"

/* The document that `colld-ctl doctor --json` prints. docs/failures.md describes it. */
json_t *diagnose(const json_t *before, const json_t *now);

/* diagnosis_waits.c: notes cycles, and who waits for whom. */
void wait_graph_diagnose(struct snapshot_index *index);
