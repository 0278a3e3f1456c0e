/*
 * Keeps systemd informed while the daemon runs. Timers on the control loop send it a status line,
 * and feed its watchdog for as long as the loop and the engine both respond. systemd watches
 * only the current process, so one that has retired sets a timer that kills it instead.
 */
#pragma once

/* Does nothing without a service manager. */
void watchdog_start(void);
void watchdog_retire(void);

/* Sends a notification, unless this process has retired. */
void watchdog_notify(const char *state);
