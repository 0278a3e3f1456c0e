/*
 * What daemons say to each other. Numbers are little-endian and nothing is padded.
 *
 *   card      magic:4 version:2 id:8 ticket:16 provider:24 rails:1, then for each
 *             megabits:4 address length:1 address
 *   greeting  magic:4 version:2 caller's id:8 callee's ticket:16 session:8 megabits:4 rail:1
 *   packet    one or more frames, each type:1 and then
 *     eager     channel:8 label:24 bytes:8 data:bytes
 *     credit    channel:8 label:24 bytes:8 notice:8 address:8 key:8 piece bytes:8 path:1
 *     decline   notice:8
 *     revoke    channel:8
 *     probe, farewell
 */
#pragma once

#include "daemon/net/link.h"
#include "daemon/net/net.h"

#define WIRE_VERSION 1
#define WIRE_TICKET_BYTES 16
#define WIRE_PROVIDER_BYTES 24
/* A crowd's eager data, in all: a quarter of what a channel holds. Both ends must count alike. */
#define WIRE_CROWD_BYTES (64 * MIB)
#define WIRE_HEADER_BYTES 74 /* the longest frame, data aside */

struct card {
    uint16_t version;
    uint64_t id;
    uint8_t ticket[WIRE_TICKET_BYTES];
    char provider[WIRE_PROVIDER_BYTES];
    uint8_t rail_count;
    struct card_rail {
        uint32_t megabits;
        struct link_address address;
    } rails[NET_MAX_RAILS];
};

struct greeting {
    uint16_t version;
    uint64_t id;
    uint8_t ticket[WIRE_TICKET_BYTES];
    uint64_t session;  /* the same on all paths of one call */
    uint32_t megabits; /* of the path */
    uint8_t rail;      /* the caller's */
};

enum refusal {
    REFUSAL_NONE,
    REFUSAL_TICKET,
    REFUSAL_VERSION,
    REFUSAL_BUSY, /* the callee has, or is making, a link to the caller: try again if none comes */
};

enum frame_type {
    FRAME_EAGER = 1,
    FRAME_CREDIT,   /* write the next piece of the matching send there, or decline */
    FRAME_DECLINE,  /* that credit will never be used */
    FRAME_REVOKE,   /* decline every credit that you hold for this channel */
    FRAME_PROBE,    /* means nothing, but brings out a link that is dead at the other end */
    FRAME_FAREWELL, /* nothing follows on this path: cut it */
};

struct credit {
    struct link_target target;
    uint64_t bytes;
    uint8_t path; /* paths are numbered as the callee's rails */
};

struct frame {
    uint8_t type;
    uint64_t channel;
    struct net_label label;
    uint64_t bytes;
    struct credit credit;
    const void *data;
};

/* Returns false if it has too many rails to fit. */
bool card_encode(const struct card *card, struct net_card *encoded);
void greeting_encode(const struct greeting *greeting, uint8_t encoded[LINK_GREETING_BYTES]);

/* These return false for what is malformed. Of another version, only that field is valid. */
bool card_decode(const struct net_card *encoded, struct card *card);
bool greeting_decode(const uint8_t encoded[LINK_GREETING_BYTES], struct greeting *greeting);

/* These return the frame's length: 0 if it does not fit, or is malformed. */
size_t frame_encode(const struct frame *frame, uint8_t *packet, size_t room);
size_t frame_decode(const uint8_t *packet, size_t bytes, struct frame *frame);
