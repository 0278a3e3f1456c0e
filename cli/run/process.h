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

/*
 * A group whose only tie to its session is a member's parent is orphaned when that member exits,
 * and the kernel then hangs the group up if a process in it is stopped. A holder is an idle child
 * that keeps such a tie until it is released, which orphans the group without a signal. Returns
 * its pid, or -1. It ends with the other descendants.
 */
pid_t process_hold_group(pid_t group);
void process_release_group(pid_t holder);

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
