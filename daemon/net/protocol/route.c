/* Which rail connects to which, which rails serve a member, and which of them a chunk takes. */
#include "daemon/net/protocol/state.h"

/* A smaller chunk gains less from another rail than it costs to hand it to that thread. */
#define SMALLEST_SPREAD (32 * KIB)
#define SMALLEST_EAGER_SPREAD (8 * KIB)
#define LONGEST_GAP_IN_BURST (1 * MILLISECOND)

/* Where a path to one of a peer's rails would start. */
struct route {
    uint32_t rail, megabits;
    bool exists, worthy;
};

/* Equal shares for a path of half the speed would gain nothing. An unknown speed is trusted. */
static bool route_keeps_up(const struct route *route, uint32_t fastest)
{
    return route->megabits == 0 || route->megabits > fastest / 2;
}

/* As bits: the rails on the host's subnet, or else the one that the kernel routes it through. */
static uint32_t rails_towards(const struct rails *rails, const struct host *host)
{
    uint32_t found = 0;
    struct host source;
    for (uint32_t i = 0; i < rails->info.rail_count; i++)
        found |= (uint32_t)interface_has_neighbour(&rails->of[i].interface, host) << i;
    if (found || !rails->use_ip || !host_source(host, &source))
        return found;
    for (uint32_t i = 0; i < rails->info.rail_count; i++)
        found |= (uint32_t)host_equal(&rails->of[i].interface.host, &source) << i;
    return found;
}

static uint32_t rails_of_family(const struct rails *rails, const struct host *host)
{
    uint32_t found = 0;
    for (uint32_t i = 0; i < rails->info.rail_count; i++)
        if (rails->of[i].interface.host.family == host->family)
            found |= 1U << i;
    return found;
}

/* The first of the least loaded, so that equal nodes pair their rails in order. */
static uint32_t rail_choose(uint32_t candidates, uint32_t loads[NET_MAX_RAILS])
{
    uint32_t best = candidates ? (uint32_t)__builtin_ctz(candidates) : 0;
    for (uint32_t i = best; i < NET_MAX_RAILS; i++)
        if ((candidates >> i & 1) && loads[i] < loads[best])
            best = i;
    loads[best] += candidates != 0;
    return best;
}

/* Marks the routes that are worth using beside the others, and returns their rails as bits. */
static uint32_t routes_rate(const struct rails *rails, struct route *routes, uint32_t count)
{
    uint32_t fastest = 0, fast = 0, worthy = 0;
    for (uint32_t i = 0; i < count; i++)
        if (routes[i].exists)
            fastest = max_u64(fastest, routes[i].megabits);
    for (uint32_t i = 0; i < count; i++)
        if ((routes[i].worthy = routes[i].exists && route_keeps_up(&routes[i], fastest)))
            fast |= 1U << routes[i].rail;
    /* A second IP family adds no cable. */
    for (uint32_t i = 0; i < count; i++)
        if ((routes[i].worthy = routes[i].worthy && !(rails->of[routes[i].rail].twins & fast)))
            worthy |= 1U << routes[i].rail;
    return worthy;
}

/* Finds a route to each of the peer's rails. Returns our rails that are worth trying, as bits. */
static uint32_t routes_find(const struct peer *peer, struct route routes[NET_MAX_RAILS])
{
    const struct net *net = peer->net;
    struct host hosts[NET_MAX_RAILS];
    uint32_t candidates[NET_MAX_RAILS], loads[NET_MAX_RAILS] = {0}, any = 0;
    uint8_t count = peer->profile.rail_count;
    for (uint8_t i = 0; i < count; i++) {
        hosts[i] = rails_host(&net->rails, &peer->profile.rails[i].address);
        any |= candidates[i] = rails_towards(&net->rails, &hosts[i]);
    }
    for (uint8_t i = 0; i < count; i++) {
        /* Not all networks are IP, and rules may route by source; then only trying tells. */
        uint32_t family = rails_of_family(&net->rails, &hosts[i]);
        uint32_t usable = any & family ? candidates[i] : family;
        uint32_t rail = rail_choose(usable, loads);
        uint32_t near = net->profile.rails[rail].megabits, far = peer->profile.rails[i].megabits;
        routes[i] = (struct route){rail, near && far ? min_u64(near, far) : max_u64(near, far),
                                   usable != 0, false};
    }
    return routes_rate(&net->rails, routes, count);
}

/* Adds a record for each of the peer's rails that has no path: to try, spare, or with no route. */
void route_plan(struct peer *peer)
{
    struct route routes[NET_MAX_RAILS];
    uint32_t tried = 0;
    list_for_each(struct path, path, &peer->paths, in_peer)
        tried |= (uint32_t)!path->incoming << path->far_rail;
    if (__builtin_popcount(tried) == peer->profile.rail_count)
        return;
    routes_find(peer, routes);
    for (uint8_t i = 0; i < peer->profile.rail_count; i++) {
        struct path *path = tried >> i & 1 ? NULL
                                           : path_new(peer, &peer->net->threads[routes[i].rail], i,
                                                      routes[i].megabits);
        if (!path)
            continue;
        path->is_worthy = routes[i].worthy;
        if (!routes[i].worthy || peer_has_twin(path))
            path->state = routes[i].exists ? NET_PATH_SPARE : NET_PATH_NO_ROUTE;
    }
}

static uint32_t peer_rate_paths(const struct peer *peer, bool resting)
{
    struct route routes[NET_MAX_RAILS];
    uint32_t count = 0;
    for (uint32_t rail = 0; rail < peer->net->rails.info.rail_count; rail++)
        if (peer->by_rail[rail] && peer->by_rail[rail]->is_resting == resting)
            routes[count++] = (struct route){rail, peer->by_rail[rail]->megabits, true, false};
    return routes_rate(&peer->net->rails, routes, count);
}

uint32_t route_usable(const struct peer *peer)
{
    uint32_t usable = peer_rate_paths(peer, false);
    return usable ? usable : peer_rate_paths(peer, true);
}

/* Counts round and round. */
static uint32_t nth_bit(uint32_t bits, uint32_t n)
{
    for (n %= (uint32_t)__builtin_popcount(bits); n > 0; n--)
        bits &= bits - 1;
    return (uint32_t)__builtin_ctz(bits);
}

/* The part of `rails` for one of so many takers, each of whom gets at least one. */
static uint32_t rails_deal(uint32_t rails, uint32_t taker, uint32_t takers)
{
    uint32_t share = 1U << nth_bit(rails, taker);
    for (uint32_t n = taker; n < (uint32_t)__builtin_popcount(rails); n += takers)
        share |= 1U << nth_bit(rails, n);
    return share;
}

/* An interface's rails are TCP streams on one cable, so whoever has one may use them all. */
uint32_t route_with_streams(const struct rails *rails, uint32_t some)
{
    uint32_t all = some;
    for (; some && rails->use_ip; some &= some - 1)
        for (uint32_t i = 0; i < rails->info.rail_count; i++)
            all |= (uint32_t)host_equal(&rails->of[i].interface.host,
                                        &rails->of[__builtin_ctz(some)].interface.host)
                   << i;
    return all;
}

/* Members share out the rails nearest to their GPUs, and then those that are near to none. */
void route_share(struct net_comm *net_comm)
{
    struct net *net = net_comm->net;
    const struct net_comm_options *options = &net_comm->options;
    const struct peer *next = net_comm->comm_peers[(options->self + 1) % options->node_count].peer;
    struct route routes[NET_MAX_RAILS];
    uint32_t routed = next ? routes_find(next, routes) : 0, near[MAX_LOCAL_RANKS];
    uint32_t unclaimed = routed = routed ? routed : 1;
    for (uint32_t i = 0; i < options->member_count; i++) {
        near[i] = locality_nearest(net->topology, &net->rails.info, routed,
                                   options->members[i].pci_address);
        unclaimed &= ~near[i];
    }
    for (uint32_t i = 0; i < options->member_count; i++) {
        uint32_t before = 0, rivals = 0;
        for (uint32_t j = 0; j < options->member_count; j++) {
            rivals += near[j] == near[i];
            before += near[j] == near[i] && j < i;
        }
        struct member_state *member = &net_comm->members[i];
        member->rails = rails_deal(near[i], before, rivals);
        member->home = &net->threads[nth_bit(near[i], before)];
        if (unclaimed)
            member->rails |= rails_deal(unclaimed, i, options->member_count);
        member->rails = route_with_streams(&net->rails, member->rails);
    }
}

/* A rail that is slower keeps its chunks longer, and so gets fewer. */
static uint32_t net_comm_choose_rail(struct net_comm *net_comm, uint32_t rails)
{
    uint32_t best = nth_bit(rails, net_comm->turn++);
    for (uint32_t left = rails; left; left &= left - 1) {
        uint32_t rail = (uint32_t)__builtin_ctz(left);
        if (net_comm->loads[rail] < net_comm->loads[best])
            best = rail;
    }
    return best;
}

void route_release(struct op *op)
{
    if (op->load)
        atomic_fetch_sub_explicit(op->load, 1, memory_order_release);
    op->load = NULL;
}

/*
 * The rounds of an eager call take the member's rails in turn. In a series its own comes last,
 * since that thread reads no command while it sends. The others may have gone to sleep after a
 * pause, and waking them would take longer than the call.
 */
static uint32_t member_spread_eager(struct member_state *member, const struct op *send,
                                    uint32_t rails)
{
    const struct progress_thread *home = member->home;
    if (!send->chunk.label.round) {
        member->is_in_burst = home->now - member->last_eager_call < LONGEST_GAP_IN_BURST;
        member->last_eager_call = home->now;
    }
    uint32_t place = (uint32_t)__builtin_popcount(rails & (thread_bit(home) - 1));
    return nth_bit(
        rails, place + (member->is_in_burst ? send->chunk.label.round + send->is_in_series : 0));
}

/* The receiver's choice counts for a chunk that is not eager, since the CTS names the path. */
struct progress_thread *route_choose(struct op *op, uint32_t usable, struct progress_thread *self)
{
    struct member_state *member = op->member;
    uint32_t rails = member->rails & usable ? member->rails & usable : usable;
    if (op->kind == OP_SEND && op->chunk.bytes >= SMALLEST_EAGER_SPREAD && self == member->home &&
        rails & thread_bit(self))
        return &self->net->threads[member_spread_eager(member, op, rails)];
    if (op->kind != OP_RECEIVE || op->chunk.bytes < SMALLEST_SPREAD || op->load ||
        rails == thread_bit(self))
        return usable & thread_bit(self) ? self
                                         : &self->net->threads[nth_bit(rails, member->index)];
    uint32_t rail = net_comm_choose_rail(member->net_comm, rails);
    op->load = &member->net_comm->loads[rail];
    atomic_fetch_add_explicit(op->load, 1, memory_order_relaxed);
    return &self->net->threads[rail];
}
