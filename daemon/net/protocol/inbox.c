/* Acts on what peers send. Nothing in it is trusted; whatever breaks the protocol cuts the link. */
#include "daemon/net/protocol/state.h"

#include <string.h>

/* Keeps a frame until its transfer is posted. Returns false, and fails the member, if it cannot. */
static bool inbox_hold(struct member *member, const struct frame *frame)
{
    bool eager = frame->type == FRAME_EAGER;
    const struct net_channel *channel = member->channel;
    if (channel->held_bytes >= channel->net->limits.held_bytes + channel->crowd_bytes) {
        member_fail(member, "too much has arrived that no transfer was posted for");
        return false;
    }
    struct item *note = note_new(member->peer, member, eager ? frame->bytes : 0);
    if (!note) {
        member_fail(member, "this daemon ran out of memory");
        return false;
    }
    struct net_transfer *held = item_transfer(note);
    held->label = frame->label;
    held->bytes = frame->bytes;
    note->credit = frame->credit;
    if (eager)
        memcpy(held->data, frame->data, frame->bytes);
    item_wait(note, eager ? ITEM_HELD_DATA : ITEM_HELD_CREDIT);
    return true;
}

static void inbox_eager(struct peer *peer, const struct frame *frame)
{
    struct member *member = member_find(peer, frame->channel);
    if (!member || member->broken)
        return;
    struct item *receive = item_find_waiting(member, ITEM_AWAITS_DATA, &frame->label, frame->bytes);
    if (!receive) {
        inbox_hold(member, frame);
        return;
    }
    memcpy(item_transfer(receive)->data, frame->data, frame->bytes);
    item_finish(peer->net, receive, true);
}

/* Returns false if the credit will never be used. */
static bool inbox_credit(struct peer *peer, const struct frame *frame)
{
    struct member *member = member_find(peer, frame->channel);
    if (!member || member->broken)
        return false;
    struct item *send = item_find_waiting(member, ITEM_AWAITS_CREDIT, &frame->label, frame->bytes);
    return send ? piece_queue(send, &frame->credit) : inbox_hold(member, frame);
}

static void inbox_decline(struct peer *peer, uint64_t notice)
{
    struct piece *piece = piece_find_credited(peer->net, notice);
    if (piece && piece->path->peer == peer)
        piece_settle(piece, false);
    else
        peer_cut(peer, "it declined a credit that it was not given");
}

static void inbox_frame(struct path *path, const struct frame *frame)
{
    struct peer *peer = path->peer;
    struct member *member = NULL;
    switch (frame->type) {
    case FRAME_EAGER:
        inbox_eager(peer, frame);
        break;
    case FRAME_CREDIT:
        if (!inbox_credit(peer, frame))
            outbox_control(peer, FRAME_DECLINE, frame->credit.target.notice);
        break;
    case FRAME_DECLINE:
        inbox_decline(peer, frame->credit.target.notice);
        break;
    case FRAME_REVOKE:
        member = member_find(peer, frame->channel);
        if (member)
            member_decline_credits(member);
        break;
    case FRAME_FAREWELL:
        path_cut(path, "its daemon has shut down");
        break;
    default:
        break;
    }
}

void inbox_packet(void *owner, const uint8_t *packet, size_t bytes)
{
    struct path *path = owner;
    struct peer *peer = path->peer;
    path->used = true;
    size_t at = 0;
    do {
        struct frame frame;
        size_t length = frame_decode(packet + at, bytes - at, &frame);
        if (length == 0) {
            peer_cut(peer, "it sent a malformed frame");
            return;
        }
        inbox_frame(path, &frame);
        at += length;
    } while (at < bytes && peer->state != PEER_CUT);
}

/* An unknown notice names no peer to blame, and needed a valid key to get here. */
void inbox_written(void *context, uint64_t notice)
{
    const struct rail *rail = context;
    struct piece *piece = piece_find_credited(rail->context, notice);
    if (piece)
        piece_settle(piece, true);
}
