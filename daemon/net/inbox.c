/* Acts on what peers send. Nothing in it is trusted; whatever breaks the protocol cuts the link. */
#include "daemon/net/state.h"

#include <string.h>

/* Keeps a frame until its transfer is posted. Returns false, and fails the member, if it cannot. */
static bool inbox_hold(struct member *member, const struct frame *frame)
{
    bool eager = frame->type == FRAME_EAGER;
    if (member->channel->held_bytes >= member->channel->net->limits.held_bytes) {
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
    note->target = frame->target;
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
    if (!send)
        return inbox_hold(member, frame);
    item_loosen(send);
    send->target = frame->target;
    item_queue(send, ITEM_QUEUED_WRITE);
    return true;
}

static void inbox_decline(struct peer *peer, uint64_t notice)
{
    struct item *receive = item_find_credited(peer->net, notice);
    if (receive && receive->peer == peer)
        peer_settle(peer, receive, false);
    else
        peer_cut(peer, "it declined a credit that it was not given");
}

static void inbox_frame(struct peer *peer, const struct frame *frame)
{
    struct member *member = NULL;
    switch (frame->type) {
    case FRAME_EAGER:
        inbox_eager(peer, frame);
        break;
    case FRAME_CREDIT:
        if (!inbox_credit(peer, frame))
            outbox_control(peer, FRAME_DECLINE, frame->target.notice);
        break;
    case FRAME_DECLINE:
        inbox_decline(peer, frame->target.notice);
        break;
    case FRAME_REVOKE:
        member = member_find(peer, frame->channel);
        if (member)
            member_decline_credits(member);
        break;
    case FRAME_FAREWELL:
        peer_cut(peer, "its daemon has shut down");
        break;
    default:
        break;
    }
}

void inbox_packet(void *owner, const uint8_t *packet, size_t bytes)
{
    struct peer *peer = owner;
    size_t at = 0;
    do {
        struct frame frame;
        size_t length = frame_decode(packet + at, bytes - at, &frame);
        if (length == 0) {
            peer_cut(peer, "it sent a malformed frame");
            return;
        }
        inbox_frame(peer, &frame);
        at += length;
    } while (at < bytes && peer->state != PEER_CUT);
}

/* An unknown notice names no peer to blame, and needed a valid key to get here. */
void inbox_written(void *context, uint64_t notice)
{
    struct item *receive = item_find_credited(context, notice);
    if (receive)
        peer_settle(receive->peer, receive, true);
}
