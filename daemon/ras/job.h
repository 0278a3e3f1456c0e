/*
 * The daemon has no list of a job's communicators. It takes two for one job's if some process is in
 * both. This runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

bool communicators_share_process(const struct communicator *first,
                                 const struct communicator *second);

/* Whether the selector picks it, or one that shares a process with it. */
bool selector_picks_job(const char *selector, const struct communicator *communicator);
