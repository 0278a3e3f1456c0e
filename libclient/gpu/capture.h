/*
 * One communicator's calls in one captured CUDA or HIP graph.
 *
 * A graph with calls in the daemon lane is *tied* to the struct, and owns it together with the
 * communicator. The daemon keeps those calls' requests until the graph is gone. The driver drops
 * the graph's reference on any thread, and a later sweep tells the daemon.
 *
 * Kernels need no such state, and a tie makes each launch of the graph up to 100 µs slower. So an
 * untied struct serves only the capture, and the communicator keeps the latest few. Their op queues
 * count the graphs as alive for good.
 *
 * An op queue's captured calls run one group at a time, whichever graphs they are in (see
 * replay_order.h). So all groups use the same few sync points, which the op queue keeps while it
 * has graphs, and a graph that does not run costs no call anything.
 */
#pragma once

#include "libclient/call/call.h"

/* What it takes to submit a call again, after a repair. */
struct captured_request {
    struct request request;
    struct shape shapes[SIDE_COUNT];
    struct extent *extents; /* that those point into, or NULL */
    struct operand operands[SIDE_COUNT];
    struct import_charge *charges[SIDE_COUNT];
    const struct ring *ring; /* if it stages a buffer */
    bool whole;              /* see whole.h */
};

struct capture {
    struct list node;
    uint64_t id;
    _Atomic int owners; /* the communicator and the graph */
    bool tied;
    struct client_device *device;
    void *graph;
    struct list op_queues;            /* in whose order it is */
    void *event, *stream;             /* where its last call ended */
    struct side_streams side_streams; /* its own, since they stay in the capture until that ends */
    bool group_has_ended;             /* on some stream */
    uint32_t calls;                   /* in the daemon lane */
    struct captured_request *requests;
    uint32_t request_count;
};

/* Sets the call's capture to NULL unless its stream captures; else orders it after the last group.
 */
coll_status capture_enter(struct call *call, struct error *err);

/*
 * Puts the call's graph in an op queue's order, from here to the last capture_record(), even if it
 * has no call there. The first needs the communicator's lock. Both return the driver's error.
 */
int capture_add_op_queue(struct call *call, struct op_queue *op_queue);
int capture_record(struct capture *capture, struct op_queue *op_queue, void *stream);
bool capture_has_op_queue(const struct capture *capture, const struct op_queue *op_queue);

/* For a call in the daemon lane. */
coll_status capture_tie(struct call *call, struct error *err);

/*
 * For a call in the daemon lane: its op queue's next sync point, or NO_SYNC_POINT if it must
 * reserve one. Before its request is sent, capture_keep() gives that to the op queue.
 */
uint32_t capture_next_sync_point(const struct call *call);
coll_status capture_keep(struct call *call, struct error *err);

/*
 * Just before the call's stream arrives, and just after the call's last operation. These keep the
 * op queue's calls in order: within the group, and against other graphs and plain calls.
 */
int capture_arrive(struct call *call);
int capture_pass(struct call *call);

/* Once all of the group is enqueued. Returns the driver's error. */
int capture_leave(struct call *call, struct capture *capture);

/* Forgets the calls of graphs that are gone. */
void captures_sweep(struct coll_comm *comm);
void captures_clear(struct coll_comm *comm);

static inline struct side_streams *call_side_streams(struct call *call)
{
    return call->stream.capture ? &call->stream.capture->side_streams
                                : &call->comm->streams.side_streams;
}
