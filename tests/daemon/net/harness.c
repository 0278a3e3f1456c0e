#include "tests/daemon/net/harness.h"

#include "daemon/net/ofi/fabric.h"
#include "tests/daemon/net/strict.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define POISON 0xa5
#define TIMEOUT (30 * SECOND)
#define QUIET_ROUNDS 300
#define SHM_ENDPOINT_BYTES (16 * MIB)

struct net *nets[NODES];
struct net_address net_addresses[NODES];
void (*node_enter)(uint32_t node);
size_t sockets_left_by_provider;

static struct parcel *parcels[1 << 17];
static struct end ends[1 << 10];
static size_t parcel_count, end_count, descriptors_before;
static uint64_t deadline;
static bool keep_shm_mapped;

static uint8_t *data_of(const struct net_transfer *transfer)
{
    return (uint8_t *)((uintptr_t)transfer->data & ~STRICT_GPU_BIT);
}

static struct net *net_of(uint32_t node)
{
    if (node_enter)
        node_enter(node);
    return nets[node];
}

void node_close(uint32_t node)
{
    net_close(net_of(node));
    nets[node] = NULL;
}

void node_open_with(uint32_t node, const struct net_options *options)
{
    struct error err;
    node_close(node);
    if (net_create(options, &nets[node], &err) != COLL_OK)
        fail_msg("%s", err.text);
    net_addresses[node] = (struct net_address){0};
    memcpy(&net_addresses[node], net_address(nets[node]),
           net_address_length(net_address(nets[node])));
}

void node_open(uint32_t node, const char *interfaces)
{
    node_open_with(node, &(struct net_options){.interfaces = interfaces});
}

bool provider_is(const char *name)
{
    const char *chosen = getenv("FI_PROVIDER");
    return strcmp(chosen ? chosen : "tcp", name) == 0;
}

void node_set_heartbeat(uint32_t node, uint64_t time)
{
    for (uint32_t i = 0; i < net_info(nets[node])->rail_count; i++)
        nets[node]->rails.of[i].port->heartbeat_time = time;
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

void harness_start(const char *pattern)
{
    if (pattern)
        cmocka_set_test_filter(pattern);
    setenv("IPATH_NO_BACKTRACE", "1", 1); /* both as in the daemon */
    setenv("HWLOC_PLUGINS_PATH", "", 1);
    /* Else rxm fills 90 MB of buffers for each endpoint, and takes in calls only every 10 ms. */
    setenv("FI_OFI_RXM_MSG_RX_SIZE", "32", 0);
    setenv("FI_OFI_RXM_BUFFER_SIZE", "1024", 0);
    setenv("FI_OFI_RXM_EAGER_LIMIT", "16384", 0);
    setenv("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "100", 0);
    const char *manner = getenv("COLLD_TEST_MANNER");
    if (manner && *manner)
        strict_install(manner, NULL);

    /* Loading libfabric opens descriptors for good. */
    node_open(0, "127.0.0.1");
    const struct net_info *info = net_info(nets[0]);
    print_message("libfabric %u.%u, provider %s\n", info->fabric_major, info->fabric_minor,
                  info->provider);
    assert_true(provider_is(info->provider));
    node_close(0);
}

/* shm's endpoints in one process use each other's mappings, even after those have closed. */
__attribute__((visibility("default"))) int munmap(void *address, size_t bytes)
{
    if (keep_shm_mapped && bytes == SHM_ENDPOINT_BYTES)
        return 0;
    return (int)syscall(SYS_munmap, address, bytes);
}

void harness_need_one_process(void)
{
    keep_shm_mapped = provider_is("shm");
    if (provider_is("shm") && FI_MAJOR(libfabric.version()) >= 2) {
        puts("skipped: libfabric 2.x's shm crashes when endpoints in one process write to each "
             "other");
        exit(EXIT_SKIPPED);
    }
}

int harness_setup_bare(UNUSED void **state)
{
    descriptors_before = descriptor_count();
    sockets_left_by_provider = 0;
    deadline = clock_now() + TIMEOUT;
    return 0;
}

int harness_setup(void **state)
{
    harness_setup_bare(state);
    for (uint32_t node = 0; node < NODES; node++)
        node_open(node, "127.0.0.1");
    return 0;
}

static void *close_net(void *net)
{
    net_close(net);
    return NULL;
}

static bool nets_are_linking(void)
{
    for (size_t node = 0; node < NODES; node++) {
        if (!nets[node])
            continue;
        list_for_each(struct peer, peer, &nets[node]->all_peers, in_net)
            if (peer->state == PEER_CONNECTING || peer->state == PEER_ACCEPTING)
                return true;
    }
    return false;
}

int harness_teardown(UNUSED void **state)
{
    /* Or the provider would leave their sockets. */
    for (uint64_t end = clock_now() + SECOND; nets_are_linking() && clock_now() < end;)
        harness_poll();
    settle();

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
        free(data_of(&parcel->transfer));
        free(parcel);
    }
    end_count = 0;
    assert_int_equal(not_done_once, 0);
    assert_in_range(descriptor_count() - descriptors_before, 0, sockets_left_by_provider);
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
    struct error err;
    *end = (struct end){.self = self};
    if (net_comm_open(net_of(self), id, net_addresses, node_count, self, end_lost, end,
                      &end->net_comm, &err) != COLL_OK)
        fail_msg("%s", err.text);
    return end;
}

void end_close(struct end *end)
{
    net_comm_close(end->net_comm);
    end->net_comm = NULL;
}

/* Writes the data that belongs to the transfer's label and length, or compares with it. */
static bool pattern_apply(const struct net_transfer *transfer, bool write)
{
    uint8_t *data = data_of(transfer);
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

void parcel_poison(struct parcel *parcel)
{
    memset(data_of(&parcel->transfer), POISON, parcel->transfer.bytes);
}

/* A send's data is the caller's again, so spoil it. */
static void parcel_done(struct net_transfer *transfer, bool delivered)
{
    struct parcel *parcel = CONTAINER_OF(transfer, struct parcel, transfer);
    parcel->done_count++;
    parcel->delivered = delivered;
    if (parcel->is_send)
        parcel_poison(parcel);
}

struct parcel *parcel_new(uint32_t node, uint64_t label, size_t bytes, bool eager, bool is_send)
{
    struct parcel *parcel = malloc(sizeof(*parcel));
    void *data = malloc(max_u64(bytes, 1));
    if (!parcel || !data || parcel_count == ARRAY_SIZE(parcels))
        abort();
    *parcel = (struct parcel){.transfer = {.node = node,
                                           .label = {.operation = label},
                                           .data = data,
                                           .bytes = bytes,
                                           .eager = eager,
                                           .done = parcel_done},
                              .is_send = is_send};
    memset(parcel->transfer.state, POISON, sizeof(parcel->transfer.state));
    if (is_send)
        pattern_apply(&parcel->transfer, true);
    else
        parcel_poison(parcel);
    return parcels[parcel_count++] = parcel;
}

struct parcel *send_to(struct end *end, uint32_t node, uint64_t label, size_t bytes)
{
    struct parcel *parcel = parcel_new(node, label, bytes, bytes <= NET_EAGER_BYTES, true);
    net_of(end->self);
    net_send(end->net_comm, &parcel->transfer);
    return parcel;
}

struct parcel *receive_from(struct end *end, uint32_t node, uint64_t label, size_t bytes)
{
    struct parcel *parcel = parcel_new(node, label, bytes, bytes <= NET_EAGER_BYTES, false);
    net_of(end->self);
    net_receive(end->net_comm, &parcel->transfer);
    return parcel;
}

bool parcel_is_intact(const struct parcel *parcel)
{
    return pattern_apply(&parcel->transfer, false);
}

bool parcel_is_untouched(const struct parcel *parcel)
{
    const uint8_t *data = data_of(&parcel->transfer);
    return data[0] == POISON && memcmp(data, data + 1, parcel->transfer.bytes - 1) == 0;
}

bool harness_poll(void)
{
    if (clock_now() > deadline)
        fail_msg("the test is stuck");
    bool active = false;
    for (uint32_t node = 0; node < NODES; node++)
        active |= nets[node] && net_poll(net_of(node));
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
