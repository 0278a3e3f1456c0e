/*
 * Measures the network layer alone, on loopback: what an idle peer costs, and round trips between
 * two processes that wait as the daemon does. FI_PROVIDER chooses the provider.
 */
#include "base/backoff.h"
#include "daemon/net/net.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define IDLE_PEERS 16
#define TIMEOUT (120 * SECOND)
#define MOST_TRIPS 20000
#define TIME_PER_SIZE (300 * MILLISECOND)

static const size_t sizes[] = {8, KIB, NET_EAGER_BYTES, 64 * KIB, MIB, 16 * MIB};

static struct net *net;
static struct net_address net_addresses[1 + IDLE_PEERS];
static struct net_comm *net_comm;
static uint8_t data[16 * MIB];

_Noreturn static void give_up(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void on_lost(UNUSED void *context, UNUSED uint32_t node, const char *why)
{
    give_up(why);
}

static void on_done(struct net_transfer *transfer, bool delivered)
{
    if (!delivered)
        give_up("a transfer was not delivered");
    transfer->done = NULL;
}

static void net_wait(void)
{
    uint64_t time = min_u64(net_may_sleep(net), SECOND);
    ppoll(&(struct pollfd){.fd = net_fd(net), .events = POLLIN}, 1,
          (struct timespec[]){timespec_from(time)}, NULL);
}

static void transfer(uint32_t node, size_t bytes, bool sends)
{
    struct net_transfer one = {.node = node,
                               .data = data,
                               .bytes = bytes,
                               .eager = bytes <= NET_EAGER_BYTES,
                               .done = on_done};
    (sends ? net_send : net_receive)(net_comm, &one);
    for (struct backoff backoff = {0}; one.done;) {
        if (net_poll(net))
            backoff = (struct backoff){0};
        else if (!backoff_pause(&backoff))
            net_wait();
    }
}

static void round_trip(uint32_t node, size_t bytes)
{
    transfer(node, bytes, node != 0);
    transfer(node, bytes, node == 0);
}

static int compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void measure_round_trips(uint32_t node)
{
    static uint64_t times[MOST_TRIPS];
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        size_t trips = 0;
        uint64_t end = clock_now() + TIME_PER_SIZE;
        /* Node 0 says in the first byte when a size is over. */
        for (data[0] = false; !data[0] && trips < MOST_TRIPS; trips++) {
            uint64_t start = clock_now();
            data[0] = start > end;
            round_trip(node, sizes[i]);
            times[trips] = clock_now() - start;
        }
        qsort(times, trips, sizeof(times[0]), compare);
        uint64_t median = times[trips / 2];
        if (node != 0)
            printf("%9zu B: %8.1f us one way (median), %5.2f GB/s\n", sizes[i],
                   (double)median / 2e3, 2 * (double)sizes[i] / (double)median);
    }
}

static long resident_kib(void)
{
    char line[256];
    long kib = 0;
    FILE *file = fopen("/proc/self/status", "re");
    if (!file)
        give_up("cannot read /proc/self/status");
    while (fgets(line, sizeof(line), file))
        if (strncmp(line, "VmRSS:", 6) == 0)
            kib = strtol(line + 6, NULL, 10);
    fclose(file);
    return kib;
}

/* Enough full packets to have touched every buffer that the link keeps. */
static void warm_up(uint32_t node)
{
    for (int i = 0; i < 64; i++)
        round_trip(node, i % 16 ? NET_EAGER_BYTES : MIB);
}

static void node_start(uint32_t self, int fd)
{
    struct error err;
    alarm(TIMEOUT / SECOND);
    if (net_create(&(struct net_options){.interfaces = "lo"}, &net, &err))
        give_up(err.text);
    net_addresses[self] = *net_address(net);
    if (fd >= 0 && (write(fd, &net_addresses[self], sizeof(net_addresses[self])) < 0 ||
                    read(fd, net_addresses, sizeof(net_addresses)) != sizeof(net_addresses)))
        give_up("cannot exchange addresses");
}

static void comm_open(uint32_t self)
{
    struct error err;
    if (net_comm_open(net, 1, net_addresses, ARRAY_SIZE(net_addresses), self, on_lost, NULL,
                      &net_comm, &err))
        give_up(err.text);
}

_Noreturn static void peer_run(uint32_t self, int fd)
{
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    node_start(self, fd);
    comm_open(self);
    warm_up(0);
    if (self == IDLE_PEERS)
        measure_round_trips(0);
    transfer(0, 1, false);
    net_close(net);
    exit(0);
}

int main(void)
{
    int fds[1 + IDLE_PEERS][2];
    setenv("IPATH_NO_BACKTRACE", "1", 1);
    for (uint32_t node = 1; node <= IDLE_PEERS; node++) {
        pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds[node]) ? -1 : fork();
        if (child == 0)
            peer_run(node, fds[node][1]);
        close(fds[node][1]);
        if (child < 0)
            give_up("cannot start a peer");
    }
    for (uint32_t node = 1; node <= IDLE_PEERS; node++)
        if (read(fds[node][0], &net_addresses[node], sizeof(net_addresses[node])) <= 0)
            give_up("a peer did not start");
    node_start(0, -1);
    for (uint32_t node = 1; node <= IDLE_PEERS; node++)
        if (write(fds[node][0], net_addresses, sizeof(net_addresses)) < 0)
            give_up("cannot exchange addresses");
    comm_open(0);
    warm_up(1);
    long first = resident_kib();
    for (uint32_t node = 2; node <= IDLE_PEERS; node++)
        warm_up(node);
    const struct net_info *info = net_info(net);
    printf("libfabric %u.%u, %s: %ld KiB resident with one peer, %ld KiB for each further one\n",
           info->fabric_major, info->fabric_minor, info->provider, first,
           (resident_kib() - first) / (IDLE_PEERS - 1));
    measure_round_trips(IDLE_PEERS);
    for (uint32_t node = 1; node <= IDLE_PEERS; node++)
        transfer(node, 1, true);
    net_close(net);
    while (wait(NULL) > 0)
        continue;
    return 0;
}
