#include "daemon/core/quota.h"

#include "base/kernel_file.h"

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
    [QUOTA_BUFFERS] = {"bytes of unfinished messages", "limit"},
    [QUOTA_DESCRIPTORS] = {"file descriptors", "limit on open files"},
    [QUOTA_MAPPINGS] = {"memory mappings", "vm.max_map_count"},
    [QUOTA_AWAITED_RANKS] = {"room for ranks of incomplete joins", "limit"},
    [QUOTA_CALLS_OUT] = {"attempts to reach a coordinator", "limit"},
};

static _Atomic uint64_t limits[QUOTA_COUNT] = {
    [QUOTA_BUFFERS] = 256 * MIB, [QUOTA_AWAITED_RANKS] = 4 * MIB, [QUOTA_CALLS_OUT] = 512};
static _Atomic uint64_t totals[QUOTA_COUNT]; /* of all users, where they share the limit */
static void *accounts;

/* What the daemon needs for itself, its links and its peers: an eighth, within these bounds. */
static uint64_t limit_for_users(uint64_t limit)
{
    return limit - min_u64(min_u64(max_u64(limit / 8, 128), 8192), limit / 2);
}

void quotas_read_system_limits(void)
{
    char text[KERNEL_FILE_BYTES];
    if (*kernel_file_read(text, "/proc/sys/vm/max_map_count"))
        limits[QUOTA_MAPPINGS] = limit_for_users(strtoull(text, NULL, 10));
    limits[QUOTA_DESCRIPTORS] = limit_for_users((uint64_t)getdtablesize());
}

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
    for (int thread = 0; thread < SHARED_THREADS; thread++)
        mailbox_share_init(&fresh->shares[thread]);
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

static bool quota_is_shared(enum quota quota)
{
    return quota >= QUOTA_DESCRIPTORS;
}

void charge_adopt(struct charge *charge, struct account *account, enum quota quota, uint64_t amount)
{
    atomic_fetch_add(&account->used[quota], amount);
    if (quota_is_shared(quota))
        atomic_fetch_add(&totals[quota], amount);
    *charge = (struct charge){account, quota, amount};
}

static coll_status charge_take_shared(struct charge *charge, struct account *account,
                                      enum quota quota, uint64_t amount, struct error *err)
{
    uint64_t limit = limits[quota], used = account->used[quota], all = totals[quota];
    if (limit && !share_is_fair(used + amount, all + amount, limit))
        return error_set(err, COLL_ERR_LIMIT,
                         "user %u has its share of colld's %s: it holds %" PRIu64
                         ", all users %" PRIu64 ", and colld's %s leaves %" PRIu64 " for them",
                         account->user, names[quota].things, used, all, names[quota].setting,
                         limit);
    charge_adopt(charge, account, quota, amount);
    return COLL_OK;
}

coll_status charge_take(struct charge *charge, struct account *account, enum quota quota,
                        uint64_t amount, struct error *err)
{
    charge_refund(charge);
    if (!account)
        return COLL_OK;
    if (quota_is_shared(quota))
        return charge_take_shared(charge, account, quota, amount, err);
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
    *charge = (struct charge){account, quota, amount};
    return COLL_OK;
}

void charge_refund(struct charge *charge)
{
    if (charge->account)
        atomic_fetch_sub(&charge->account->used[charge->quota], charge->amount);
    if (quota_is_shared(charge->quota))
        atomic_fetch_sub(&totals[charge->quota], charge->amount);
    *charge = (struct charge){0};
}
