/*
 * Dispatch and combine. A call is a series of steps: kernels that work on memory (kernels/experts),
 * and between them the communicator's ordinary calls, in whichever lane those take. So this folder
 * moves no data between ranks by itself, except that a rank reads the windows of its node's other
 * ranks in place where it could read zero-copy memory.
 *
 * The communicator owns a struct coll_experts, and the thread that uses the one uses the other. The
 * progress thread only reads the fault.
 */
#pragma once

#include "kernels/experts/job.h"
#include "libclient/comm/mapping.h"

#define MOST_STARTED 8

/* One call, as it runs. */
struct experts_run {
    struct experts_job job;
    coll_call call; /* for the communicator's calls */
    uint32_t next;  /* step */
    bool pauses;    /* on the host: it stops once it has started an exchange */
};

/* The graph that the last captured call went into. */
struct experts_capture {
    uint64_t id; /* 0 if there has been none */
    struct side_streams side;
    void *event, *stream;          /* after its last call */
    struct gpu_record_node record; /* of the attachment's event */
};

struct coll_experts {
    struct attachment attachment;
    struct coll_comm *comm;
    struct client_device *device; /* NULL on the host */
    coll_experts_options options;
    uint32_t routing; /* the last one's number; each coll_experts counts from another */
    struct experts_fault *fault;
    void *mapped_fault;

    /* See buffers.h. */
    uint64_t comm_id;       /* of the membership for which these were made */
    struct experts_job job; /* what all calls share */
    char *memory;
    struct rank_place *places;
    struct experts_link *links;
    struct mapping **windows; /* [member], on the host */

    /* Calls with COLL_SEND_ONLY. On the host, only the last can still have steps to take. */
    struct started {
        const void *handle; /* or NULL */
        void *event;
    } started[MOST_STARTED];
    struct experts_run paused;
    coll_request **requests; /* of that; one for each link */
    uint32_t request_count;

    /* Plain calls and graphs wait for the attachment's event, and record it; see replay_order.h. */
    struct side_streams side;
    uint64_t last_stream; /* the id of the last plain call's */
    struct experts_capture capture;
};

/* Counts a call that this rank refuses, and makes `err` the thread's last error. */
coll_status experts_refuse(struct coll_comm *comm, const char *name, const struct error *err);
