/* colld-bench experts: times a dispatch and a combine for each number of tokens, and checks both.
 */
#pragma once

#include "cli/bench/report.h"

bool experts_sweep(struct report *report);
