/* Starting child processes, and making sure that none is left. */
#pragma once

#include "base/util.h"
#include <sys/types.h>

struct process_spec {
    char *const *command;
    int orphan_signal; /* sent to the child if this process dies */
    bool keeps_stdin;
    void (*prepare)(const void *context); /* runs in the child, before exec */
    const void *context;
};

/* Returns the pid once the command runs, or -1 with errno set. */
pid_t process_start(const struct process_spec *spec);

/* A wait status as a shell gives it, and in words: "was killed by SIGSEGV". */
#define PROCESS_END_SIZE 64
int process_exit_status(int wait_status);
const char *process_end_describe(char text[PROCESS_END_SIZE], int wait_status);

struct process_list {
    size_t count;
    pid_t pids[256];
};

/* This process's children, or as many as fit. */
void process_list_children(struct process_list *children);

/* Kills and reaps all that descend from this subreaper, but for the spared children. */
void process_kill_descendants(const struct process_list *spared);
