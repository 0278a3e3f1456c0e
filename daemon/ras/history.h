/*
 * Keeps snapshots of communicators that have ended, for `colld-ctl history`. It owns them, and
 * drops them after an hour or when it runs out of room. Those that ended in trouble also have a
 * file (history_file.h) for as long as they are kept, which a later daemon reads. It runs on the
 * control loop, but one of libuv's threads writes the files.
 */
#pragma once

#include "daemon/ras/snapshot.h"

/* Takes in what that daemon has stored, or all daemons for 0. */
void history_load(uint64_t daemon);

/* Stores a failed communicator that still has ranks, in case the daemon is killed before its end.
 */
void history_note_failure(const struct communicator *communicator);
void history_add(const struct communicator *communicator);

/* From now on all snapshots are stored, since this process will end before they expire. */
void history_store_all(void);
bool history_is_writing(void);

/* The oldest first. Skip those that are `provisional`. */
const struct list *history_snapshots(void);
void history_clear(void);
