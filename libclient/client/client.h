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
    _Atomic bool lost; /* the daemon has closed the connection */
    /* Counts the connections that a repair has made. Handles and regions die with their own. */
    _Atomic uint32_t generation;
    pthread_mutex_t reconnect_lock; /* taken first */

    pthread_mutex_t comms_lock; /* taken before any communicator's */
    struct list comms;

    pthread_mutex_t memory_lock; /* taken last */
    void *allocation_tree;
    struct list allocations;
    _Atomic size_t allocation_count;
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
    } stack_reporter;
};

/* Sets the thread's error unless the client can be used. */
coll_status client_check(const struct coll_client *client, const char *function);

/* For messages without a reply. err may be NULL: the progress thread notices a lost daemon too. */
coll_status client_send(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        struct error *err);

coll_status client_call(struct coll_client *client, Colld__Rpc__BodyCase body_case, void *body,
                        uint64_t timeout, Colld__Reply__BodyCase expected, struct rpc_reply *reply,
                        struct error *err);

#define RPC(name) COLLD__RPC__BODY_##name
#define REPLY(name) COLLD__REPLY__BODY_##name

/* Differs between processes, whatever their PID namespaces. */
uint64_t process_identity(void);

/* Cheap if the thread is awake already. */
void client_wake_progress_thread(struct coll_client *client);
