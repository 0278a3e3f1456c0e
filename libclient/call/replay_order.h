/*
 * Keeps a track's calls in the order in which they were issued, although the library never sees a
 * graph being launched. The driver does, and resolves a graph's event nodes at that moment. So a
 * graph waits for the track's event before its first call there, and records it after its last.
 * While such a graph lives, a plain call on a stream does the same.
 *
 * A call that the host drives has no stream to hold the event back. Instead it writes its ticket to
 * the track's *claim* on the board, in the event's order, and the daemon admits no replay before
 * the claimed calls have finished.
 */
#pragma once

#include "libclient/client/device.h"

struct call;

/* Zero it to start. */
struct replays {
    uint32_t graphs; /* that are alive, and have calls on the track */
    struct device *device;
    void *event;
    void *stream; /* for claims; it waits only for the event */
};

/* These return the driver's error. */

/* For a graph's first call on the track. The call's GPU is current. */
int replays_add_graph(struct call *call);

/* Before and after a plain call on a stream. The call's GPU is current. */
int replays_follow(struct call *call);
int replays_precede(struct call *call);

/* For a call that the host drives, before it takes its ticket. It is to wait for CALL_REPLAYS. */
int replays_claim(struct call *call);

void replays_clear(struct replays *replays);
