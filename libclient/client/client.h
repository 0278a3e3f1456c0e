/* One connection to the daemon, and what its communicators share. */
#pragma once

#include "libclient/client/last_error.h"
#include "proto/rpc.h"

#include <stdatomic.h>

#define MAX_DEVICES 64

struct coll_client {
    struct list node;
    bool inherited; /* through fork(), and so void */
    bool daemon_lane_only;
    struct dial dial;
    _Atomic bool lost;

    pthread_mutex_t comms_lock; /* taken before any communicator's */
    struct list comms;

    pthread_mutex_t memory_lock; /* taken last */
    void *allocation_tree;
    struct list allocations;
    _Atomic size_t allocation_count;
    _Atomic bool has_revoked; /* set before any range is */

    pthread_mutex_t devices_lock;
    _Atomic(struct device *) devices[MAX_DEVICES];

    struct {
        pthread_t thread;
        int wakeup;
        bool running;
        _Atomic bool asleep, stopping;
        _Atomic bool has_chores; /* GPUs are in use, so it looks round now and then */
    } helper;
};

/* Sets the thread's error unless the client can be used. */
coll_status client_check(const struct coll_client *client, const char *function);

/* For messages without a reply. The fault may be NULL: the helper notices a lost daemon too. */
coll_status client_tell(struct coll_client *client, Colld__Ask__BodyCase body_case, void *body,
                        struct fault *fault);

coll_status client_ask(struct coll_client *client, Colld__Ask__BodyCase body_case, void *body,
                       uint64_t timeout, Colld__Reply__BodyCase expected, struct answer *answer,
                       struct fault *fault);

#define ASK(name) COLLD__ASK__BODY_##name
#define REPLY(name) COLLD__REPLY__BODY_##name

/* Differs between processes, whatever their PID namespaces. */
uint64_t process_identity(void);

/* helper.c */
coll_status helper_start(struct coll_client *client, struct fault *fault);
void helper_stop(struct coll_client *client);
void helper_wake(struct coll_client *client);
