/* Opening, driving and closing a net. state.h describes the design. */
#include "daemon/net/protocol/state.h"

#include <errno.h>
#include <string.h>

/* What a tunnel claims says nothing of the network beneath it, so it counts as the slowest. */
#define TUNNEL_MEGABITS 1

static const struct net_limits default_limits = {
    .connect_time = 10 * SECOND,
    .spare_time = 250 * MILLISECOND,
    .revive_time = 1 * SECOND,
    .idle_pause = 10 * SECOND,
    .watch_time = 50 * MILLISECOND,
    .silence_time = 1500 * MILLISECOND,
    .sample_time = 20 * MILLISECOND,
    .linger_time = 500 * MILLISECOND,
    .eager_bytes = 64 * MIB,
};

static void net_free(struct net *net)
{
    for (uint32_t i = 0; i < NET_MAX_RAILS; i++)
        progress_clear(&net->threads[i]);
    locality_free(net->topology);
    handoff_clear(&net->to_owner);
    hash_table_destroy(&net->peers);
    hash_table_destroy(&net->net_comms);
    free(net);
}

static struct net *net_new(void)
{
    struct net *net = aligned_alloc(_Alignof(struct net), sizeof(*net));
    if (!net)
        return NULL;
    memset(net, 0, sizeof(*net));
    net->limits = default_limits;
    pthread_mutex_init(&net->lock, NULL);
    list_init(&net->open_comms);
    list_init(&net->pools);
    if (handoff_init(&net->to_owner) && hash_table_init(&net->peers) &&
        hash_table_init(&net->net_comms))
        return net;
    net_free(net);
    return NULL;
}

/* Rails that do not fit in the net address can still connect, though nobody connects to them. */
static void net_fill_profile(struct net *net)
{
    const struct net_info *info = &net->rails.info;
    struct node_profile *profile = &net->profile;
    profile->version = WIRE_VERSION;
    profile->id = random_number(sizeof(profile->id));
    random_fill(profile->auth_token, sizeof(profile->auth_token));
    memcpy(profile->provider, info->provider, sizeof(profile->provider) - 1);
    memcpy(profile->handicap, info->handicap, sizeof(profile->handicap));
    profile->rail_count = (uint8_t)info->rail_count;
    for (uint32_t i = 0; i < info->rail_count; i++) {
        const struct rail *rail = &net->rails.of[i];
        bool is_tunnel = rail->interface.flags & IFF_POINTOPOINT;
        profile->rails[i] =
            (struct node_profile_rail){is_tunnel ? TUNNEL_MEGABITS : info->rails[i].megabits,
                                       info->rails[i].trusted, rail->port->address};
    }
    while (!node_profile_encode(profile, &net->address))
        profile->rail_count--;
}

static int net_start_threads(struct net *net)
{
    int error = 0;
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++)
        if (!progress_init(&net->threads[i], net, &net->rails.of[i]))
            return errno;
    for (uint32_t i = 0; i < net->rails.info.rail_count && !error; i++)
        error = progress_start(&net->threads[i]);
    return error;
}

void net_outlast(struct net *net, uint64_t outage_time)
{
    net->limits.connect_time = max_u64(default_limits.connect_time, outage_time);
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++)
        net->rails.of[i].port->outage_time = net->limits.connect_time;
}

static coll_status net_start(struct net *net, const struct net_options *options, struct error *err)
{
    if (!random_fill(&net->seed, sizeof(net->seed)) || !seal_load())
        return error_set(err, COLL_ERR_NETWORK, "cannot get random numbers: %s", strerror(errno));
    coll_status status = rails_open(&net->rails, options, &path_events, net, err);
    if (status != COLL_OK)
        return status;
    net->link = net->rails.of[0].port->functions;
    net->note = options->note;
    net_outlast(net, 0);
    net->topology = locality_load(&net->rails.info);
    net_fill_profile(net);
    int error = net_start_threads(net);
    if (error)
        return error_set(err, COLL_ERR_NETWORK, "cannot start the network's threads: %s",
                         strerror(error));
    return COLL_OK;
}

coll_status net_create(const struct net_options *options, struct net **net, struct error *err)
{
    struct net *opened = net_new();
    if (!opened)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for the network");
    coll_status status = net_start(opened, options, err);
    if (status != COLL_OK) {
        net_close(opened);
        return status;
    }
    *net = opened;
    return COLL_OK;
}

const struct net_address *net_address(const struct net *net)
{
    return &net->address;
}

const struct net_info *net_info(const struct net *net)
{
    return &net->rails.info;
}

const char *net_address_show(const struct net *net, const struct net_address *address,
                             char text[NET_NAME_BYTES])
{
    struct node_profile profile;
    *text = '\0';
    if (node_profile_decode(address, &profile) && profile.rail_count)
        rails_show(&net->rails, &profile.rails[0].address, text);
    return text;
}

coll_status net_address_check(const struct net *net, const struct net_address *address,
                              const char *other, const char *self, struct error *err)
{
    struct node_profile profile;
    if (!node_profile_decode(address, &profile))
        return error_set(err, COLL_ERR_INVALID, "%s has a malformed network address", other);
    return peer_check(net, &profile, other, self, err);
}

bool net_address_is_trusted(const struct net_address *address)
{
    struct node_profile profile;
    bool trusted = node_profile_decode(address, &profile);
    for (uint32_t i = 0; trusted && i < profile.rail_count; i++)
        trusted = profile.rails[i].trusted;
    return trusted;
}

uint64_t net_rail_faults(const struct net *net, uint32_t rail)
{
    return net->threads[rail].faults;
}

int net_fd(const struct net *net)
{
    return net->to_owner.fd;
}

bool net_poll(struct net *net)
{
    return handoff_drain(&net->to_owner);
}

bool net_may_sleep(struct net *net)
{
    return handoff_may_sleep(&net->to_owner);
}

/* Threads hand each other ops to the last, so what is left is settled here. */
static void net_stop_threads(struct net *net)
{
    uint32_t count = net->rails.info.rail_count;
    for (uint32_t i = 0; i < count; i++)
        progress_ask_to_stop(&net->threads[i]);
    for (uint32_t i = 0; i < count; i++)
        progress_join(&net->threads[i]);
    for (bool more = true; more;) {
        more = false;
        for (uint32_t i = 0; i < count; i++)
            more |= net->threads[i].started && handoff_drain(&net->threads[i].handoff);
    }
}

void net_close(struct net *net)
{
    if (!net)
        return;
    pthread_mutex_lock(&net->lock);
    net->closing = true;
    pthread_mutex_unlock(&net->lock);
    list_for_each(struct net_comm, net_comm, &net->open_comms, in_open)
        net_comm_close(net_comm);
    net_stop_threads(net);
    pools_deregister(net);
    rails_close(&net->rails);
    while (net_poll(net))
        continue;
    net_free(net);
}
