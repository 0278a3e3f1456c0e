/*
 * The other processes of this node's daemon. An upgrade starts a new process, which becomes the
 * current one, and the old one retires: it serves the jobs that it has, and ends with the last.
 * Until then they are siblings. They share no memory. Each pair has a connection that carries
 * proto/sibling.proto, and each knows the others from their reports.
 *
 * A process listens in the state folder from the start of its upgrade on. One that starts connects
 * to all that it finds there, so it also finds them after a crash of the current one. This module
 * owns the connections, on the control loop. daemon/upgrade acts on their messages.
 */
#pragma once

#include "base/list.h"
#include "daemon/core/framed_socket.h"
#include "daemon/core/service.h"
#include "proto/sibling.pb-c.h"

#define SIBLING_BODY(name) COLLD__SIBLING__MESSAGE__BODY_##name
#define STAGE(name) COLLD__SIBLING__STAGE__##name

struct sibling {
    struct list node;
    struct framed_socket *connection;
    pid_t pid;
    Colld__Sibling__Report *report; /* its latest; all zeros until the first */
    char *metrics;                  /* likewise, or NULL */
    uint64_t heard;                 /* when it last sent anything */
    uint64_t sent, seen;            /* serials of this process's reports */
    struct list regions;            /* that have arrived for its next session */
};

struct sibling_handler {
    /* Runs soon after siblings_touch() or a report, and regularly while it has or is a sibling. */
    void (*review)(void);
    void (*reported)(struct sibling *sibling);
    void (*message)(struct sibling *sibling, const Colld__Sibling__Message *message);
    void (*ended)(struct sibling *sibling); /* it has left the list */
};

/* Connects to those that there are, and waits a moment for their first reports. */
void siblings_open(const struct sibling_handler *handler);
void siblings_close(void);

coll_status siblings_listen(struct error *err);
void siblings_stop_listening(void);

/* Something has changed that they may need to know. */
void siblings_touch(void);

/* Only the current process passes signals on. */
void siblings_signal(int signal);

const struct list *siblings_all(void);

static inline bool siblings_exist(void)
{
    return !list_empty(siblings_all());
}

/* Whether it has jobs, or takes them. */
static inline bool sibling_serves(const struct sibling *sibling)
{
    return sibling->report->stage == STAGE(CURRENT) || sibling->report->stage == STAGE(RETIRED);
}

/* The newest one that serves, is newer than this process and speaks that protocol, or any for 0. */
const struct sibling *sibling_newer(uint32_t peer_protocol);

void sibling_send(struct sibling *sibling, const Colld__Sibling__Message *message, const int *fds,
                  size_t fd_count);
