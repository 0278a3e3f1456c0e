/*
 * Measures the latency and bandwidth of the data link to one other daemon. In each round the leader
 * sends a size and then that many bytes, and the follower acknowledges them. The rounds run on the
 * engine. The functions here and the listener run on the control loop, where a ping or a ping
 * server owns the test.
 */
#pragma once

#include "daemon/net/net.h"

#define MAX_PINGS 16 /* that a daemon sends at a time, and that it answers */
#define LINK_TEST_MOST_BYTES (16 * MIB)

struct link_test_report {
    struct error err;    /* COLL_OK if all went well */
    uint64_t round_trip; /* the median, in nanoseconds */
    double bytes_per_second;
    uint32_t path_count;
    struct net_path paths[NET_MAX_RAILS];
};

struct link_test;

struct link_test_listener {
    /* The follower is ready for the first round; or the leader has finished that. */
    void (*ready)(void *context);
    /* The leader has finished, or the link has failed. The owner should close the test. */
    void (*ended)(void *context, const struct link_test_report *report);
};

/* The net must be open. net_addresses[0] is the leader's. Returns NULL if memory runs out. */
struct link_test *link_test_open(uint64_t id, const struct net_address net_addresses[2], bool leads,
                                 const struct link_test_listener *listener, void *context);

/* The listener does not run after this. Takes NULL. */
void link_test_close(struct link_test *test);
