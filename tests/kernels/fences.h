/* For processors that use the host's memory: reading outside an operand is caught as well. */
#pragma once

#include "tests/kernels/trial.h"

/* Runs jobs whose operands start or end at an inaccessible page. */
void fences_check(const struct runner *runner);
