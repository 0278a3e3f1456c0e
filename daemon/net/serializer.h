/* Lets each wire layout be written once, as a function that either encodes or decodes it. */
#pragma once

#include "daemon/net/link.h"

#include <endian.h>
#include <string.h>

struct serializer {
    uint8_t *output;      /* when encoding */
    const uint8_t *input; /* when decoding */
    size_t at, size;
    bool failed;
};

static inline bool serialize_advance(struct serializer *serializer, size_t bytes)
{
    if (!range_fits(serializer->at, bytes, serializer->size))
        serializer->failed = true;
    if (!serializer->failed)
        serializer->at += bytes;
    return !serializer->failed;
}

static inline void serialize_bytes(struct serializer *serializer, void *field, size_t bytes)
{
    size_t at = serializer->at;
    if (!serialize_advance(serializer, bytes))
        return;
    if (serializer->input)
        memcpy(field, serializer->input + at, bytes);
    else if (serializer->output)
        memcpy(serializer->output + at, field, bytes);
}

static inline uint64_t serialize_value(struct serializer *serializer, uint64_t value, size_t bytes)
{
    uint64_t little = htole64(value);
    serialize_bytes(serializer, &little, bytes);
    return le64toh(little);
}

#define serialize_number(serializer, field)                                                        \
    ((field) = (__typeof__(field))serialize_value(serializer, field, sizeof(field)))

/* length:1 bytes:length. The address is zero before it is decoded. */
static inline void serialize_address(struct serializer *serializer, struct link_address *address)
{
    address->length = (uint16_t)serialize_value(serializer, address->length, 1);
    if (address->length > LINK_ADDRESS_BYTES)
        serializer->failed = true;
    else
        serialize_bytes(serializer, address->bytes, address->length);
}
