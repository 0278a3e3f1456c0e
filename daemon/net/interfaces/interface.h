/* IP addresses, and what the kernel knows of the interfaces that have them. */
#pragma once

#include "daemon/net/link.h"

#include <net/if.h>

/* An address without its port. The family is AF_UNSPEC for what is not IP. */
struct host {
    sa_family_t family;
    uint8_t bytes[16];
};

struct interface {
    char name[IF_NAMESIZE];
    struct host host, mask;
    unsigned flags; /* IFF_* */
    uint32_t megabits;
    char pci_address[16];
};

struct host host_from(const void *socket_address, size_t length);
struct host host_of(const struct sockaddr *address); /* takes NULL */
bool host_parse(const char *text, struct host *host);
void host_show(const struct host *host, char text[NET_NAME_BYTES]);
bool host_equal(const struct host *a, const struct host *b);
bool host_is_wildcard(const struct host *host);
bool host_is_link_local(const struct host *host);

/* The address that the kernel would send from. Returns false if it has no route. Sends nothing. */
bool host_source(const struct host *destination, struct host *source);

/* Leaves all but the host zero if no interface has it. */
void interface_find(const struct host *host, struct interface *interface);
bool interface_has_neighbour(const struct interface *interface, const struct host *host);

/* In megabits a second; 0 if it is not known. */
uint32_t interface_read_speed(const char *name);
