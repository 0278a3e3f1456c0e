/*
 * What each user holds of the daemon. A charge lives inside what it pays for, so freeing that
 * refunds it. Any thread may take and refund charges.
 */
#pragma once

#include "base/error.h"

#include <stdatomic.h>
#include <sys/types.h>

enum quota {
    QUOTA_CONNECTIONS,
    QUOTA_COMMUNICATORS, /* one for each local rank */
    QUOTA_REGIONS,
    QUOTA_HOST_MEMORY,
    QUOTA_GPU_MEMORY,
    QUOTA_COUNT
};

struct account {
    uid_t user;
    _Atomic uint64_t used[QUOTA_COUNT];
    uint64_t query_loop_time,
        query_time; /* the control loop's: what the user's queries took of that turn */
};

/* Zeroed, it is worth nothing. */
struct charge {
    _Atomic uint64_t *used;
    uint64_t amount;
};

/* For every user; 0 is no limit. What is already held stays. */
void quota_set(enum quota quota, uint64_t limit);

/* On the control loop. Accounts are small, and last for ever. NULL if memory runs out. */
struct account *account_of(uid_t user);

/* Replaces what the charge held, or leaves it worth nothing. Without an account all is free. */
coll_status charge_take(struct charge *charge, struct account *account, enum quota quota,
                        uint64_t amount, struct error *err);
void charge_refund(struct charge *charge);
