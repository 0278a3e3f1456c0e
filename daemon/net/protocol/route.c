/* Which rail connects to which, and which paths a transfer takes. */
#include "daemon/net/protocol/state.h"

/* A smaller fragment costs more in CTS frames and completions than it saves. */
#define SMALLEST_FRAGMENT (64 * KIB)

/* Equal shares for a path of half the speed would gain nothing. An unknown speed is trusted. */
static bool path_keeps_up(const struct path *path, uint32_t fastest)
{
    return path->megabits == 0 || path->megabits > fastest / 2;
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

/* As bits: the paths in that state which are worth using beside the others. */
static uint32_t route_worthy(const struct peer *peer, enum net_path_state state)
{
    uint32_t fastest = 0, rails = 0, worthy = 0;
    for (uint32_t i = 0; i < peer->path_count; i++)
        if (peer->paths[i].peer && peer->paths[i].state == state)
            fastest = max_u64(fastest, peer->paths[i].megabits);
    for (uint32_t i = 0; i < peer->path_count; i++) {
        const struct path *path = &peer->paths[i];
        if (path->peer && path->state == state && path_keeps_up(path, fastest)) {
            worthy |= 1U << i;
            rails |= 1U << path->rail->index;
        }
    }
    /* A second IP family adds no cable. */
    for (uint32_t i = 0; i < peer->path_count; i++)
        if ((worthy >> i & 1) && (peer->paths[i].rail->twins & rails))
            worthy &= ~(1U << i);
    return worthy;
}

static void route_set_spares(struct peer *peer)
{
    uint32_t worthy = route_worthy(peer, NET_PATH_TRYING);
    for (uint32_t i = 0; i < peer->path_count; i++)
        if (peer->paths[i].state == NET_PATH_TRYING && !(worthy >> i & 1))
            peer->paths[i].state = NET_PATH_SPARE;
}

/* Lays out a path to each of the peer's rails: one to try now, a spare, or one with no route. */
void route_plan(struct peer *peer)
{
    struct net *net = peer->net;
    struct host hosts[NET_MAX_RAILS];
    uint32_t candidates[NET_MAX_RAILS], loads[NET_MAX_RAILS] = {0}, any = 0;
    uint8_t count = peer->profile.rail_count;
    for (uint8_t i = 0; i < count; i++) {
        hosts[i] = rails_host(&net->rails, &peer->profile.rails[i].address);
        any |= candidates[i] = rails_towards(&net->rails, &hosts[i]);
    }
    paths_clear(peer);
    for (uint8_t i = 0; i < count; i++) {
        /* Not all networks are IP, and rules may route by source; then only trying tells. */
        uint32_t family = rails_of_family(&net->rails, &hosts[i]);
        uint32_t usable = any & family ? candidates[i] : family;
        uint32_t rail = rail_choose(usable, loads);
        uint32_t near = net->profile.rails[rail].megabits, far = peer->profile.rails[i].megabits;
        path_init(&peer->paths[i], peer, &net->rails.of[rail], i,
                  near && far ? min_u64(near, far) : max_u64(near, far));
        if (!usable)
            peer->paths[i].state = NET_PATH_NO_ROUTE;
    }
    route_set_spares(peer);
}

static uint32_t route_collect(struct peer *peer, uint32_t rails, struct path **paths)
{
    uint32_t worthy = route_worthy(peer, NET_PATH_UP), count = 0;
    for (uint32_t i = 0; i < peer->path_count; i++)
        if ((worthy >> i & 1) && (rails >> peer->paths[i].rail->index & 1))
            paths[count++] = &peer->paths[i];
    return count;
}

/* The paths for a receive's fragments. Transfers too small to use all take them in turn. */
uint32_t route_stripe(struct peer *peer, const struct net_transfer *receive,
                      struct path *paths[NET_MAX_RAILS])
{
    struct path *usable[NET_MAX_RAILS];
    uint32_t count = receive->rails ? route_collect(peer, receive->rails, usable) : 0;
    if (count == 0)
        count = route_collect(peer, UINT32_MAX, usable);
    uint32_t fragments = min_u64(count, max_u64(receive->bytes / SMALLEST_FRAGMENT, 1));
    for (uint32_t i = 0; i < fragments; i++)
        paths[i] = usable[peer->next_path++ % count];
    return fragments;
}
