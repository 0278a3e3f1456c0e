/* Acts on what peers send. Nothing in it is trusted; whatever breaks the protocol cuts the link. */
#include "daemon/net/protocol/state.h"

#include <string.h>

/*
 * Keeps a frame until its transfer is posted. If it cannot, fails the net comm and returns false.
 */
static bool inbox_hold(struct comm_peer *comm_peer, const struct frame *frame)
{
    bool eager = frame->type == FRAME_EAGER;
    const struct net_comm *net_comm = comm_peer->net_comm;
    if (net_comm->held_bytes >= net_comm->net->limits.held_bytes + net_comm->incast_bytes) {
        comm_peer_fail(comm_peer, "too much has arrived that no transfer was posted for");
        return false;
    }
    struct net_op *internal_op =
        internal_op_new(comm_peer->peer, comm_peer, eager ? frame->bytes : 0);
    if (!internal_op) {
        comm_peer_fail(comm_peer, "this daemon ran out of memory");
        return false;
    }
    struct net_transfer *held = net_op_transfer(internal_op);
    held->label = frame->label;
    held->bytes = frame->bytes;
    internal_op->cts = frame->cts;
    if (eager)
        memcpy(held->data, frame->data, frame->bytes);
    net_op_wait(internal_op, eager ? NET_OP_HELD_DATA : NET_OP_HELD_CTS);
    return true;
}

static void inbox_eager(struct peer *peer, const struct frame *frame)
{
    struct comm_peer *comm_peer = comm_peer_find(peer, frame->net_comm);
    if (!comm_peer || comm_peer->broken)
        return;
    struct net_op *receive =
        net_op_find_waiting(comm_peer, NET_OP_AWAITS_DATA, &frame->label, frame->bytes);
    if (!receive) {
        inbox_hold(comm_peer, frame);
        return;
    }
    memcpy(net_op_transfer(receive)->data, frame->data, frame->bytes);
    net_op_finish(peer->net, receive, true);
}

/* Returns false if the CTS will never be used. */
static bool inbox_cts(struct peer *peer, const struct frame *frame)
{
    struct comm_peer *comm_peer = comm_peer_find(peer, frame->net_comm);
    if (!comm_peer || comm_peer->broken)
        return false;
    struct net_op *send =
        net_op_find_waiting(comm_peer, NET_OP_AWAITS_CTS, &frame->label, frame->bytes);
    return send ? fragment_queue(send, &frame->cts) : inbox_hold(comm_peer, frame);
}

static void inbox_cancel(struct peer *peer, uint64_t imm_data)
{
    struct fragment *fragment = fragment_find_awaited(peer->net, imm_data);
    if (fragment && fragment->path->peer == peer)
        fragment_settle(fragment, false);
    else
        peer_cut(peer, "it cancelled a CTS that it was not given");
}

static void inbox_frame(struct path *path, const struct frame *frame)
{
    struct peer *peer = path->peer;
    struct comm_peer *comm_peer = NULL;
    switch (frame->type) {
    case FRAME_EAGER:
        inbox_eager(peer, frame);
        break;
    case FRAME_CTS:
        if (!inbox_cts(peer, frame))
            outbox_control(peer, FRAME_CANCEL, frame->cts.target.imm_data);
        break;
    case FRAME_CANCEL:
        inbox_cancel(peer, frame->cts.target.imm_data);
        break;
    case FRAME_REVOKE:
        comm_peer = comm_peer_find(peer, frame->net_comm);
        if (comm_peer)
            comm_peer_cancel_cts(comm_peer);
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

/* Unknown immediate data names no peer to blame, and needed a valid key to get here. */
void inbox_written(void *context, uint64_t imm_data)
{
    const struct rail *rail = context;
    struct fragment *fragment = fragment_find_awaited(rail->context, imm_data);
    if (fragment)
        fragment_settle(fragment, true);
}
