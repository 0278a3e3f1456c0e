#include "tests/unit/net/harness.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <pthread.h>
#include <string.h>

#define POISON 0xa5
#define PATIENCE (30 * SECOND)
#define QUIET_ROUNDS 300

struct net *nets[NODES];
struct net_card cards[NODES];

static struct parcel *parcels[1 << 17];
static struct end ends[1 << 10];
static size_t parcel_count, end_count, descriptors_before;
static uint64_t deadline;

struct sockaddr_storage address_of(const char *host)
{
    struct sockaddr_storage address = {.ss_family = strchr(host, ':') ? AF_INET6 : AF_INET};
    void *field = address.ss_family == AF_INET
                      ? (void *)&((struct sockaddr_in *)&address)->sin_addr
                      : (void *)&((struct sockaddr_in6 *)&address)->sin6_addr;
    assert_int_equal(inet_pton(address.ss_family, host, field), 1);
    return address;
}

void node_open(uint32_t node, const char *host)
{
    struct sockaddr_storage address = address_of(host);
    struct fault fault;
    net_close(nets[node]);
    nets[node] = NULL;
    if (net_open((struct sockaddr *)&address, &nets[node], &fault) != COLL_OK)
        fail_msg("%s", fault.text);
    cards[node] = *net_card(nets[node]);
}

size_t descriptor_count(void)
{
    size_t count = 0;
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        abort();
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

int harness_setup(UNUSED void **state)
{
    if (descriptors_before == 0) {
        /* Loading libfabric opens descriptors for good. */
        setenv("IPATH_NO_BACKTRACE", "1", 1);
        node_open(0, "127.0.0.1");
        net_close(nets[0]);
        nets[0] = NULL;
    }
    descriptors_before = descriptor_count();
    deadline = clock_now() + PATIENCE;
    for (uint32_t node = 0; node < NODES; node++)
        node_open(node, "127.0.0.1");
    return 0;
}

static void *close_net(void *net)
{
    net_close(net);
    return NULL;
}

int harness_teardown(UNUSED void **state)
{
    /* All at once, since each waits for the others to answer its farewell. */
    pthread_t threads[NODES];
    for (size_t node = 0; node < NODES; node++)
        assert_int_equal(pthread_create(&threads[node], NULL, close_net, nets[node]), 0);
    for (size_t node = 0; node < NODES; node++) {
        pthread_join(threads[node], NULL);
        nets[node] = NULL;
    }

    size_t not_done_once = 0;
    while (parcel_count > 0) {
        struct parcel *parcel = parcels[--parcel_count];
        not_done_once += parcel->done_count != 1;
        free(parcel->transfer.data);
        free(parcel);
    }
    end_count = 0;
    assert_int_equal(not_done_once, 0);
    assert_int_equal(descriptor_count(), descriptors_before);
    return 0;
}

static void end_lost(void *context, uint32_t node, const char *why)
{
    struct end *end = context;
    end->lost_count++;
    end->lost_node = node;
    strncpy(end->why, why, sizeof(end->why) - 1);
}

struct end *end_open(uint64_t id, uint32_t node_count, uint32_t self)
{
    assert_true(end_count < ARRAY_SIZE(ends));
    struct end *end = &ends[end_count++];
    struct fault fault;
    *end = (struct end){0};
    if (net_channel_open(nets[self], id, cards, node_count, self, end_lost, end, &end->channel,
                         &fault) != COLL_OK)
        fail_msg("%s", fault.text);
    return end;
}

void end_close(struct end *end)
{
    net_channel_close(end->channel);
    end->channel = NULL;
}

/* Writes the data that belongs to the transfer's label and length, or compares with it. */
static bool pattern_apply(const struct net_transfer *transfer, bool write)
{
    uint8_t *data = transfer->data;
    uint64_t seed = hash_mix(transfer->label.operation, transfer->bytes);
    for (size_t at = 0; at < transfer->bytes; at += sizeof(uint64_t)) {
        uint64_t word = hash_mix(seed, at);
        size_t bytes = min_u64(sizeof(word), transfer->bytes - at);
        if (write)
            memcpy(data + at, &word, bytes);
        else if (memcmp(data + at, &word, bytes) != 0)
            return false;
    }
    return true;
}

/* A send's data is the caller's again, so spoil it. */
static void parcel_done(struct net_transfer *transfer, bool delivered)
{
    struct parcel *parcel = CONTAINER_OF(transfer, struct parcel, transfer);
    parcel->done_count++;
    parcel->delivered = delivered;
    if (parcel->is_send)
        memset(transfer->data, POISON, transfer->bytes);
}

struct parcel *parcel_new(uint32_t node, uint64_t label, size_t bytes, bool eager, bool is_send)
{
    struct parcel *parcel = malloc(sizeof(*parcel));
    void *data = malloc(max_u64(bytes, 1));
    if (!parcel || !data || parcel_count == ARRAY_SIZE(parcels))
        abort();
    *parcel = (struct parcel){
        .transfer = {node, {.operation = label}, data, bytes, eager, parcel_done, {0}},
        .is_send = is_send};
    memset(parcel->transfer.state, POISON, sizeof(parcel->transfer.state));
    if (is_send)
        pattern_apply(&parcel->transfer, true);
    else
        memset(data, POISON, bytes);
    return parcels[parcel_count++] = parcel;
}

struct parcel *send_to(struct end *end, uint32_t node, uint64_t label, size_t bytes)
{
    struct parcel *parcel = parcel_new(node, label, bytes, bytes <= NET_EAGER_BYTES, true);
    net_send(end->channel, &parcel->transfer);
    return parcel;
}

struct parcel *receive_from(struct end *end, uint32_t node, uint64_t label, size_t bytes)
{
    struct parcel *parcel = parcel_new(node, label, bytes, bytes <= NET_EAGER_BYTES, false);
    net_receive(end->channel, &parcel->transfer);
    return parcel;
}

bool parcel_is_intact(const struct parcel *parcel)
{
    return pattern_apply(&parcel->transfer, false);
}

bool parcel_is_untouched(const struct parcel *parcel)
{
    const uint8_t *data = parcel->transfer.data;
    return data[0] == POISON && memcmp(data, data + 1, parcel->transfer.bytes - 1) == 0;
}

bool harness_poll(void)
{
    if (clock_now() > deadline)
        fail_msg("the test is stuck");
    bool active = false;
    for (size_t node = 0; node < NODES; node++)
        active |= nets[node] && net_poll(nets[node]);
    return active;
}

void settle(void)
{
    for (unsigned quiet = 0; quiet < QUIET_ROUNDS;)
        quiet = harness_poll() ? 0 : quiet + 1;
}

void expect_delivered(struct parcel *parcel)
{
    poll_until(parcel->done_count > 0);
    assert_true(parcel->delivered);
    assert_true(parcel->is_send || parcel_is_intact(parcel));
}

void expect_undelivered(struct parcel *parcel)
{
    poll_until(parcel->done_count > 0);
    assert_false(parcel->delivered);
}

void expect_lost(struct end *end, uint32_t node, const char *why)
{
    poll_until(end->lost_count > 0);
    assert_int_equal(end->lost_count, 1);
    assert_int_equal(end->lost_node, node);
    if (!strstr(end->why, why))
        fail_msg("\"%s\" does not say \"%s\"", end->why, why);
}

void expect_working(struct end *zero, struct end *one)
{
    static uint64_t label = UINT32_MAX;
    label++;
    struct parcel *all[] = {send_to(zero, 1, label, 40),    receive_from(one, 0, label, 40),
                            send_to(one, 0, label, 50),     receive_from(zero, 1, label, 50),
                            send_to(zero, 1, label, LARGE), receive_from(one, 0, label, LARGE),
                            send_to(one, 0, label, LARGE),  receive_from(zero, 1, label, LARGE)};
    for (size_t i = 0; i < ARRAY_SIZE(all); i++)
        expect_delivered(all[i]);
    assert_int_equal(zero->lost_count + one->lost_count, 0);
}
