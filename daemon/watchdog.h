/* What the service manager hears while the daemon runs: a status line, and the watchdog's food. */
#pragma once

/* Does nothing without a service manager. */
void watchdog_start(void);
