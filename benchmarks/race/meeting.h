/*
 * How the ranks agree without the library under test: through a file that all of them map. All
 * ranks call each function together. A rank that waits sleeps, so that it does not disturb the
 * other library's ranks. If one ends, colld-run ends the rest.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MEETING_MAX_RANKS 256
#define MEETING_MAX_BYTES 256

struct meeting {
    struct meeting_file *file;
    uint32_t rank, ranks, arrivals;
};

/* The file must not be left from an earlier run. */
void meeting_open(struct meeting *meeting, const char *path, uint32_t rank, uint32_t ranks);
void meeting_wait(struct meeting *meeting);
void meeting_broadcast(struct meeting *meeting, void *data, size_t bytes); /* rank 0's */
double meeting_max(struct meeting *meeting, double value);
