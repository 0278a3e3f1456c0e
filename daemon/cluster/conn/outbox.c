#include "daemon/cluster/conn/outbox.h"

#include <stdlib.h>
#include <string.h>

bool outbox_add(struct outbox *outbox, const Colld__Peer__Message *message)
{
    if (outbox->count == outbox->room) {
        size_t room = 2 * outbox->room + 4;
        ProtobufCBinaryData *messages = reallocarray(outbox->messages, room, sizeof *messages);
        if (!messages)
            return false;
        outbox->messages = messages;
        outbox->room = room;
    }
    size_t size = colld__peer__message__get_packed_size(message);
    uint8_t *packed = malloc(size);
    if (!packed)
        return false;
    colld__peer__message__pack(message, packed);
    outbox->messages[outbox->count++] = (ProtobufCBinaryData){size, packed};
    outbox->unsent_bytes += size;
    return true;
}

void outbox_mark_sent(struct outbox *outbox)
{
    outbox->sent = outbox->count;
    outbox->unsent_bytes = 0;
}

bool outbox_acknowledge(struct outbox *outbox, uint64_t total)
{
    uint64_t count = total - outbox->dropped;
    if (!count || count > outbox->sent)
        return !count;
    for (size_t i = 0; i < count; i++)
        free(outbox->messages[i].data);
    outbox->dropped = total;
    outbox->count -= count;
    outbox->sent -= count;
    memmove(outbox->messages, outbox->messages + count, outbox->count * sizeof *outbox->messages);
    return true;
}

void outbox_clear(struct outbox *outbox)
{
    for (size_t i = 0; i < outbox->count; i++)
        free(outbox->messages[i].data);
    free(outbox->messages);
    *outbox = (struct outbox){0};
}
