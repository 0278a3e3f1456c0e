/* The daemons of the chaos test, on the nodes that its script has made. Failures end the program.
 */
#pragma once

#include "tests/chaos/shared.h"

#define PEER_TIMEOUT_MS 1000
#define STREAMS_PER_RAIL 2

struct cluster {
    struct shared_state *shared;
    char *const *holders;   /* [node]: a pid in its namespaces; NULL if all share loopback */
    bool hasty;             /* it has PEER_TIMEOUT_MS, not the default */
    bool has_rails;         /* data takes the cables of rail_switch.h */
    bool repairs, one_node; /* of its jobs */
};

/* A shell command, which must succeed. */
void command_run(const char *format, ...) PRINTF_LIKE(1);

void cluster_start(const struct cluster *cluster, int node);

/* Starts `colld-ctl upgrade`. The second waits for it, and returns whether a new process serves. */
pid_t cluster_upgrade(const struct cluster *cluster, int node);
bool cluster_await_upgrade(const struct cluster *cluster, int node, pid_t command);

void cluster_link(int node, bool up);

/* Lets only a trickle through to each node, or everything again. */
void cluster_throttle(bool on);

/* Resets the control or the data connections between two nodes, at the first one's end. */
void cluster_reset(const struct cluster *cluster, int node, int other, bool control);

/* After an outage, TCP may hold a connection back for longer than PEER_TIMEOUT_MS. */
void cluster_await_links(const struct cluster *cluster);

/* How the others reach the node's daemon. Valid until the next call. */
const char *cluster_address(const struct cluster *cluster, int node);

/* Waits until no daemon holds anything for clients. */
void cluster_check_empty(const struct cluster *cluster);

/* Each quota must be whole again: it takes all of it, and is refused more. */
void cluster_check_quotas(const struct cluster *cluster, int node);
