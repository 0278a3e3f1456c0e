/*
 * The folders in which a daemon leaves files for later ones, closed to all other users. systemd
 * provides them. Without it both are one folder beside the daemon's socket, which is made when it
 * is first needed. After state_folders_init(), any thread may use them.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>

enum state_folder { STATE_UNTIL_REBOOT, STATE_LASTING, STATE_FOLDER_COUNT };

/* Once the daemon has its sockets. */
void state_folders_init(void);

/* Removes the daemon's own folder, if that is empty. */
void state_folders_clear(void);

/* Returns a descriptor, or -1. */
int state_folder_open(enum state_folder folder, bool create, struct error *err);

/* Visits the files whose names start with the prefix, in descending order of name. */
void state_folder_visit(enum state_folder folder, const char *prefix,
                        void (*visit)(int folder, const char *name, void *context), void *context);
