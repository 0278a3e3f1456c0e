/* The tests that every processor must pass. Each function returns how many failed. */
#pragma once

#include "tests/kernels/trial.h"

int suite_run_cases(const struct runner *runner);       /* results that are written out */
int suite_run_conversions(const struct runner *runner); /* every 8- and 16-bit value */
int suite_run_jobs(const struct runner *runner);        /* every type, op and shape */

static inline int suite_run(const struct runner *runner)
{
    print_message("Kernels: %s%s\n", runner->name,
                  runner->run ? "" : " (skipped: this machine cannot run it)");
    return suite_run_cases(runner) + suite_run_conversions(runner) + suite_run_jobs(runner);
}
