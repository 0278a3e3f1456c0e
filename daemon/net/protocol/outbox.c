/* Hands a peer's queued items to its links, as far as they have room. */
#include "daemon/net/protocol/state.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define PIECE_ALIGNMENT (4 * KIB)

/* subject is the notice to decline or the channel to revoke. Both die with the session. */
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
    item->credit.target.notice = subject;
    item_queue(item, ITEM_QUEUED_CONTROL);
}

static void member_fail_to_register(struct member *member, size_t bytes, int error)
{
    char why[NET_WHY_BYTES];
    snprintf(why, sizeof(why), "cannot register %zu bytes with the network: %s", bytes,
             strerror(-error));
    member_fail(member, why);
}

static size_t outbox_pack_control(struct item *item, uint8_t *packet, size_t room)
{
    struct frame frame = {
        .type = item->frame_type, .channel = item->credit.target.notice, .credit = item->credit};
    note_free(item);
    return frame_encode(&frame, packet, room);
}

/* A receive's credits follow each other, which tells the sender where each piece begins. */
static size_t outbox_pack_credits(struct item *item, struct frame *frame, uint8_t *packet,
                                  size_t room)
{
    struct path *paths[NET_MAX_RAILS];
    uint32_t count = route_stripe(item->peer, item_transfer(item), paths);
    size_t used = 0, share = round_up(divide_up(frame->bytes, count), PIECE_ALIGNMENT);
    item_loosen(item);
    for (uint32_t i = 0; i < count && item->divided < frame->bytes; i++) {
        size_t bytes = min_u64(share, frame->bytes - item->divided);
        int error = piece_expose(item, paths[i], bytes, &frame->credit);
        if (error) {
            member_fail_to_register(item->member, bytes, error);
            break;
        }
        used += frame_encode(frame, packet + used, room - used);
    }
    return used;
}

static size_t outbox_pack_transfer(struct item *item, uint8_t *packet, size_t room)
{
    const struct net_transfer *transfer = item_transfer(item);
    struct frame frame = {.type = transfer->eager ? FRAME_EAGER : FRAME_CREDIT,
                          .channel = item->member->channel->id,
                          .label = transfer->label,
                          .bytes = transfer->bytes,
                          .data = transfer->data};
    if (!transfer->eager)
        return outbox_pack_credits(item, &frame, packet, room);
    item_finish(item->peer->net, item, true);
    return frame_encode(&frame, packet, room);
}

static size_t outbox_pack(struct peer *peer, uint8_t *packet)
{
    size_t used = 0;
    for (struct item *item; (item = list_first(&peer->frames, struct item, in_queue));) {
        size_t room = LINK_PACKET_BYTES - used;
        size_t most = item->state == ITEM_QUEUED_DATA
                          ? WIRE_HEADER_BYTES + item_transfer(item)->bytes
                          : WIRE_HEADER_BYTES * (size_t)peer->path_count;
        if (most > room || peer->state != PEER_UP)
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
        uint8_t *packet = link->claim(peer->main->link);
        if (!packet)
            return;
        size_t bytes = outbox_pack(peer, packet);
        if (bytes > 0)
            link->send(peer->main->link, bytes);
    }
}

static void outbox_flush_writes(struct path *path)
{
    struct peer *peer = path->peer;
    struct piece *piece = NULL;
    while (peer->state == PEER_UP && (piece = list_first(&path->writes, struct piece, in_queue))) {
        int error = peer->net->link->write(path->link, &piece->buffer, &piece->target, piece);
        if (error == -EAGAIN)
            return;
        if (error) {
            member_fail_to_register(piece->item->member, piece->buffer.bytes, error);
            continue;
        }
        list_remove(&piece->in_queue);
        piece->state = PIECE_WRITING;
        path->bytes_written += piece->buffer.bytes;
        peer->writes_under_way++;
    }
}

/* On each path, since it must not overtake what went there. */
static void outbox_flush_farewell(struct path *path)
{
    struct peer *peer = path->peer;
    const struct link_functions *link = peer->net->link;
    if (path->farewell_said || peer->state != PEER_UP || peer->writes_under_way > 0)
        return;
    uint8_t *packet = link->claim(path->link);
    if (!packet)
        return;
    path->farewell_said = true;
    link->send(path->link,
               frame_encode(&(struct frame){.type = FRAME_FAREWELL}, packet, LINK_PACKET_BYTES));
}

/* Frames go first: they are small, and a credit lets the other direction start. */
void outbox_flush(struct peer *peer)
{
    list_remove(&peer->in_busy);
    outbox_flush_frames(peer);
    for (uint32_t i = 0; i < peer->path_count; i++) {
        if (peer->paths[i].state != NET_PATH_UP)
            continue;
        outbox_flush_writes(&peer->paths[i]);
        if (peer->net->closing)
            outbox_flush_farewell(&peer->paths[i]);
    }
}
