/*
 * The network as a table of functions. A port is this daemon's place on one network. A link joins
 * it to one other port, and carries packets and writes to registered memory, reliably and in order.
 *
 * Nothing here implies a connection in the provider: a connectionless port would carry the greeting
 * and the refusal in messages of its own, and keep an address-vector entry per link.
 */
#pragma once

#include "base/fault.h"

#include <sys/socket.h>

#define LINK_ADDRESS_BYTES 64
#define LINK_GREETING_BYTES 32
#define LINK_PACKET_BYTES (32 * KIB)
#define LINK_WHY_BYTES 128

/* In the provider's own format, padded with zeros. */
struct link_address {
    uint16_t length;
    uint8_t bytes[LINK_ADDRESS_BYTES];
};

/* Where a write goes, and the number that its arrival shows to the receiver. */
struct link_target {
    uint64_t address;
    uint64_t key;
    uint64_t notice;
};

struct link {
    void *owner; /* passed to the events; NULL silences them */
};

struct link_region;

/* These run only inside poll(), and may call anything but poll() and close(). */
struct link_events {
    /* Another port calls. Either sets link->owner and returns 0, or returns a refusal. */
    uint8_t (*called)(void *context, struct link *link,
                      const uint8_t greeting[LINK_GREETING_BYTES]);
    void (*up)(void *owner);
    void (*received)(void *owner, const uint8_t *packet, size_t bytes);
    /* A write has landed. Providers do not tell over which link. */
    void (*written)(void *context, uint64_t notice);
    /*
     * There is room again, since a packet (cookie NULL) or a write is over. After an error nothing
     * more gets through, though what the other side sent may still be arriving.
     */
    void (*sent)(void *owner, void *cookie, const char *error);
    /* The last event: no memory is touched for this link any more. refusal is 0 or the callee's. */
    void (*down)(void *owner, const char *why, uint8_t refusal);
};

struct link_port {
    const struct link_functions *functions;
    const char *provider;
    struct link_address address;
    size_t notice_bytes; /* how much of a notice arrives: 4 to 8 */
    int fd;              /* readable when poll() has work, if may_sleep() was the last call */
};

/* None of them blocks. Those that return int give 0 or a negative errno. */
struct link_functions {
    /* NULL if out of memory. Every other failure comes as down(). */
    struct link *(*connect)(struct link_port *port, const struct link_address *address,
                            const uint8_t greeting[LINK_GREETING_BYTES], void *owner);
    /* Drops what is under way in both directions. down() follows. */
    void (*cut)(struct link *link, const char *why);

    /* Opens memory to writes, and fills in the target's address and key. */
    int (*expose)(struct link *link, void *data, size_t bytes, struct link_target *target,
                  struct link_region **region);
    void (*conceal)(struct link_port *port, struct link_region *region);

    /* LINK_PACKET_BYTES to fill for the next send(), or NULL until sent() or down() has run. */
    uint8_t *(*claim)(struct link *link);
    void (*send)(struct link *link, size_t bytes);
    /* -EAGAIN until sent() or down() has run. Later packets may overtake a write. */
    int (*write)(struct link *link, void *data, size_t bytes, const struct link_target *target,
                 void *cookie);

    bool (*poll)(struct link_port *port);
    /* As net_may_sleep(). */
    uint64_t (*may_sleep)(struct link_port *port);
    /* Ends the links that remain without any event. Every region must be concealed. */
    void (*close)(struct link_port *port);
};

/* A port of libfabric's connected endpoints, listening on the interface with this address. */
coll_status connected_open(const struct sockaddr *local, const struct link_events *events,
                           void *context, struct link_port **port, struct fault *fault);
