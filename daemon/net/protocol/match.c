/* A member's table, in which its sends and receives meet the frames of other nodes. */
#include "daemon/net/protocol/state.h"

#include <string.h>

/* Credit is reported once this part of it has been repaid. */
#define WINDOW_PARTS 4
#define HELD_BYTES_PER_CHARGE (64 * KIB)
#define HELD_OVERHEAD 320

_Static_assert(sizeof(struct op) <= HELD_OVERHEAD, "credit covers what holding a chunk costs");

static uint32_t eager_cost(const struct net_chunk *chunk)
{
    return chunk->bytes + HELD_OVERHEAD;
}

static uint64_t label_hash(const struct member_state *member, const struct net_label *label)
{
    uint64_t hash = hash_mix(member->net_comm->net->seed, label->seq);
    hash = hash_mix(hash, (uint64_t)label->round << 32 | label->tag);
    return hash_mix(hash, (uint64_t)label->is_transfer << 32 | (uint64_t)label->sender << 16 |
                              label->receiver);
}

/* --- Under the member's lock --- */

static struct op *table_find(const struct member_state *member, const struct net_label *label,
                             unsigned kinds)
{
    uint64_t hash = label_hash(member, label);
    for (struct hash_node *node = NULL; (node = hash_table_find(&member->table, hash, node));) {
        struct op *op = CONTAINER_OF(node, struct op, in_table);
        if ((op->kind & kinds) && label_equal(&op->chunk.label, label))
            return op;
    }
    return NULL;
}

static uint64_t held_cost(const struct op *op)
{
    return op->member ? 0 : HELD_OVERHEAD + (op->kind == OP_HELD_DATA ? op->chunk.bytes : 0);
}

static void table_add(struct member_state *member, struct op *op)
{
    op->listed = true;
    member->held_bytes += held_cost(op);
    hash_table_insert(&member->table, &op->in_table, label_hash(member, &op->chunk.label));
}

static void table_remove(struct member_state *member, struct op *op)
{
    op->listed = false;
    member->held_bytes -= held_cost(op);
    hash_table_remove(&member->table, &op->in_table);
    if (op->kind == OP_SEND)
        list_remove(&op->message.node);
}

/* The body may remove the op. */
#define table_for_each(item, member)                                                               \
    for (size_t bucket = 0; bucket < (member)->table.bucket_count; bucket++)                       \
        list_for_each(struct op, item, &(member)->table.buckets[bucket], in_table.chain)

static bool chunks_agree(struct member_state *member, const struct net_chunk *send,
                         const struct net_chunk *receive)
{
    if (send->bytes == receive->bytes && send->eager == receive->eager &&
        signature_equal(&send->signature, &receive->signature))
        return true;
    net_comm_fail(
        member->net_comm,
        &(struct net_fault){.kind = NET_FAULT_MISMATCH, .send = *send, .receive = *receive});
    return false;
}

static void table_pay(struct member_state *member)
{
    struct error err;
    member->paid_bytes = round_up(member->held_bytes, HELD_BYTES_PER_CHARGE);
    if (!member_charge(member, NET_COST_HELD, member->paid_bytes, &err))
        member_fail(member, err.status, "was sent too much before it asked: %s", err.text);
}

/* Returns NULL after failing the net comm. */
static struct op *table_hold(struct member_state *member, enum op_kind kind,
                             const struct net_chunk *chunk, const void *data)
{
    size_t bytes = data ? chunk->bytes : 0;
    struct op *held = op_new(kind, NULL, chunk, bytes);
    if (!held) {
        member_fail(member, COLL_ERR_NO_MEMORY, "made colld run out of memory");
        return NULL;
    }
    if (bytes)
        memcpy(held->held_data, data, bytes);
    table_add(member, held);
    if (member->held_bytes > member->paid_bytes)
        table_pay(member);
    return held;
}

/* NULL after failing the net comm. */
static struct op *control_new(struct member_state *member, enum frame_type type,
                              const struct net_chunk *chunk)
{
    struct op *control = op_new(OP_CONTROL, member, chunk, 0);
    if (control)
        control->frame_type = (uint8_t)type;
    else
        member_fail(member, COLL_ERR_NO_MEMORY, "made colld run out of memory");
    return control;
}

static void send_take_cts(struct op *send, struct progress_thread *thread, uint64_t link,
                          const struct cts *cts)
{
    send->has_cts = true;
    send->thread = thread;
    send->link = link;
    send->cts = *cts;
}

/* Turns a held CTS into the frame that cancels it. */
static void cts_cancel(struct op *held)
{
    held->kind = OP_CONTROL;
    held->frame_type = FRAME_CANCEL;
    held->number = held->cts.target.imm_data;
    op_hand(held, held->thread);
}

/* --- Taking the lock --- */

static bool credit_take(struct comm_peer *comm_peer, uint32_t cost)
{
    if (atomic_fetch_sub_explicit(&comm_peer->credit, cost, memory_order_relaxed) >= cost)
        return true;
    atomic_fetch_add_explicit(&comm_peer->credit, cost, memory_order_relaxed);
    return false;
}

static void receive_fill(struct op *receive, const void *data, struct progress_thread *self)
{
    struct member_state *member = receive->member;
    struct comm_peer *comm_peer = op_comm_peer(receive);
    uint32_t cost = eager_cost(&receive->chunk);
    struct op *report = NULL;
    if (receive->chunk.bytes)
        memcpy(receive->data, data, receive->chunk.bytes);
    /* A series comes on several threads, and its rank reads it alone. */
    if (receive->is_in_series)
        cache_demote(receive->data, receive->chunk.bytes);
    if (atomic_fetch_add_explicit(&comm_peer->repaid, cost, memory_order_relaxed) + cost >=
        member->net_comm->window / WINDOW_PARTS)
        report = control_new(member, FRAME_CREDIT, &receive->chunk);
    op_finish(receive, true);
    if (!report)
        return;
    report->number = member->net_comm->options.self;
    report->amount = atomic_exchange(&comm_peer->repaid, 0);
    op_dispatch(report, self);
}

static void receive_post(struct op *receive, struct progress_thread *self)
{
    struct member_state *member = receive->member;
    struct comm_peer *comm_peer = op_comm_peer(receive);
    pthread_mutex_lock(&member->lock);
    struct op *held = table_find(member, &receive->chunk.label, OP_HELD_DATA | OP_HELD_RTS);
    bool valid = !member->closed && (!held || chunks_agree(member, &held->chunk, &receive->chunk));
    bool has_data = held && held->kind == OP_HELD_DATA, clears = held || !receive->chunk.eager;
    if (held)
        table_remove(member, held);
    receive->announced = held;
    receive->cleared = clears;
    if (valid && !has_data)
        table_add(member, receive);
    pthread_mutex_unlock(&member->lock);
    if (!valid)
        op_finish(receive, false);
    else if (has_data)
        receive_fill(receive, held->held_data, self);
    else if (clears)
        op_dispatch(receive, self);
    else
        comm_peer_need_link(comm_peer);
    free(held);
}

/* One that has had a CTS before need not be announced. */
static void send_await_cts(struct op *send, struct progress_thread *self)
{
    struct member_state *member = send->member;
    struct comm_peer *comm_peer = op_comm_peer(send);
    bool is_fresh = !send->has_cts, lacks_credit = is_fresh && send->chunk.eager;
    pthread_mutex_lock(&member->lock);
    struct op *held = is_fresh ? NULL : table_find(member, &send->chunk.label, OP_HELD_DONE);
    held = held ? held : table_find(member, &send->chunk.label, OP_HELD_CTS);
    bool valid = !member->closed && (!held || chunks_agree(member, &send->chunk, &held->chunk));
    if (held && valid)
        table_remove(member, held);
    else if (valid)
        table_add(member, send);
    if (!held && valid && is_fresh)
        list_append(&member->unannounced, &send->message.node);
    pthread_mutex_unlock(&member->lock);
    if (!valid || (held && held->kind == OP_HELD_DONE)) {
        op_finish(send, valid);
    } else if (held) {
        send_take_cts(send, held->thread, held->link, &held->cts);
        op_dispatch(send, self);
    } else if (lacks_credit) {
        match_announce(member);
    } else {
        comm_peer_need_link(comm_peer);
    }
    if (valid)
        free(held);
}

/* For a send whose CTS came on a link that has ended. */
void match_put_back(struct op *send, struct progress_thread *self)
{
    send->moved = 0;
    send_await_cts(send, self);
}

/* On the member's home thread. */
void match_post(struct op *op, struct progress_thread *self)
{
    /* No write can be empty, and none is worth a CTS. */
    op->chunk.eager = !op->chunk.bytes || (op->chunk.eager && op->chunk.bytes <= NET_EAGER_BYTES);
    if (op->kind == OP_RECEIVE)
        receive_post(op, self);
    else if (op->chunk.eager && credit_take(op_comm_peer(op), eager_cost(&op->chunk)))
        op_dispatch(op, self);
    else
        send_await_cts(op, self);
}

/* On the member's home thread. */
void match_announce(struct member_state *member)
{
    struct list frames;
    list_init(&frames);
    pthread_mutex_lock(&member->lock);
    op_for_each(send, &member->unannounced) {
        struct op *rts = control_new(member, FRAME_RTS, &send->chunk);
        list_remove(&send->message.node);
        send->announced = true;
        if (rts)
            list_append(&frames, &rts->message.node);
    }
    pthread_mutex_unlock(&member->lock);
    op_for_each(rts, &frames) {
        list_remove(&rts->message.node);
        op_dispatch(rts, member->home);
    }
}

/* These run under the lock, and return the op that may go on. */

static struct op *meet_data(struct member_state *member, const struct frame *frame)
{
    struct op *receive = table_find(member, &frame->chunk.label, OP_RECEIVE);
    if (receive && !chunks_agree(member, &frame->chunk, &receive->chunk))
        return NULL;
    if (!receive || receive->cleared) {
        table_hold(member, OP_HELD_DATA, &frame->chunk, frame->data);
        return NULL;
    }
    table_remove(member, receive);
    return receive;
}

static struct op *meet_rts(struct member_state *member, const struct frame *frame)
{
    struct op *op = table_find(member, &frame->chunk.label, OP_RECEIVE | OP_TOMBSTONE);
    if (!op || op->announced) {
        table_hold(member, OP_HELD_RTS, &frame->chunk, NULL);
    } else if (op->kind == OP_TOMBSTONE) {
        table_remove(member, op);
        free(op);
    } else if (chunks_agree(member, &frame->chunk, &op->chunk)) {
        op->announced = true;
        if (op->cleared)
            return NULL;
        op->cleared = true;
        return op;
    }
    return NULL;
}

static struct op *meet_cts(struct member_state *member, struct path *path,
                           const struct frame *frame)
{
    struct op *send = member->closed ? NULL : table_find(member, &frame->chunk.label, OP_SEND);
    if (send && chunks_agree(member, &send->chunk, &frame->chunk)) {
        table_remove(member, send);
        send_take_cts(send, path->thread, path->name, &frame->cts);
        return send;
    }
    struct op *held = member->closed ? NULL : table_hold(member, OP_HELD_CTS, &frame->chunk, NULL);
    if (held)
        send_take_cts(held, path->thread, path->name, &frame->cts);
    else
        transmit_control(path, FRAME_CANCEL, frame->cts.target.imm_data);
    return NULL;
}

static struct op *meet_done(struct member_state *member, const struct frame *frame)
{
    struct op *send = table_find(member, &frame->chunk.label, OP_SEND);
    if (!send || !send->has_cts) {
        table_hold(member, OP_HELD_DONE, &frame->chunk, NULL);
        return NULL;
    }
    table_remove(member, send);
    return send;
}

/* For eager data, an RTS, a CTS, or a DONE frame whose send is not on that path. */
void match_frame(struct member_state *member, struct path *path, const struct frame *frame)
{
    struct op *op = NULL;
    pthread_mutex_lock(&member->lock);
    if (frame->type == FRAME_CTS)
        op = meet_cts(member, path, frame);
    else if (frame->type == FRAME_DONE && !member->closed)
        op = meet_done(member, frame);
    else if (!member->closed)
        op = frame->type == FRAME_EAGER ? meet_data(member, frame) : meet_rts(member, frame);
    pthread_mutex_unlock(&member->lock);
    if (op && frame->type == FRAME_EAGER)
        receive_fill(op, frame->data, path->thread);
    else if (op && frame->type == FRAME_DONE)
        op_finish(op, true);
    else if (op)
        op_dispatch(op, path->thread);
}

/* Takes a cleared receive out of the table. */
void match_retire(struct op *receive, bool was_announced)
{
    struct member_state *member = receive->member;
    pthread_mutex_lock(&member->lock);
    if (receive->listed) {
        table_remove(member, receive);
        if (was_announced && !receive->announced)
            table_hold(member, OP_TOMBSTONE, &receive->chunk, NULL);
    }
    pthread_mutex_unlock(&member->lock);
}

/* Drops each CTS that came on that link, and says so if it is still up. */
void match_revoke(struct member_state *member, uint64_t link)
{
    pthread_mutex_lock(&member->lock);
    table_for_each(op, member) {
        if (op->kind == OP_HELD_CTS && op->link == link) {
            table_remove(member, op);
            cts_cancel(op);
        }
    }
    pthread_mutex_unlock(&member->lock);
}

bool match_waits_for(struct member_state *member, const struct comm_peer *comm_peer)
{
    bool waits = false;
    pthread_mutex_lock(&member->lock);
    table_for_each(op, member)
        waits |= op->member && op_comm_peer(op) == comm_peer;
    pthread_mutex_unlock(&member->lock);
    return waits;
}

void net_comm_held_sends(struct net_comm *net_comm, uint32_t member, uint64_t last[])
{
    struct member_state *receiver = &net_comm->members[member];
    pthread_mutex_lock(&receiver->lock);
    table_for_each(op, receiver) {
        const struct net_label *label = &op->chunk.label;
        if (op->kind == OP_HELD_DATA && label->is_transfer &&
            label->sender < net_comm->options.size)
            last[label->sender] = max_u64(last[label->sender], label->seq);
    }
    pthread_mutex_unlock(&receiver->lock);
}

void match_close(struct member_state *member)
{
    pthread_mutex_lock(&member->lock);
    member->closed = true;
    table_for_each(op, member) {
        table_remove(member, op);
        if (op->kind == OP_HELD_CTS)
            cts_cancel(op);
        else if (!op->cleared)
            op_finish(op, false);
    }
    pthread_mutex_unlock(&member->lock);
}
