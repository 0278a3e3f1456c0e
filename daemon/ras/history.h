/*
 * Keeps snapshots of communicators that have ended, for `colld-ctl history`. It owns them, and
 * drops them after an hour or when it runs out of room. It runs on the control loop.
 */
#pragma once

#include "daemon/ras/snapshot.h"

void history_add(const struct communicator *communicator);

/* The oldest first. */
const struct list *history_snapshots(void);
void history_clear(void);
