/*
 * The time after an upgrade, in which several processes serve one node (daemon/core/sibling.h).
 * This module tells the siblings what this process holds, applies their reports to quotas, the
 * drain and the coordinator, and ends a retired process with its last job. It runs on the control
 * loop.
 */
#pragma once

/* Finds the siblings. retired() is called as this process retires, and stop() once nothing needs
 * it. */
void overlap_open(void (*retired)(void), void (*stop)(void));

/* These change what this process reports. */
void overlap_become_current(void);
void overlap_retire(void);
