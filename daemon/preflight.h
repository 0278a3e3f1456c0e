/*
 * The part of --check-config that depends on this node: what the daemon would find out only when it
 * listens, or at the first job across nodes. It disturbs no daemon that is running.
 */
#pragma once

#include "daemon/config/config.h"

void preflight_check(const struct config *config, struct problems *problems);
