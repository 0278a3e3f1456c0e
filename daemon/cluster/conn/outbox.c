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
    outbox->bytes += size;
    return true;
}

void outbox_drop(struct outbox *outbox, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        outbox->bytes -= outbox->messages[i].len;
        free(outbox->messages[i].data);
    }
    outbox->count -= count;
    if (!outbox->count) {
        free(outbox->messages);
        *outbox = (struct outbox){0};
    } else if (count) {
        memmove(outbox->messages, outbox->messages + count,
                outbox->count * sizeof *outbox->messages);
    }
}
