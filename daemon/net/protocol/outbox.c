/* Hands a peer's queued ops to its links, as far as they have room. */
#include "daemon/net/protocol/state.h"

#include "daemon/net/ofi/fabric.h"

#include <errno.h>
#include <stdio.h>

#define FRAGMENT_ALIGNMENT (4 * KIB)

/* subject is the immediate data to cancel or the net comm to revoke. Both end with the session. */
void outbox_control(struct peer *peer, enum frame_type type, uint64_t subject)
{
    if (peer->state != PEER_UP)
        return;
    if (peer->control_frames >= peer->net->limits.control_frames) {
        peer_cut(peer, "it does not read the answers to what it sends");
        return;
    }
    struct net_op *op = internal_op_new(peer, NULL, 0);
    if (!op) {
        peer_cut(peer, "this daemon ran out of memory");
        return;
    }
    op->frame_type = (uint8_t)type;
    op->cts.target.imm_data = subject;
    net_op_queue(op, NET_OP_QUEUED_CONTROL);
}

static void comm_peer_fail_to_register(struct comm_peer *comm_peer, size_t bytes, int error)
{
    char why[LOSS_WHY_BYTES], cause[NET_WHY_BYTES];
    snprintf(why, sizeof(why), "cannot register %zu bytes with the network: %s", bytes,
             fabric_describe(error, cause));
    comm_peer_fail(comm_peer, why);
}

static size_t outbox_pack_control(struct net_op *op, uint8_t *packet, size_t room)
{
    struct frame frame = {
        .type = op->frame_type, .net_comm = op->cts.target.imm_data, .cts = op->cts};
    internal_op_free(op);
    return frame_encode(&frame, packet, room);
}

/* A receive's CTS frames follow each other, which tells the sender where each fragment begins. */
static size_t outbox_pack_cts(struct net_op *op, struct frame *frame, uint8_t *packet, size_t room)
{
    struct path *paths[NET_MAX_RAILS];
    uint32_t count = route_stripe(op->peer, net_op_transfer(op), paths);
    size_t used = 0, share = round_up(divide_up(frame->bytes, count), FRAGMENT_ALIGNMENT);
    net_op_detach(op);
    for (uint32_t i = 0; i < count && op->divided < frame->bytes; i++) {
        size_t bytes = min_u64(share, frame->bytes - op->divided);
        int error = fragment_register(op, paths[i], bytes, &frame->cts);
        if (error) {
            comm_peer_fail_to_register(op->comm_peer, bytes, error);
            break;
        }
        used += frame_encode(frame, packet + used, room - used);
    }
    return used;
}

static size_t outbox_pack_transfer(struct net_op *op, uint8_t *packet, size_t room)
{
    const struct net_transfer *transfer = net_op_transfer(op);
    struct frame frame = {.type = transfer->eager ? FRAME_EAGER : FRAME_CTS,
                          .net_comm = op->comm_peer->net_comm->id,
                          .label = transfer->label,
                          .bytes = transfer->bytes,
                          .data = transfer->data};
    if (!transfer->eager)
        return outbox_pack_cts(op, &frame, packet, room);
    net_op_finish(op->peer->net, op, true);
    return frame_encode(&frame, packet, room);
}

static size_t outbox_pack(struct peer *peer, uint8_t *packet)
{
    size_t used = 0;
    for (struct net_op *op; (op = list_first(&peer->frames, struct net_op, in_queue));) {
        size_t room = LINK_PACKET_BYTES - used;
        size_t most = op->state == NET_OP_QUEUED_DATA
                          ? WIRE_HEADER_BYTES + net_op_transfer(op)->bytes
                          : WIRE_HEADER_BYTES * (size_t)peer->path_count;
        if (most > room || peer->state != PEER_UP)
            break;
        used += op->state == NET_OP_QUEUED_CONTROL ? outbox_pack_control(op, packet + used, room)
                                                   : outbox_pack_transfer(op, packet + used, room);
    }
    return used;
}

static void outbox_flush_frames(struct peer *peer)
{
    const struct link_functions *link = peer->net->link;
    while (peer->state == PEER_UP && !list_empty(&peer->frames)) {
        uint8_t *packet = link->acquire_packet(peer->main->link);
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
    struct fragment *fragment = NULL;
    while (peer->state == PEER_UP &&
           (fragment = list_first(&path->writes, struct fragment, in_queue))) {
        int error =
            peer->net->link->write(path->link, &fragment->buffer, &fragment->target, fragment);
        if (error == -EAGAIN)
            return;
        if (error) {
            comm_peer_fail_to_register(fragment->op->comm_peer, fragment->buffer.bytes, error);
            continue;
        }
        list_remove(&fragment->in_queue);
        fragment->state = FRAGMENT_WRITING;
        path->bytes_written += fragment->buffer.bytes;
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
    uint8_t *packet = link->acquire_packet(path->link);
    if (!packet)
        return;
    path->farewell_said = true;
    link->send(path->link,
               frame_encode(&(struct frame){.type = FRAME_FAREWELL}, packet, LINK_PACKET_BYTES));
}

/* Frames go first: they are small, and a CTS lets the other direction start. */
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
