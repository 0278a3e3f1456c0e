/* Daemons' TCP addresses, as people write them: "host", "host:port", "[::1]:port". */
#pragma once

#include "base/fault.h"

#include <sys/socket.h>

#define ADDRESS_TEXT_SIZE 64

struct endpoint {
    char host[256];
    char port[8];
};

/* The port defaults to DEFAULT_PORT. */
coll_status endpoint_parse(struct endpoint *endpoint, const char *text, struct fault *fault);

const char *address_format(char text[ADDRESS_TEXT_SIZE], const struct sockaddr *address);
bool address_is_loopback(const struct sockaddr *address);
