/*
 * The new process's side of an upgrade (handover.h): what it gets from the old one. It runs on the
 * main thread before the control loop does, and waits for the old one's answers.
 */
#pragma once

#include "daemon/core/listener.h"

/*
 * Does nothing unless an upgrade has started this process. Otherwise it forks, so that the service
 * manager becomes its parent, and takes the old one's sockets. No other thread may exist yet.
 */
coll_status inheritance_open(struct error *err);
bool inheritance_is_open(void);

/* Whether systemd made the Unix sockets. */
bool inheritance_is_activated(void);

/*
 * Takes the listening socket that the old process made for that setting, if it had the same
 * value. Otherwise *socket is -1, and the change is an error if running jobs rely on the socket.
 */
coll_status inheritance_take(const char *setting, const char *value, int *socket,
                             struct error *err);

/* Asks the old process to retire. From then on this one must serve, and it logs where that did. */
coll_status inheritance_conclude(bool *draining, struct error *err);
