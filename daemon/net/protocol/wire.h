/*
 * What daemons say to each other. Numbers are little-endian and nothing is padded.
 *
 *   net address   magic:4 version:2 id:8 auth token:16 provider:24 rails:1, then for each rail
 *                 megabits:4 address length:1 address, and last handicap:256
 *   private data  magic:4 version:2 own id:8 other's auth token:16 session:8 megabits:4 rail:1
 *   packet        one or more frames, each type:1 and then
 *     eager       net comm:8 label:24 bytes:8 data:bytes
 *     CTS         net comm:8 label:24 bytes:8 imm_data:8 address:8 key:8 fragment bytes:8 path:1
 *     cancel      imm_data:8
 *     revoke      net comm:8
 *     probe, farewell
 */
#pragma once

#include "daemon/net/link.h"
#include "daemon/net/net.h"

#define WIRE_VERSION 1
#define WIRE_AUTH_TOKEN_BYTES 16
#define WIRE_PROVIDER_BYTES 24
/*
 * The most eager data in one incast, in which many ranks send to one node at once. It is a quarter
 * of the default limit on a net comm's held bytes. Both ends must use the same value.
 */
#define WIRE_INCAST_BYTES (64 * MIB)
#define WIRE_HEADER_BYTES 74 /* the longest frame, data aside */

/* What a net address says of its node, decoded. */
struct node_profile {
    uint16_t version;
    uint64_t id;
    uint8_t auth_token[WIRE_AUTH_TOKEN_BYTES];
    char provider[WIRE_PROVIDER_BYTES];
    uint8_t rail_count;
    struct node_profile_rail {
        uint32_t megabits;
        struct link_address address;
    } rails[NET_MAX_RAILS];
    char handicap[NET_HANDICAP_BYTES]; /* as in struct net_info */
};

/* What comes with a connection request. */
struct private_data {
    uint16_t version;
    uint64_t id;
    uint8_t auth_token[WIRE_AUTH_TOKEN_BYTES];
    uint64_t session;  /* the same on all paths of one attempt */
    uint32_t megabits; /* of the path */
    uint8_t rail;      /* of the side that connects */
};

enum refusal {
    REFUSAL_NONE,
    REFUSAL_AUTH_TOKEN,
    REFUSAL_VERSION,
    REFUSAL_BUSY, /* it has a link to us, or is making one: try again if none comes */
};

enum frame_type {
    FRAME_EAGER = 1,
    FRAME_CTS,      /* write the next fragment of the matching send there, or cancel */
    FRAME_CANCEL,   /* that CTS will never be used */
    FRAME_REVOKE,   /* cancel every CTS that you hold for this net comm */
    FRAME_PROBE,    /* means nothing, but brings out a link that is dead at the other end */
    FRAME_FAREWELL, /* nothing follows on this path: cut it */
};

struct cts {
    struct link_target target;
    uint64_t bytes;
    uint8_t path; /* paths are numbered as the rails of the side that accepted */
};

struct frame {
    uint8_t type;
    uint64_t net_comm;
    struct net_label label;
    uint64_t bytes;
    struct cts cts;
    const void *data;
};

/* Returns false if it has too many rails to fit. */
bool node_profile_encode(const struct node_profile *profile, struct net_address *address);
void private_data_encode(const struct private_data *private_data,
                         uint8_t encoded[LINK_PRIVATE_DATA_BYTES]);

/* These return false for what is malformed. Of another version, only that field is valid. */
bool node_profile_decode(const struct net_address *address, struct node_profile *profile);
bool private_data_decode(const uint8_t encoded[LINK_PRIVATE_DATA_BYTES],
                         struct private_data *private_data);

/* These return the frame's length: 0 if it does not fit, or is malformed. */
size_t frame_encode(const struct frame *frame, uint8_t *packet, size_t room);
size_t frame_decode(const uint8_t *packet, size_t bytes, struct frame *frame);
