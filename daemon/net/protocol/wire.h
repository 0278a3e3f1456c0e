/*
 * What daemons say to each other. Numbers are little-endian and nothing is padded.
 *
 *   net address   magic:4 version:2 id:8 auth token:16 provider:24 rails:1, then for each rail
 *                 megabits:4 trusted:1 address length:1 address, and last handicap:256
 *   private data  magic:4 version:2 own id:8 link:8 megabits:4 rail:1 zero:5 signature:16
 *   packet        link:8, and then a hello with zeros after it, or a proof (see seal.h), or else
 *                 packets received:4, any number of frames, and if it is sealed tag:16
 *   frame         type:1, and then
 *     eager       net comm:8 chunk data
 *     RTS         net comm:8 chunk
 *     CTS         net comm:8 chunk number:4 writable:1 address:8 key:8
 *     piece       number:4 bytes:4 data
 *     done        net comm:8 chunk number:4
 *     cancel      number:4
 *     ended       link:8 packets received:4 is an answer:4
 *     credit      net comm:8 node:4 bytes:4
 *     revoke      net comm:8
 *     rest        milliseconds:4
 *     probe
 *     farewell
 *   chunk         seq:8 round:4 tag:4 sender:2 receiver:2 flags:1 signature:24 bytes:4
 */
#pragma once

#include "daemon/net/link.h"
#include "daemon/net/net.h"

#define WIRE_VERSION 4
#define WIRE_AUTH_TOKEN_BYTES 16
#define WIRE_SIGNATURE_BYTES 16
#define WIRE_LINK_BYTES 8
#define WIRE_PACKET_HEADER_BYTES 12
/* More than a jumbo frame, so that no link comes up on a path that loses its largest packets. */
#define WIRE_PADDED_HELLO_BYTES (10 * KIB)
#define WIRE_PROVIDER_BYTES 24
#define WIRE_HEADER_BYTES 80 /* the longest frame, data aside */

/* In the number of a piece or a write: an RTS was sent for the chunk, and may be late. */
#define NUMBER_ANNOUNCED (1U << 31)

/* What a net address says of its node, decoded. */
struct node_profile {
    uint16_t version;
    uint64_t id;
    uint8_t auth_token[WIRE_AUTH_TOKEN_BYTES];
    char provider[WIRE_PROVIDER_BYTES];
    uint8_t rail_count;
    struct node_profile_rail {
        uint32_t megabits;
        bool trusted;
        struct link_address address;
    } rails[NET_MAX_RAILS];
    char handicap[NET_HANDICAP_BYTES]; /* as in struct net_info */
};

/* What comes with a connection request. */
struct private_data {
    uint16_t version;
    uint64_t id;
    uint64_t link;     /* a random name, by which both ends know it */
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
    FRAME_RTS,      /* ready to send: this send waits for a CTS */
    FRAME_CTS,      /* clear to send: answer on this link, with the data or with a cancel */
    FRAME_PIECE,    /* the next part of the data for a CTS */
    FRAME_DONE,     /* all of it has arrived */
    FRAME_CANCEL,   /* that CTS will never be used */
    FRAME_CREDIT,   /* so much eager data has met its receives */
    FRAME_REVOKE,   /* cancel every CTS of this net comm that came on this link */
    FRAME_ENDED,    /* that other link has ended, and so many of its packets had arrived */
    FRAME_REST,     /* this link is slow: give it no chunks for so long */
    FRAME_PROBE,    /* only to be acknowledged */
    FRAME_FAREWELL, /* nothing follows on this link: cut it */
};

struct cts {
    struct link_target target; /* its immediate data is the chunk's number */
    bool writable;             /* else the data must come in pieces */
};

struct frame {
    uint8_t type;
    uint64_t net_comm, link;
    struct net_chunk chunk;
    struct cts cts;
    uint32_t number, bytes; /* the last two fields of a piece, of credit or of an end */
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
