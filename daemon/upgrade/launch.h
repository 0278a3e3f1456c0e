/*
 * How this process was started, so that it can start the installed program in the same way. The
 * path keeps its symbolic links, since an installation may switch one. One thread at a time may use
 * it.
 */
#pragma once

#include <sys/types.h>

/* Call it before the environment is changed. The arguments must stay valid. */
void launch_remember(char **arguments);
const char *launch_path(void);

/* Starts it with the old process's end of handover.h, and a standard error. Returns an errno. */
int launch_beside(int handover, int output, pid_t *pid);

/* Returns only if it fails, with errno set. */
void launch_in_place(void);
