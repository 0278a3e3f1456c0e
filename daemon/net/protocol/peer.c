/*
 * The links with one other daemon, as a whole.
 *
 * Either side may connect, and does so on all promising paths at once. When both do, the lower id
 * wins: it refuses the other's requests as busy while its own are fresh. The other tries again
 * until a link is up or its time is over, so it is enough if one side can reach the other.
 *
 * The side that made a link makes it again when it fails, with growing pauses, for as long as any
 * other is up. When the last one fails, both sides *recover*: they try all paths again, until a
 * link is up, their time is over, or it is clear that the other daemon is gone.
 *
 * A side forgets its paths when no job needs them, and the other cannot know that. So each looks
 * for rails without a link when it gets its first one, and when a net comm opens.
 */
#include "daemon/net/protocol/state.h"

#include "base/text.h"
#include "daemon/net/ofi/provider.h"

#include <stdio.h>
#include <string.h>

#define SHORTEST_PAUSE (20 * MILLISECOND)
#define LONGEST_PAUSE (1 * SECOND)
/* Of one peer. Someone who repeats its requests gets no further. */
#define MOST_HANDSHAKES (2 * NET_MAX_RAILS)
#define INSIST_TIME (1 * SECOND)
/* A refusal is not authenticated, and may answer a request that was damaged on its way. */
#define REFUSALS_TO_BELIEVE 4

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
    list_init(&peer->remnants);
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
    resend_give_up(peer, NULL);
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

/* No link could be made. Unless there had been one, nothing was lost. */
static void peer_give_up(struct peer *peer)
{
    char why[LOSS_WHY_BYTES] = "cannot link: ";
    if (peer->recovering)
        snprintf(why, sizeof(why), "the link ended: %s%s", peer->why,
                 peer->departed ? "" : "; cannot link again: ");
    if (!peer->departed)
        paths_explain(peer, why, sizeof(why));
    list_for_each(struct comm_peer, comm_peer, &peer->comm_peers, in_peer) {
        if (peer->recovering && !comm_peer->broken) {
            comm_peer->why = strdup(why);
            comm_peer->broken = true;
        }
        if (comm_peer_is_needed(comm_peer))
            comm_peer_lose(comm_peer, why);
    }
    op_for_each(op, &peer->parked)
        if (op->member)
            op_abandon(op, why);
    resend_give_up(peer, peer->departed ? NULL : why);
    peer->is_calling = peer->recovering = peer->departed = false;
}

/* For a frame that belongs to no member. */
void peer_park(struct peer *peer, struct op *op)
{
    list_append(&peer->parked, &op->message.node);
    if (!peer->usable)
        return;
    struct path *path = peer->by_rail[__builtin_ctz(peer->usable)];
    path_schedule(path, path->deadline);
}

/* On the path's thread. */
void peer_unpark(struct path *path)
{
    if (path->state != NET_PATH_UP)
        return;
    op_for_each(op, &path->peer->parked) {
        list_remove(&op->message.node);
        if (op->member)
            op_hand(op, path->thread);
        else
            transmit_queue(path, op);
    }
}

/* Tries every path that is not being tried. */
static void peer_call(struct peer *peer)
{
    uint64_t now = clock_now();
    peer->is_calling = true;
    peer->give_up_time = now + peer->net->limits.connect_time;
    peer_forget_records(peer);
    route_plan(peer);
    list_for_each(struct path, path, &peer->paths, in_peer) {
        if (path->state == NET_PATH_NO_ROUTE || path->incoming || (path->live && path->name))
            continue;
        path->refusals = 0;
        path_schedule(path,
                      path->state == NET_PATH_SPARE ? now + peer->net->limits.spare_time : now);
    }
}

/* Starts to make links, if there are none. */
void peer_demand(struct peer *peer)
{
    if (peer->live_paths > 0 || peer->net->closing)
        return;
    peer_call(peer);
    if (peer->live_paths == 0)
        peer_give_up(peer);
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

static bool peer_is_wanted(const struct peer *peer)
{
    return !list_empty(&peer->comm_peers) || resend_is_pending(peer);
}

/* Whether a link joins the same two rails. */
bool peer_has_twin(const struct path *path)
{
    list_for_each(struct path, twin, &path->peer->paths, in_peer)
        if (twin->state == NET_PATH_UP && twin->thread == path->thread &&
            twin->far_rail == path->far_rail)
            return true;
    return false;
}

/* Whether a path without a link should try to get one. */
bool peer_needs_path(const struct path *path)
{
    const struct peer *peer = path->peer;
    if (path->incoming || peer->departed || peer->net->closing)
        return false;
    if (!peer->usable)
        return peer_is_wanted(peer) && clock_now() < peer->give_up_time;
    if (peer_has_twin(path))
        return false;
    if (path->has_worked || (path->state == NET_PATH_TRYING && !path->pause))
        return true;
    return path->refusals ? path->refusals < REFUSALS_TO_BELIEVE
                          : path->state == NET_PATH_UNANSWERED;
}

/* Gives a record one more try. A call under way comes first, and then that of the lower id. */
static void path_revive(struct path *path)
{
    const struct net *net = path->peer->net;
    uint64_t turns = net->profile.id < path->peer->profile.id ? 1 : 2;
    if (path->state == NET_PATH_SPARE)
        path->state = NET_PATH_TRYING;
    path->refusals = REFUSALS_TO_BELIEVE - 1;
    path->pause = SHORTEST_PAUSE;
    path_schedule(path, clock_now() + turns * net->limits.revive_time);
}

/* Beside the links that are up, calls on every other path that is worth using. */
void peer_complete(struct peer *peer)
{
    if (!peer->usable || !peer_is_wanted(peer) || peer->departed || peer->net->closing)
        return;
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->state == NET_PATH_NO_ROUTE) /* There may be one by now. */
            path_free(path);
    route_plan(peer);
    list_for_each(struct path, path, &peer->paths, in_peer) {
        if (path->incoming || path->name || peer_has_twin(path))
            continue;
        if (path->live && path->is_idle)
            path_schedule(path, 0);
        else if (!path->live && path->is_worthy)
            path_revive(path);
        path->is_idle = false;
    }
}

/* For a connection request. */
bool peer_admits(struct peer *peer)
{
    bool insists = peer->net->profile.id < peer->profile.id && !peer->usable &&
                   clock_now() + peer->net->limits.connect_time < peer->give_up_time + INSIST_TIME;
    unsigned handshakes = 0;
    list_for_each(struct path, path, &peer->paths, in_peer) {
        if (path->live && path->state == NET_PATH_TRYING && !path->incoming && insists)
            return false;
        handshakes += path->live && path->state == NET_PATH_TRYING && path->incoming;
        if (!path->live && (path->incoming || peer->live_paths == 0))
            path_free(path);
    }
    return handshakes < MOST_HANDSHAKES;
}

/* On that rail's thread. Both ends prefer the same of several links, so it carries both ways. */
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
    if (path->has_worked || peer->recovering)
        path_note(path, "is back", "");
    path->state = NET_PATH_UP;
    path->has_worked = true;
    path->sealed = path->seal.is_on;
    path->pause = path->refusals = 0;
    path->why[0] = '\0';
    if (!peer->net->closing && !path->far_end.has_ended)
        path->deadline = NEVER;
    peer->is_calling = peer->recovering = false;
    bool is_first = !peer->usable;
    peer_choose_paths(peer, path->thread);
    if (is_first)
        peer_complete(peer);
    peer_unpark(path);
}

static void peer_revoke_link(struct peer *peer, uint64_t link)
{
    list_for_each(struct comm_peer, comm_peer, &peer->comm_peers, in_peer)
        for (uint32_t member = 0; member < comm_peer->net_comm->options.member_count; member++)
            match_revoke(&comm_peer->net_comm->members[member], link);
}

/* For a path that was up. peer_note_down() follows. */
void peer_note_ended(struct path *path, const char *why)
{
    struct peer *peer = path->peer;
    path->state = NET_PATH_ENDED;
    if (!peer->departed && !peer->net->closing)
        path_count_fault(path);
    path_note(path, "has ended: ", why);
    peer_choose_paths(peer, path->thread);
    peer_revoke_link(peer, path->name);
    list_for_each(struct path, other, &peer->paths, in_peer)
        if (other->live && !other->name && (other->deadline == NEVER || peer->departed))
            path_schedule(other, 0);
    if (peer->usable)
        return;
    peer->recovering = true;
    snprintf(peer->why, sizeof(peer->why), "%s", why);
    if (!peer->departed && !peer->net->closing)
        peer_call(peer);
}

static bool peer_has_only_spares(const struct peer *peer)
{
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (path->live && path->state != NET_PATH_SPARE)
            return false;
    return true;
}

static const char *refusal_explain(uint8_t refusal, const char *why)
{
    if (refusal == REFUSAL_AUTH_TOKEN)
        return "it refused our auth token; its daemon may have restarted";
    if (refusal == REFUSAL_VERSION)
        return "it speaks another version of the link protocol";
    return refusal == REFUSAL_BUSY ? "it answered that it is busy" : why;
}

/* Refusals, unless as busy, mean that the daemon which we knew is not there. */
static bool path_try_again(struct path *path, uint8_t refusal)
{
    struct peer *peer = path->peer;
    if (!refusal || refusal == REFUSAL_BUSY)
        path->refusals = 0;
    else
        path->refusals += refusal == LINK_NO_LISTENER ? REFUSALS_TO_BELIEVE : 1;
    bool is_hopeful = path->refusals < REFUSALS_TO_BELIEVE || (peer->usable && path->has_worked);
    bool is_dead_end = peer->usable && !path->has_worked && path->pause >= LONGEST_PAUSE;
    uint64_t pause = path->pause, now = clock_now();
    path->pause = min_u64(max_u64(2 * pause, SHORTEST_PAUSE), LONGEST_PAUSE);
    if (!is_hopeful || !peer_needs_path(path))
        return false;
    path->is_idle = !peer_is_wanted(peer);
    if (path->is_idle || is_dead_end)
        pause = peer->net->limits.idle_pause;
    else if (refusal)
        pause = path->pause;
    path_schedule(path, min_u64(now + pause, peer->usable ? NEVER : peer->give_up_time));
    return true;
}

/* `why` is NULL for a path that is not needed after all. May free the path and the peer. */
void peer_note_down(struct path *path, const char *why, uint8_t refusal)
{
    struct peer *peer = path->peer;
    if (why)
        snprintf(path->why, sizeof(path->why), "%s", refusal_explain(refusal, why));
    if (path->state == NET_PATH_TRYING)
        path->state = !why                                     ? NET_PATH_SPARE
                      : refusal && refusal != LINK_NO_LISTENER ? NET_PATH_REFUSED
                                                               : NET_PATH_UNANSWERED;
    if (why && path_try_again(path, refusal))
        return;
    /* The other side's link stands in for it, and peer_note_ended() calls it back. */
    if (path->has_worked && !path->incoming && peer->usable && !peer->departed &&
        !peer->net->closing) {
        path->deadline = NEVER;
        return;
    }
    bool must_call = path->incoming && !peer->usable && !peer->is_calling && !peer->recovering &&
                     !peer->net->closing;
    path_retire(path);
    /* The other side's call has won, or that side will call again. */
    if (peer->usable && (refusal == REFUSAL_BUSY || path->incoming))
        path_free(path);
    if (why && peer_has_only_spares(peer))
        peer_try_spares(peer);
    if (must_call && peer_is_wanted(peer))
        peer_call(peer);
    if (peer->live_paths > 0)
        return;
    peer_give_up(peer);
    peer_release(peer);
}
