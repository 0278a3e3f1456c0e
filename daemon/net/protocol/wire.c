#include "daemon/net/protocol/wire.h"

#include "daemon/net/serializer.h"

#define MAGIC 0x6b6e6c63 /* "clnk" */

_Static_assert(WIRE_HEADER_BYTES + NET_EAGER_BYTES <= LINK_PACKET_BYTES, "a frame fits a packet");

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
    if (walk_number(walk, card->rail_count) == 0 || card->rail_count > NET_MAX_RAILS)
        walk->failed = true;
    for (size_t i = 0; i < card->rail_count && !walk->failed; i++) {
        walk_number(walk, card->rails[i].megabits);
        walk_address(walk, &card->rails[i].address);
    }
}

static void walk_greeting(struct walk *walk, struct greeting *greeting)
{
    if (!walk_preamble(walk, &greeting->version))
        return;
    walk_number(walk, greeting->id);
    walk_bytes(walk, greeting->ticket, sizeof(greeting->ticket));
    walk_number(walk, greeting->session);
    walk_number(walk, greeting->megabits);
    if (walk_number(walk, greeting->rail) >= NET_MAX_RAILS)
        walk->failed = true;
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

static void walk_credit(struct walk *walk, struct credit *credit)
{
    walk_number(walk, credit->target.notice);
    walk_number(walk, credit->target.address);
    walk_number(walk, credit->target.key);
    walk_number(walk, credit->bytes);
    if (walk_number(walk, credit->path) >= NET_MAX_RAILS || credit->bytes == 0)
        walk->failed = true;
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
        walk_credit(walk, &frame->credit);
        break;
    case FRAME_DECLINE:
        walk_number(walk, frame->credit.target.notice);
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

bool card_encode(const struct card *card, struct net_card *encoded)
{
    struct card copy = *card;
    struct walk walk = {.output = encoded->bytes, .size = sizeof(encoded->bytes)};
    *encoded = (struct net_card){0};
    walk_card(&walk, &copy);
    return !walk.failed;
}

size_t net_card_length(const struct net_card *card)
{
    size_t length = sizeof(card->bytes);
    while (length > 1 && card->bytes[length - 1] == 0)
        length--;
    return length;
}

bool card_decode(const struct net_card *encoded, struct card *card)
{
    struct walk walk = {.input = encoded->bytes, .size = sizeof(encoded->bytes)};
    *card = (struct card){0};
    walk_card(&walk, card);
    return !walk.failed && card->provider[WIRE_PROVIDER_BYTES - 1] == '\0';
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
