/*
 * Net comms: opening, failing and closing. A closed one is freed when every progress thread has
 * detached from it, and the last of its ops is over.
 */
#include "daemon/net/protocol/state.h"

#include <inttypes.h>
#include <string.h>
#include <sys/epoll.h>

/* Up to this many nodes all pairs are likely to talk, so links are made ahead of need. */
#define FEW_NODES 8
#define LARGEST_WINDOW (4 * MIB)
#define SMALLEST_WINDOW (16 * KIB)

static uint64_t net_comm_hash(const struct net *net, uint64_t id)
{
    return hash_mix(net->seed, id); /* one to one */
}

/* --- On any thread that holds the net comm --- */

static void net_comm_report(struct message *message)
{
    struct net_comm *net_comm = CONTAINER_OF(message, struct net_comm, report);
    if (!net_comm->closing)
        net_comm->options.listener->failed(net_comm->options.context, &net_comm->fault);
}

void net_comm_fail(struct net_comm *net_comm, const struct net_fault *fault)
{
    if (atomic_exchange(&net_comm->failed, true))
        return;
    net_comm->fault = *fault;
    handoff_post(&net_comm->net->to_owner, &net_comm->report, net_comm_report);
}

static void net_comm_free(struct net_comm *net_comm)
{
    struct net *net = net_comm->net;
    pthread_mutex_lock(&net->lock);
    for (uint32_t node = 0; net_comm->comm_peers && node < net_comm->options.node_count; node++) {
        struct comm_peer *comm_peer = &net_comm->comm_peers[node];
        if (!comm_peer->peer)
            continue;
        list_remove(&comm_peer->in_peer);
        free(comm_peer->why);
        peer_release(comm_peer->peer);
    }
    pthread_mutex_unlock(&net->lock);
    for (uint32_t member = 0; net_comm->members && member < net_comm->options.member_count;
         member++)
        hash_table_destroy(&net_comm->members[member].table);
    free(net_comm->members);
    free(net_comm->comm_peers);
    free(net_comm);
}

static void net_comm_conclude(struct message *message)
{
    struct net_comm *net_comm = CONTAINER_OF(message, struct net_comm, release);
    struct net_comm_options options = net_comm->options;
    net_comm_free(net_comm);
    options.listener->closed(options.context);
}

void net_comm_release(struct net_comm *net_comm)
{
    if (atomic_fetch_sub(&net_comm->holds, 1) == 1)
        handoff_post(&net_comm->net->to_owner, &net_comm->release, net_comm_conclude);
}

/* --- On a progress thread --- */

/* The thread may use it until it has run the message that detaches it. */
struct net_comm *net_comm_find(struct progress_thread *thread, uint64_t id)
{
    struct net *net = thread->net;
    uint64_t hash = net_comm_hash(net, id);
    struct hash_node *node = hash_table_find(&thread->net_comms, hash, NULL);
    if (node)
        return CONTAINER_OF(node, struct comm_view, in_thread)->net_comm;
    pthread_mutex_lock(&net->lock);
    node = hash_table_find(&net->net_comms, hash, NULL);
    pthread_mutex_unlock(&net->lock);
    if (!node)
        return NULL;
    struct comm_view *view =
        &CONTAINER_OF(node, struct net_comm, in_table)->views[thread->rail->index];
    view->attached = true;
    hash_table_insert(&thread->net_comms, &view->in_thread, hash);
    return view->net_comm;
}

static void view_serve(struct message *message)
{
    struct comm_view *view = CONTAINER_OF(message, struct comm_view, serve);
    struct net_comm *net_comm = view->net_comm;
    for (uint32_t i = 0; i < net_comm->options.member_count; i++) {
        struct member_state *member = &net_comm->members[i];
        if (member->home != view->thread)
            continue;
        member->is_served = true;
        list_append(&view->thread->awake, &member->in_awake);
    }
    /* Edge-triggered and never read, so no client can make the thread block on it. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = net_comm};
    if (net_comm->options.doorbell >= 0 &&
        epoll_ctl(view->thread->doorbells, EPOLL_CTL_ADD, net_comm->options.doorbell, &event))
        member_fail(net_comm->members, COLL_ERR_NO_MEMORY,
                    "has a doorbell that colld cannot watch");
}

static void view_detach(struct message *message)
{
    struct comm_view *view = CONTAINER_OF(message, struct comm_view, detach);
    struct progress_thread *thread = view->thread;
    struct net_comm *net_comm = view->net_comm;
    for (uint32_t i = 0; i < net_comm->options.member_count; i++) {
        struct member_state *member = &net_comm->members[i];
        if (member->home != thread)
            continue;
        member->is_served = false;
        thread->parked -= list_empty(&member->in_awake);
        list_remove(&member->in_awake);
    }
    if (view->serve.run && net_comm->options.doorbell >= 0)
        epoll_ctl(thread->doorbells, EPOLL_CTL_DEL, net_comm->options.doorbell, NULL);
    if (view->attached)
        hash_table_remove(&thread->net_comms, &view->in_thread);
    paths_forsake(thread, net_comm);
    if (atomic_fetch_sub(&net_comm->attached, 1) > 1)
        return;
    for (uint32_t i = 0, count = net_comm->options.member_count; i < count; i++)
        member_release(&net_comm->members[i]);
}

/* --- On the owner's thread --- */

static coll_status net_comm_add_peer(struct net_comm *net_comm, uint32_t node, struct error *err)
{
    struct net *net = net_comm->net;
    struct node_profile profile;
    if (!node_profile_decode(&net_comm->options.addresses[node], &profile))
        return error_set(err, COLL_ERR_INVALID, "node %u has a malformed network address", node);
    coll_status status = peer_check(net, &profile, "the other node", "this one", err);
    if (status != COLL_OK)
        return status;
    if (profile.id == net->profile.id)
        return error_set(err, COLL_ERR_INVALID, "node %u is this daemon again", node);
    struct peer *peer = peer_get(net, profile.id);
    if (!peer)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for node %u", node);
    if (!list_empty(&peer->comm_peers) &&
        CONTAINER_OF(peer->comm_peers.previous, struct comm_peer, in_peer)->net_comm == net_comm)
        return error_set(err, COLL_ERR_INVALID, "node %u repeats an earlier node", node);

    struct comm_peer *comm_peer = &net_comm->comm_peers[node];
    if (list_empty(&peer->comm_peers))
        peer->profile = profile;
    comm_peer->net_comm = net_comm;
    comm_peer->peer = peer;
    comm_peer->credit = net_comm->window;
    list_append(&peer->comm_peers, &comm_peer->in_peer);
    return COLL_OK;
}

/* With the net's lock. */
static coll_status net_comm_enter(struct net_comm *net_comm, struct error *err)
{
    struct net *net = net_comm->net;
    const struct net_comm_options *options = &net_comm->options;
    uint64_t hash = net_comm_hash(net, options->id);
    if (net->closing)
        return error_set(err, COLL_ERR_INVALID, "the network is closing");
    if (hash_table_find(&net->net_comms, hash, NULL))
        return error_set(err, COLL_ERR_INVALID, "communicator %" PRIx64 " is already open",
                         options->id);
    for (uint32_t node = 0; node < options->node_count; node++)
        if (node != options->self && net_comm_add_peer(net_comm, node, err)) {
            net_comm->failed = true;
            return err->status;
        }
    route_share(net_comm);
    hash_table_insert(&net->net_comms, &net_comm->in_table, hash);
    for (uint32_t node = 0; node < options->node_count; node++) {
        struct peer *peer = net_comm->comm_peers[node].peer;
        if (!peer)
            continue;
        if (options->node_count <= FEW_NODES && net->profile.id < peer->profile.id)
            peer_demand(peer);
        peer_complete(peer);
    }
    return COLL_OK;
}

static bool net_comm_add_members(struct net_comm *net_comm)
{
    const struct net_comm_options *options = &net_comm->options;
    bool complete = true;
    net_comm->members = aligned_alloc(_Alignof(struct member_state),
                                      options->member_count * sizeof(struct member_state));
    for (uint32_t i = 0; net_comm->members && i < options->member_count; i++) {
        struct member_state *member = &net_comm->members[i];
        *member = (struct member_state){.net_comm = net_comm,
                                        .shown = &options->members[i],
                                        .index = i,
                                        .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                        .holds = 1};
        list_init(&member->in_awake);
        list_init(&member->unannounced);
        complete &= hash_table_init(&member->table);
    }
    return net_comm->members && complete;
}

static struct net_comm *net_comm_new(struct net *net, const struct net_comm_options *options)
{
    uint32_t threads = net->rails.info.rail_count;
    struct net_comm *net_comm = calloc(1, sizeof(*net_comm) + threads * sizeof(struct comm_view));
    if (!net_comm)
        return NULL;
    net_comm->net = net;
    net_comm->options = *options;
    net_comm->holds = options->member_count;
    net_comm->attached = threads;
    net_comm->window = (uint32_t)max_u64(
        min_u64(net->limits.eager_bytes / options->node_count, LARGEST_WINDOW), SMALLEST_WINDOW);
    for (uint32_t i = 0; i < threads; i++)
        net_comm->views[i] = (struct comm_view){.net_comm = net_comm, .thread = &net->threads[i]};
    net_comm->comm_peers = calloc(options->node_count, sizeof(struct comm_peer));
    if (net_comm->comm_peers && net_comm_add_members(net_comm))
        return net_comm;
    net_comm_free(net_comm);
    return NULL;
}

coll_status net_comm_open(struct net *net, const struct net_comm_options *options,
                          struct net_comm **net_comm, struct error *err)
{
    if (options->self >= options->node_count)
        return error_set(err, COLL_ERR_INVALID, "node %u is not one of %u", options->self,
                         options->node_count);
    struct net_comm *opened = net_comm_new(net, options);
    if (!opened)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for %u nodes",
                         options->node_count);
    pthread_mutex_lock(&net->lock);
    coll_status status = net_comm_enter(opened, err);
    pthread_mutex_unlock(&net->lock);
    if (status != COLL_OK) {
        net_comm_free(opened);
        return status;
    }
    list_append(&net->open_comms, &opened->in_open);
    for (uint32_t i = 0; i < options->member_count; i++) {
        struct progress_thread *home = opened->members[i].home;
        if (!opened->views[home->rail->index].serve.run)
            handoff_post(&home->handoff, &opened->views[home->rail->index].serve, view_serve);
    }
    *net_comm = opened;
    return COLL_OK;
}

void net_comm_close(struct net_comm *net_comm)
{
    if (!net_comm || net_comm->closing)
        return;
    struct net *net = net_comm->net;
    list_remove(&net_comm->in_open);
    pthread_mutex_lock(&net->lock);
    net_comm->closing = net_comm->failed = true;
    hash_table_remove(&net->net_comms, &net_comm->in_table);
    for (uint32_t node = 0; node < net_comm->options.node_count; node++)
        if (net_comm->comm_peers[node].peer)
            op_for_each(op, &net_comm->comm_peers[node].peer->parked)
                if (op->member && op->member->net_comm == net_comm)
                    op_abandon(op, NULL);
    pthread_mutex_unlock(&net->lock);
    for (uint32_t i = 0; i < net_comm->options.member_count; i++)
        match_close(&net_comm->members[i]);
    for (uint32_t i = 0; i < net->rails.info.rail_count; i++)
        handoff_post(&net->threads[i].handoff, &net_comm->views[i].detach, view_detach);
}
