/* The pieces of transfers that are not eager. */
#include "daemon/net/protocol/state.h"

#include <errno.h>

/* Takes the item's next bytes. NULL if out of memory. */
static struct piece *piece_new(struct item *item, struct path *path, size_t bytes)
{
    const struct net_transfer *transfer = item_transfer(item);
    struct piece *piece = list_first(&item->peer->net->spare_pieces, struct piece, in_peer);
    if (piece)
        list_remove(&piece->in_peer);
    else if (!(piece = malloc(sizeof(*piece))))
        return NULL;
    *piece = (struct piece){.item = item,
                            .path = path,
                            .buffer = {(uint8_t *)transfer->data + item->divided, bytes,
                                       transfer->memory, transfer->device}};
    list_init(&piece->in_queue);
    list_append(&item->peer->pieces, &piece->in_peer);
    item->divided += bytes;
    item->piece_count++;
    path->used = true;
    return piece;
}

void piece_free(struct piece *piece)
{
    struct peer *peer = piece->item->peer;
    struct net *net = peer->net;
    if (piece->state == PIECE_CREDITED) {
        table_remove(&net->credited, &piece->in_table);
        net->link->conceal(piece->path->rail->port, piece->region);
    } else if (piece->state == PIECE_WRITING) {
        peer->writes_under_way--;
    }
    piece->item->piece_count--;
    list_remove(&piece->in_queue);
    list_remove(&piece->in_peer);
    list_append(net->spare_pieces.next, &piece->in_peer);
}

void piece_free_spares(struct net *net)
{
    list_for_each(struct piece, piece, &net->spare_pieces, in_peer)
        free(piece);
}

/* Notices are random, so they serve as their own hashes, and no peer can guess another's. */
struct piece *piece_find_credited(const struct net *net, uint64_t notice)
{
    struct table_node *node = table_find(&net->credited, notice, NULL);
    return node ? CONTAINER_OF(node, struct piece, in_table) : NULL;
}

/* Opens the next bytes of a receive to its peer, and fills in the credit for them. */
int piece_expose(struct item *receive, struct path *path, size_t bytes, struct credit *credit)
{
    struct net *net = receive->peer->net;
    struct piece *piece = piece_new(receive, path, bytes);
    if (!piece)
        return -ENOMEM;
    int error = net->link->expose(path->link, &piece->buffer, &piece->target, &piece->region);
    if (error) {
        piece_free(piece);
        return error;
    }
    do
        piece->target.notice = random_take(&net->random, path->rail->port->notice_bytes);
    while (piece_find_credited(net, piece->target.notice));
    piece->state = PIECE_CREDITED;
    table_insert(&net->credited, &piece->in_table, piece->target.notice);
    *credit = (struct credit){piece->target, bytes, (uint8_t)(path - path->peer->paths)};
    return 0;
}

/* Queues the next bytes of a send that awaits credit. Returns false if they will never go. */
bool piece_queue(struct item *send, const struct credit *credit)
{
    struct peer *peer = send->peer;
    struct path *path = &peer->paths[credit->path];
    size_t left = item_transfer(send)->bytes - send->divided;
    if (!path->link || credit->bytes > left) {
        /* While the session drains, paths go before their credits do. */
        if (peer->state == PEER_UP)
            peer_cut(peer, path->link ? "it gave credit beyond the end of a transfer"
                                      : "it gave credit on a path that is down");
        return false;
    }
    struct piece *piece = piece_new(send, path, credit->bytes);
    if (!piece) {
        member_fail(send->member, "this daemon ran out of memory");
        return false;
    }
    piece->target = credit->target;
    list_append(&path->writes, &piece->in_queue);
    if (credit->bytes == left)
        item_loosen(send);
    peer_mark_busy(peer);
    return true;
}

/* The network has let go of the piece. A transfer that lacks one waits for its channel's end. */
void piece_settle(struct piece *piece, bool delivered)
{
    struct item *item = piece->item;
    struct peer *peer = item->peer;
    item->moved += delivered ? piece->buffer.bytes : 0;
    piece_free(piece);
    bool complete = item->moved == item_transfer(item)->bytes;
    if (item->piece_count == 0 && (complete || !item->member))
        item_finish(peer->net, item, complete);
    peer_note_answer(peer, delivered);
}
