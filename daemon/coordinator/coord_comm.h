/*
 * A formed communicator, as its coordinator sees it: which nodes take part, and whether it has
 * failed. A proposal or an adoption creates it, and it frees itself when its last node has left or
 * is lost. It runs on the control loop.
 */
#pragma once

#include "daemon/coordinator/node_conn.h"
#include "plan/placement.h"

/* One node's part in a coord comm. */
struct comm_node {
    struct list of_node_conn;
    struct hash_node by_id;
    struct node_conn *node_conn; /* NULL once the node has left */
    struct coord_comm *coord_comm;
    bool prepared;
    bool expected;   /* by an adoption */
    bool counted;    /* the straggler query does not wait for it */
    bool has_passed; /* see backlog_relay.h */
};

struct coord_comm {
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    struct placement placement;
    uint32_t *global_ranks; /* [rank], or NULL; see base/text.h */
    bool has_gpus;
    uint32_t present, prepared; /* counts of nodes */
    struct error verdict;       /* COLL_OK until it fails */
    uv_timer_t adoption_timer;
    unsigned open_timers;
    struct name_guard *name_guard; /* or NULL */
    struct {
        uv_timer_t timer;
        struct straggler_query *current; /* or NULL; one block for free() */
        uint64_t count;                  /* of queries so far */
        uint64_t warned_seq;             /* the last collective that was warned of */
    } stragglers;
    struct {
        uv_timer_t timer; /* runs during a pause */
        Colld__Peer__LeaveEvents gathered;
        size_t bytes;
        uint64_t pause_ms, batches;
        bool has_dead, has_crashed;
    } leaves; /* see leave_relay.h */
    struct {
        uint32_t passes; /* that have been repeated */
        uint32_t passed; /* nodes that have ended this one, and have not left */
        bool found;
    } backlog;                     /* see backlog_relay.h */
    struct comm_node comm_nodes[]; /* [node] */
};

/* Takes one from calloc(), with its placement. The caller must then add a node. */
void coord_comm_open(struct coord_comm *comm, const uint32_t *global_ranks);
struct comm_node *coord_comm_add_node(struct coord_comm *comm, uint32_t node,
                                      struct node_conn *node_conn);

/* Appends the node's ranks. */
void coord_comm_describe_ranks(const struct coord_comm *comm, uint32_t node, char *text,
                               size_t size);

/* Sends to all nodes that have not left, other than `except`, which may be NULL. */
void coord_comm_tell(struct coord_comm *comm, const struct comm_node *except,
                     Colld__Peer__Message__BodyCase body_case, const void *body);
void comm_node_tell(struct comm_node *comm_node, Colld__Peer__Message__BodyCase body_case,
                    const void *body);

/* Sends the verdict to all nodes. Only the first failure counts. */
void coord_comm_fail(struct coord_comm *comm, const struct error *err);

/* Frees the leave events that have been gathered. */
void coord_comm_drop_leaves(struct coord_comm *comm);

/* NULL if there is none. */
struct coord_comm *coord_comm_find(uint64_t id);

void comm_node_leave(struct comm_node *comm_node);

/* An adoption keeps it for the nodes that are still to come, so that they hear its verdict. */
void coord_comm_close_if_unused(struct coord_comm *comm);

/* Fails every communicator in which the node has a rank. */
void coord_comms_lose(struct node_conn *node_conn, const char *why);
