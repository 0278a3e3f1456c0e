/* One communicator's calls in one graph. The daemon keeps their requests until the graph is gone.
 */
#pragma once

#include "libclient/call/call.h"

struct capture {
    struct list node;
    uint64_t id;
    _Atomic int owners; /* the communicator and the graph */
    struct device *device;
    void *graph;
    struct list tracks;   /* that it has calls on */
    void *event, *stream; /* where its last call ended */
    struct sides sides;   /* its own, since they stay in the capture until that ends */
    uint32_t calls;
    /* Its calls run one group at a time, so each group uses the same gates again. */
    uint32_t *gates, gate_count, gates_taken;
};

/* Sets *capture to NULL unless the call's stream captures; else orders it after the last group. */
coll_status capture_enter(struct call *call, struct capture **capture, struct fault *fault);

coll_status capture_take_gate(struct call *call, struct capture *capture, uint32_t *gate,
                              struct fault *fault);

/*
 * Just before the call's stream arrives, and just after the call's last operation. These keep the
 * track's calls in order: within the group, and against other graphs and plain calls.
 */
int capture_arrive(struct call *call);
int capture_pass(struct call *call);

/* Once all of the group is enqueued. Returns the driver's error. */
int capture_leave(struct call *call, struct capture *capture);

/* Forgets the calls of graphs that are gone. */
void captures_sweep(struct coll_comm *comm);
void captures_clear(struct coll_comm *comm);

static inline struct sides *call_sides(struct call *call)
{
    return call->capture ? &call->capture->sides : &call->comm->sides;
}
