/*
 * A path's link, on the thread of its rail. peer.c decides when links are made and cut, and says
 * so through the paths' deadlines.
 */
#include "daemon/net/protocol/state.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>

/* --- Under the net's lock, on any thread --- */

/* It starts as a record. NULL if memory runs out. */
struct path *path_new(struct peer *peer, struct progress_thread *thread, uint8_t far_rail,
                      uint32_t megabits)
{
    struct path *path = calloc(1, sizeof(*path));
    if (!path)
        return NULL;
    path->peer = peer;
    path->thread = thread;
    path->far_rail = far_rail;
    path->megabits = megabits;
    path->deadline = path->answer_deadline = NEVER;
    struct list *lists[] = {&path->in_thread, &path->in_open, &path->in_busy, &path->frames,
                            &path->bulk,      &path->unacked, &path->awaited};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    list_append(&peer->paths, &path->in_peer);
    return path;
}

/* Makes it live, if it is not. */
void path_schedule(struct path *path, uint64_t deadline)
{
    if (!path->live) {
        path->live = true;
        path->peer->live_paths++;
        list_append(&path->thread->paths, &path->in_thread);
    }
    path->deadline = deadline;
    path->thread->paths_changed = true;
    handoff_alert(&path->thread->handoff);
}

/* On its own thread. */
void path_retire(struct path *path, enum net_path_state state)
{
    path->state = state;
    path->live = false;
    path->peer->live_paths--;
    list_remove(&path->in_thread);
}

static void path_describe(const struct path *path, struct net_path *shown)
{
    const struct peer *peer = path->peer;
    *shown = (struct net_path){.state = path->state,
                               .rail = path->thread->rail->index,
                               .bytes_written = path->bytes_written};
    rails_show(&peer->net->rails, &peer->profile.rails[path->far_rail].address, shown->address);
    snprintf(shown->why, sizeof(shown->why), "%s",
             path->state == NET_PATH_NO_ROUTE ? "no rail of this node leads there" : path->why);
}

/* Appends what became of each path. */
void paths_explain(const struct peer *peer, char *text, size_t size)
{
    const char *separator = "";
    list_for_each(struct path, path, &peer->paths, in_peer) {
        struct net_path shown;
        char item[NET_WHY_BYTES + 2 * NET_NAME_BYTES] = "";
        path_describe(path, &shown);
        text_append(item, sizeof(item), "%s (%s", shown.why, shown.address);
        if (shown.state != NET_PATH_NO_ROUTE)
            text_append(item, sizeof(item), " from %s",
                        peer->net->rails.info.rails[shown.rail].name);
        text_append(item, sizeof(item), ")");
        if (shown.state == NET_PATH_SPARE || strstr(text, item))
            continue;
        text_append(text, size, "%s%s", separator, item);
        separator = "; ";
    }
}

uint32_t net_comm_paths(const struct net_comm *net_comm, uint32_t node,
                        struct net_path paths[NET_MAX_RAILS])
{
    struct peer *peer =
        node < net_comm->options.node_count ? net_comm->comm_peers[node].peer : NULL;
    uint32_t count = 0;
    if (!peer)
        return 0;
    pthread_mutex_lock(&peer->net->lock);
    list_for_each(struct path, path, &peer->paths, in_peer)
        if (count < NET_MAX_RAILS)
            path_describe(path, &paths[count++]);
    pthread_mutex_unlock(&peer->net->lock);
    return count;
}

/* --- On the path's thread --- */

/* Changes no op: they are settled when the link reports that it is down. */
void path_cut(struct path *path, const char *why)
{
    path->thread->net->link->cut(path->link, why);
}

struct path *path_find(const struct progress_thread *thread, uint64_t link)
{
    struct hash_node *node = hash_table_find(&thread->up_paths, link, NULL);
    return node ? CONTAINER_OF(node, struct path, in_up_paths) : NULL;
}

static void path_on_up(void *owner)
{
    struct path *path = owner;
    struct progress_thread *thread = path->thread;
    hash_table_insert(&thread->up_paths, &path->in_up_paths, path->name);
    list_append(&thread->open, &path->in_open);
    pthread_mutex_lock(&thread->net->lock);
    peer_note_up(path);
    pthread_mutex_unlock(&thread->net->lock);
    if (thread->stopping)
        outbox_mark_busy(path);
}

static void path_on_sent(void *owner, const char *error)
{
    struct path *path = owner;
    if (list_empty(&path->in_open))
        return;
    if (error) {
        pthread_mutex_lock(&path->thread->net->lock);
        peer_drain(path->peer, error);
        pthread_mutex_unlock(&path->thread->net->lock);
    } else if (!list_empty(&path->bulk) || path->thread->stopping ||
               (!list_empty(&path->frames) && list_empty(&path->in_busy))) {
        outbox_mark_busy(path);
    }
}

static void path_drop_ops(struct path *path, const char *reason)
{
    char why[LOSS_WHY_BYTES];
    snprintf(why, sizeof(why), "the link ended: %s", reason);
    op_for_each(op, &path->frames)
        op_abandon(op, why);
    op_for_each(send, &path->bulk)
        op_abandon(send, why);
    op_for_each(receive, &path->awaited) {
        if (receive->cts.writable && !path->thread->net->rails.info.connected)
            receive->pool->exposed = true;
        inbox_forget(receive);
        op_abandon(receive, why);
    }
    op_for_each(send, &path->unacked) {
        if (!send->acked)
            comm_peer_lose(op_comm_peer(send), why);
        list_remove(&send->message.node);
        send->path = NULL;
        if (!send->writing)
            op_finish(send, false);
    }
}

static void path_on_down(void *owner, const char *why, uint8_t refusal)
{
    struct path *path = owner;
    struct progress_thread *thread = path->thread;
    if (!list_empty(&path->in_open))
        hash_table_remove(&thread->up_paths, &path->in_up_paths);
    list_remove(&path->in_open);
    list_remove(&path->in_busy);
    path_drop_ops(path, why);
    pthread_mutex_lock(&thread->net->lock);
    path->link = NULL;
    peer_note_down(path, why, refusal);
    pthread_mutex_unlock(&thread->net->lock);
}

static bool auth_token_equal(const uint8_t *a, const uint8_t *b)
{
    volatile uint8_t difference = 0; /* volatile, so that the loop cannot end early */
    for (size_t i = 0; i < WIRE_AUTH_TOKEN_BYTES; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

static uint8_t path_accept(struct progress_thread *thread, struct link *link,
                           const struct private_data *request)
{
    struct net *net = thread->net;
    struct peer *peer = net->closing ? NULL : peer_get(net, request->id);
    if (!peer)
        return REFUSAL_BUSY;
    struct path *path =
        peer_admit(peer) ? NULL : path_new(peer, thread, request->rail, request->megabits);
    if (!path) {
        peer_release(peer);
        return REFUSAL_BUSY;
    }
    path->incoming = true;
    path->name = request->link;
    path->link = link;
    link->owner = path;
    path_schedule(path, clock_now() + net->limits.connect_time);
    return REFUSAL_NONE;
}

static uint8_t path_on_connect_request(void *context, struct link *link,
                                       const uint8_t encoded[LINK_PRIVATE_DATA_BYTES])
{
    const struct rail *rail = context;
    struct net *net = rail->context;
    struct private_data request;
    if (!private_data_decode(encoded, &request) || request.version != WIRE_VERSION)
        return REFUSAL_VERSION;
    if (!auth_token_equal(request.auth_token, net->profile.auth_token))
        return REFUSAL_AUTH_TOKEN;
    pthread_mutex_lock(&net->lock);
    uint8_t refusal = path_accept(&net->threads[rail->index], link, &request);
    pthread_mutex_unlock(&net->lock);
    return refusal;
}

const struct link_events path_events = {
    .connect_requested = path_on_connect_request,
    .up = path_on_up,
    .received = inbox_packet,
    .written = inbox_written,
    .sent = path_on_sent,
    .wrote = outbox_wrote,
    .stuck = outbox_stuck,
    .down = path_on_down,
};

/* With the net's lock, which it lets go of while the provider works. */
static void path_connect(struct path *path)
{
    struct peer *peer = path->peer;
    struct net *net = peer->net;
    struct private_data request = {.version = WIRE_VERSION,
                                   .id = net->profile.id,
                                   .link = path->name = random_number(sizeof(path->name)),
                                   .megabits = path->megabits,
                                   .rail = (uint8_t)path->thread->rail->index};
    memcpy(request.auth_token, peer->profile.auth_token, sizeof(request.auth_token));
    uint8_t encoded[LINK_PRIVATE_DATA_BYTES];
    private_data_encode(&request, encoded);
    struct link_address address = peer->profile.rails[path->far_rail].address;
    path->state = NET_PATH_TRYING;
    path->deadline = peer->give_up_time;
    pthread_mutex_unlock(&net->lock);
    struct link *link = net->link->connect(path->thread->rail->port, &address, encoded, path);
    pthread_mutex_lock(&net->lock);
    path->link = link;
    if (!link)
        peer_note_down(path, "this daemon ran out of memory", REFUSAL_NONE);
}

/* With the net's lock. May free the path. */
static void path_expire(struct path *path)
{
    struct peer *peer = path->peer;
    bool is_optional = path->state == NET_PATH_SPARE || path->name; /* it was refused as busy */
    path->deadline = NEVER;
    if (path->link)
        path_cut(path, peer->draining ? peer->why : "no answer in time");
    else if (peer->draining || peer->net->closing || (peer->usable && is_optional))
        peer_note_down(path, NULL, REFUSAL_NONE);
    else if (path->state == NET_PATH_SPARE)
        peer_try_spares(peer);
    else
        path_connect(path);
}

static bool path_has_orphans(const struct path *path)
{
    const struct list *lists[] = {&path->awaited, &path->unacked};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        op_for_each(op, lists[i])
            if (op_is_orphan(op))
                return true;
    return false;
}

/* Orphans may be queued behind other net comms' data, so anything that moves buys them time. */
static void path_watch_orphans(struct path *path)
{
    struct progress_thread *thread = path->thread;
    if (path->answer_deadline <= thread->now) {
        bool waits = path_has_orphans(path);
        if (waits && !path->has_moved)
            path_cut(path, "it did not answer for the transfers of a closed communicator");
        path->answer_deadline = waits ? thread->now + thread->net->limits.answer_time : NEVER;
        path->has_moved = false;
    }
    thread->next_deadline = min_u64(thread->next_deadline, path->answer_deadline);
}

/* Acts on one path that is due, since a provider may take long to connect, and finds the next. */
void paths_attend(struct progress_thread *thread)
{
    struct path *due = NULL;
    thread->paths_changed = false;
    thread->next_deadline = NEVER;
    list_for_each(struct path, path, &thread->open, in_open)
        path_watch_orphans(path);
    pthread_mutex_lock(&thread->net->lock);
    list_for_each(struct path, path, &thread->paths, in_thread) {
        thread->next_deadline = min_u64(thread->next_deadline, path->deadline);
        if (!due && path->deadline <= thread->now)
            due = path;
    }
    if (due)
        path_expire(due);
    pthread_mutex_unlock(&thread->net->lock);
}

static bool op_belongs(const struct op *op, const struct net_comm *net_comm)
{
    return op->member && op->member->net_comm == net_comm;
}

/* Returns whether a write may still come. */
static bool path_forsake_receives(struct path *path, const struct net_comm *net_comm)
{
    bool any = false, waits = false;
    op_for_each(receive, &path->awaited) {
        if (!op_belongs(receive, net_comm))
            continue;
        any = true;
        waits |= receive->cts.writable;
        if (!receive->cts.writable) {
            inbox_forget(receive);
            op_abandon(receive, NULL);
        }
    }
    struct op *revoke = any ? op_new_control(FRAME_REVOKE, 0) : NULL;
    if (revoke) {
        revoke->net_comm_id = net_comm->options.id;
        outbox_queue(path, revoke);
    }
    return waits;
}

/* Returns whether the provider still has a write. */
static bool path_forsake_sends(struct path *path, const struct net_comm *net_comm)
{
    bool waits = false;
    op_for_each(send, &path->bulk) {
        if (op_belongs(send, net_comm)) {
            outbox_control(path, FRAME_CANCEL, send->cts.target.imm_data);
            op_abandon(send, NULL);
        }
    }
    op_for_each(send, &path->unacked) {
        waits |= op_belongs(send, net_comm) && send->writing;
        if (op_belongs(send, net_comm) && !send->writing)
            op_abandon(send, NULL);
    }
    return waits;
}

/* Answers every CTS that the net comm has taken, and asks for the answers to those that it gave. */
void paths_forsake(struct progress_thread *thread, const struct net_comm *net_comm)
{
    list_for_each(struct path, path, &thread->open, in_open) {
        op_for_each(op, &path->frames)
            if (op_belongs(op, net_comm))
                op_abandon(op, NULL);
        bool waits = path_forsake_receives(path, net_comm);
        waits |= path_forsake_sends(path, net_comm);
        if (!waits || path->answer_deadline != NEVER)
            continue;
        path->has_moved = false;
        path->answer_deadline = clock_now() + thread->net->limits.answer_time;
        thread->next_deadline = min_u64(thread->next_deadline, path->answer_deadline);
    }
}
