/* The snapshots of communicators that have ended, kept for `colld-ctl history`. */
#pragma once

#include "daemon/ras/snapshot.h"

void history_add(const struct communicator *communicator);

/* The oldest first. */
const struct list *history_snapshots(void);
void history_clear(void);
