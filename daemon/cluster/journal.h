/*
 * What a daemon leaves for the one that is started in its place, its successor.
 *
 * That a daemon has ended does not make its ranks dead for a quorum (see council.h): they may first
 * have given their votes to a side that lives on elsewhere. So a daemon keeps a file of the
 * communicators in which none of its ranks has, and holds a lock on it. A daemon that gets the lock
 * knows that the writer's process is gone, and vouches for the entries that it finds. Whatever goes
 * wrong with the file, the result is a missing entry, and those ranks count as alive.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Reads what earlier daemons on this one's socket have left. */
void journal_open(void);
void journal_close(void);

/* node is this daemon's place in the communicator. Returns the entry, or 0 if there is none. */
uint32_t journal_add(uint64_t communicator, uint32_t node);

/* Sets *entry to 0. */
void journal_remove(uint32_t *entry);

/* Whether the daemon of that node has ended, with no rank of it in any later communicator. */
bool journal_vouches(uint64_t communicator, uint32_t node);
