/* Internal ops, from free lists by size. A net comm is charged for those that it holds. */
#include "daemon/net/protocol/state.h"

#define SMALLEST_DATA_BYTES ((size_t)64)
#define SPARE_BYTES (8 * MIB)
/* A collective and a send may each be two calls ahead, with data and CTS frames for four rounds. */
#define INCAST_SMALL_INTERNAL_OPS 20

struct internal_op {
    struct net_transfer transfer;
    unsigned size_class;
    uint8_t data[];
};

_Static_assert(SMALLEST_DATA_BYTES << 2 * (INTERNAL_OP_CLASSES - 1) >= NET_EAGER_BYTES,
               "all sizes fit");

static size_t class_bytes(unsigned size_class)
{
    return sizeof(struct internal_op) + (SMALLEST_DATA_BYTES << 2 * size_class);
}

static struct internal_op *internal_op_of(struct net_op *op)
{
    return CONTAINER_OF(net_op_transfer(op), struct internal_op, transfer);
}

static struct internal_op *internal_op_take(struct net *net, unsigned size_class)
{
    struct net_op *spare =
        list_first(&net->spare_internal_ops[size_class], struct net_op, in_queue);
    if (!spare)
        return malloc(class_bytes(size_class));
    list_remove(&spare->in_queue);
    net->spare_bytes -= class_bytes(size_class);
    return internal_op_of(spare);
}

/* Returns NULL if out of memory. comm_peer is NULL for a control frame. */
struct net_op *internal_op_new(struct peer *peer, struct comm_peer *comm_peer, size_t data_bytes)
{
    unsigned size_class = 0;
    while (class_bytes(size_class) < sizeof(struct internal_op) + data_bytes)
        size_class++;
    struct internal_op *internal_op = internal_op_take(peer->net, size_class);
    if (!internal_op)
        return NULL;
    internal_op->size_class = size_class;
    internal_op->transfer.data = internal_op->data;

    struct net_op *op = net_op_init(&internal_op->transfer, peer, comm_peer);
    if (comm_peer) {
        list_append(&comm_peer->internal_ops, &op->in_owner);
        comm_peer->net_comm->held_bytes += class_bytes(size_class);
    }
    return op;
}

void internal_op_free(struct net_op *op)
{
    struct net *net = op->peer->net;
    struct internal_op *internal_op = internal_op_of(op);
    size_t bytes = class_bytes(internal_op->size_class);
    net_op_detach(op);
    list_remove(&op->in_owner);
    if (op->comm_peer)
        op->comm_peer->net_comm->held_bytes -= bytes;

    if (net->spare_bytes + bytes > SPARE_BYTES) {
        free(internal_op);
        return;
    }
    net->spare_bytes += bytes;
    list_append(net->spare_internal_ops[internal_op->size_class].next, &op->in_queue);
}

size_t net_comm_expect_incast(struct net_comm *net_comm, uint64_t transfers)
{
    net_comm->incast_bytes = transfers * INCAST_SMALL_INTERNAL_OPS * class_bytes(0);
    size_t bytes = NET_EAGER_BYTES;
    while (bytes > SMALLEST_DATA_BYTES && transfers * bytes > WIRE_INCAST_BYTES)
        bytes /= 4; /* a size class */
    return bytes;
}

void internal_op_free_spares(struct net *net)
{
    for (size_t i = 0; i < INTERNAL_OP_CLASSES; i++)
        list_for_each(struct net_op, op, &net->spare_internal_ops[i], in_queue)
            free(internal_op_of(op));
}
