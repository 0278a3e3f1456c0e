/*
 * A file that a daemon leaves in the state folder for its successor, the daemon that is started in
 * its place. There is one for the process, used on the control loop.
 *
 * When a daemon ends, its ranks cannot simply count as dead in a shrink (shrink_agreement.h),
 * because they may already have voted for a group that lives on elsewhere. So each daemon lists the
 * communicators in which none of its ranks has done that, and holds a lock on its file until it
 * exits. A daemon that gets the lock knows that the writer has ended, and vouches for the entries
 * that it finds. It never does so for a process that still serves its jobs after an upgrade. Any
 * trouble with the file only loses entries, and those ranks then count as alive.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The files of all but the last 64 daemons that have ended are removed. */
void journal_open(void);
void journal_close(void);

/* node is this daemon's place in the communicator. Returns the entry, or 0 if there is none. */
uint32_t journal_add(uint64_t communicator, uint32_t node);

/* Sets *entry to 0. */
void journal_remove(uint32_t *entry);

/* Whether the daemon of that node has ended, with no rank of it in any later communicator. */
bool journal_vouches(uint64_t communicator, uint32_t node);
