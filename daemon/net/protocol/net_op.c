/* Moves items between states, keeping the tables and queues in step. */
#include "daemon/net/protocol/state.h"

struct item *item_init(struct net_transfer *transfer, struct peer *peer, struct member *member)
{
    struct item *item = (struct item *)transfer->state;
    *item = (struct item){.peer = peer, .member = member};
    list_init(&item->in_owner);
    list_init(&item->in_queue);
    return item;
}

static uint64_t waiting_hash(const struct member *member, enum item_state state,
                             const struct net_label *label, uint64_t bytes)
{
    uint64_t hash = hash_mix(member->in_table.hash, label->operation);
    hash = hash_mix(hash, label->track);
    hash = hash_mix(hash, (uint64_t)label->round << 32 | label->tag);
    return hash_mix(hash, bytes << 4 | state);
}

static bool label_equal(const struct net_label *a, const struct net_label *b)
{
    return a->operation == b->operation && a->track == b->track && a->round == b->round &&
           a->tag == b->tag;
}

void item_wait(struct item *item, enum item_state state)
{
    const struct net_transfer *transfer = item_transfer(item);
    item->state = state;
    table_insert(&item->peer->net->waiting, &item->in_table,
                 waiting_hash(item->member, state, &transfer->label, transfer->bytes));
}

struct item *item_find_waiting(const struct member *member, enum item_state state,
                               const struct net_label *label, uint64_t bytes)
{
    const struct table *table = &member->channel->net->waiting;
    uint64_t hash = waiting_hash(member, state, label, bytes);
    for (struct table_node *node = NULL; (node = table_find(table, hash, node));) {
        struct item *item = CONTAINER_OF(node, struct item, in_table);
        const struct net_transfer *transfer = item_transfer(item);
        if (item->member == member && item->state == state && transfer->bytes == bytes &&
            label_equal(&transfer->label, label))
            return item;
    }
    return NULL;
}

void item_queue(struct item *item, enum item_state state)
{
    struct peer *peer = item->peer;
    item->state = state;
    list_append(&peer->frames, &item->in_queue);
    if (state == ITEM_QUEUED_CONTROL)
        peer->control_frames++;
    peer_mark_busy(peer);
}

void item_loosen(struct item *item)
{
    struct peer *peer = item->peer;
    switch (item->state) {
    case ITEM_AWAITS_DATA:
    case ITEM_AWAITS_CREDIT:
    case ITEM_HELD_DATA:
    case ITEM_HELD_CREDIT:
        table_remove(&peer->net->waiting, &item->in_table);
        break;
    case ITEM_QUEUED_CONTROL:
        peer->control_frames--;
        break;
    default:
        break;
    }
    list_remove(&item->in_queue);
    item->state = ITEM_LOOSE;
}

void item_finish(struct net *net, struct item *item, bool delivered)
{
    item_loosen(item);
    list_remove(&item->in_owner);
    item->delivered = delivered;
    list_append(&net->finished, &item->in_queue);
}
