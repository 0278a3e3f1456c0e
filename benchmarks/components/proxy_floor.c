/*
 * What it costs at the least that a daemon carries a rank's bytes. Two bare threads make a float32
 * allreduce over TCP on loopback: by themselves, as MPI's ranks do, and through proxy threads.
 * Those send from a pool and receive straight into it, with no header, matching or resending.
 */
#include "base/mailbox.h"
#include "benchmarks/race/require.h"
#include "cli/bench/method/measure.h"
#include "kernels/cpu/cpu.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define MOST_BYTES (64 * KIB)
#define MOST_PROXIES 4
#define SAMPLES 41
#define CALLS_IN_SAMPLE 50
#define CALLS (SAMPLES * CALLS_IN_SAMPLE)

/* One proxy's share of each call. */
struct part {
    _Alignas(128) _Atomic unsigned posted; /* calls */
    _Alignas(128) _Atomic unsigned arrived;
    _Alignas(128) char sent[MOST_BYTES], received[MOST_BYTES];
    size_t bytes;
    int fd;
    pthread_t thread;
};

static struct node {
    struct part parts[MOST_PROXIES];
    _Alignas(128) char input[MOST_BYTES], output[MOST_BYTES];
    unsigned proxies;
    double samples[SAMPLES]; /* microseconds per call */
    pthread_t thread;
} nodes[2];

static void require(bool holds, const char *what)
{
    REQUIRE(holds, "cannot %s: %s", what, strerror(errno));
}

static size_t bytes_moved(ssize_t result)
{
    require(result > 0 || (result < 0 && errno == EAGAIN), "exchange");
    return result > 0 ? (size_t)result : 0;
}

static void part_exchange(struct part *part, const char *from)
{
    for (size_t sent = 0, received = 0; sent < part->bytes || received < part->bytes;) {
        if (sent < part->bytes)
            sent += bytes_moved(send(part->fd, from + sent, part->bytes - sent, MSG_DONTWAIT));
        if (received < part->bytes)
            received += bytes_moved(
                recv(part->fd, part->received + received, part->bytes - received, MSG_DONTWAIT));
    }
}

static void *proxy_run(void *argument)
{
    struct part *part = argument;
    for (unsigned call = 1; call <= CALLS; call++) {
        while (part->posted < call)
            continue;
        part_exchange(part, part->sent);
        part->arrived = call;
    }
    return NULL;
}

static void node_call(struct node *node, unsigned call)
{
    size_t bytes = node->parts->bytes;
    for (unsigned i = 0; i < node->proxies; i++) {
        memcpy(node->parts[i].sent, node->input + i * bytes, bytes);
        node->parts[i].posted = call;
    }
    if (!node->proxies)
        part_exchange(node->parts, node->input);
    for (unsigned i = 0; i < max_u64(node->proxies, 1); i++) {
        while (node->proxies && node->parts[i].arrived < call)
            continue;
        const void *inputs[] = {node->input + i * bytes, node->parts[i].received};
        void *output = node->output + i * bytes;
        reduce_on_cpu(&(struct reduce_job){inputs, &output, 2, 1, .count = bytes / sizeof(float),
                                           .dtype = COLL_FLOAT32, .op = COLL_SUM});
    }
}

static void *rank_run(void *argument)
{
    struct node *node = argument;
    for (unsigned sample = 0, call = 0; sample < SAMPLES; sample++) {
        uint64_t start = clock_now();
        for (int i = 0; i < CALLS_IN_SAMPLE; i++)
            node_call(node, ++call);
        node->samples[sample] = (double)(clock_now() - start) / CALLS_IN_SAMPLE / MICROSECOND;
    }
    return NULL;
}

static void parts_connect(struct part *caller, struct part *callee)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CLEANUP(close_fd) int listener = socket(AF_INET, SOCK_STREAM, 0);
    caller->fd = socket(AF_INET, SOCK_STREAM, 0);
    require(listener >= 0 && caller->fd >= 0, "make a socket");
    require(!bind(listener, (void *)&address, sizeof address) && !listen(listener, 1) &&
                !getsockname(listener, (void *)&address, &(socklen_t){sizeof address}) &&
                !connect(caller->fd, (void *)&address, sizeof address) &&
                (callee->fd = accept(listener, NULL, NULL)) >= 0,
            "connect");
    setsockopt(caller->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(callee->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static void node_start(struct node *node, size_t bytes, unsigned proxies)
{
    node->proxies = proxies;
    node->parts->bytes = bytes;
    for (struct part *part = node->parts; part < node->parts + proxies; part++) {
        part->bytes = bytes / proxies;
        part->posted = part->arrived = 0;
        require(!(errno = thread_start(&part->thread, "proxy", proxy_run, part)), "start a thread");
    }
    require(!(errno = thread_start(&node->thread, "rank", rank_run, node)), "start a thread");
}

static void trial_run(size_t bytes, unsigned proxies)
{
    printf("%6zu B, %u proxies on a node: ", bytes, proxies);
    if (2 * (proxies + 1L) > sysconf(_SC_NPROCESSORS_ONLN)) {
        puts("skipped, since each thread needs a core");
        return;
    }
    for (size_t i = 0; i < ARRAY_SIZE(nodes); i++)
        node_start(&nodes[i], bytes, proxies);
    for (size_t i = 0; i < ARRAY_SIZE(nodes); i++) {
        pthread_join(nodes[i].thread, NULL);
        for (unsigned proxy = 0; proxy < proxies; proxy++)
            pthread_join(nodes[i].parts[proxy].thread, NULL);
    }
    struct measurement measurement;
    measurement_summarize(&measurement, nodes->samples, SAMPLES);
    printf("%.2f us\n", measurement.median);
}

int main(void)
{
    for (int i = 0; i < MOST_PROXIES; i++)
        parts_connect(&nodes[0].parts[i], &nodes[1].parts[i]);
    for (size_t i = 0; i < ARRAY_SIZE(nodes); i++)
        memset(nodes[i].input, 0x3f, MOST_BYTES); /* floats that are not subnormal */
    for (unsigned proxies = 0; proxies <= 1; proxies++)
        trial_run(8, proxies);
    for (unsigned proxies = 0; proxies <= MOST_PROXIES; proxies += max_u64(proxies, 1))
        trial_run(MOST_BYTES, proxies);
    return EXIT_SUCCESS;
}
