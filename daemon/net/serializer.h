/* Lets each layout be written once, as a walk that either encodes or decodes it. */
#pragma once

#include "daemon/net/link.h"

#include <endian.h>
#include <string.h>

struct walk {
    uint8_t *output;      /* when encoding */
    const uint8_t *input; /* when decoding */
    size_t at, size;
    bool failed;
};

static inline bool walk_advance(struct walk *walk, size_t bytes)
{
    if (!range_fits(walk->at, bytes, walk->size))
        walk->failed = true;
    if (!walk->failed)
        walk->at += bytes;
    return !walk->failed;
}

static inline void walk_bytes(struct walk *walk, void *field, size_t bytes)
{
    size_t at = walk->at;
    if (!walk_advance(walk, bytes))
        return;
    if (walk->input)
        memcpy(field, walk->input + at, bytes);
    else if (walk->output)
        memcpy(walk->output + at, field, bytes);
}

static inline uint64_t walk_value(struct walk *walk, uint64_t value, size_t bytes)
{
    uint64_t little = htole64(value);
    walk_bytes(walk, &little, bytes);
    return le64toh(little);
}

#define walk_number(walk, field)                                                                   \
    ((field) = (__typeof__(field))walk_value(walk, field, sizeof(field)))

/* length:1 bytes:length. The address is zero before it is decoded. */
static inline void walk_address(struct walk *walk, struct link_address *address)
{
    address->length = (uint16_t)walk_value(walk, address->length, 1);
    if (address->length > LINK_ADDRESS_BYTES)
        walk->failed = true;
    else
        walk_bytes(walk, address->bytes, address->length);
}
