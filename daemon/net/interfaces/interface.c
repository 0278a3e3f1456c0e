#include "daemon/net/interfaces/interface.h"

#include "base/kernel_file.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define DISCARD_PORT 9

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct host host_from(const void *socket_address, size_t length)
{
    union socket_address address = {0};
    struct host host = {0};
    if (socket_address)
        memcpy(&address, socket_address, min_u64(length, sizeof(address)));
    if (address.any.sa_family == AF_INET && length >= sizeof(address.v4))
        memcpy(host.bytes, &address.v4.sin_addr, sizeof(address.v4.sin_addr));
    else if (address.any.sa_family == AF_INET6 && length >= sizeof(address.v6))
        memcpy(host.bytes, &address.v6.sin6_addr, sizeof(address.v6.sin6_addr));
    else
        return host;
    host.family = address.any.sa_family;
    return host;
}

struct host host_of(const struct sockaddr *address)
{
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return (struct host){0};
    return host_from(address, address->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                                            : sizeof(struct sockaddr_in6));
}

bool host_parse(const char *text, struct host *host)
{
    *host = (struct host){.family = strchr(text, ':') ? AF_INET6 : AF_INET};
    return inet_pton(host->family, text, host->bytes) == 1;
}

void host_show(const struct host *host, char text[NET_NAME_BYTES])
{
    if (!inet_ntop(host->family, host->bytes, text, NET_NAME_BYTES))
        text[0] = '\0';
}

bool host_equal(const struct host *a, const struct host *b)
{
    return a->family == b->family && memcmp(a->bytes, b->bytes, sizeof(a->bytes)) == 0;
}

bool host_is_wildcard(const struct host *host)
{
    return host_equal(host, &(struct host){.family = host->family});
}

bool host_is_link_local(const struct host *host)
{
    if (host->family == AF_INET)
        return host->bytes[0] == 169 && host->bytes[1] == 254;
    return host->family == AF_INET6 && host->bytes[0] == 0xfe && (host->bytes[1] & 0xc0) == 0x80;
}

bool host_source(const struct host *destination, struct host *source)
{
    union socket_address address = {.v6 = {.sin6_family = destination->family}};
    socklen_t length = sizeof(address);
    if (destination->family == AF_INET) {
        address.v4.sin_port = htons(DISCARD_PORT);
        memcpy(&address.v4.sin_addr, destination->bytes, sizeof(address.v4.sin_addr));
    } else {
        address.v6.sin6_port = htons(DISCARD_PORT);
        memcpy(&address.v6.sin6_addr, destination->bytes, sizeof(address.v6.sin6_addr));
    }
    CLEANUP(close_fd) int fd = socket(destination->family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, &address.any, length) < 0 || getsockname(fd, &address.any, &length))
        return false;
    *source = host_from(&address, length);
    return true;
}

bool interface_has_neighbour(const struct interface *interface, const struct host *host)
{
    if (host->family != interface->host.family || host->family != interface->mask.family)
        return false;
    for (size_t i = 0; i < sizeof(host->bytes); i++)
        if ((host->bytes[i] ^ interface->host.bytes[i]) & interface->mask.bytes[i])
            return false;
    return true;
}

uint32_t interface_read_speed(const char *name)
{
    char text[KERNEL_FILE_BYTES];
    kernel_file_read(text, "/sys/class/net/%s/speed", name);
    text[strcspn(text, "\n")] = '\0';
    uint64_t megabits = 0;
    return text_to_number(text, INT32_MAX, &megabits) ? (uint32_t)megabits : 0;
}

/* The innermost PCI device above the interface: virtio, for one, puts a layer between them. */
static void interface_read_pci_address(struct interface *interface)
{
    static const char shape[] = "0000:00:00.0";
    char path[PATH_MAX], real[PATH_MAX], *rest = NULL;
    snprintf(path, sizeof(path), "/sys/class/net/%s/device", interface->name);
    if (!realpath(path, real))
        return;
    for (char *part = strtok_r(real, "/", &rest); part; part = strtok_r(NULL, "/", &rest))
        if (strlen(part) == strlen(shape) && part[4] == ':' && part[7] == ':' && part[10] == '.')
            memcpy(interface->pci_address, part, sizeof(shape));
}

void interface_find(const struct host *host, struct interface *interface)
{
    *interface = (struct interface){.host = *host};
    struct ifaddrs *all = NULL;
    if (host->family == AF_UNSPEC || getifaddrs(&all) < 0)
        return;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        struct interface found = {.host = host_of(entry->ifa_addr),
                                  .mask = host_of(entry->ifa_netmask),
                                  .flags = entry->ifa_flags};
        /* Loopback answers for its whole subnet. */
        if (!host_equal(&found.host, host) &&
            !((found.flags & IFF_LOOPBACK) && interface_has_neighbour(&found, host)))
            continue;
        *interface = found;
        interface->host = *host;
        snprintf(interface->name, sizeof(interface->name), "%s", entry->ifa_name);
        interface->megabits = interface_read_speed(interface->name);
        interface_read_pci_address(interface);
        break;
    }
    freeifaddrs(all);
}
