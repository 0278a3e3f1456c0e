/* The supervisor: starts a job's daemons and ranks, watches them, and ends them. */
#pragma once

#include "cli/run/options.h"

/* What the front process says when it gets a signal. */
struct job_interruption {
    int signal;
    int from_terminal; /* so the ranks have it already */
};

/*
 * Runs the job and returns the exit status. folder is for private daemons. Interruptions arrive on
 * the front pipe, and its end means that the job must be killed. SIGCHLD must be blocked.
 */
int job_run(const struct run_options *options, const char *folder, int front);
