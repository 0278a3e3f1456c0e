/*
 * How the ranks agree without the library under test: each has a TCP connection to rank 0. All
 * ranks call each function together. A rank that waits sleeps, so that it does not disturb the
 * other library's ranks. If one ends, the rest end at their next meeting.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MEETING_MAX_RANKS 4096
#define MEETING_MAX_BYTES 256

struct meeting {
    uint32_t rank, ranks;
    int sockets[MEETING_MAX_RANKS]; /* by the rank at the other end */
};

/* Rank 0 listens until all have come, and only on loopback if `host` is such an address. */
void meeting_open(struct meeting *meeting, const char *host, const char *port, uint32_t rank,
                  uint32_t ranks);
void meeting_wait(struct meeting *meeting);
void meeting_broadcast(struct meeting *meeting, void *data, size_t bytes); /* rank 0's */
double meeting_max(struct meeting *meeting, double value);
