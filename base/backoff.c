#include "base/backoff.h"

#include "base/cpu_quota.h"

#include <sched.h>
#include <sys/resource.h>

#define SPINS 64
#define SPIN_PERIOD (50 * MICROSECOND)
#define REVIEW_PERIOD (1 * MILLISECOND)
#define YIELD_PERIOD (300 * MICROSECOND)
#define SLOWEST_WAKING (8 * MILLISECOND) /* of an idle core, on a busy VM host */
#define SHARED_YIELD (1500)              /* nanoseconds: another task may have run */
#define SLOW_YIELD (1000 * MICROSECOND)  /* it ran for a whole time slice */
#define SHORTEST_BAN (2 * MILLISECOND)
#define LONGEST_BAN (512 * MILLISECOND)
#define SPIN_WHILE_BANNED (20 * MICROSECOND)
#define QUOTA_PERIOD (100 * MILLISECOND) /* the kernel's default */
#define QUOTA_BAN (5 * SECOND)
#define NAP_FRACTION 16
#define LONGEST_NAP (1 * MILLISECOND)

/* What this thread has learnt about its core. */
static _Thread_local struct {
    bool shared; /* whoever we wait for may need this core, so do not spin */
    uint64_t review_at;
    long switches;         /* at the last review */
    uint64_t banned_until; /* a busy process takes the core when we yield */
    uint64_t ban;
    uint64_t awake_until; /* a thread that this one woke may take so long to come */
    uint64_t quota_review_at, throttlings;
    uint64_t thrifty_until; /* spinning has used up a quota that the work needs */
} core;

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Counts context switches, since a slow yield may be due only to the timer's interrupt. */
static void core_review(uint64_t now)
{
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage))
        return;
    core.shared = usage.ru_nivcsw != core.switches;
    core.switches = usage.ru_nivcsw;
    core.review_at = now + REVIEW_PERIOD;
}

static void quota_review(uint64_t now)
{
    uint64_t throttlings = cpu_quota_throttlings();
    if (core.quota_review_at && throttlings != core.throttlings)
        core.thrifty_until = now + QUOTA_BAN;
    core.throttlings = throttlings;
    core.quota_review_at = now + QUOTA_PERIOD;
}

static void yield(struct backoff *backoff)
{
    uint64_t before = backoff->now;
    sched_yield();
    backoff->now = clock_now();
    uint64_t took = backoff->now - before;
    if (took >= SLOW_YIELD ||
        (backoff->now >= core.review_at && (core.shared || took > SHARED_YIELD)))
        core_review(backoff->now);
    /* If no other task ran, a hypervisor took the time, and sleeping would not win it back. */
    if (took < SLOW_YIELD || !core.shared)
        return;
    bool again = before < core.banned_until + core.ban + SHORTEST_BAN;
    core.ban = again ? min_u64(core.ban * 2, LONGEST_BAN) : SHORTEST_BAN;
    core.banned_until = backoff->now + core.ban;
}

bool backoff_pause(struct backoff *backoff)
{
    if (backoff->spins < SPINS && !core.shared) {
        backoff->spins++;
        relax();
        return true;
    }
    backoff->now = clock_now();
    if (!backoff->since)
        backoff->since = backoff->now;
    uint64_t waited = backoff->now - backoff->since;
    if (waited >= SPIN_WHILE_BANNED && backoff->now >= core.quota_review_at)
        quota_review(backoff->now);
    if (backoff->now < core.thrifty_until && waited >= SPIN_WHILE_BANNED)
        return false;
    if (backoff->now < core.banned_until) {
        relax();
        return waited < SPIN_WHILE_BANNED;
    }
    if (waited >= YIELD_PERIOD && (core.shared || backoff->now >= core.awake_until))
        return false;
    if (core.shared || waited >= SPIN_PERIOD)
        yield(backoff);
    else
        relax();
    return true;
}

void backoff_note_waking(void)
{
    core.awake_until = clock_now() + SLOWEST_WAKING;
}

uint64_t backoff_nap(const struct backoff *backoff)
{
    return min_u64((backoff->now - backoff->since) / NAP_FRACTION, LONGEST_NAP);
}

bool backoff_core_is_shared(void)
{
    return core.shared;
}
