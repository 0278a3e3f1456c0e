/*
 * The packed messages that a control connection has yet to send. The outbox lives inside the
 * connection, on the control loop.
 */
#pragma once

#include "proto/peer.pb-c.h"

#include <stdbool.h>

/* Zeroed, it is empty. */
struct outbox {
    ProtobufCBinaryData *messages; /* the oldest first */
    size_t count, room, bytes;
};

/* False if memory runs out. */
bool outbox_add(struct outbox *outbox, const Colld__Peer__Message *message);

/* Frees the oldest messages. */
void outbox_drop(struct outbox *outbox, size_t count);
