/* A node's connection to one coordinator. It is made on demand, shared by all jobs, and kept. */
#pragma once

#include "daemon/cluster/control_conn.h"
#include "daemon/cluster/network.h"

struct uplink {
    struct peer peer;
    struct list node;
    char *coordinator; /* as a client wrote it; empty for this daemon's own */
    struct dialer *dialer;
    uint64_t woken; /* when a join last found it unused */
    struct network_waiter waiter;
    struct list memberships; /* that are still joining */
    struct list communicators, petitions;
};

/* Finds or starts one. Waiting memberships are enrolled when it is ready, or else refused. */
struct uplink *uplink_get(const char *coordinator, struct fault *fault);

/* Whether a daemon has proved itself at that address, and is still connected. */
bool uplink_is_known(const char *coordinator);

/* Whether ranks can enrol now. */
bool uplink_is_ready(const struct uplink *uplink);

/* Appends what a join on it is waiting for, other than more ranks. */
void uplink_explain(const struct uplink *uplink, char *text, size_t size);

void uplinks_close(void);
