/* Hands a peer's queued items to its link, as far as that has room. */
#include "daemon/net/state.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

/* subject is the notice to decline or the channel to revoke. Both die with the link. */
void outbox_control(struct peer *peer, enum frame_type type, uint64_t subject)
{
    if (peer->state != PEER_UP)
        return;
    if (peer->control_frames >= peer->net->limits.control_frames) {
        peer_cut(peer, "it does not read the answers to what it sends");
        return;
    }
    struct item *item = note_new(peer, NULL, 0);
    if (!item) {
        peer_cut(peer, "this daemon ran out of memory");
        return;
    }
    item->frame_type = (uint8_t)type;
    item->target.notice = item->channel_id = subject;
    item_queue(item, ITEM_QUEUED_CONTROL);
}

static void member_fail_to_register(struct member *member, size_t bytes, int error)
{
    char why[LINK_WHY_BYTES];
    snprintf(why, sizeof(why), "cannot register %zu bytes with the network: %s", bytes,
             strerror(-error));
    member_fail(member, why);
}

static size_t outbox_pack_control(struct item *item, uint8_t *packet, size_t room)
{
    struct frame frame = {
        .type = item->frame_type, .channel = item->channel_id, .target = item->target};
    note_free(item);
    return frame_encode(&frame, packet, room);
}

static size_t outbox_pack_transfer(struct item *item, uint8_t *packet, size_t room)
{
    const struct net_transfer *transfer = item_transfer(item);
    struct frame frame = {.type = transfer->eager ? FRAME_EAGER : FRAME_CREDIT,
                          .channel = item->member->channel->id,
                          .label = transfer->label,
                          .bytes = transfer->bytes,
                          .data = transfer->data};
    if (transfer->eager) {
        item_finish(item->peer->net, item, true);
        return frame_encode(&frame, packet, room);
    }
    item_loosen(item);
    int error = item_credit(item);
    if (error) {
        member_fail_to_register(item->member, transfer->bytes, error);
        return 0;
    }
    frame.target = item->target;
    return frame_encode(&frame, packet, room);
}

static size_t outbox_pack(struct peer *peer, uint8_t *packet)
{
    size_t used = 0;
    for (struct item *item; (item = list_first(&peer->frames, struct item, in_queue));) {
        size_t room = LINK_PACKET_BYTES - used;
        size_t data_bytes = item->state == ITEM_QUEUED_DATA ? item_transfer(item)->bytes : 0;
        if (WIRE_HEADER_BYTES + data_bytes > room || peer->state != PEER_UP)
            break;
        used += item->state == ITEM_QUEUED_CONTROL
                    ? outbox_pack_control(item, packet + used, room)
                    : outbox_pack_transfer(item, packet + used, room);
    }
    return used;
}

static void outbox_flush_frames(struct peer *peer)
{
    const struct link_functions *link = peer->net->link;
    while (peer->state == PEER_UP && !list_empty(&peer->frames)) {
        uint8_t *packet = link->claim(peer->link);
        if (!packet)
            return;
        size_t bytes = outbox_pack(peer, packet);
        if (bytes > 0)
            link->send(peer->link, bytes);
    }
}

static void outbox_flush_writes(struct peer *peer)
{
    struct item *item = NULL;
    while (peer->state == PEER_UP && (item = list_first(&peer->writes, struct item, in_queue))) {
        struct net_transfer *transfer = item_transfer(item);
        int error = peer->net->link->write(peer->link, transfer->data, transfer->bytes,
                                           &item->target, item);
        if (error == -EAGAIN)
            return;
        if (error) {
            member_fail_to_register(item->member, transfer->bytes, error);
            continue;
        }
        item_loosen(item);
        item->state = ITEM_WRITING;
        peer->writes_under_way++;
    }
}

/* Frames go first: they are small, and a credit lets the other direction start. */
void outbox_flush(struct peer *peer)
{
    if (peer->farewell_due && peer->state == PEER_UP && peer->writes_under_way == 0) {
        peer->farewell_due = false;
        outbox_control(peer, FRAME_FAREWELL, 0);
    }
    list_remove(&peer->in_busy);
    outbox_flush_frames(peer);
    outbox_flush_writes(peer);
}
