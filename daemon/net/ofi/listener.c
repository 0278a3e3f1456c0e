/*
 * The tcp provider (1.17 to 2.6 at least) reads a connection request from a blocking socket. So a
 * client that sends the header and withholds the rest would stop the polling thread, and keep a
 * descriptor for good. So would a silent one. libfabric has no option for either and does not show
 * its socket, so we find that by its address and set options on it.
 *
 * We also define accept(), which the provider then calls in place of the C library's. It hands over
 * only clients that have sent more than the header. The provider reads what they sent without
 * waiting, and either passes a whole request on for its auth token to be checked, or closes the
 * socket.
 */
#include "daemon/net/ofi/listener.h"

#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/time.h>

#define SILENCE_SECONDS 30
#define REQUEST_HEADER_BYTES 32
#define REQUEST_WAIT_MS 2
#define PAUSE_AFTER_VAIN_WAIT (100 * MILLISECOND)

static bool socket_is_guarded(int fd)
{
    int seconds = 0;
    return !getsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds,
                       &(socklen_t){sizeof(seconds)}) &&
           seconds > 0;
}

static int socket_unread(int fd)
{
    int bytes = 0;
    return ioctl(fd, FIONREAD, &bytes) ? 0 : bytes;
}

/*
 * With its queue full of silent clients, the kernel hands over new ones before they speak. An
 * honest one's request is then close behind. Waiting in vain takes a small share of the time at
 * most.
 */
static bool request_has_arrived(int fd)
{
    static _Thread_local uint64_t may_wait_from;
    if (!socket_unread(fd) && clock_now() >= may_wait_from) {
        poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, REQUEST_WAIT_MS);
        if (socket_unread(fd) <= REQUEST_HEADER_BYTES)
            may_wait_from = clock_now() + PAUSE_AFTER_VAIN_WAIT;
    }
    return socket_unread(fd) > REQUEST_HEADER_BYTES;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int accept(int listener, __SOCKADDR_ARG address,
                                                  socklen_t *restrict length)
{
    int fd = accept4(listener, address, length, 0);
    if (fd < 0 || !socket_is_guarded(listener) || request_has_arrived(fd))
        return fd;
    close(fd);
    errno = EAGAIN;
    return -1;
}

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

    /* A client stays in the kernel, and costs us no descriptor, until it has said something. */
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
