/*
 * Measures the data link to one other daemon, on the engine's thread. In each round the leader
 * sends a size, then that many bytes, and the follower acknowledges them. The functions here, and
 * the listener, run on the control loop.
 */
#pragma once

#include "daemon/net/net.h"

#define PROBE_MOST_BYTES (16 * MIB)

struct probe_report {
    struct fault fault;  /* COLL_OK if all went well */
    uint64_t round_trip; /* the median, in nanoseconds */
    double bytes_per_second;
    uint32_t path_count;
    struct net_path paths[NET_MAX_RAILS];
};

struct probe;

struct probe_listener {
    /* The follower is ready for the first round; or the leader has finished that. */
    void (*ready)(void *context);
    /* The leader is through, or the link has failed. Close the probe. */
    void (*ended)(void *context, const struct probe_report *report);
};

/* The net is open. cards[0] is the leader's. Returns NULL if memory runs out. */
struct probe *probe_open(uint64_t id, const struct net_card cards[2], bool leads,
                         const struct probe_listener *listener, void *context);

/* The listener does not run after this. Takes NULL. */
void probe_close(struct probe *probe);
