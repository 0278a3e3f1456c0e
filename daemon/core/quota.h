/*
 * Limits what each user may hold of the daemon's resources. A user has one account, and each object
 * holds a charge against it, which is refunded when the object is freed. Any thread may take and
 * refund charges. The account also holds the user's share of each thread that serves all users.
 */
#pragma once

#include "base/error.h"
#include "base/mailbox.h"
#include "base/rate.h"

#include <stdatomic.h>
#include <sys/types.h>

enum quota {
    QUOTA_CONNECTIONS,
    QUOTA_COMMUNICATORS, /* one for each local rank */
    QUOTA_REGIONS,
    QUOTA_HOST_MEMORY,
    QUOTA_GPU_MEMORY,
    QUOTA_BUFFERS, /* of connections */
    /* These limits are for all users together, and no user may take the last of one. */
    QUOTA_DESCRIPTORS,
    QUOTA_MAPPINGS,
    QUOTA_AWAITED_RANKS, /* the sizes of the rendezvous that this daemon coordinates */
    QUOTA_CALLS_OUT,     /* coordinators that have not answered yet */
    QUOTA_COUNT
};

#define QUOTAS_WITH_SETTINGS QUOTA_BUFFERS /* the first so many */

enum shared_thread { THREAD_CONTROL, THREAD_ENGINE, THREAD_WORKER, SHARED_THREADS };

struct log_allowance {
    struct rate lines, notices;
};

struct account {
    uid_t user;
    _Atomic uint64_t used[QUOTA_COUNT];
    _Atomic uint64_t used_by_siblings[QUOTA_COUNT]; /* as they last reported (sibling.h) */
    struct mailbox_share shares[SHARED_THREADS];
    _Atomic uint64_t regions_dropped, regions_unmapped; /* see daemon/device/region.h */

    /* The control loop's. See daemon/session/pacing.h. */
    struct {
        uint64_t loop_time, spent; /* on its requests, in the iteration at that loop time */
        uint32_t ending;           /* sessions */
        struct rate requests;
        struct log_allowance log;
    } control;

    /* The engine's. See daemon/engine/engine.c. */
    struct {
        uint64_t pass;
        int64_t allowance; /* for that pass */
        uint64_t heaviest_id;
        uint32_t heaviest;   /* the weight of that communicator */
        struct link_rivals { /* see daemon/engine/operation/link_share.h */
            uint64_t heaviest, seen, short_comm, short_seen;
        } links;
    } engine;
};

/* A zeroed charge holds nothing. */
struct charge {
    struct account *account;
    enum quota quota;
    uint64_t amount;
};

/* For every user; 0 is no limit. What is already held stays. */
void quota_set(enum quota quota, uint64_t limit);

/* Sets the limits that users share, from what the kernel allows this process. */
void quotas_read_system_limits(void);

/* On the control loop. Accounts are small, and last for ever. NULL if memory runs out. */
struct account *account_of(uid_t user);
void accounts_visit(void (*visit)(struct account *account, void *context), void *context);

const char *quota_setting(enum quota quota);

/* Takes NULL, for what is the daemon's own. */
static inline struct mailbox_share *account_share(struct account *account,
                                                  enum shared_thread thread)
{
    return account ? &account->shares[thread] : NULL;
}

/*
 * Whether a user may have `held` of something that all users share, if `all` is then in use. It may
 * have seven times what is left, so each further user still finds some.
 */
static inline bool share_is_fair(uint64_t held, uint64_t all, uint64_t limit)
{
    return all <= limit && held <= 7 * (limit - all);
}

/* Refunds what the charge held, and then takes the amount. Without an account it does not fail. */
coll_status charge_take(struct charge *charge, struct account *account, enum quota quota,
                        uint64_t amount, struct error *err);
void charge_refund(struct charge *charge);

/* For what has been granted already, and cannot be refused. The charge must hold nothing. */
void charge_adopt(struct charge *charge, struct account *account, enum quota quota,
                  uint64_t amount);
