/* The charts of communicators that have ended, kept for `colld-ctl history`. */
#pragma once

#include "daemon/ras/snapshot.h"

void archive_add(const struct communicator *communicator);

/* The oldest first. */
const struct list *archive_charts(void);
void archive_clear(void);
