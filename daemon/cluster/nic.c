#include "daemon/cluster/nic.h"

#include "base/text.h"
#include "daemon/net/interfaces/interface.h"
#include "proto/limits.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#define MOST_INTERFACES 256
#define MOST_LISTED 16

struct ranked_nic {
    struct nic nic;
    enum { KIND_DEVICE, KIND_VIRTUAL, KIND_BRIDGE, KIND_LOOPBACK } kind;
};

static bool attribute_exists(const char *interface, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/sys/class/net/%.*s/%s", IF_NAMESIZE, interface, name);
    return !access(path, R_OK);
}

static bool ranked_nic_init(struct ranked_nic *ranked, const struct ifaddrs *entry)
{
    const uint8_t *bytes;
    const struct sockaddr *address = entry->ifa_addr;
    if (!address || !entry->ifa_netmask || !(entry->ifa_flags & IFF_RUNNING) ||
        !address_bytes(address, &bytes) ||
        (address->sa_family == AF_INET6 &&
         IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr)))
        return false;
    *ranked = (struct ranked_nic){.kind = KIND_DEVICE};
    struct nic *nic = &ranked->nic;
    snprintf(nic->name, sizeof nic->name, "%s", entry->ifa_name);
    memcpy(&nic->address, address, address_length(address));
    for (size_t i = address_bytes(entry->ifa_netmask, &bytes); i--;)
        nic->prefix += (unsigned)__builtin_popcount(bytes[i]);
    nic->megabits = interface_read_speed(nic->name);
    if (entry->ifa_flags & IFF_LOOPBACK)
        ranked->kind = KIND_LOOPBACK;
    else if (attribute_exists(nic->name, "bridge"))
        ranked->kind = KIND_BRIDGE;
    else if (!attribute_exists(nic->name, "device") && !(entry->ifa_flags & IFF_MASTER))
        ranked->kind = KIND_VIRTUAL;
    return true;
}

static int ranked_nic_compare(const void *first, const void *second)
{
    const struct ranked_nic *a = first, *b = second;
    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    if (a->nic.megabits != b->nic.megabits)
        return a->nic.megabits > b->nic.megabits ? -1 : 1;
    int order = strverscmp(a->nic.name, b->nic.name);
    return order ? order : a->nic.address.ss_family - b->nic.address.ss_family;
}

static size_t nics_of_family(struct nic *chosen, size_t most, sa_family_t family)
{
    CLEANUP(free_pointer) struct ranked_nic *all = calloc(MOST_INTERFACES, sizeof *all);
    struct ifaddrs *entries;
    if (!all || getifaddrs(&entries))
        return 0;
    size_t found = 0, count = 0;
    for (struct ifaddrs *entry = entries; entry && found < MOST_INTERFACES; entry = entry->ifa_next)
        found += ranked_nic_init(&all[found], entry) &&
                 (family == AF_UNSPEC || family == entry->ifa_addr->sa_family);
    freeifaddrs(entries);
    qsort(all, found, sizeof *all, ranked_nic_compare);
    for (size_t i = 0; i < found && count < most; i++) {
        bool seen = false;
        for (size_t j = 0; j < count; j++)
            seen |= !strcmp(chosen[j].name, all[i].nic.name);
        if (!seen)
            chosen[count++] = all[i].nic;
    }
    return count;
}

size_t nics_list(struct nic *chosen, size_t most)
{
    return nics_of_family(chosen, most, AF_UNSPEC);
}

static void nic_append(char *text, size_t size, const struct nic *nic, const char *port)
{
    struct host_port host_port;
    char item[HOST_PORT_TEXT_SIZE];
    uint64_t number = 0;
    host_port_from_address(&host_port, (const struct sockaddr *)&nic->address);
    snprintf(host_port.port, sizeof host_port.port, "%s", port);
    host_port_format(item, &host_port);
    if (text_to_number(port, UINT16_MAX, &number) && number == DEFAULT_PORT)
        *strrchr(item, ':') = '\0';
    if (strlen(text) + 1 + strlen(item) < size)
        text_append(text, size, "%s%s", *text ? "," : "", item);
}

void nics_format_addresses(char *text, size_t size, const char *port, bool ipv6)
{
    struct nic four[MOST_LISTED], six[MOST_LISTED];
    size_t fours = nics_of_family(four, MOST_LISTED, AF_INET);
    size_t sixes = ipv6 ? nics_of_family(six, MOST_LISTED, AF_INET6) : 0;
    /* Each family's best address comes first, since the other node may have only one family. */
    const struct nic *order[] = {four, six, four + 1, six + 1};
    size_t counts[] = {fours > 0, sixes > 0, fours - (fours > 0), sixes - (sixes > 0)};
    for (size_t run = 0; run < ARRAY_SIZE(order); run++)
        for (const struct nic *at = order[run]; at < order[run] + counts[run]; at++)
            if (!address_is_loopback((const struct sockaddr *)&at->address))
                nic_append(text, size, at, port);
    if (!*text && fours + sixes)
        nic_append(text, size, fours ? four : six, port);
}
