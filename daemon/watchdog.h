/*
 * Keeps systemd informed while the daemon runs. Timers on the control loop send it a status line,
 * and feed its watchdog for as long as the loop and the engine both respond.
 */
#pragma once

/* Does nothing without a service manager. */
void watchdog_start(void);
