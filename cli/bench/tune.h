/* colld-bench --tune: measures both sides of each switch point, and prints a tuning file. */
#pragma once

#include "cli/bench/rank.h"

bool tune_run(const struct bench_options *options, const struct rank *rank);
