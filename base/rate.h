/*
 * Limits a rate, as a token bucket does. Each event costs some time, and events are allowed until
 * the costs have run a whole burst ahead of the clock. A zeroed one has its whole burst.
 */
#pragma once

#include "base/util.h"

struct rate {
    uint64_t paid_until;
};

static inline bool rate_allows(const struct rate *rate, uint64_t now, uint64_t burst)
{
    return rate->paid_until < now + burst;
}

static inline void rate_spend(struct rate *rate, uint64_t now, uint64_t cost)
{
    rate->paid_until = max_u64(rate->paid_until, now) + cost;
}
