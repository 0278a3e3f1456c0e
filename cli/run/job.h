/*
 * The supervisor, the second of colld-run's two processes (see main.c). It starts a job's private
 * daemons and its ranks, waits for them in one poll loop, and ends them.
 */
#pragma once

#include "cli/run/options.h"

/* What the front process writes to the pipe when it gets a signal. */
struct job_interruption {
    int signal;
    int from_terminal; /* so the ranks have it already */
};

/*
 * Runs the job and returns the exit status. folder is for private daemons. Interruptions arrive on
 * the front pipe, and if that closes, the job is killed. SIGCHLD must be blocked.
 */
int job_run(const struct run_options *options, const char *folder, int front);
