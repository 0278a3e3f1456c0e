#include "daemon/net/protocol/wire.h"

#include "daemon/net/serializer.h"

#define MAGIC 0x6b6e6c63 /* "clnk" */

/* Returns whether the rest is in a layout that we know. */
static bool serialize_preamble(struct serializer *serializer, uint16_t *version)
{
    if (serialize_value(serializer, MAGIC, sizeof(uint32_t)) != MAGIC)
        serializer->failed = true;
    serialize_number(serializer, *version);
    return serializer->output || *version == WIRE_VERSION;
}

static void serialize_node_profile(struct serializer *serializer, struct node_profile *profile)
{
    if (!serialize_preamble(serializer, &profile->version))
        return;
    serialize_number(serializer, profile->id);
    serialize_bytes(serializer, profile->auth_token, sizeof(profile->auth_token));
    serialize_bytes(serializer, profile->provider, sizeof(profile->provider));
    if (serialize_number(serializer, profile->rail_count) == 0 ||
        profile->rail_count > NET_MAX_RAILS)
        serializer->failed = true;
    for (size_t i = 0; i < profile->rail_count && !serializer->failed; i++) {
        serialize_number(serializer, profile->rails[i].megabits);
        serialize_number(serializer, profile->rails[i].trusted);
        serialize_address(serializer, &profile->rails[i].address);
    }
    serialize_bytes(serializer, profile->handicap, sizeof(profile->handicap));
}

static void serialize_private_data(struct serializer *serializer, struct private_data *private_data)
{
    if (!serialize_preamble(serializer, &private_data->version))
        return;
    serialize_number(serializer, private_data->id);
    serialize_number(serializer, private_data->link);
    serialize_number(serializer, private_data->megabits);
    if (serialize_number(serializer, private_data->rail) >= NET_MAX_RAILS)
        serializer->failed = true;
}

static void serialize_chunk(struct serializer *serializer, struct frame *frame)
{
    struct net_chunk *chunk = &frame->chunk;
    serialize_number(serializer, frame->net_comm);
    serialize_number(serializer, chunk->label.seq);
    serialize_number(serializer, chunk->label.round);
    serialize_number(serializer, chunk->label.tag);
    serialize_number(serializer, chunk->label.sender);
    serialize_number(serializer, chunk->label.receiver);
    uint64_t flags = serialize_value(serializer, chunk->label.is_transfer | chunk->eager << 1, 1);
    chunk->label.is_transfer = flags & 1;
    chunk->eager = flags & 2;
    serialize_bytes(serializer, &chunk->signature, sizeof(chunk->signature));
    if (serialize_number(serializer, chunk->bytes) > NET_EAGER_BYTES && chunk->eager)
        serializer->failed = true;
}

/* Data is decoded in place. Without data, encoding leaves a gap for it. */
static void serialize_data(struct serializer *serializer, struct frame *frame, size_t bytes)
{
    size_t at = serializer->at;
    if (!serialize_advance(serializer, bytes))
        return;
    if (!serializer->output)
        frame->data = serializer->input + at;
    else if (bytes && frame->data)
        memcpy(serializer->output + at, frame->data, bytes);
}

static void serialize_cts(struct serializer *serializer, struct cts *cts)
{
    serialize_number(serializer, cts->target.imm_data);
    serialize_number(serializer, cts->writable);
    serialize_number(serializer, cts->target.address);
    serialize_number(serializer, cts->target.key);
}

static size_t serialize_frame(struct serializer *serializer, struct frame *frame)
{
    switch (serialize_number(serializer, frame->type)) {
    case FRAME_EAGER:
        serialize_chunk(serializer, frame);
        serialize_data(serializer, frame, frame->chunk.bytes);
        serializer->failed |= !frame->chunk.eager;
        break;
    case FRAME_RTS:
        serialize_chunk(serializer, frame);
        break;
    case FRAME_CTS:
        serialize_chunk(serializer, frame);
        serialize_cts(serializer, &frame->cts);
        break;
    case FRAME_PIECE:
        serialize_number(serializer, frame->number);
        serialize_number(serializer, frame->bytes);
        serialize_data(serializer, frame, frame->bytes);
        break;
    case FRAME_DONE:
        serialize_chunk(serializer, frame);
        serialize_number(serializer, frame->number);
        break;
    case FRAME_ENDED:
        serialize_number(serializer, frame->link);
        serialize_number(serializer, frame->number);
        serialize_number(serializer, frame->bytes);
        break;
    case FRAME_CANCEL:
    case FRAME_REST:
        serialize_number(serializer, frame->number);
        break;
    case FRAME_CREDIT:
        serialize_number(serializer, frame->net_comm);
        serialize_number(serializer, frame->number);
        serialize_number(serializer, frame->bytes);
        break;
    case FRAME_REVOKE:
        serialize_number(serializer, frame->net_comm);
        break;
    case FRAME_PROBE:
    case FRAME_FAREWELL:
        break;
    default:
        serializer->failed = true;
    }
    return serializer->failed ? 0 : serializer->at;
}

bool node_profile_encode(const struct node_profile *profile, struct net_address *address)
{
    struct node_profile copy = *profile;
    struct serializer serializer = {.output = address->bytes, .size = sizeof(address->bytes)};
    *address = (struct net_address){0};
    serialize_node_profile(&serializer, &copy);
    return !serializer.failed;
}

size_t net_address_length(const struct net_address *address)
{
    size_t length = sizeof(address->bytes);
    while (length > 1 && address->bytes[length - 1] == 0)
        length--;
    return length;
}

bool node_profile_decode(const struct net_address *address, struct node_profile *profile)
{
    struct serializer serializer = {.input = address->bytes, .size = sizeof(address->bytes)};
    *profile = (struct node_profile){0};
    serialize_node_profile(&serializer, profile);
    profile->handicap[NET_HANDICAP_BYTES - 1] = '\0';
    return !serializer.failed && profile->provider[WIRE_PROVIDER_BYTES - 1] == '\0';
}

void private_data_encode(const struct private_data *private_data,
                         uint8_t encoded[LINK_PRIVATE_DATA_BYTES])
{
    struct private_data copy = *private_data;
    memset(encoded, 0, LINK_PRIVATE_DATA_BYTES);
    serialize_private_data(&(struct serializer){.output = encoded, .size = LINK_PRIVATE_DATA_BYTES},
                           &copy);
}

bool private_data_decode(const uint8_t encoded[LINK_PRIVATE_DATA_BYTES],
                         struct private_data *private_data)
{
    struct serializer serializer = {.input = encoded, .size = LINK_PRIVATE_DATA_BYTES};
    *private_data = (struct private_data){0};
    serialize_private_data(&serializer, private_data);
    return !serializer.failed;
}

/* Inlining settles the direction, and keeps the serializer in registers. */
__attribute__((flatten)) size_t frame_encode(const struct frame *frame, uint8_t *packet,
                                             size_t room)
{
    struct frame copy = *frame;
    return serialize_frame(&(struct serializer){.output = packet, .size = room}, &copy);
}

__attribute__((flatten)) size_t frame_decode(const uint8_t *packet, size_t bytes,
                                             struct frame *frame)
{
    *frame = (struct frame){0};
    return serialize_frame(&(struct serializer){.input = packet, .size = bytes}, frame);
}
