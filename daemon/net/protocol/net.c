/* Opening, driving and closing a net. state.h describes the design. */
#include "daemon/net/protocol/state.h"

#include "daemon/net/ofi/fabric.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>

/* Callbacks that keep posting must not keep net_poll() from returning. */
#define ROUNDS_PER_POLL 4
/* What a tunnel claims says nothing of the network beneath it, so it counts as the slowest. */
#define TUNNEL_MEGABITS 1

static const struct net_limits default_limits = {
    .connect_time = 10 * SECOND,
    .spare_time = 250 * MILLISECOND,
    .straggle_time = 2 * SECOND,
    .answer_time = 5 * SECOND,
    .linger_time = 500 * MILLISECOND,
    .held_bytes = 256 * MIB,
    .control_frames = 1 << 19,
};

static void net_free(struct net *net)
{
    close_fd(&net->fd);
    rails_close(&net->rails);
    locality_free(net->topology);
    fragment_free_spares(net);
    internal_op_free_spares(net);
    hash_table_destroy(&net->peers);
    hash_table_destroy(&net->comm_peers);
    hash_table_destroy(&net->waiting);
    hash_table_destroy(&net->awaited_fragments);
    free(net);
}

static struct net *net_new(void)
{
    struct net *net = calloc(1, sizeof(*net));
    if (!net)
        return NULL;
    net->limits = default_limits;
    net->fd = -1;
    list_init(&net->spare_fragments);
    list_init(&net->net_comms);
    list_init(&net->all_peers);
    list_init(&net->busy_peers);
    list_init(&net->timed_peers);
    list_init(&net->losses);
    list_init(&net->finished);
    for (size_t i = 0; i < INTERNAL_OP_CLASSES; i++)
        list_init(&net->spare_internal_ops[i]);
    if (hash_table_init(&net->peers) && hash_table_init(&net->comm_peers) &&
        hash_table_init(&net->waiting) && hash_table_init(&net->awaited_fragments))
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
    profile->id = random_take(&net->random, sizeof(profile->id));
    for (size_t i = 0; i < sizeof(profile->auth_token); i++)
        profile->auth_token[i] = (uint8_t)random_take(&net->random, 1);
    memcpy(profile->provider, info->provider, sizeof(profile->provider) - 1);
    memcpy(profile->handicap, info->handicap, sizeof(profile->handicap));
    profile->rail_count = (uint8_t)info->rail_count;
    for (uint32_t i = 0; i < info->rail_count; i++) {
        const struct rail *rail = &net->rails.of[i];
        bool is_tunnel = rail->interface.flags & IFF_POINTOPOINT;
        profile->rails[i] = (struct node_profile_rail){
            is_tunnel ? TUNNEL_MEGABITS : info->rails[i].megabits, rail->port->address};
    }
    while (!node_profile_encode(profile, &net->address))
        profile->rail_count--;
}

static bool net_watch_rails(struct net *net)
{
    if (net->rails.info.rail_count == 1)
        return true;
    net->fd = epoll_create1(EPOLL_CLOEXEC);
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++)
        if (net->fd < 0 || epoll_ctl(net->fd, EPOLL_CTL_ADD, net->rails.of[i].port->fd,
                                     &(struct epoll_event){.events = EPOLLIN}) < 0)
            return false;
    return true;
}

static coll_status net_start(struct net *net, const struct net_options *options, struct error *err)
{
    if (!random_refill(&net->random))
        return error_set(err, COLL_ERR_NETWORK, "cannot get random numbers: %s", strerror(errno));
    coll_status status = rails_open(&net->rails, options, &peer_events, net, err);
    if (status != COLL_OK)
        return status;
    if (!net_watch_rails(net))
        return error_set(err, COLL_ERR_NETWORK, "cannot watch the rails: %s", strerror(errno));
    net->link = net->rails.of[0].port->functions;
    net->topology = locality_load(&net->rails.info);
    net->seed = random_take(&net->random, sizeof(net->seed));
    net_fill_profile(net);
    return COLL_OK;
}

coll_status net_create(const struct net_options *options, struct net **net, struct error *err)
{
    struct net *opened = net_new();
    if (!opened)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for the network");
    coll_status status = net_start(opened, options, err);
    if (status != COLL_OK) {
        net_free(opened);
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

uint32_t net_rails_near(const struct net *net, const char *pci_address)
{
    return locality_nearest(net->topology, &net->rails.info, pci_address);
}

bool net_reaches(struct net *net, enum net_memory memory, int device, void *data, size_t bytes)
{
    struct link_buffer buffer = {data, bytes, memory, device};
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++)
        if (!fabric_reaches(net->rails.of[i].port->fabric, &buffer))
            return false;
    return true;
}

int net_fd(const struct net *net)
{
    return net->fd >= 0 ? net->fd : net->rails.of[0].port->fd;
}

static bool net_flush(struct net *net)
{
    bool active = !list_empty(&net->busy_peers);
    for (struct peer *peer; (peer = list_first(&net->busy_peers, struct peer, in_busy));)
        outbox_flush(peer);
    return active;
}

static bool net_expire(struct net *net)
{
    if (list_empty(&net->timed_peers))
        return false;
    bool active = false;
    uint64_t now = clock_now();
    list_for_each(struct peer, peer, &net->timed_peers, in_timed) {
        if (peer_next_deadline(peer) <= now) {
            peer_expire(peer, now);
            active = true;
        }
    }
    return active;
}

static void net_report_losses(struct net *net)
{
    struct net_comm *net_comm = NULL;
    while ((net_comm = list_first(&net->losses, struct net_comm, in_losses))) {
        char why[sizeof(net_comm->why)]; /* the callback may free the net comm */
        memcpy(why, net_comm->why, sizeof(why));
        list_remove(&net_comm->in_losses);
        net_comm->lost(net_comm->context, net_comm->lost_node, why);
    }
}

static bool net_has_reports(const struct net *net)
{
    return !list_empty(&net->losses) || !list_empty(&net->finished);
}

/* Runs the callbacks that are due now, a loss before the transfers that it failed. */
static void net_report(struct net *net)
{
    net_report_losses(net);
    const struct list *last = net->finished.previous;
    struct net_op *op = NULL;
    for (bool more = true; more && (op = list_first(&net->finished, struct net_op, in_queue));) {
        struct net_transfer *transfer = net_op_transfer(op);
        more = &op->in_queue != last;
        list_remove(&op->in_queue);
        transfer->done(transfer, op->delivered);
    }
}

bool net_poll(struct net *net)
{
    bool active = net_flush(net);
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++)
        active |= net->link->poll(net->rails.of[i].port);
    active |= net_expire(net);
    for (int round = 0; round < ROUNDS_PER_POLL; round++) {
        if (!net_has_reports(net) && list_empty(&net->busy_peers))
            break;
        net_report(net);
        net_flush(net);
        active = true;
    }
    return active;
}

uint64_t net_may_sleep(struct net *net)
{
    if (net_has_reports(net) || !list_empty(&net->busy_peers))
        return 0;
    uint64_t time = UINT64_MAX;
    for (uint32_t i = 0; i < net->rails.info.rail_count && time > 0; i++)
        time = min_u64(time, net->link->may_sleep(net->rails.of[i].port));
    uint64_t now = clock_now();
    list_for_each(struct peer, peer, &net->timed_peers, in_timed)
        time = min_u64(time, max_u64(peer_next_deadline(peer), now) - now);
    return time;
}

static bool net_has_links(const struct net *net)
{
    list_for_each(struct peer, peer, &net->all_peers, in_net)
        if (peer->link_count > 0)
            return true;
    return false;
}

/*
 * Closing a socket can destroy data that was reported as delivered but is still on its way. So each
 * peer is told farewell, and has a moment to read up to there and cut the link from its side.
 */
static void net_say_farewell(struct net *net)
{
    list_for_each(struct peer, peer, &net->all_peers, in_net) {
        list_for_each(struct comm_peer, comm_peer, &peer->comm_peers, in_peer)
            comm_peer_abandon(comm_peer);
        list_remove(&peer->in_timed);
        peer->deadline = peer->path_deadline = UINT64_MAX;
        peer_mark_busy(peer);
        if (peer->state != PEER_UP)
            peer_cut(peer, "closing");
    }
    uint64_t deadline = clock_now() + net->limits.linger_time;
    for (uint64_t now; net_has_links(net) && (now = clock_now()) < deadline;) {
        if (net_poll(net))
            continue;
        struct timespec time = timespec_from(min_u64(net_may_sleep(net), deadline - now));
        ppoll(&(struct pollfd){.fd = net_fd(net), .events = POLLIN}, 1, &time, NULL);
    }
}

void net_close(struct net *net)
{
    if (!net)
        return;
    net->closing = true;
    net_say_farewell(net);
    list_for_each(struct peer, peer, &net->all_peers, in_net)
        peer_cut(peer, "closing");
    while (net_has_links(net) || net_has_reports(net))
        net_poll(net);
    list_for_each(struct net_comm, net_comm, &net->net_comms, in_net)
        net_comm_close(net_comm);
    net_free(net);
}
