/* Items of the net's own, from free lists. A channel is charged for the notes that it holds. */
#include "daemon/net/protocol/state.h"

#define SMALLEST_DATA_BYTES ((size_t)64)
#define SPARE_BYTES (8 * MIB)
/* A collective and a send may each be two calls ahead, with data and credits for four rounds. */
#define CROWD_SMALL_NOTES 20

struct note {
    struct net_transfer transfer;
    unsigned size_class;
    uint8_t data[];
};

_Static_assert(SMALLEST_DATA_BYTES << 2 * (NOTE_CLASSES - 1) >= NET_EAGER_BYTES, "all sizes fit");

static size_t class_bytes(unsigned size_class)
{
    return sizeof(struct note) + (SMALLEST_DATA_BYTES << 2 * size_class);
}

static struct note *note_of(struct item *item)
{
    return CONTAINER_OF(item_transfer(item), struct note, transfer);
}

static struct note *note_take(struct net *net, unsigned size_class)
{
    struct item *spare = list_first(&net->spare_notes[size_class], struct item, in_queue);
    if (!spare)
        return malloc(class_bytes(size_class));
    list_remove(&spare->in_queue);
    net->spare_bytes -= class_bytes(size_class);
    return note_of(spare);
}

/* Returns NULL if out of memory. member is NULL for a control frame. */
struct item *note_new(struct peer *peer, struct member *member, size_t data_bytes)
{
    unsigned size_class = 0;
    while (class_bytes(size_class) < sizeof(struct note) + data_bytes)
        size_class++;
    struct note *note = note_take(peer->net, size_class);
    if (!note)
        return NULL;
    note->size_class = size_class;
    note->transfer.data = note->data;

    struct item *item = item_init(&note->transfer, peer, member);
    if (member) {
        list_append(&member->notes, &item->in_owner);
        member->channel->held_bytes += class_bytes(size_class);
    }
    return item;
}

void note_free(struct item *item)
{
    struct net *net = item->peer->net;
    struct note *note = note_of(item);
    size_t bytes = class_bytes(note->size_class);
    item_loosen(item);
    list_remove(&item->in_owner);
    if (item->member)
        item->member->channel->held_bytes -= bytes;

    if (net->spare_bytes + bytes > SPARE_BYTES) {
        free(note);
        return;
    }
    net->spare_bytes += bytes;
    list_append(net->spare_notes[note->size_class].next, &item->in_queue);
}

size_t net_channel_expect_crowd(struct net_channel *channel, uint64_t transfers)
{
    channel->crowd_bytes = transfers * CROWD_SMALL_NOTES * class_bytes(0);
    size_t bytes = NET_EAGER_BYTES;
    while (bytes > SMALLEST_DATA_BYTES && transfers * bytes > WIRE_CROWD_BYTES)
        bytes /= 4; /* a size class */
    return bytes;
}

void note_free_spares(struct net *net)
{
    for (size_t i = 0; i < NOTE_CLASSES; i++)
        list_for_each(struct item, item, &net->spare_notes[i], in_queue)
            free(note_of(item));
}
