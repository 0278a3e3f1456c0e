/*
 * The tcp provider (1.17 to 2.6 at least) reads a connection request from a blocking socket, so a
 * caller that sends the header and withholds the rest would stop the polling thread for good. It
 * also keeps a silent caller's socket for ever. libfabric has no option for either and does not
 * show its socket, so we find that by its address and set options which accepted sockets inherit.
 *
 * A withheld request still costs a descriptor, as docs/cluster.md warns.
 */
#include "daemon/net/listener.h"

#include "base/text.h"

#include <dirent.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/time.h>

#define SILENCE_SECONDS 3600

static bool socket_listens_on(int fd, const struct link_address *address)
{
    int listening = 0;
    socklen_t length = sizeof(listening);
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &length) < 0 || !listening)
        return false;

    struct sockaddr_storage name;
    length = sizeof(name);
    return getsockname(fd, (struct sockaddr *)&name, &length) == 0 && length == address->length &&
           memcmp(&name, address->bytes, length) == 0;
}

static void socket_guard(int fd)
{
    struct timeval one_tick = {.tv_usec = 1};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &one_tick, sizeof(one_tick));

    /* A caller stays in the kernel, and costs us no descriptor, until it has said something. */
    int seconds = SILENCE_SECONDS;
    setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof(seconds));
}

void listener_guard(const struct link_address *address)
{
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        uint64_t fd = 0;
        if (text_to_number(entry->d_name, INT_MAX, &fd) && socket_listens_on((int)fd, address))
            socket_guard((int)fd);
    }
    closedir(directory);
}
