/*
 * The daemon's start-up, reload and shut-down. This is where the layers are wired together. It runs
 * on the main thread, which becomes the control loop.
 *
 * Each daemon has two roles. As a node (daemon/comm) it serves the ranks on its machine, and
 * connects to the coordinator that each of them names. As a coordinator (daemon/coordinator) it
 * brings the ranks of a communicator together, and then relays messages between their nodes. A
 * communicator on one node uses its own daemon as coordinator, over a socket pair, so all
 * communicators form and fail in the same way.
 */
#pragma once

#include "daemon/config/config.h"

#include <sysexits.h>

/* How the daemon asks for a restart: by executing itself again, or by exiting for systemd. */
enum { RESTART_BY_EXEC = -1, RESTART_BY_SYSTEMD = EX_TEMPFAIL };

/*
 * Serves until SIGTERM or SIGINT, and reloads the settings from the source on SIGHUP. Returns the
 * exit status, or one of the above.
 */
int lifecycle_run(const struct config *config, const struct config_source *source);
