/*
 * This node's control connection to one coordinator. It is made when a join first needs it, shared
 * by all jobs, and kept for later ones. It routes the coordinator's messages, and fails all that
 * depends on it if it is lost. This module owns the connections, on the control loop.
 */
#pragma once

#include "daemon/cluster/conn/control_conn.h"
#include "daemon/cluster/network.h"

struct coord_conn {
    struct control_conn conn;
    struct list node;
    char *coordinator; /* as a client wrote it; empty for this daemon's own */
    struct connector *connector;
    struct charge for_call, for_fd; /* to the first user who asked, until a daemon answers */
    uint64_t woken;                 /* when a join last found it unused */
    struct network_waiter waiter;
    bool was_ready;
    uint64_t callee;         /* the process that it asks for, or 0 */
    bool is_superseded;      /* it leads to a retired process, and its address to a newer one */
    struct list memberships; /* that are still joining */
    struct list communicators, shrink_clients;
};

/* Finds or starts one. Join requests are sent once it is ready, or else refused. */
struct coord_conn *coord_conn_get(const char *coordinator, struct error *err);

/* The same, to that process of the daemon for as long as it is there. */
struct coord_conn *coord_conn_get_to(const char *coordinator, uint64_t callee, struct error *err);

/* For a join that is about to use it. If this fails, it may be gone. */
coll_status coord_conn_charge(struct coord_conn *coord_conn, struct account *account,
                              struct error *err);

/* Whether a daemon has proved itself at that address, and is still connected. */
bool coord_conn_is_known(const char *coordinator);

/* Whether join requests can be sent now. */
bool coord_conn_is_ready(const struct coord_conn *coord_conn);

/* The one over TCP to the daemon with that id, or NULL. */
struct coord_conn *coord_conn_to(uint64_t daemon);

/* Sends the join requests that wait, now or once it is ready. */
void coord_conn_send_joins(struct coord_conn *coord_conn);

/* Appends what a join on it is waiting for, other than more ranks. */
void coord_conn_explain(const struct coord_conn *coord_conn, char *text, size_t size);

void coord_conns_close(void);
