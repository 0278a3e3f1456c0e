/* What arrives on a path: packets, and the writes for which it carried a CTS. */
#include "daemon/net/protocol/state.h"

#include <endian.h>
#include <string.h>

static struct op *awaited_find(const struct progress_thread *thread, uint32_t number)
{
    struct hash_node *node = hash_table_find(&thread->awaited, number & ~NUMBER_ANNOUNCED, NULL);
    return node ? CONTAINER_OF(node, struct op, in_awaited) : NULL;
}

/* Gives the receive a number, and fills in its CTS. */
void arrival_await(struct path *path, struct op *receive)
{
    struct progress_thread *thread = path->thread;
    struct cts *cts = &receive->cts;
    do
        cts->target.imm_data = ++thread->last_number & ~NUMBER_ANNOUNCED;
    while (awaited_find(thread, cts->target.imm_data));
    cts->writable = receive->pool && receive->chunk.bytes && !path->seal.is_on;
    if (cts->writable) {
        const struct pool_rail *rail = &receive->pool->rails[thread->rail->index];
        cts->target.address = rail->address + (size_t)(receive->data - receive->pool->buffer.data);
        cts->target.key = rail->key;
    }
    hash_table_insert(&thread->awaited, &receive->in_awaited, cts->target.imm_data);
    list_remove(&receive->message.node);
    list_append(&path->awaited, &receive->message.node);
}

void arrival_forget(struct op *receive)
{
    hash_table_remove(&receive->path->thread->awaited, &receive->in_awaited);
}

/* A GPU may not see a card's writes until it has been told to. */
static bool receive_flush(const struct op *receive)
{
    const struct net_buffer *buffer = receive->pool ? &receive->pool->buffer : NULL;
    if (!buffer || !buffer->flush || buffer->flush(buffer->context))
        return true;
    member_fail(receive->member, COLL_ERR_DEVICE, "has a GPU that failed to take in a chunk");
    return false;
}

static void receive_complete(struct op *receive, uint32_t number)
{
    struct path *path = receive->path;
    struct op *done = op_new_control(FRAME_DONE, number & ~NUMBER_ANNOUNCED);
    if (done) {
        done->chunk = receive->chunk;
        done->net_comm_id = receive->member->net_comm->options.id;
        transmit_queue(path, done);
    } else {
        member_fail(receive->member, COLL_ERR_NO_MEMORY, "made colld run out of memory");
    }
    path->flow.has_heard = true;
    arrival_forget(receive);
    match_retire(receive, number & NUMBER_ANNOUNCED);
    op_finish(receive, receive_flush(receive));
}

bool arrival_locate(void *owner, uint32_t imm_data, struct iovec *target)
{
    const struct path *path = owner;
    const struct op *receive = awaited_find(path->thread, imm_data);
    if (!receive || receive->path != path || !receive->cts.writable)
        return false;
    *target = (struct iovec){receive->data, receive->chunk.bytes};
    return true;
}

void arrival_written(void *context, uint32_t imm_data)
{
    const struct rail *rail = context;
    struct net *net = rail->context;
    struct op *receive = awaited_find(&net->threads[rail->index], imm_data);
    if (receive && receive->cts.writable)
        receive_complete(receive, imm_data);
}

/* These return false for a frame that breaks the protocol. */

static bool arrival_answer(struct path *path, const struct frame *frame)
{
    struct op *receive = awaited_find(path->thread, frame->number);
    if (!receive || receive->path != path)
        return true;
    if (frame->type == FRAME_CANCEL) {
        arrival_forget(receive);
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

static bool arrival_chunk(struct path *path, struct net_comm *net_comm, const struct frame *frame)
{
    const struct net_comm_options *options = &net_comm->options;
    const struct net_label *label = &frame->chunk.label;
    bool for_sender = frame->type == FRAME_CTS || frame->type == FRAME_DONE;
    uint32_t own = for_sender ? label->sender : label->receiver;
    uint32_t other = for_sender ? label->receiver : label->sender;
    if (own >= options->size || other >= options->size || options->node_of[own] != options->self ||
        comm_peer_of_rank(net_comm, other)->peer != path->peer)
        return false;
    match_frame(&net_comm->members[options->member_of[own]], path, frame);
    return true;
}

static bool arrival_for_net_comm(struct path *path, const struct frame *frame)
{
    struct net_comm *net_comm = net_comm_find(path->thread, frame->net_comm);
    if (!net_comm) {
        if (frame->type == FRAME_CTS)
            transmit_control(path, FRAME_CANCEL, frame->cts.target.imm_data);
        return true;
    }
    if (frame->type == FRAME_REVOKE) {
        for (uint32_t member = 0; member < net_comm->options.member_count; member++)
            match_revoke(&net_comm->members[member], path->name);
        return true;
    }
    if (frame->type != FRAME_CREDIT)
        return arrival_chunk(path, net_comm, frame);
    if (frame->number >= net_comm->options.node_count ||
        net_comm->comm_peers[frame->number].peer != path->peer)
        return false;
    net_comm->comm_peers[frame->number].credit += frame->bytes;
    return true;
}

static void arrival_for_peer(struct path *path, const struct frame *frame)
{
    struct net *net = path->thread->net;
    pthread_mutex_lock(&net->lock);
    if (frame->type == FRAME_ENDED)
        resend_note_ended(path->peer, frame);
    else
        path->peer->departed = true;
    pthread_mutex_unlock(&net->lock);
    if (frame->type == FRAME_FAREWELL)
        path_cut(path, "its daemon has closed the network");
}

static bool arrival_frame(struct path *path, const struct frame *frame)
{
    switch (frame->type) {
    case FRAME_PIECE:
    case FRAME_CANCEL:
        return arrival_answer(path, frame);
    case FRAME_DONE:
        return transmit_done(path, frame) || arrival_for_net_comm(path, frame);
    case FRAME_REST:
        pace_rest(path, frame->number * MILLISECOND);
        return true;
    case FRAME_PROBE:
        return true;
    case FRAME_ENDED:
    case FRAME_FAREWELL:
        arrival_for_peer(path, frame);
        return true;
    default:
        return arrival_for_net_comm(path, frame);
    }
}

/* What else the packet held is lost, so no net comm can go on with that node. */
static void path_reject(struct path *path, const char *why)
{
    struct net *net = path->thread->net;
    pthread_mutex_lock(&net->lock);
    list_for_each(struct comm_peer, comm_peer, &path->peer->comm_peers, in_peer)
        comm_peer_lose(comm_peer, why);
    pthread_mutex_unlock(&net->lock);
    path_cut(path, why);
}

/* It counts as received even if it is malformed, since it would be no better a second time. */
static void arrival_open_packet(struct path *path, const uint8_t *packet, size_t bytes)
{
    uint32_t acknowledged = 0;
    memcpy(&acknowledged, packet + WIRE_LINK_BYTES, sizeof(acknowledged));
    path->flow.received++;
    path->flow.has_heard = true;
    for (size_t at = WIRE_PACKET_HEADER_BYTES, length = 0; at < bytes; at += length) {
        struct frame frame;
        length = frame_decode(packet + at, bytes - at, &frame);
        if (!length || !arrival_frame(path, &frame)) {
            path_reject(path, "it sent a malformed packet");
            return;
        }
    }
    resend_acknowledge(path, le32toh(acknowledged));
    if (bytes > WIRE_PACKET_HEADER_BYTES) {
        path->flow.owes_acknowledgement = true;
        watch_start(path);
    }
}

void arrival_packet(void *context, void *owner, uint8_t *packet, size_t bytes)
{
    const struct rail *rail = context;
    struct net *net = rail->context;
    uint64_t name = 0;
    memcpy(&name, packet, min_u64(bytes, sizeof(name)));
    struct path *path = owner ? owner : path_find(&net->threads[rail->index], le64toh(name));
    if (!path || path->is_cut)
        return;
    size_t tag = path->seal.is_on ? SEAL_TAG_BYTES : 0;
    if (bytes < WIRE_PACKET_HEADER_BYTES + tag || le64toh(name) != path->name)
        path_cut(path, "a packet was damaged");
    else if (!path_is_up(path))
        path_greet(path, packet + WIRE_LINK_BYTES, bytes - WIRE_LINK_BYTES);
    else if (tag &&
             !seal_open(&path->seal, packet + WIRE_LINK_BYTES, bytes - WIRE_LINK_BYTES - tag))
        path_cut(path, "a packet failed its check");
    else
        arrival_open_packet(path, packet, bytes - tag);
}
