/*
 * Notices that another daemon has stopped answering. One timer on the control loop serves all
 * connections, and runs only while one of them is watched. Silence is counted in that timer's ticks
 * and not read from a clock, so a daemon that was itself stopped for a while does not blame its
 * peers.
 */
#pragma once

#include "base/list.h"

struct heartbeat;

struct heartbeat_handler {
    bool (*is_watched)(const struct heartbeat *heartbeat); /* whether silence matters now */
    /* Ask the other end for a sign of life. `overdue` if earlier probes got none. */
    void (*probe)(struct heartbeat *heartbeat, bool overdue);
    void (*expired)(struct heartbeat *heartbeat); /* it has been out of reach for peer_timeout */
};

/* It lives inside its connection. */
struct heartbeat {
    struct list node;      /* remove it when the connection closes */
    unsigned silent_ticks; /* reset it when a message arrives */
};

void heartbeats_init(const struct heartbeat_handler *handler);
void heartbeat_add(struct heartbeat *heartbeat);

uint64_t heartbeat_tick_ms(void);

/* Starts the timer unless it runs. Call it whenever a connection may have become watched. */
void heartbeats_wake(void);
