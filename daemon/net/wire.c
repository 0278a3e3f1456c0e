/* Each layout is written once, as a walk that either encodes or decodes. */
#include "daemon/net/wire.h"

#include <endian.h>
#include <string.h>

#define MAGIC 0x6b6e6c63 /* "clnk" */

_Static_assert(WIRE_HEADER_BYTES + NET_EAGER_BYTES <= LINK_PACKET_BYTES, "a frame fits a packet");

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

/* Returns whether the rest is in a layout that we know. */
static bool walk_preamble(struct walk *walk, uint16_t *version)
{
    if (walk_value(walk, MAGIC, sizeof(uint32_t)) != MAGIC)
        walk->failed = true;
    walk_number(walk, *version);
    return walk->output || *version == WIRE_VERSION;
}

static void walk_card(struct walk *walk, struct card *card)
{
    if (!walk_preamble(walk, &card->version))
        return;
    walk_number(walk, card->id);
    walk_bytes(walk, card->ticket, sizeof(card->ticket));
    walk_bytes(walk, card->provider, sizeof(card->provider));
    walk_number(walk, card->address.length);
    walk_bytes(walk, card->address.bytes, sizeof(card->address.bytes));
}

static void walk_greeting(struct walk *walk, struct greeting *greeting)
{
    if (!walk_preamble(walk, &greeting->version))
        return;
    walk_number(walk, greeting->id);
    walk_bytes(walk, greeting->ticket, sizeof(greeting->ticket));
}

static void walk_envelope(struct walk *walk, struct frame *frame, uint64_t max_bytes)
{
    walk_number(walk, frame->channel);
    walk_number(walk, frame->label.operation);
    walk_number(walk, frame->label.track);
    walk_number(walk, frame->label.round);
    walk_number(walk, frame->label.tag);
    walk_number(walk, frame->bytes);
    if (frame->bytes == 0 || frame->bytes > max_bytes)
        walk->failed = true;
}

/* Data is decoded in place. */
static void walk_data(struct walk *walk, struct frame *frame)
{
    size_t at = walk->at;
    if (!walk_advance(walk, frame->bytes))
        return;
    if (walk->input)
        frame->data = walk->input + at;
    else if (walk->output)
        memcpy(walk->output + at, frame->data, frame->bytes);
}

static size_t walk_frame(struct walk *walk, struct frame *frame)
{
    switch (walk_number(walk, frame->type)) {
    case FRAME_EAGER:
        walk_envelope(walk, frame, NET_EAGER_BYTES);
        walk_data(walk, frame);
        break;
    case FRAME_CREDIT:
        walk_envelope(walk, frame, SIZE_MAX);
        walk_number(walk, frame->target.notice);
        walk_number(walk, frame->target.address);
        walk_number(walk, frame->target.key);
        break;
    case FRAME_DECLINE:
        walk_number(walk, frame->target.notice);
        break;
    case FRAME_REVOKE:
        walk_number(walk, frame->channel);
        break;
    case FRAME_PROBE:
    case FRAME_FAREWELL:
        break;
    default:
        walk->failed = true;
    }
    return walk->failed ? 0 : walk->at;
}

void card_encode(const struct card *card, struct net_card *encoded)
{
    struct card copy = *card;
    *encoded = (struct net_card){0};
    walk_card(&(struct walk){.output = encoded->bytes, .size = sizeof(encoded->bytes)}, &copy);
}

bool card_decode(const struct net_card *encoded, struct card *card)
{
    struct walk walk = {.input = encoded->bytes, .size = sizeof(encoded->bytes)};
    *card = (struct card){0};
    walk_card(&walk, card);
    return !walk.failed && card->address.length <= LINK_ADDRESS_BYTES &&
           card->provider[WIRE_PROVIDER_BYTES - 1] == '\0';
}

void greeting_encode(const struct greeting *greeting, uint8_t encoded[LINK_GREETING_BYTES])
{
    struct greeting copy = *greeting;
    memset(encoded, 0, LINK_GREETING_BYTES);
    walk_greeting(&(struct walk){.output = encoded, .size = LINK_GREETING_BYTES}, &copy);
}

bool greeting_decode(const uint8_t encoded[LINK_GREETING_BYTES], struct greeting *greeting)
{
    struct walk walk = {.input = encoded, .size = LINK_GREETING_BYTES};
    *greeting = (struct greeting){0};
    walk_greeting(&walk, greeting);
    return !walk.failed;
}

size_t frame_encode(const struct frame *frame, uint8_t *packet, size_t room)
{
    struct frame copy = *frame;
    return walk_frame(&(struct walk){.output = packet, .size = room}, &copy);
}

size_t frame_decode(const uint8_t *packet, size_t bytes, struct frame *frame)
{
    *frame = (struct frame){0};
    return walk_frame(&(struct walk){.input = packet, .size = bytes}, frame);
}
