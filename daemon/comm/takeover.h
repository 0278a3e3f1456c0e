/*
 * Keeps a communicator running when it loses a coordinator that has none of its ranks. The node
 * follows its shrink client to the daemon at which all nodes meet, and asks that one to take over
 * (daemon/coordinator/adoption.h). Then it repeats what the old coordinator may not have passed on:
 * a failure, a time-out, its ranks' leave events, and the end of a pass over the backlog. So the
 * communicator stays open without ranks until then, and lingers until such a coordinator has passed
 * them on. The state lives in the communicator, on the control loop.
 */
#pragma once

#include "daemon/engine/state/leave_event.h"
#include "proto/peer.pb-c.h"

struct communicator;

struct takeover {
    enum { TAKEOVER_NONE, TAKEOVER_LINGERING, TAKEOVER_CONNECTING, TAKEOVER_ASKED } phase;
    bool failure_sent, failure_heard;  /* to a coordinator, and from one */
    bool *left;                        /* [rank]: as a coordinator has told all nodes */
    const struct leave_event **leaves; /* [member]; the engine comm owns them */
    struct call_timeout {
        uint32_t member, op_queue;
        uint64_t ms; /* 0 if no call has timed out */
    } timeout;
};

/* Whether it can outlive its coordinator. Its shrink client must have moved on already. */
bool takeover_is_possible(const struct communicator *communicator);

/* The node's last rank is leaving. */
void takeover_linger(struct communicator *communicator);

/* The coordinator has passed on some leave events. It may be closed on return. */
void takeover_note_leaves(struct communicator *communicator);

void takeover_begin(struct communicator *communicator);

/* Its shrink client has moved on again, or its connection is ready. */
void takeover_continue(struct communicator *communicator);

/* All nodes have arrived, or it has failed. It may be closed on return. */
void takeover_end(struct communicator *communicator);
