/*
 * Why jobs are stuck or slow. This is a pure function of the replies to two RAS queries, so its
 * tests need no daemon.
 */
#pragma once

#include "cli/ctl/common/output.h"

/* The document that `colld-ctl doctor --json` prints. docs/failures.md describes it. */
json_t *diagnose(const json_t *before, const json_t *now);
