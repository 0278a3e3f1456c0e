/*
 * Parses and formats daemons' TCP addresses as people write them: "host", "host:port" or
 * "[::1]:port". It never resolves a name.
 */
#pragma once

#include "base/error.h"

#include <sys/socket.h>

#define ADDRESS_TEXT_SIZE 80
#define HOST_PORT_TEXT_SIZE 272

#define LOOPBACK_ONLY                                                                              \
    "without a cluster key only loopback addresses are allowed; see `colld-ctl keygen --help`"

struct host_port {
    char host[256];
    char port[8];
    bool has_port; /* it is not just the default */
};

/* The port defaults to DEFAULT_PORT. */
coll_status host_port_parse(struct host_port *host_port, const char *text, struct error *err);
const char *host_port_format(char text[HOST_PORT_TEXT_SIZE], const struct host_port *host_port);

/* False only where that is plain without resolving a name. */
bool host_port_may_be_loopback(const char *text);

/* These treat an IPv4 address that is mapped into IPv6 as IPv4. */
void host_port_from_address(struct host_port *host_port, const struct sockaddr *address);
const char *address_format(char text[ADDRESS_TEXT_SIZE], const struct sockaddr *address);
bool address_is_loopback(const struct sockaddr *address);
bool address_is_wildcard(const struct sockaddr *address);

/* The 4 or 16 bytes of its host part; none for another family. */
size_t address_bytes(const struct sockaddr *address, const uint8_t **bytes);
socklen_t address_length(const struct sockaddr *address);
