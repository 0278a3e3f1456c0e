/*
 * A client is one connection to the daemon, and what its communicators share: the GPUs, the memory
 * and the progress thread. The application owns it, from coll_connect() to coll_disconnect() (see
 * join/connect.c). Any thread may use it.
 */
#pragma once

#include "libclient/client/last_error.h"
#include "proto/rpc.h"

#include <stdatomic.h>

#define MAX_DEVICES 64

struct coll_client {
    struct list node;      /* among the process's clients */
    bool inherited;        /* through fork(), and so void */
    bool daemon_lane_only; /* COLL_LANE=daemon */
    struct rpc_client rpc;
    _Atomic bool lost;              /* the connection has ended, and there is no new one yet */
    pthread_mutex_t reconnect_lock; /* taken first */

    pthread_mutex_t comms_lock; /* taken before any communicator's */
    struct list comms;          /* changes under that lock and the next, so either will do */

    /* See join/reconnect.h. Whoever holds the other locks may be waiting for a daemon. */
    struct {
        pthread_mutex_t lock; /* taken after any communicator's */
        struct list memfds;   /* see memory/memfd.h */
        size_t memfd_count;
        _Atomic uint32_t comms;             /* that would reattach */
        _Atomic uint64_t lost_at, tried_at; /* the end of the last attempt that failed */
        struct error obstacle;              /* in that, other than that no daemon was there */
        pthread_t thread;
        int wakeup; /* an eventfd */
        bool running;
        _Atomic bool stopping;
    } reattach;

    pthread_mutex_t memory_lock; /* taken last */
    void *allocation_tree;
    struct list allocations;
    _Atomic size_t allocation_count;
    _Atomic uint64_t allocation_changes;
    _Atomic bool has_revoked; /* set before any range is */

    pthread_mutex_t devices_lock;
    _Atomic(struct client_device *) devices[MAX_DEVICES];

    struct {
        pthread_t thread;
        int wakeup; /* an eventfd */
        bool running;
        _Atomic bool asleep, stopping;
        _Atomic bool has_upkeep;      /* GPUs are in use, so it wakes periodically */
        _Atomic bool watches_kernels; /* see p2p/watch.h */
    } progress_thread;

    struct {
        pthread_t thread;
        int socket; /* -1 without a reporter */
        pid_t connecting_thread;
        bool refused; /* COLL_STACKS=off */
    } stack_reporter;
};

extern pthread_mutex_t clients_lock; /* taken before a client's `reattach.lock` */
extern struct list clients;
extern _Atomic bool process_has_captured; /* a call, ever */

/* Sets the thread's error unless the client can be used. */
coll_status client_check(const struct coll_client *client, const char *function);

/* For messages without a reply. err may be NULL: the watcher notices a lost daemon too. */
coll_status client_send(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        struct error *err);

/* If the daemon is lost and the client would reattach, these ask the next daemon instead. */
coll_status client_call(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        uint64_t timeout, Colld__Reply__BodyCase expected, struct rpc_reply *reply,
                        struct error *err);
coll_status client_call_with_fd(struct coll_client *client, Colld__Rpc__BodyCase body_case,
                                void *body, int fd, uint64_t timeout,
                                Colld__Reply__BodyCase expected, struct rpc_reply *reply,
                                struct error *err);

/* This one does not. */
coll_status client_call_once(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                             uint64_t timeout, Colld__Reply__BodyCase expected,
                             struct rpc_reply *reply, struct error *err);

/* Returns at once unless the daemon is lost. It waits for the next if the client would reattach. */
coll_status client_await_daemon(struct coll_client *client, struct error *err);

/* Whether the daemon has been away for too long, for one who has waited since then. */
bool client_is_overdue(const struct coll_client *client, uint64_t since);

/* Sets the error for a daemon that has gone, and says why no other has taken its place. */
coll_status client_lost(struct coll_client *client, struct error *err);

#define RPC(name) COLLD__RPC__BODY_##name
#define REPLY(name) COLLD__REPLY__BODY_##name

/* Differs between processes, whatever their PID namespaces. */
uint64_t process_identity(void);

/* Cheap if the thread is awake already. */
void client_wake_progress_thread(struct coll_client *client);
