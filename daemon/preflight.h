/*
 * The part of --check-config that depends on this node. It finds the errors that the daemon would
 * otherwise meet only when it listens, or at its first job across nodes. It does not disturb a
 * running daemon.
 */
#pragma once

#include "daemon/config/config.h"

void preflight_check(const struct config *config, struct problems *problems);
