/* Child processes that never outlive their parent, and what /proc says about a process. */
#pragma once

#include "base/util.h"

#include <limits.h>
#include <sys/types.h>

#define PROCESS_RUNNING (-1)

/* Like fork(), but the child is killed when the calling thread ends. */
pid_t process_fork(void);

/* Reaps the child and returns its wait status, or PROCESS_RUNNING once the time is up. */
int process_wait(pid_t pid, uint64_t timeout);
void process_kill(pid_t pid);

/* "exited with 1", "was killed by signal 9" or "did not end". Valid until the next call. */
const char *process_fate(int status);

/* A file of the build tree that holds this program, such as "bin/colld". */
const char *process_locate(char path[PATH_MAX], const char *name);

/* A number from /proc/PID/status, such as "VmRSS", or -1. */
int64_t process_figure(pid_t pid, const char *key);

/* These count over all threads. */
int64_t process_context_switches(pid_t pid);
uint64_t process_cpu_time(pid_t pid);

/* How many descriptors, or mappings, have a path that holds the text. "" counts all. */
int process_count_fds(pid_t pid, const char *text);
int process_count_mappings(pid_t pid, const char *text);

bool process_is_stopped(pid_t pid);

/* Returns once SIGSTOP has taken effect. */
void process_stop(pid_t pid);
