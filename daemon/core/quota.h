/*
 * Limits what each user may hold of the daemon's resources. A user has one account, and each object
 * holds a charge against it, which is refunded when the object is freed. Any thread may take and
 * refund charges.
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
    _Atomic uint64_t used_by_siblings[QUOTA_COUNT]; /* as they last reported (sibling.h) */
    /* Control loop only: the CPU time of the user's queries in the iteration at that loop time. */
    uint64_t query_time, query_loop_time;
};

/* A zeroed charge holds nothing. */
struct charge {
    _Atomic uint64_t *used;
    uint64_t amount;
};

/* For every user; 0 is no limit. What is already held stays. */
void quota_set(enum quota quota, uint64_t limit);

/* On the control loop. Accounts are small, and last for ever. NULL if memory runs out. */
struct account *account_of(uid_t user);
void accounts_visit(void (*visit)(struct account *account, void *context), void *context);

const char *quota_setting(enum quota quota);

/* Refunds what the charge held, and then takes the amount. Without an account it does not fail. */
coll_status charge_take(struct charge *charge, struct account *account, enum quota quota,
                        uint64_t amount, struct error *err);
void charge_refund(struct charge *charge);

/* For what a sibling has granted already. The charge must hold nothing. */
void charge_adopt(struct charge *charge, struct account *account, enum quota quota,
                  uint64_t amount);
