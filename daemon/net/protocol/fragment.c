/* The fragments of transfers that are not eager. */
#include "daemon/net/protocol/state.h"

#include <errno.h>

/* Takes the op's next bytes. NULL if out of memory. */
static struct fragment *fragment_new(struct net_op *op, struct path *path, size_t bytes)
{
    const struct net_transfer *transfer = net_op_transfer(op);
    struct fragment *fragment =
        list_first(&op->peer->net->spare_fragments, struct fragment, in_peer);
    if (fragment)
        list_remove(&fragment->in_peer);
    else if (!(fragment = malloc(sizeof(*fragment))))
        return NULL;
    *fragment = (struct fragment){.op = op,
                                  .path = path,
                                  .buffer = {(uint8_t *)transfer->data + op->divided, bytes,
                                             transfer->memory, transfer->device}};
    list_init(&fragment->in_queue);
    list_append(&op->peer->fragments, &fragment->in_peer);
    op->divided += bytes;
    op->fragment_count++;
    path->used = true;
    return fragment;
}

void fragment_free(struct fragment *fragment)
{
    struct peer *peer = fragment->op->peer;
    struct net *net = peer->net;
    if (fragment->state == FRAGMENT_CTS_SENT) {
        hash_table_remove(&net->awaited_fragments, &fragment->in_table);
        net->link->deregister_memory(fragment->path->rail->port, fragment->region);
    } else if (fragment->state == FRAGMENT_WRITING) {
        peer->writes_under_way--;
    }
    fragment->op->fragment_count--;
    list_remove(&fragment->in_queue);
    list_remove(&fragment->in_peer);
    list_append(net->spare_fragments.next, &fragment->in_peer);
}

void fragment_free_spares(struct net *net)
{
    list_for_each(struct fragment, fragment, &net->spare_fragments, in_peer)
        free(fragment);
}

/* Immediate data is random, so it serves as its own hash, and no peer can guess another's. */
struct fragment *fragment_find_awaited(const struct net *net, uint64_t imm_data)
{
    struct hash_node *node = hash_table_find(&net->awaited_fragments, imm_data, NULL);
    return node ? CONTAINER_OF(node, struct fragment, in_table) : NULL;
}

/* Registers the next bytes of a receive, and fills in the CTS for them. */
int fragment_register(struct net_op *receive, struct path *path, size_t bytes, struct cts *cts)
{
    struct net *net = receive->peer->net;
    struct fragment *fragment = fragment_new(receive, path, bytes);
    if (!fragment)
        return -ENOMEM;
    int error = net->link->register_memory(path->link, &fragment->buffer, &fragment->target,
                                           &fragment->region);
    if (error) {
        fragment_free(fragment);
        return error;
    }
    do
        fragment->target.imm_data = random_take(&net->random, path->rail->port->imm_data_bytes);
    while (fragment_find_awaited(net, fragment->target.imm_data));
    fragment->state = FRAGMENT_CTS_SENT;
    hash_table_insert(&net->awaited_fragments, &fragment->in_table, fragment->target.imm_data);
    *cts = (struct cts){fragment->target, bytes, (uint8_t)(path - path->peer->paths)};
    return 0;
}

/* Queues the next bytes of a send that awaits CTS. Returns false if they will never go. */
bool fragment_queue(struct net_op *send, const struct cts *cts)
{
    struct peer *peer = send->peer;
    struct path *path = &peer->paths[cts->path];
    size_t left = net_op_transfer(send)->bytes - send->divided;
    if (!path->link || cts->bytes > left) {
        /* While the session drains, paths go before their CTS frames do. */
        if (peer->state == PEER_UP)
            peer_cut(peer, path->link ? "it sent a CTS beyond the end of a transfer"
                                      : "it sent a CTS for a path that is down");
        return false;
    }
    struct fragment *fragment = fragment_new(send, path, cts->bytes);
    if (!fragment) {
        comm_peer_fail(send->comm_peer, "this daemon ran out of memory");
        return false;
    }
    fragment->target = cts->target;
    list_append(&path->writes, &fragment->in_queue);
    if (cts->bytes == left)
        net_op_detach(send);
    peer_mark_busy(peer);
    return true;
}

/*
 * Frees a fragment that the network is done with. If it was not delivered, its transfer stays
 * pending until the net comm ends.
 */
void fragment_settle(struct fragment *fragment, bool delivered)
{
    struct net_op *op = fragment->op;
    struct peer *peer = op->peer;
    op->moved += delivered ? fragment->buffer.bytes : 0;
    fragment_free(fragment);
    bool complete = op->moved == net_op_transfer(op)->bytes;
    if (op->fragment_count == 0 && (complete || !op->comm_peer))
        net_op_finish(peer->net, op, complete);
    peer_note_answer(peer, delivered);
}
