#include "benchmarks/race/meeting.h"

#include "benchmarks/race/require.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#define OPEN_SECONDS 300 /* The ranks open their GPUs first. */
#define GREETING_MS 5000
#define RETRY_US 10000

struct greeting {
    char token[64];
    uint32_t rank;
};

/* These fail if another rank has ended. That one has said why, so this one says nothing. */

static void bytes_send(int fd, const void *data, size_t bytes)
{
    if (send(fd, data, bytes, MSG_NOSIGNAL) != (ssize_t)bytes)
        _exit(EXIT_FAILURE);
}

static void bytes_receive(int fd, void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t got = recv(fd, (char *)data + done, bytes - done, 0);
        if (got == 0 || (got < 0 && errno != EINTR))
            _exit(EXIT_FAILURE);
        done += got > 0 ? (size_t)got : 0;
    }
}

/* --- Opening --- */

/* Accepted sockets inherit the options. */
static int socket_create(int family)
{
    int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    return fd;
}

static bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) > 0;
}

static struct addrinfo *addresses_find(const char *host, const char *port)
{
    struct addrinfo *found;
    int error = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    REQUIRE(!error, "cannot find port %s of %s: %s", port, host, gai_strerror(error));
    return found;
}

/* Returns -1 if the address is of a family that this machine lacks. */
static int listener_try(const char *host, const char *port)
{
    struct addrinfo *address = addresses_find(host, port);
    int fd = socket_create(address->ai_family), off = 0;
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (fd >= 0 && (bind(fd, address->ai_addr, address->ai_addrlen) || listen(fd, SOMAXCONN)))
        close_fd(&fd);
    freeaddrinfo(address);
    return fd;
}

/* A node's own name often resolves to loopback there, so only an address counts as that. */
static int listener_open(const char *host, const char *port)
{
    int fd = listener_try(strncmp(host, "127.", 4) == 0 ? host : "::", port);
    if (fd < 0 && strncmp(host, "127.", 4) != 0)
        fd = listener_try("0.0.0.0", port);
    REQUIRE(fd >= 0, "cannot listen at port %s: %s", port, strerror(errno));
    return fd;
}

static bool rank_admit(struct meeting *meeting, int fd, const struct greeting *own)
{
    struct greeting other;
    if (!is_readable(fd, GREETING_MS) ||
        recv(fd, &other, sizeof other, MSG_DONTWAIT) != sizeof other ||
        memcmp(other.token, own->token, sizeof own->token) != 0 || other.rank == 0 ||
        other.rank >= meeting->ranks || meeting->sockets[other.rank] >= 0)
        return false;
    meeting->sockets[other.rank] = fd;
    return true;
}

static void ranks_await(struct meeting *meeting, int listener, const struct greeting *own)
{
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    uint64_t end = clock_now() + OPEN_SECONDS * SECOND;
    for (uint32_t come = 1; come < meeting->ranks;) {
        REQUIRE(clock_now() < end, "only %u of %u ranks came", come, meeting->ranks);
        if (!is_readable(listener, GREETING_MS))
            continue;
        int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        REQUIRE(fd >= 0 || errno == ECONNABORTED, "cannot accept a rank: %s", strerror(errno));
        if (fd >= 0 && rank_admit(meeting, fd, own))
            come++;
        else
            close_fd(&fd);
    }
}

static int first_rank_call(const char *host, const char *port)
{
    struct addrinfo *addresses = addresses_find(host, port);
    uint64_t end = clock_now() + OPEN_SECONDS * SECOND;
    for (struct addrinfo *at = addresses;; at = at->ai_next ? at->ai_next : addresses) {
        int fd = socket_create(at->ai_family);
        if (fd >= 0 && !connect(fd, at->ai_addr, at->ai_addrlen)) {
            freeaddrinfo(addresses);
            return fd;
        }
        REQUIRE(clock_now() < end, "cannot reach port %s of %s: %s", port, host, strerror(errno));
        close_fd(&fd);
        usleep(RETRY_US);
    }
}

void meeting_open(struct meeting *meeting, const char *host, const char *port, uint32_t rank,
                  uint32_t ranks)
{
    struct greeting own = {.rank = rank};
    const char *token = getenv("RACE_TOKEN");
    snprintf(own.token, sizeof own.token, "%s", token ? token : "");
    meeting->rank = rank;
    meeting->ranks = ranks;
    memset(meeting->sockets, -1, sizeof meeting->sockets);
    if (rank == 0) {
        CLEANUP(close_fd) int listener = listener_open(host, port);
        ranks_await(meeting, listener, &own);
    } else {
        meeting->sockets[0] = first_rank_call(host, port);
        bytes_send(meeting->sockets[0], &own, sizeof own);
    }
    meeting_wait(meeting);
}

/* --- Meeting --- */

void meeting_broadcast(struct meeting *meeting, void *data, size_t bytes)
{
    if (meeting->rank != 0)
        bytes_receive(meeting->sockets[0], data, bytes);
    for (uint32_t rank = 1; meeting->rank == 0 && rank < meeting->ranks; rank++)
        bytes_send(meeting->sockets[rank], data, bytes);
}

double meeting_max(struct meeting *meeting, double value)
{
    if (meeting->rank != 0)
        bytes_send(meeting->sockets[0], &value, sizeof value);
    for (uint32_t rank = 1; meeting->rank == 0 && rank < meeting->ranks; rank++) {
        double other;
        bytes_receive(meeting->sockets[rank], &other, sizeof other);
        value = other > value ? other : value;
    }
    meeting_broadcast(meeting, &value, sizeof value);
    return value;
}

void meeting_wait(struct meeting *meeting)
{
    meeting_max(meeting, 0);
}
