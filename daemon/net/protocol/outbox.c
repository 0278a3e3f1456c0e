/*
 * What leaves on a path. Frames that are ready together share a packet, and go before bulk data. A
 * frame that nobody waits for urgently is *lazy*: it leaves with the next packet, or when the
 * thread has nothing better to do.
 */
#include "daemon/net/protocol/state.h"

#include <errno.h>

#define MOST_LAZY_FRAMES 8
#define SMALLEST_PIECE (4 * KIB)

struct packet {
    struct path *path;
    uint8_t *data; /* NULL until a frame needs it */
    size_t bytes;
};

void outbox_mark_busy(struct path *path)
{
    if (!list_empty(&path->in_busy) && !path->is_lazy)
        return;
    path->is_lazy = false;
    list_remove(&path->in_busy);
    list_append(&path->thread->busy, &path->in_busy);
}

static void outbox_mark_lazy(struct path *path)
{
    struct progress_thread *thread = path->thread;
    if (++path->lazy_frames >= MOST_LAZY_FRAMES) {
        outbox_mark_busy(path);
    } else if (list_empty(&path->in_busy)) {
        if (list_empty(&thread->lazy))
            thread->lazy_since = thread->now;
        path->is_lazy = true;
        list_append(&thread->lazy, &path->in_busy);
    }
}

void outbox_hurry(struct progress_thread *thread)
{
    list_for_each(struct path, path, &thread->lazy, in_busy)
        outbox_mark_busy(path);
}

void outbox_queue(struct path *path, struct op *op)
{
    op->path = path;
    list_append(op->kind == OP_SEND && op->has_cts ? &path->bulk : &path->frames,
                &op->message.node);
    if (op->frame_type == FRAME_DONE || op->frame_type == FRAME_CREDIT)
        outbox_mark_lazy(path);
    else
        outbox_mark_busy(path);
}

void outbox_control(struct path *path, enum frame_type type, uint32_t number)
{
    struct op *control = op_new_control(type, number);
    if (control)
        outbox_queue(path, control);
    else
        path_cut(path, "this daemon ran out of memory");
}

static void packet_send(struct packet *packet)
{
    if (packet->bytes)
        packet->path->thread->net->link->send(packet->path->link, packet->bytes);
    *packet = (struct packet){.path = packet->path};
}

/* Returns how much data a frame may have, at least `bytes`; or -1 until the link has room. */
static ssize_t packet_reserve(struct packet *packet, size_t bytes)
{
    if (packet->bytes + WIRE_HEADER_BYTES + bytes > LINK_PACKET_BYTES)
        packet_send(packet);
    if (!packet->data)
        packet->data = packet->path->thread->net->link->acquire_packet(packet->path->link);
    return packet->data ? (ssize_t)(LINK_PACKET_BYTES - WIRE_HEADER_BYTES - packet->bytes) : -1;
}

static void packet_add(struct packet *packet, const struct frame *frame)
{
    packet->bytes +=
        frame_encode(frame, packet->data + packet->bytes, LINK_PACKET_BYTES - packet->bytes);
}

static struct frame op_frame(const struct op *op)
{
    struct frame frame = {.type = op->frame_type,
                          .net_comm =
                              op->member ? op->member->net_comm->options.id : op->net_comm_id,
                          .chunk = op->chunk,
                          .cts = op->cts,
                          .number = op->number,
                          .bytes = op->amount,
                          .data = op->data};
    if (op->kind != OP_CONTROL)
        frame.type = op->kind == OP_SEND ? FRAME_EAGER : FRAME_CTS;
    return frame;
}

static void outbox_pack_frames(struct path *path, struct packet *packet)
{
    op_for_each(op, &path->frames) {
        if (packet_reserve(packet, op->kind == OP_SEND ? op->chunk.bytes : 0) < 0)
            return;
        if (op->kind == OP_RECEIVE)
            inbox_await(path, op);
        struct frame frame = op_frame(op);
        packet_add(packet, &frame);
        if (op->kind != OP_RECEIVE)
            op_finish(op, true);
    }
}

static uint32_t send_number(const struct op *send)
{
    return send->cts.target.imm_data | (send->announced ? NUMBER_ANNOUNCED : 0);
}

/* These two return whether all of the send is under way. */

static bool send_in_pieces(struct op *send, struct packet *packet)
{
    do {
        size_t left = send->chunk.bytes - send->moved;
        ssize_t room = packet_reserve(packet, min_u64(left, SMALLEST_PIECE));
        if (room < 0)
            return false;
        struct frame frame = {.type = FRAME_PIECE,
                              .number = send_number(send),
                              .bytes = (uint32_t)min_u64(left, (uint64_t)room),
                              .data = left ? send->data + send->moved : NULL};
        packet_add(packet, &frame);
        send->moved += frame.bytes;
    } while (send->moved < send->chunk.bytes);
    return true;
}

static bool send_by_write(struct op *send)
{
    struct path *path = send->path;
    struct link_source source = {send->data, send->chunk.bytes,
                                 send->pool->rails[path->thread->rail->index].descriptor};
    struct link_target target = send->cts.target;
    target.imm_data = send_number(send);
    int error = path->thread->net->link->write(path->link, &source, &target, send);
    if (error && error != -EAGAIN)
        path_cut(path, "this daemon ran out of memory");
    send->writing = !error;
    return !error;
}

static void outbox_send_bulk(struct path *path, struct packet *packet)
{
    op_for_each(send, &path->bulk) {
        bool writes = send->cts.writable && send->pool;
        if (writes)
            packet_send(packet);
        if (writes ? !send_by_write(send) : !send_in_pieces(send, packet))
            return;
        atomic_fetch_add_explicit(&path->bytes_written, send->chunk.bytes, memory_order_relaxed);
        list_remove(&send->message.node);
        list_append(&path->unacked, &send->message.node);
    }
}

static void outbox_flush_path(struct path *path)
{
    struct packet packet = {.path = path};
    list_remove(&path->in_busy);
    path->lazy_frames = 0;
    outbox_pack_frames(path, &packet);
    outbox_send_bulk(path, &packet);
    if (path->thread->stopping && !path->farewell_said && list_empty(&path->frames) &&
        packet_reserve(&packet, 0) >= 0) {
        packet_add(&packet, &(struct frame){.type = FRAME_FAREWELL});
        path->farewell_said = true;
    }
    packet_send(&packet);
}

bool outbox_flush(struct progress_thread *thread)
{
    bool active = !list_empty(&thread->busy);
    for (struct path *path; (path = list_first(&thread->busy, struct path, in_busy));)
        outbox_flush_path(path);
    return active;
}

/* After an error the send stays on its path, whose end gives the reason. */
void outbox_wrote(void *cookie, const char *error)
{
    struct op *send = cookie;
    struct path *path = send->path;
    send->writing = false;
    if (path) {
        path->has_moved = true;
        path_events.sent(path, error);
    }
    if (send->acked || !path || op_is_orphan(send))
        op_finish(send, send->acked);
}

void outbox_stuck(void *cookie)
{
    struct op *send = cookie;
    send->pool->stuck = true;
    op_finish(send, false);
}

void outbox_acknowledged(struct path *path, uint32_t number)
{
    op_for_each(send, &path->unacked) {
        if (send->cts.target.imm_data != number)
            continue;
        send->acked = true;
        if (!send->writing)
            op_finish(send, true);
        return;
    }
}
