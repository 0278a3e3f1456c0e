/*
 * Transfers between daemons. A channel is one communicator's view of its nodes; links beneath it
 * are made on demand and shared by all channels. A send meets the receive that has the same
 * channel, pair of nodes and label, whichever is posted first.
 *
 * net_open() may run on any thread; after it, one thread makes all calls. Callbacks run only
 * inside net_poll() and net_close(), and may post transfers and close channels.
 */
#pragma once

#include "base/fault.h"
#include "base/list.h"

#include <sys/socket.h>

#define NET_CARD_BYTES 128
#define NET_EAGER_BYTES (16 * KIB)

struct net;
struct net_channel;

/* All that another daemon needs to link to this one. It holds a secret: never show it. */
struct net_card {
    uint8_t bytes[NET_CARD_BYTES];
};

struct net_label {
    uint64_t operation;
    uint64_t track;
    uint32_t round;
    uint32_t tag;
};

/* The caller owns it, and keeps it and the data in place until done() has run, exactly once. */
struct net_transfer {
    uint32_t node; /* index into the channel's cards */
    struct net_label label;
    void *data;
    size_t bytes; /* not 0 */
    /*
     * Send without waiting for the receiver's credit; at most NET_EAGER_BYTES. The callers bound
     * how many are unmatched. A send and a receive that differ in this or in bytes never meet:
     * both stay pending until the channel closes.
     */
    bool eager;
    void (*done)(struct net_transfer *transfer, bool delivered);

    _Alignas(16) unsigned char state[128]; /* the net's own */
};

/* Loads libfabric and listens on the interface with this address, on any free port. Slow. */
coll_status net_open(const struct sockaddr *local, struct net **net, struct fault *fault);

/*
 * Gives peers up to half a second to read what was reported as delivered, then cuts all links,
 * completes all transfers and frees the channels that are still open. Takes NULL.
 */
void net_close(struct net *net);

const struct net_card *net_card(const struct net *net);
const char *net_provider(const struct net *net);

/*
 * All nodes pass the same id and cards, and open the channel before any posts on it. An id is never
 * used again, since frames of the old channel may be on their way. lost() runs at most once: when a
 * link that this channel still needs fails, or cannot be made. A node that closes its end is not
 * lost; transfers with it just stay pending.
 */
coll_status net_channel_open(struct net *net, uint64_t id, const struct net_card *cards,
                             uint32_t node_count, uint32_t self,
                             void (*lost)(void *context, uint32_t node, const char *why),
                             void *context, struct net_channel **channel, struct fault *fault);

/*
 * Frees the channel; lost() will not run again. What was reported as delivered still arrives.
 * Pending transfers complete, perhaps undelivered, once the network can no longer touch their
 * data. If a node keeps that waiting for seconds, its link is cut. Takes NULL.
 */
void net_channel_close(struct net_channel *channel);

/*
 * Never fail and never block: trouble is reported through lost(), and after it through done() of
 * the transfers with that node. The node must not be this one.
 */
void net_send(struct net_channel *channel, struct net_transfer *transfer);
void net_receive(struct net_channel *channel, struct net_transfer *transfer);

/*
 * Sends what was posted, with the small messages for one node in one packet, and handles what has
 * arrived. Returns whether anything happened.
 */
bool net_poll(struct net *net);

/* Turns readable when net_poll() has work, provided net_may_sleep() was the last call. */
int net_fd(const struct net *net);

/* How many nanoseconds the caller may sleep on net_fd(): 0 for not now, UINT64_MAX for ever. */
uint64_t net_may_sleep(struct net *net);
