/* Moves ops between states, keeping the tables and queues in step. */
#include "daemon/net/protocol/state.h"

struct net_op *net_op_init(struct net_transfer *transfer, struct peer *peer,
                           struct comm_peer *comm_peer)
{
    struct net_op *op = (struct net_op *)transfer->state;
    *op = (struct net_op){.peer = peer, .comm_peer = comm_peer};
    list_init(&op->in_owner);
    list_init(&op->in_queue);
    return op;
}

static uint64_t waiting_hash(const struct comm_peer *comm_peer, enum net_op_state state,
                             const struct net_label *label, uint64_t bytes)
{
    uint64_t hash = hash_mix(comm_peer->in_table.hash, label->operation);
    hash = hash_mix(hash, label->op_queue);
    hash = hash_mix(hash, (uint64_t)label->round << 32 | label->tag);
    return hash_mix(hash, bytes << 4 | state);
}

static bool label_equal(const struct net_label *a, const struct net_label *b)
{
    return a->operation == b->operation && a->op_queue == b->op_queue && a->round == b->round &&
           a->tag == b->tag;
}

void net_op_wait(struct net_op *op, enum net_op_state state)
{
    const struct net_transfer *transfer = net_op_transfer(op);
    op->state = state;
    hash_table_insert(&op->peer->net->waiting, &op->in_table,
                      waiting_hash(op->comm_peer, state, &transfer->label, transfer->bytes));
}

struct net_op *net_op_find_waiting(const struct comm_peer *comm_peer, enum net_op_state state,
                                   const struct net_label *label, uint64_t bytes)
{
    const struct hash_table *table = &comm_peer->net_comm->net->waiting;
    uint64_t hash = waiting_hash(comm_peer, state, label, bytes);
    for (struct hash_node *node = NULL; (node = hash_table_find(table, hash, node));) {
        struct net_op *op = CONTAINER_OF(node, struct net_op, in_table);
        const struct net_transfer *transfer = net_op_transfer(op);
        if (op->comm_peer == comm_peer && op->state == state && transfer->bytes == bytes &&
            label_equal(&transfer->label, label))
            return op;
    }
    return NULL;
}

void net_op_queue(struct net_op *op, enum net_op_state state)
{
    struct peer *peer = op->peer;
    op->state = state;
    list_append(&peer->frames, &op->in_queue);
    if (state == NET_OP_QUEUED_CONTROL)
        peer->control_frames++;
    peer_mark_busy(peer);
}

void net_op_detach(struct net_op *op)
{
    struct peer *peer = op->peer;
    switch (op->state) {
    case NET_OP_AWAITS_DATA:
    case NET_OP_AWAITS_CTS:
    case NET_OP_HELD_DATA:
    case NET_OP_HELD_CTS:
        hash_table_remove(&peer->net->waiting, &op->in_table);
        break;
    case NET_OP_QUEUED_CONTROL:
        peer->control_frames--;
        break;
    default:
        break;
    }
    list_remove(&op->in_queue);
    op->state = NET_OP_DETACHED;
}

void net_op_finish(struct net *net, struct net_op *op, bool delivered)
{
    net_op_detach(op);
    list_remove(&op->in_owner);
    op->delivered = delivered;
    list_append(&net->finished, &op->in_queue);
}
