#include "daemon/core/quota.h"

#include <inttypes.h>
#include <search.h>

static const struct {
    const char *things, *setting;
} names[QUOTA_COUNT] = {
    [QUOTA_CONNECTIONS] = {"connections", "user_connections"},
    [QUOTA_COMMUNICATORS] = {"places in communicators", "user_communicators"},
    [QUOTA_REGIONS] = {"shared allocations", "user_regions"},
    [QUOTA_HOST_MEMORY] = {"bytes of host memory", "user_host_memory"},
    [QUOTA_GPU_MEMORY] = {"bytes of GPU memory", "user_gpu_memory"},
};

static _Atomic uint64_t limits[QUOTA_COUNT];
static void *accounts;

void quota_set(enum quota quota, uint64_t limit)
{
    limits[quota] = limit;
}

static int account_compare(const void *left, const void *right)
{
    const struct account *a = left, *b = right;
    return (a->user > b->user) - (a->user < b->user);
}

struct account *account_of(uid_t user)
{
    struct account *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return NULL;
    fresh->user = user;
    struct account **found = tsearch(fresh, &accounts, account_compare);
    struct account *account = found ? *found : NULL;
    if (account != fresh)
        free(fresh);
    return account;
}

struct visitor {
    void (*visit)(struct account *account, void *context);
    void *context;
};

static void account_visit(const void *node, VISIT order, void *closure)
{
    const struct visitor *visitor = closure;
    if (order == postorder || order == leaf)
        visitor->visit(*(struct account *const *)node, visitor->context);
}

void accounts_visit(void (*visit)(struct account *account, void *context), void *context)
{
    twalk_r(accounts, account_visit, &(struct visitor){visit, context});
}

const char *quota_setting(enum quota quota)
{
    return names[quota].setting;
}

void charge_adopt(struct charge *charge, struct account *account, enum quota quota, uint64_t amount)
{
    atomic_fetch_add(&account->used[quota], amount);
    *charge = (struct charge){&account->used[quota], amount};
}

coll_status charge_take(struct charge *charge, struct account *account, enum quota quota,
                        uint64_t amount, struct error *err)
{
    charge_refund(charge);
    if (!account)
        return COLL_OK;
    uint64_t limit = limits[quota], used = account->used[quota];
    uint64_t elsewhere = account->used_by_siblings[quota];
    do {
        if (limit && !range_fits(used + elsewhere, amount, limit))
            return error_set(err, COLL_ERR_LIMIT,
                             "user %u holds %" PRIu64 " %s and needs %" PRIu64
                             " more, but colld's %s is %" PRIu64,
                             account->user, used + elsewhere, names[quota].things, amount,
                             names[quota].setting, limit);
    } while (!atomic_compare_exchange_weak(&account->used[quota], &used, used + amount));
    *charge = (struct charge){&account->used[quota], amount};
    return COLL_OK;
}

void charge_refund(struct charge *charge)
{
    if (charge->used)
        atomic_fetch_sub(charge->used, charge->amount);
    *charge = (struct charge){0};
}
