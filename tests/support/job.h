/* The rank processes, which run the test that the world names. */
#pragma once

#include "tests/support/suite.h"

enum outcome { OUTCOME_PASSED, OUTCOME_FAILED, OUTCOME_SKIPPED };

/* Starts the processes that are missing. Unless the test passes, none is left. */
enum outcome job_run(const struct suite *suite, uint64_t timeout);

/* Ends the processes, which must exit with 0. */
bool job_dismiss(void);

/* From now on, SIGINT and SIGTERM end the current run, so that the program can clean up. */
void job_catch_interrupts(void);
bool job_interrupted(void);
