/*
 * The packed messages that a control connection has yet to send, or may have to send again. The
 * outbox lives inside the connection, on the control loop.
 */
#pragma once

#include "proto/peer.pb-c.h"

#include <stdbool.h>

/* Zeroed, it is empty. */
struct outbox {
    ProtobufCBinaryData *messages; /* the oldest first */
    size_t count, room;
    size_t sent;         /* so many of them have been sent */
    size_t unsent_bytes; /* of the others */
    uint64_t dropped;    /* how many came before them */
};

/* False if memory runs out. */
bool outbox_add(struct outbox *outbox, const Colld__Peer__Message *message);

void outbox_mark_sent(struct outbox *outbox);

/* Frees what is among the first `total` messages ever. False if that is fewer than before, or more
 * than were sent. */
bool outbox_acknowledge(struct outbox *outbox, uint64_t total);

void outbox_clear(struct outbox *outbox);
