/*
 * Lists this node's IP interfaces, those most likely to reach other nodes first, to advertise them
 * and to show them. It does not choose the rails that carry data. It keeps no state, so any thread
 * may call it.
 */
#pragma once

#include "daemon/config/address.h"

#include <net/if.h>

struct nic {
    char name[IF_NAMESIZE];
    struct sockaddr_storage address; /* its first, IPv4 before IPv6 */
    unsigned prefix;                 /* bits of the subnet */
    uint64_t megabits;               /* per second; 0 if unknown */
};

/*
 * Fills in up to `most` that are up, and returns how many. The likeliest to lead to other nodes
 * come first: NICs, the fastest first; then virtual interfaces, bridges and loopback.
 */
size_t nics_list(struct nic *chosen, size_t most);

/*
 * Fills an empty text with as many of their addresses as fit, with commas between them: only the
 * caller can find out which one works. Loopback appears only if there is no other.
 */
void nics_format_addresses(char *text, size_t size, const char *port, bool ipv6);
