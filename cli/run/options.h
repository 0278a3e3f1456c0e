/* colld-run's command line. */
#pragma once

#include "cli/run/binding.h"

#include <limits.h>

#define MOST_SETTINGS 48

struct run_options {
    unsigned ranks;
    unsigned nodes;      /* private daemons; 0 to use the running one */
    const char *socket;  /* from --socket, or NULL */
    char nccl[PATH_MAX]; /* the library to preload, or empty */
    enum binding_policy binding;
    unsigned startup_seconds;
    char *settings[MOST_SETTINGS]; /* NAME=VALUE, for the private daemons */
    unsigned setting_count;
    char **command;
};

/* Returns false, with the status to exit with, if there is nothing to run. */
bool run_options_parse(struct run_options *options, int argc, char **argv, int *status);
