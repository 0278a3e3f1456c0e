/*
 * The life of the session with one other daemon.
 *
 * Either side may connect, and does so on all promising paths at once. The first link that comes up
 * starts the session, and the others join it. When both sides connect at once, the lower id wins:
 * the higher side drops its own attempt, and the lower side refuses that as busy. Nothing is sent
 * before a path is up, so nothing is lost. A request is also refused as busy while the last session
 * seems alive. That session is then probed, and given up if the other side keeps trying, as it does
 * until its time is up.
 *
 * What was under way on a path that fails is unknown, so the session ends with it. The next one
 * does without that path.
 */
#include "daemon/net/protocol/state.h"

#include <stdio.h>
#include <string.h>

#define PAUSE_TIME (20 * MILLISECOND)
/* One request may be left over from attempts that crossed. This many are not. */
#define REQUESTS_TO_START_OVER 3
#define NEVER UINT64_MAX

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
    peer->deadline = peer->path_deadline = NEVER;
    list_init(&peer->in_busy);
    list_init(&peer->in_timed);
    list_init(&peer->comm_peers);
    list_init(&peer->frames);
    list_init(&peer->fragments);
    list_init(&peer->orphans);
    list_append(&net->all_peers, &peer->in_net);
    hash_table_insert(&net->peers, &peer->in_table, hash);
    return peer;
}

/* Frees the peer unless a net comm or a link needs it. */
void peer_release(struct peer *peer)
{
    if (peer->link_count > 0 || !list_empty(&peer->comm_peers))
        return;
    hash_table_remove(&peer->net->peers, &peer->in_table);
    list_remove(&peer->in_net);
    list_remove(&peer->in_busy);
    list_remove(&peer->in_timed);
    free(peer);
}

void peer_mark_busy(struct peer *peer)
{
    if (list_empty(&peer->in_busy))
        list_append(&peer->net->busy_peers, &peer->in_busy);
}

/* timer is one of the peer's two deadlines. */
static void peer_set(struct peer *peer, uint64_t *timer, uint64_t time)
{
    *timer = time;
    if (peer_next_deadline(peer) == NEVER)
        list_remove(&peer->in_timed);
    else if (list_empty(&peer->in_timed))
        list_append(&peer->net->timed_peers, &peer->in_timed);
}

static void peer_enter(struct peer *peer, enum peer_state state, uint64_t deadline)
{
    peer->state = state;
    peer->path_deadline = NEVER;
    peer_set(peer, &peer->deadline, deadline);
}

static void peer_note_why(struct peer *peer, const char *why)
{
    if (!*peer->why)
        snprintf(peer->why, sizeof(peer->why), "%s", why);
}

/* All links are gone, or none could be made. May free the peer. */
static void peer_reset(struct peer *peer)
{
    char why[LOSS_WHY_BYTES] = "cannot link: ";
    if (peer->main)
        snprintf(why, sizeof(why), "the link ended: %s", peer->why);
    else
        paths_explain(peer, why, sizeof(why));
    peer_enter(peer, PEER_IDLE, NEVER);
    list_for_each(struct fragment, fragment, &peer->fragments, in_peer)
        fragment_free(fragment);
    list_for_each(struct net_op, op, &peer->orphans, in_owner)
        net_op_finish(peer->net, op, false);
    /* A session that never was up has lost nothing, so those who did not need it may try again. */
    list_for_each(struct comm_peer, comm_peer, &peer->comm_peers, in_peer)
        if (peer->main || !list_empty(&comm_peer->transfers))
            comm_peer_unlink(comm_peer, why);
    list_for_each(struct net_op, control, &peer->frames, in_queue)
        internal_op_free(control);
    peer->main = NULL;
    peer->refusals = 0;
    peer->why[0] = '\0';
    peer_release(peer);
}

static void peer_connect_paths(struct peer *peer, enum net_path_state state)
{
    for (uint32_t i = 0; i < peer->path_count; i++)
        if (peer->paths[i].state == state)
            path_connect(&peer->paths[i]);
}

static void peer_connect(struct peer *peer)
{
    struct net *net = peer->net;
    peer->session = random_take(&net->random, sizeof(peer->session));
    peer->was_busy = false;
    route_plan(peer);
    peer_enter(peer, PEER_CONNECTING, peer->give_up_time);
    peer_set(peer, &peer->path_deadline, clock_now() + net->limits.spare_time);
    peer_connect_paths(peer, NET_PATH_TRYING);
    if (peer->link_count == 0)
        peer_reset(peer);
}

/* Starts to make the session, if there is none. */
void peer_demand(struct peer *peer)
{
    if (peer->state != PEER_IDLE)
        return;
    peer->give_up_time = clock_now() + peer->net->limits.connect_time;
    peer_connect(peer);
}

/* Changes no op: they are settled when the last link reports that it is down. */
void peer_cut(struct peer *peer, const char *why)
{
    if (peer->link_count == 0 || peer->state == PEER_CUT)
        return;
    peer_note_why(peer, why);
    peer_enter(peer, PEER_CUT, NEVER);
    for (uint32_t i = 0; i < peer->path_count; i++)
        path_cut(&peer->paths[i], why);
}

static void peer_cut_stragglers(struct peer *peer)
{
    for (uint32_t i = 0; i < peer->path_count; i++)
        if (peer->paths[i].state == NET_PATH_TRYING)
            path_cut(&peer->paths[i], "no answer in time");
}

/* Nothing more can be sent, but what the peer has sent gets a moment to arrive. */
static void peer_drain(struct peer *peer)
{
    if (peer->state != PEER_UP)
        return;
    peer_enter(peer, PEER_DRAINING, clock_now() + peer->net->limits.linger_time);
    peer_cut_stragglers(peer);
}

/* Takes over an op whose net comm is going while the network may still touch its data. */
void peer_adopt(struct peer *peer, struct net_op *op)
{
    if (list_empty(&peer->orphans) && peer->state == PEER_UP)
        peer_set(peer, &peer->deadline, clock_now() + peer->net->limits.answer_time);
    net_op_detach(op);
    op->comm_peer = NULL;
    list_remove(&op->in_owner);
    list_append(&peer->orphans, &op->in_owner);
}

/* Orphans may be queued behind other net comms' data, so any fragment that moves buys them time. */
void peer_note_answer(struct peer *peer, bool delivered)
{
    if (peer->state != PEER_UP)
        return;
    if (list_empty(&peer->orphans))
        peer_set(peer, &peer->deadline, NEVER);
    else if (delivered)
        peer_set(peer, &peer->deadline, clock_now() + peer->net->limits.answer_time);
}

static void peer_expire_paths(struct peer *peer)
{
    peer_set(peer, &peer->path_deadline, NEVER);
    if (peer->state == PEER_CONNECTING && !peer->was_busy)
        peer_connect_paths(peer, NET_PATH_SPARE);
    else
        peer_cut_stragglers(peer);
}

/* A deadline has passed. May free the peer. */
void peer_expire(struct peer *peer, uint64_t now)
{
    if (peer->path_deadline <= now)
        peer_expire_paths(peer);
    else if (peer->state == PEER_PAUSED && now < peer->give_up_time)
        peer_connect(peer);
    else if (peer->state == PEER_PAUSED)
        peer_reset(peer);
    else if (peer->state == PEER_UP)
        peer_cut(peer, "it did not answer for the transfers of a closed communicator");
    else if (peer->state == PEER_DRAINING)
        peer_cut(peer, "sending failed");
    else
        peer_cut(peer, "no answer in time");
}

static bool auth_token_equal(const uint8_t *a, const uint8_t *b)
{
    volatile uint8_t difference = 0; /* volatile, so that the loop cannot end early */
    for (size_t i = 0; i < WIRE_AUTH_TOKEN_BYTES; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

static void peer_drop_attempts(struct peer *peer)
{
    for (uint32_t i = 0; i < peer->path_count; i++) {
        if (peer->paths[i].link)
            peer->paths[i].link->owner = NULL;
        path_cut(&peer->paths[i], "both sides connected at once");
    }
    peer->link_count = 0;
}

static void peer_doubt_session(struct peer *peer)
{
    if (peer->state == PEER_UP && ++peer->refusals == REQUESTS_TO_START_OVER)
        peer_cut(peer, "it has started over");
    outbox_control(peer, FRAME_PROBE, 0);
}

/* Whether the request may start a session, or join the present one. */
static bool peer_admit(struct peer *peer, const struct rail *rail, uint64_t session)
{
    struct net *net = peer->net;
    if (session == peer->session)
        return (peer->state == PEER_ACCEPTING || peer->state == PEER_UP) &&
               !peer->paths[rail->index].peer;
    /* One answer for all paths, since a peer that is told busy on one drops the others. */
    if (session == peer->refused_session)
        return false;
    if (peer->state == PEER_CONNECTING && peer->profile.id < net->profile.id)
        peer_drop_attempts(peer);
    if (peer->link_count > 0) {
        peer->refused_session = session;
        peer_doubt_session(peer);
        return false;
    }
    paths_clear(peer);
    peer->session = session;
    peer_enter(peer, PEER_ACCEPTING, clock_now() + net->limits.connect_time);
    return true;
}

static uint8_t peer_on_connect_request(void *context, struct link *link,
                                       const uint8_t encoded[LINK_PRIVATE_DATA_BYTES])
{
    struct rail *rail = context;
    struct net *net = rail->context;
    struct private_data private_data;
    if (!private_data_decode(encoded, &private_data) || private_data.version != WIRE_VERSION)
        return REFUSAL_VERSION;
    if (!auth_token_equal(private_data.auth_token, net->profile.auth_token))
        return REFUSAL_AUTH_TOKEN;
    struct peer *peer = net->closing ? NULL : peer_get(net, private_data.id);
    if (!peer)
        return REFUSAL_BUSY;
    if (!peer_admit(peer, rail, private_data.session)) {
        peer_release(peer);
        return REFUSAL_BUSY;
    }
    struct path *path = &peer->paths[rail->index];
    path_init(path, peer, rail, private_data.rail, private_data.megabits);
    path->link = link;
    link->owner = path;
    peer->link_count++;
    if (peer->state == PEER_UP)
        peer_set(peer, &peer->path_deadline, clock_now() + net->limits.straggle_time);
    return REFUSAL_NONE;
}

static void peer_stop_waiting_for_paths(struct peer *peer)
{
    for (uint32_t i = 0; i < peer->path_count; i++)
        if (peer->paths[i].link && peer->paths[i].state == NET_PATH_TRYING)
            return;
    peer_set(peer, &peer->path_deadline, NEVER);
}

static void peer_on_up(void *owner)
{
    struct path *path = owner;
    struct peer *peer = path->peer;
    path->state = NET_PATH_UP;
    if (!peer->main) {
        peer->main = path;
        path->used = true;
        peer_enter(peer, PEER_UP, NEVER);
        peer_set(peer, &peer->path_deadline, clock_now() + peer->net->limits.straggle_time);
    }
    peer_stop_waiting_for_paths(peer);
    peer_mark_busy(peer);
}

static void peer_on_sent(void *owner, void *cookie, const char *error)
{
    struct path *path = owner;
    struct peer *peer = path->peer;
    if (error && path->used)
        peer_drain(peer);
    if (cookie)
        fragment_settle(cookie, !error);
    if (!list_empty(&peer->frames) || !list_empty(&path->writes) || peer->net->closing)
        peer_mark_busy(peer);
}

static void peer_on_down(void *owner, const char *why, uint8_t refusal)
{
    struct path *path = owner;
    struct peer *peer = path->peer;
    path_mark_down(path, why, refusal);
    if (refusal == REFUSAL_BUSY && peer->state == PEER_CONNECTING) {
        peer->was_busy = true;
        peer_cut_stragglers(peer);
    }
    if (path->used) {
        peer_note_why(peer, why);
        peer_drain(peer);
    }
    if (peer->link_count == 0 && peer->state == PEER_CONNECTING && !peer->was_busy)
        peer_connect_paths(peer, NET_PATH_SPARE);
    peer_stop_waiting_for_paths(peer);
    if (peer->link_count > 0)
        return;
    if (peer->state != PEER_CONNECTING || !peer->was_busy) {
        peer_reset(peer);
        return;
    }
    peer_enter(peer, PEER_PAUSED, clock_now() + PAUSE_TIME);
    peer_release(peer);
}

const struct link_events peer_events = {
    .connect_requested = peer_on_connect_request,
    .up = peer_on_up,
    .received = inbox_packet,
    .written = inbox_written,
    .sent = peer_on_sent,
    .down = peer_on_down,
};
