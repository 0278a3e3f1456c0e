/*
 * The life of the link to one other daemon.
 *
 * Either side may call. When calls cross, that of the lower id wins: the higher side drops its own,
 * and the lower side refuses it as busy. Nothing is sent before a link is up, so nothing is lost.
 * A call is also refused as busy while the last link seems alive. That link is then probed, and the
 * caller tries again until its time is up.
 */
#include "daemon/net/state.h"

#include <stdio.h>
#include <string.h>

#define PAUSE_TIME (20 * MILLISECOND)

/* Finds or makes the peer. NULL if out of memory. */
struct peer *peer_get(struct net *net, uint64_t id)
{
    uint64_t hash = hash_mix(net->seed, id); /* one to one */
    struct table_node *node = table_find(&net->peers, hash, NULL);
    if (node)
        return CONTAINER_OF(node, struct peer, in_table);

    struct peer *peer = calloc(1, sizeof(*peer));
    if (!peer)
        return NULL;
    peer->net = net;
    peer->card.id = id;
    list_init(&peer->in_busy);
    list_init(&peer->in_timed);
    list_init(&peer->members);
    list_init(&peer->frames);
    list_init(&peer->writes);
    list_init(&peer->orphans);
    list_append(&net->all_peers, &peer->in_net);
    table_insert(&net->peers, &peer->in_table, hash);
    return peer;
}

/* Frees the peer unless a channel or a link needs it. */
void peer_release(struct peer *peer)
{
    if (peer->link || !list_empty(&peer->members))
        return;
    table_remove(&peer->net->peers, &peer->in_table);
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

static void peer_set_deadline(struct peer *peer, uint64_t deadline)
{
    peer->deadline = deadline;
    if (list_empty(&peer->in_timed))
        list_append(&peer->net->timed_peers, &peer->in_timed);
}

/* The link is gone, or could not be made. May free the peer. */
static void peer_reset(struct peer *peer, const char *why)
{
    peer->link = NULL;
    peer->state = PEER_IDLE;
    list_remove(&peer->in_timed);
    list_for_each(struct item, item, &peer->orphans, in_owner)
        item_finish(peer->net, item, false);
    /* A link that never was up has lost nothing, so those who did not need it may try again. */
    list_for_each(struct member, member, &peer->members, in_peer)
        if (peer->was_up || !list_empty(&member->transfers))
            member_unlink(member, why);
    list_for_each(struct item, control, &peer->frames, in_queue)
        note_free(control);
    peer->was_up = false;
    peer_release(peer);
}

static void peer_call(struct peer *peer)
{
    struct net *net = peer->net;
    struct greeting greeting = {.version = WIRE_VERSION, .id = net->card.id};
    memcpy(greeting.ticket, peer->card.ticket, sizeof(greeting.ticket));
    uint8_t encoded[LINK_GREETING_BYTES];
    greeting_encode(&greeting, encoded);

    peer->state = PEER_CALLING;
    peer_set_deadline(peer, peer->give_up_time);
    peer->link = net->link->connect(net->port, &peer->card.address, encoded, peer);
    if (!peer->link)
        peer_reset(peer, "this daemon ran out of memory");
}

/* Starts to make the link, if there is none. */
void peer_demand(struct peer *peer)
{
    if (peer->state != PEER_IDLE)
        return;
    peer->give_up_time = clock_now() + peer->net->limits.connect_time;
    peer_call(peer);
}

/* Changes no item: they are settled when the link reports that it is down. */
void peer_cut(struct peer *peer, const char *why)
{
    if (!peer->link || peer->state == PEER_CUT)
        return;
    peer->state = PEER_CUT;
    list_remove(&peer->in_timed);
    peer->net->link->cut(peer->link, why);
}

/* Takes over an item whose channel is going while the network may still touch its data. */
void peer_adopt(struct peer *peer, struct item *item)
{
    if (list_empty(&peer->orphans) && peer->state == PEER_UP)
        peer_set_deadline(peer, clock_now() + peer->net->limits.answer_time);
    item->member = NULL;
    list_remove(&item->in_owner);
    list_append(&peer->orphans, &item->in_owner);
}

/* The network has let go of an item's data. */
void peer_settle(struct peer *peer, struct item *item, bool delivered)
{
    if (delivered || !item->member)
        item_finish(peer->net, item, delivered);
    else
        item_loosen(item);

    /* Orphans may be queued behind other channels' data, so any that moves buys them time. */
    if (peer->state != PEER_UP)
        return;
    if (list_empty(&peer->orphans))
        list_remove(&peer->in_timed);
    else if (delivered)
        peer_set_deadline(peer, clock_now() + peer->net->limits.answer_time);
}

/* The deadline has passed. May free the peer. */
void peer_expire(struct peer *peer)
{
    if (peer->state == PEER_PAUSED && clock_now() < peer->give_up_time)
        peer_call(peer);
    else if (peer->state == PEER_PAUSED)
        peer_reset(peer, "cannot link: it kept answering that it is busy");
    else if (peer->state == PEER_UP)
        peer_cut(peer, "it did not answer for the transfers of a closed channel");
    else if (peer->state == PEER_DRAINING)
        peer_cut(peer, "sending failed");
    else
        peer_cut(peer, "no answer in time");
}

static bool ticket_equal(const uint8_t *a, const uint8_t *b)
{
    volatile uint8_t difference = 0; /* volatile, so that the loop cannot end early */
    for (size_t i = 0; i < WIRE_TICKET_BYTES; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

static uint8_t peer_answer(struct peer *peer, struct link *link)
{
    struct net *net = peer->net;
    if (peer->state == PEER_CALLING && peer->card.id < net->card.id) {
        peer->link->owner = NULL;
        net->link->cut(peer->link, "the calls crossed");
    } else if (peer->link) {
        outbox_control(peer, FRAME_PROBE, 0);
        return REFUSAL_BUSY;
    }
    link->owner = peer;
    peer->link = link;
    peer->state = PEER_ANSWERING;
    peer_set_deadline(peer, clock_now() + net->limits.connect_time);
    return REFUSAL_NONE;
}

static uint8_t peer_on_called(void *context, struct link *link,
                              const uint8_t encoded[LINK_GREETING_BYTES])
{
    struct net *net = context;
    struct greeting greeting;
    if (!greeting_decode(encoded, &greeting) || greeting.version != WIRE_VERSION)
        return REFUSAL_VERSION;
    if (!ticket_equal(greeting.ticket, net->card.ticket))
        return REFUSAL_TICKET;
    struct peer *peer = net->closing ? NULL : peer_get(net, greeting.id);
    return peer ? peer_answer(peer, link) : REFUSAL_BUSY;
}

static void peer_on_up(void *owner)
{
    struct peer *peer = owner;
    peer->state = PEER_UP;
    peer->was_up = true;
    list_remove(&peer->in_timed);
    peer_mark_busy(peer);
}

static void peer_on_sent(void *owner, void *cookie, const char *error)
{
    struct peer *peer = owner;
    if (error && peer->state == PEER_UP) {
        peer->state = PEER_DRAINING;
        peer_set_deadline(peer, clock_now() + peer->net->limits.linger_time);
    }
    if (cookie)
        peer_settle(peer, cookie, !error);
    if (!list_empty(&peer->frames) || !list_empty(&peer->writes) || peer->farewell_due)
        peer_mark_busy(peer);
}

static void peer_on_down(void *owner, const char *why, uint8_t refusal)
{
    struct peer *peer = owner;
    if (refusal == REFUSAL_BUSY && peer->state == PEER_CALLING) {
        peer->link = NULL;
        peer->state = PEER_PAUSED;
        peer_set_deadline(peer, clock_now() + PAUSE_TIME);
        peer_release(peer);
        return;
    }
    if (refusal == REFUSAL_TICKET)
        why = "it refused our ticket; its daemon may have restarted";
    else if (refusal == REFUSAL_VERSION)
        why = "it speaks another version of the link protocol";
    char text[LINK_WHY_BYTES];
    snprintf(text, sizeof(text), "%s: %s", peer->was_up ? "the link ended" : "cannot link", why);
    peer_reset(peer, text);
}

const struct link_events peer_events = {
    .called = peer_on_called,
    .up = peer_on_up,
    .received = inbox_packet,
    .written = inbox_written,
    .sent = peer_on_sent,
    .down = peer_on_down,
};
