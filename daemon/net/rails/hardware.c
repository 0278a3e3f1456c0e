#include "daemon/net/rails/hardware.h"

#include "daemon/net/interfaces/interface.h"

#include <glob.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>

#define RDMA_DEVICES "/sys/class/infiniband/"

static uint64_t digest_add(uint64_t digest, const char *text)
{
    for (; *text; text++)
        digest = hash_mix(digest, (uint8_t)*text);
    return digest;
}

static bool port_is_active(const char *path)
{
    char state[32] = "";
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool active = fgets(state, sizeof(state), file) && strstr(state, "ACTIVE");
    fclose(file);
    return active;
}

struct rdma_ports hardware_rdma_ports(void)
{
    struct rdma_ports ports = {0};
    glob_t found;
    if (glob(RDMA_DEVICES "*/ports/*/state", 0, NULL, &found))
        return ports;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *device = found.gl_pathv[i] + strlen(RDMA_DEVICES);
        bool active = port_is_active(found.gl_pathv[i]);
        char *first = active ? ports.active : ports.idle;
        if (!*first)
            snprintf(first, sizeof(ports.active), "%.*s", (int)strcspn(device, "/"), device);
        ports.digest = hash_mix(digest_add(ports.digest, device), active);
    }
    globfree(&found);
    return ports;
}

uint64_t hardware_digest(void)
{
    uint64_t digest = hardware_rdma_ports().digest;
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) < 0)
        return digest;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        struct host host = host_of(entry->ifa_addr);
        char shown[NET_NAME_BYTES];
        if (host.family == AF_UNSPEC || host_is_link_local(&host) ||
            !(entry->ifa_flags & IFF_RUNNING))
            continue;
        host_show(&host, shown);
        digest = digest_add(digest_add(digest, entry->ifa_name), shown);
    }
    freeifaddrs(all);
    return digest;
}
