/* What arrives on a path: packets, and the writes for which it carried a CTS. */
#include "daemon/net/protocol/state.h"

#include <string.h>

static struct op *awaited_find(const struct progress_thread *thread, uint32_t number)
{
    struct hash_node *node = hash_table_find(&thread->awaited, number & ~NUMBER_ANNOUNCED, NULL);
    return node ? CONTAINER_OF(node, struct op, in_awaited) : NULL;
}

/* Gives the receive a number, and fills in its CTS. */
void inbox_await(struct path *path, struct op *receive)
{
    struct progress_thread *thread = path->thread;
    struct cts *cts = &receive->cts;
    do
        cts->target.imm_data = ++thread->last_number & ~NUMBER_ANNOUNCED;
    while (awaited_find(thread, cts->target.imm_data));
    cts->writable = receive->pool && receive->chunk.bytes;
    if (cts->writable) {
        const struct pool_rail *rail = &receive->pool->rails[thread->rail->index];
        cts->target.address = rail->address + (size_t)(receive->data - receive->pool->buffer.data);
        cts->target.key = rail->key;
    }
    hash_table_insert(&thread->awaited, &receive->in_awaited, cts->target.imm_data);
    list_remove(&receive->message.node);
    list_append(&path->awaited, &receive->message.node);
}

void inbox_forget(struct op *receive)
{
    hash_table_remove(&receive->path->thread->awaited, &receive->in_awaited);
}

static void receive_complete(struct op *receive, uint32_t number)
{
    struct path *path = receive->path;
    path->has_moved = true;
    inbox_forget(receive);
    match_retire(receive, number & NUMBER_ANNOUNCED);
    op_finish(receive, true);
    outbox_control(path, FRAME_DONE, number & ~NUMBER_ANNOUNCED);
}

void inbox_written(void *context, uint32_t imm_data)
{
    const struct rail *rail = context;
    struct net *net = rail->context;
    struct op *receive = awaited_find(&net->threads[rail->index], imm_data);
    if (receive && receive->cts.writable)
        receive_complete(receive, imm_data);
}

/* These return false for a frame that breaks the protocol. */

static bool inbox_answer(struct path *path, const struct frame *frame)
{
    struct op *receive = awaited_find(path->thread, frame->number);
    if (!receive || receive->path != path)
        return true;
    if (frame->type == FRAME_CANCEL) {
        inbox_forget(receive);
        op_abandon(receive, NULL);
        return true;
    }
    if (!range_fits(receive->moved, frame->bytes, receive->chunk.bytes) ||
        (receive->pool && receive->pool->buffer.memory != NET_MEMORY_HOST))
        return false;
    if (frame->bytes)
        memcpy(receive->data + receive->moved, frame->data, frame->bytes);
    receive->moved += frame->bytes;
    if (receive->moved == receive->chunk.bytes)
        receive_complete(receive, frame->number);
    return true;
}

static bool inbox_chunk(struct path *path, struct net_comm *net_comm, const struct frame *frame)
{
    const struct net_comm_options *options = &net_comm->options;
    const struct net_label *label = &frame->chunk.label;
    uint32_t own = frame->type == FRAME_CTS ? label->sender : label->receiver;
    uint32_t other = frame->type == FRAME_CTS ? label->receiver : label->sender;
    if (own >= options->size || other >= options->size || options->node_of[own] != options->self ||
        comm_peer_of_rank(net_comm, other)->peer != path->peer)
        return false;
    match_frame(&net_comm->members[options->member_of[own]], path, frame);
    return true;
}

static bool inbox_for_net_comm(struct path *path, const struct frame *frame)
{
    struct net_comm *net_comm = net_comm_find(path->thread, frame->net_comm);
    if (!net_comm) {
        if (frame->type == FRAME_CTS)
            outbox_control(path, FRAME_CANCEL, frame->cts.target.imm_data);
        return true;
    }
    if (frame->type == FRAME_REVOKE) {
        for (uint32_t member = 0; member < net_comm->options.member_count; member++)
            match_revoke(&net_comm->members[member], path);
        return true;
    }
    if (frame->type != FRAME_CREDIT)
        return inbox_chunk(path, net_comm, frame);
    if (frame->number >= net_comm->options.node_count ||
        net_comm->comm_peers[frame->number].peer != path->peer)
        return false;
    net_comm->comm_peers[frame->number].credit += frame->bytes;
    return true;
}

static bool inbox_frame(struct path *path, const struct frame *frame)
{
    switch (frame->type) {
    case FRAME_PIECE:
    case FRAME_CANCEL:
        return inbox_answer(path, frame);
    case FRAME_DONE:
        outbox_acknowledged(path, frame->number);
        return true;
    case FRAME_FAREWELL:
        path_cut(path, "its daemon has closed the network");
        return true;
    default:
        return inbox_for_net_comm(path, frame);
    }
}

void inbox_packet(void *owner, const uint8_t *packet, size_t bytes)
{
    struct path *path = owner;
    for (size_t at = 0, length = 0; at < bytes; at += length) {
        struct frame frame;
        length = frame_decode(packet + at, bytes - at, &frame);
        if (!length || !inbox_frame(path, &frame)) {
            path_cut(path, "it sent a malformed packet");
            return;
        }
    }
}
