/* Channels: opening, posting, failing and closing. */
#include "daemon/net/protocol/state.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Up to this many nodes all pairs are likely to talk, so links are made ahead of need. */
#define FEW_NODES 8

static uint64_t member_hash(const struct peer *peer, uint64_t channel_id)
{
    return hash_mix(peer->in_table.hash, channel_id);
}

struct member *member_find(const struct peer *peer, uint64_t channel_id)
{
    uint64_t hash = member_hash(peer, channel_id);
    for (struct table_node *node = NULL; (node = table_find(&peer->net->members, hash, node));) {
        struct member *member = CONTAINER_OF(node, struct member, in_table);
        if (member->peer == peer && member->channel->id == channel_id)
            return member;
    }
    return NULL;
}

static void channel_lose(struct net_channel *channel, uint32_t node, const char *why)
{
    if (channel->is_lost || channel->net->closing)
        return;
    channel->is_lost = true;
    channel->lost_node = node;
    snprintf(channel->why, sizeof(channel->why), "%s", why);
    list_append(&channel->net->losses, &channel->in_losses);
}

static void member_lose(struct member *member)
{
    channel_lose(member->channel, (uint32_t)(member - member->channel->members),
                 member->why ? member->why : "the link ended");
}

void member_decline_credits(struct member *member)
{
    list_for_each(struct item, note, &member->notes, in_owner) {
        if (note->state != ITEM_HELD_CREDIT)
            continue;
        uint64_t notice = note->credit.target.notice;
        note_free(note);
        outbox_control(member->peer, FRAME_DECLINE, notice);
    }
}

/* Answers every credit taken, asks for the answers to those given, and lets all transfers go. */
void member_abandon(struct member *member)
{
    struct peer *peer = member->peer;
    bool credits_out = false;
    member->broken = true;
    member_decline_credits(member);
    list_for_each(struct piece, piece, &peer->pieces, in_peer) {
        if (piece->item->member != member)
            continue;
        credits_out |= piece->state == PIECE_CREDITED;
        if (piece->state == PIECE_QUEUED) {
            outbox_control(peer, FRAME_DECLINE, piece->target.notice);
            piece_free(piece);
        }
    }
    list_for_each(struct item, item, &member->transfers, in_owner) {
        if (item->piece_count > 0)
            peer_adopt(peer, item);
        else
            item_finish(peer->net, item, false);
    }
    if (credits_out)
        outbox_control(peer, FRAME_REVOKE, member->channel->id);
}

static void member_break(struct member *member, const char *why)
{
    if (!member->broken)
        member->why = strdup(why);
    member_abandon(member);
}

/* Fails this channel alone. */
void member_fail(struct member *member, const char *why)
{
    member_break(member, why);
    member_lose(member);
}

/* The link is gone, which is a loss only if it was needed. */
void member_unlink(struct member *member, const char *why)
{
    if (list_empty(&member->transfers))
        member_break(member, why);
    else
        member_fail(member, why);
}

static coll_status card_check(const struct net *net, const struct card *card, const char *other,
                              const char *self, struct fault *fault)
{
    char provider[4 * WIRE_PROVIDER_BYTES];
    if (card->version != WIRE_VERSION)
        return fault_set(fault, COLL_ERR_UNSUPPORTED,
                         "%s speaks version %u of the link protocol, %s version %u: run the same "
                         "release of colld on all nodes",
                         other, card->version, self, WIRE_VERSION);
    if (strcmp(card->provider, net->card.provider) != 0)
        return fault_set(fault, COLL_ERR_NETWORK,
                         "%s uses libfabric's provider \"%s\", %s \"%s\": set `provider` alike on "
                         "all nodes",
                         other, text_escape(provider, sizeof(provider), card->provider), self,
                         net->card.provider);
    return COLL_OK;
}

const char *net_card_show(const struct net *net, const struct net_card *encoded,
                          char text[NET_NAME_BYTES])
{
    struct card card;
    *text = '\0';
    if (card_decode(encoded, &card) && card.rail_count)
        rails_show(&net->rails, &card.rails[0].address, text);
    return text;
}

coll_status net_card_check(const struct net *net, const struct net_card *encoded, const char *other,
                           const char *self, struct fault *fault)
{
    struct card card;
    if (!card_decode(encoded, &card))
        return fault_set(fault, COLL_ERR_INVALID, "%s has a malformed network card", other);
    return card_check(net, &card, other, self, fault);
}

static coll_status channel_add_member(struct net_channel *channel, const struct net_card *encoded,
                                      uint32_t node, struct fault *fault)
{
    struct net *net = channel->net;
    struct card card;
    if (!card_decode(encoded, &card))
        return fault_set(fault, COLL_ERR_INVALID, "node %u has a malformed network card", node);
    coll_status status = card_check(net, &card, "the other node", "this one", fault);
    if (status != COLL_OK)
        return status;
    if (card.id == net->card.id)
        return fault_set(fault, COLL_ERR_INVALID, "node %u is this daemon again", node);
    struct peer *peer = peer_get(net, card.id);
    if (!peer)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory for node %u", node);
    if (member_find(peer, channel->id))
        return fault_set(fault, COLL_ERR_INVALID, "node %u repeats an earlier node", node);

    struct member *member = &channel->members[node];
    peer->card = card;
    member->channel = channel;
    member->peer = peer;
    list_init(&member->transfers);
    list_init(&member->notes);
    list_append(&peer->members, &member->in_peer);
    table_insert(&net->members, &member->in_table, member_hash(peer, channel->id));
    return COLL_OK;
}

static coll_status channel_add_members(struct net_channel *channel, const struct net_card *cards,
                                       uint32_t self, struct fault *fault)
{
    for (uint32_t node = 0; node < channel->node_count; node++) {
        coll_status status =
            node == self ? COLL_OK : channel_add_member(channel, &cards[node], node, fault);
        if (status != COLL_OK)
            return status;
    }
    for (uint32_t node = 0; node < channel->node_count && channel->node_count <= FEW_NODES;
         node++) {
        struct peer *peer = channel->members[node].peer;
        if (peer && channel->net->card.id < peer->card.id)
            peer_demand(peer);
    }
    return COLL_OK;
}

static coll_status channel_check(const struct net *net, uint64_t id, uint32_t node_count,
                                 uint32_t self, struct fault *fault)
{
    if (net->closing)
        return fault_set(fault, COLL_ERR_INVALID, "the network is closing");
    if (self >= node_count)
        return fault_set(fault, COLL_ERR_INVALID, "node %u is not one of %u", self, node_count);
    list_for_each(struct net_channel, channel, &net->channels, in_net)
        if (channel->id == id)
            return fault_set(fault, COLL_ERR_INVALID, "channel %" PRIx64 " is already open", id);
    return COLL_OK;
}

coll_status net_channel_open(struct net *net, uint64_t id, const struct net_card *cards,
                             uint32_t node_count, uint32_t self,
                             void (*lost)(void *context, uint32_t node, const char *why),
                             void *context, struct net_channel **channel, struct fault *fault)
{
    coll_status status = channel_check(net, id, node_count, self, fault);
    if (status != COLL_OK)
        return status;
    struct net_channel *opened = calloc(1, sizeof(*opened) + node_count * sizeof(struct member));
    if (!opened)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory for %u nodes", node_count);
    opened->net = net;
    opened->id = id;
    opened->lost = lost;
    opened->context = context;
    opened->node_count = node_count;
    list_init(&opened->in_losses);
    list_append(&net->channels, &opened->in_net);

    status = channel_add_members(opened, cards, self, fault);
    if (status != COLL_OK) {
        net_channel_close(opened);
        return status;
    }
    *channel = opened;
    return COLL_OK;
}

void net_channel_close(struct net_channel *channel)
{
    if (!channel)
        return;
    for (uint32_t node = 0; node < channel->node_count; node++) {
        struct member *member = &channel->members[node];
        if (!member->peer)
            continue;
        member_abandon(member);
        list_for_each(struct item, note, &member->notes, in_owner)
            note_free(note);
        table_remove(&channel->net->members, &member->in_table);
        list_remove(&member->in_peer);
        free(member->why);
        peer_release(member->peer);
    }
    list_remove(&channel->in_losses);
    list_remove(&channel->in_net);
    free(channel);
}

/* Returns the transfer's item, or NULL after failing a transfer that is not valid. */
static struct item *channel_admit(struct net_channel *channel, struct net_transfer *transfer)
{
    const char *flaw = NULL;
    if (transfer->node >= channel->node_count || !channel->members[transfer->node].peer)
        flaw = "a transfer names no other node of the channel";
    else if (transfer->bytes == 0 || (transfer->eager && transfer->bytes > NET_EAGER_BYTES))
        flaw = "a transfer is empty, or too long to be eager";
    else if (transfer->memory != NET_MEMORY_HOST && transfer->eager)
        flaw = "a transfer of GPU memory is eager";
    if (flaw) {
        channel_lose(channel, transfer->node, flaw);
        item_finish(channel->net, item_init(transfer, NULL, NULL), false);
        return NULL;
    }
    struct member *member = &channel->members[transfer->node];
    struct item *item = item_init(transfer, member->peer, member);
    list_append(&member->transfers, &item->in_owner);
    return item;
}

/* A receive needs the link too: nothing else would tell it that the sender is gone. */
static void member_need_link(struct member *member)
{
    if (member->broken)
        member_fail(member, "");
    else
        peer_demand(member->peer);
}

static void send_use_held_credits(struct item *send)
{
    const struct net_transfer *transfer = item_transfer(send);
    struct item *note = NULL;
    while (send->state == ITEM_AWAITS_CREDIT &&
           (note = item_find_waiting(send->member, ITEM_HELD_CREDIT, &transfer->label,
                                     transfer->bytes))) {
        struct credit credit = note->credit;
        note_free(note);
        if (!piece_queue(send, &credit))
            outbox_control(send->peer, FRAME_DECLINE, credit.target.notice);
    }
}

void net_send(struct net_channel *channel, struct net_transfer *transfer)
{
    struct item *send = channel_admit(channel, transfer);
    if (!send)
        return;
    struct member *member = send->member;
    if (transfer->eager) {
        item_queue(send, ITEM_QUEUED_DATA);
    } else {
        item_wait(send, ITEM_AWAITS_CREDIT);
        send_use_held_credits(send);
    }
    member_need_link(member);
}

void net_receive(struct net_channel *channel, struct net_transfer *transfer)
{
    struct item *receive = channel_admit(channel, transfer);
    if (!receive)
        return;
    struct item *held = transfer->eager ? item_find_waiting(receive->member, ITEM_HELD_DATA,
                                                            &transfer->label, transfer->bytes)
                                        : NULL;
    if (held) {
        memcpy(transfer->data, item_transfer(held)->data, transfer->bytes);
        note_free(held);
        item_finish(channel->net, receive, true);
        return;
    }
    if (transfer->eager)
        item_wait(receive, ITEM_AWAITS_DATA);
    else
        item_queue(receive, ITEM_QUEUED_CREDIT);
    member_need_link(receive->member);
}
