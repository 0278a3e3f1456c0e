/*
 * How this folder tells the layers above it (history, metrics, traces and RAS queries) what happens
 * to communicators. The daemon installs one observer at start-up. Its functions run on the control
 * loop, and must not keep a communicator after ended().
 */
#pragma once

#include "base/error.h"
#include "proto/peer.pb-c.h"

#include <sys/types.h>

struct communicator;

struct comm_observer {
    void (*join_failed)(uid_t user, coll_status status);
    void (*opened)(const struct communicator *communicator); /* it is in communicators_all() */
    void (*failed)(const struct communicator *communicator); /* its verdict is set */
    void (*ended)(const struct communicator *communicator);  /* it has left communicators_all() */

    /* The messages of a RAS query. `communicator` is 0 in an answer about a join. */
    void (*question)(struct communicator *communicator, const Colld__Peer__Question *question);
    void (*answer)(uint64_t communicator, const Colld__Peer__Answer *answer);
};

extern const struct comm_observer *comm_observer;
