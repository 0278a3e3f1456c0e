/*
 * The stored form of a snapshot (proto/history.proto), and the files that hold it in the state
 * folder. A file is named after the daemon that wrote it and its communicator. Nothing here keeps
 * state, so any thread may use it.
 */
#pragma once

#include "daemon/ras/snapshot.h"

#define HISTORY_KEPT_FOR (3600 * SECOND)

struct history_file {
    uint64_t daemon, communicator;
    uint8_t *bytes; /* for free(); NULL stands for a file that is to be removed */
    size_t size;
};

/* Returns false if memory runs out. */
bool history_file_pack(struct history_file *file, const struct snapshot *snapshot);

/* Replaces or removes the file, and may block. It does not sync, so a power cut can lose it. */
coll_status history_file_write(const struct history_file *file, struct error *err);

/* Hands over the snapshots of that daemon, or of all for 0. It removes old files that are invalid.
 */
void history_files_read(uint64_t daemon, void (*take)(struct snapshot *snapshot));
