/*
 * The links with one other daemon, as a whole.
 *
 * Either side may connect, and does so on all promising paths at once. When both do, the lower id
 * wins: it refuses the other's requests as busy while its own are fresh. The other tries again
 * until a link is up or its time is over, so it is enough if one side can reach the other.
 *
 * What was under way on a path that fails is unknown, so the others *drain* and end with it.
 */
#include "daemon/net/protocol/state.h"

#include "base/text.h"
#include "daemon/net/ofi/provider.h"

#include <stdio.h>
#include <string.h>

#define PAUSE_TIME (20 * MILLISECOND)
#define INSIST_TIME (1 * SECOND)

static void handicap_append(char *text, size_t size, const char *node,
                            const struct node_profile *profile)
{
    char safe[NET_HANDICAP_BYTES];
    if (*profile->handicap)
        text_append(text, size, "; %s says: %s", node,
                    text_escape(safe, sizeof(safe), profile->handicap));
}

/* Needs no lock. */
coll_status peer_check(const struct net *net, const struct node_profile *profile, const char *other,
                       const char *self, struct error *err)
{
    char provider[4 * WIRE_PROVIDER_BYTES];
    if (profile->version != WIRE_VERSION)
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "%s speaks version %u of the link protocol, %s version %u: run the same "
                         "release of colld on all nodes",
                         other, profile->version, self, WIRE_VERSION);
    if (!strcmp(profile->provider, net->profile.provider))
        return COLL_OK;
    error_format(
        err, COLL_ERR_NETWORK,
        "%s uses libfabric's provider \"%s\", %s \"%s\": set `provider` alike on all nodes", other,
        text_escape(provider, sizeof(provider), profile->provider), self, net->profile.provider);
    if (!provider_is_rdma(profile->provider))
        handicap_append(err->text, sizeof(err->text), other, profile);
    if (!provider_is_rdma(net->profile.provider))
        handicap_append(err->text, sizeof(err->text), self, &net->profile);
    return err->status;
}

/* A peer that cannot lock memory for a link can only hang up, so its limit is named here. */
void comm_peer_lose(struct comm_peer *comm_peer, const char *why)
{
    struct net_comm *net_comm = comm_peer->net_comm;
    if (net_comm->failed)
        return;
    struct net_fault fault = {.kind = NET_FAULT_LOST,
                              .node = (uint32_t)(comm_peer - net_comm->comm_peers)};
    error_format(&fault.err, COLL_ERR_PEER_LOST, "%s", why ? why : "the link ended");
    if (provider_is_rdma(comm_peer->peer->profile.provider))
        handicap_append(fault.err.text, LOSS_WHY_BYTES, "the other node",
                        &comm_peer->peer->profile);
    net_comm_fail(net_comm, &fault);
}

/* For an op that waits in a table: nothing else would tell it that the other node is gone. */
void comm_peer_need_link(struct comm_peer *comm_peer)
{
    struct peer *peer = comm_peer->peer;
    if (peer->usable && !comm_peer->broken)
        return;
    pthread_mutex_lock(&peer->net->lock);
    if (comm_peer->broken)
        comm_peer_lose(comm_peer, comm_peer->why);
    else
        peer_demand(peer);
    pthread_mutex_unlock(&peer->net->lock);
}

/* Takes the op, unless a path has come up meanwhile. */
bool comm_peer_park(struct comm_peer *comm_peer, struct op *op)
{
    struct peer *peer = comm_peer->peer;
    pthread_mutex_lock(&peer->net->lock);
    bool hopeless = comm_peer->broken || op_is_orphan(op), takes = hopeless || !peer->usable;
    if (hopeless) {
        op_abandon(op, comm_peer->why ? comm_peer->why : "the link ended");
    } else if (takes) {
        list_append(&peer->parked, &op->message.node);
        peer_demand(peer);
    }
    pthread_mutex_unlock(&peer->net->lock);
    return takes;
}

/* Finds or makes the peer. NULL if out of memory. */
struct peer *peer_get(struct net *net, uint64_t id)
{
    uint64_t hash = hash_mix(net->seed, id); /* one to one */
    struct hash_node *node = hash_table_find(&net->peers, hash, NULL);
    if (node)
        return CONTAINER_OF(node, struct peer, in_table);

    struct peer *peer = calloc(1, sizeof(*peer));
    if (!peer)
        return NULL;
    peer->net = net;
    peer->profile.id = id;
    list_init(&peer->comm_peers);
    list_init(&peer->paths);
    list_init(&peer->parked);
    hash_table_insert(&net->peers, &peer->in_table, hash);
    return peer;
}

static void path_free(struct path *path)
{
    list_remove(&path->in_peer);
    free(path);
}

static void peer_forget_records(struct peer *peer)
{
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (!path->live)
            path_free(path);
}

/* Frees the peer unless a net comm or a path needs it. */
void peer_release(struct peer *peer)
{
    if (peer->live_paths > 0 || !list_empty(&peer->comm_peers))
        return;
    peer_forget_records(peer);
    hash_table_remove(&peer->net->peers, &peer->in_table);
    free(peer);
}

static bool comm_peer_is_needed(const struct comm_peer *comm_peer)
{
    struct net_comm *net_comm = comm_peer->net_comm;
    for (uint32_t member = 0; member < net_comm->options.member_count; member++)
        if (match_waits_for(&net_comm->members[member], comm_peer))
            return true;
    return false;
}

/* All links are gone, or none could be made. In the latter case nothing was lost on them. */
static void peer_reset(struct peer *peer)
{
    char why[LOSS_WHY_BYTES] = "cannot link: ";
    if (peer->draining)
        snprintf(why, sizeof(why), "the link ended: %s", peer->why);
    else
        paths_explain(peer, why, sizeof(why));
    list_for_each(struct comm_peer, comm_peer, &peer->comm_peers, in_peer) {
        if (peer->draining && !comm_peer->broken) {
            comm_peer->why = strdup(why);
            comm_peer->broken = true;
        }
        if (comm_peer_is_needed(comm_peer))
            comm_peer_lose(comm_peer, why);
    }
    op_for_each(op, &peer->parked)
        op_abandon(op, why);
    peer->draining = false;
}

/* Starts to make links, if there are none. */
void peer_demand(struct peer *peer)
{
    if (peer->live_paths > 0 || peer->net->closing)
        return;
    uint64_t now = clock_now();
    peer->give_up_time = now + peer->net->limits.connect_time;
    peer_forget_records(peer);
    route_plan(peer);
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->state != NET_PATH_NO_ROUTE)
            path_schedule(path,
                          path->state == NET_PATH_SPARE ? now + peer->net->limits.spare_time : now);
    if (peer->live_paths == 0)
        peer_reset(peer);
}

/* For a connection request: returns a refusal, or 0. */
uint8_t peer_admit(struct peer *peer)
{
    bool yields = peer->profile.id < peer->net->profile.id ||
                  clock_now() + peer->net->limits.connect_time > peer->give_up_time + INSIST_TIME;
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->live && !path->incoming && path->state == NET_PATH_TRYING && !yields)
            return REFUSAL_BUSY;
    if (peer->live_paths == 0)
        peer_forget_records(peer);
    return peer->draining ? REFUSAL_BUSY : REFUSAL_NONE;
}

/* On that rail's thread. Both ends prefer the same of several links, so that it carries both ways.
 */
static void peer_choose_paths(struct peer *peer, const struct progress_thread *thread)
{
    struct path *best = NULL;
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->thread == thread && path->state == NET_PATH_UP &&
            (!best || path->name < best->name))
            best = path;
    peer->by_rail[thread->rail->index] = best;
    peer->usable = route_usable(peer);
}

void peer_note_up(struct path *path)
{
    struct peer *peer = path->peer;
    path->state = NET_PATH_UP;
    path->why[0] = '\0';
    if (!peer->draining && !peer->net->closing)
        path->deadline = NEVER;
    peer_choose_paths(peer, path->thread);
    op_for_each(op, &peer->parked) {
        list_remove(&op->message.node);
        op_hand(op, path->thread);
    }
}

/* Nothing more can be relied on, but what the peer has sent gets a moment to arrive. */
void peer_drain(struct peer *peer, const char *why)
{
    if (peer->draining)
        return;
    uint64_t now = clock_now();
    peer->draining = true;
    snprintf(peer->why, sizeof(peer->why), "%s", why);
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->live)
            path_schedule(path,
                          path->state == NET_PATH_UP ? now + peer->net->limits.linger_time : now);
}

void peer_try_spares(struct peer *peer)
{
    list_for_each(struct path, path, &peer->paths, in_peer) {
        if (path->live && path->state == NET_PATH_SPARE) {
            path->state = NET_PATH_TRYING;
            path_schedule(path, 0);
        }
    }
}

static bool peer_has_only_spares(const struct peer *peer)
{
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->live && path->state != NET_PATH_SPARE)
            return false;
    return true;
}

static bool peer_has_called(const struct peer *peer)
{
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->live && path->incoming)
            return true;
    return false;
}

static const char *refusal_explain(uint8_t refusal, const char *why)
{
    if (refusal == REFUSAL_AUTH_TOKEN)
        return "it refused our auth token; its daemon may have restarted";
    if (refusal == REFUSAL_VERSION)
        return "it speaks another version of the link protocol";
    return refusal == REFUSAL_BUSY ? "it answered that it is busy" : why;
}

/* `why` is NULL for a path that is not needed after all. May free the path and the peer. */
void peer_note_down(struct path *path, const char *why, uint8_t refusal)
{
    struct peer *peer = path->peer;
    bool was_up = path->state == NET_PATH_UP;
    bool superseded = refusal == REFUSAL_BUSY && peer_has_called(peer);
    if (why)
        snprintf(path->why, sizeof(path->why), "%s", refusal_explain(refusal, why));
    if (refusal == REFUSAL_BUSY && !superseded && clock_now() + PAUSE_TIME < peer->give_up_time) {
        path_schedule(path, clock_now() + PAUSE_TIME);
        return;
    }
    enum net_path_state failed = refusal ? NET_PATH_REFUSED : NET_PATH_UNANSWERED;
    path_retire(path, was_up ? NET_PATH_ENDED : why ? failed : NET_PATH_SPARE);
    if (was_up) {
        peer_choose_paths(peer, path->thread);
        peer_drain(peer, path->why);
    }
    if (superseded)
        path_free(path);
    if (why && peer_has_only_spares(peer))
        peer_try_spares(peer);
    if (peer->live_paths > 0)
        return;
    peer_reset(peer);
    peer_release(peer);
}
