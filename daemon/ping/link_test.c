#include "daemon/ping/link_test.h"

#include "daemon/cluster/network.h"
#include "daemon/core/service.h"
#include "daemon/core/work_item.h"
#include "daemon/engine/engine.h"

#include <sys/mman.h>

#define LATENCY_ROUNDS 1000
#define LATENCY_TIME (200 * MILLISECOND)
#define BANDWIDTH_TIME (400 * MILLISECOND)
#define FIRST_BYTES (64 * KIB) /* doubled each round, so that a slow link is not flooded */

#define CHUNK_BYTES (512 * KIB)

/* The data has a part for each chunk. */
enum link_test_part { PART_SIZE, PART_RECEIPT, PART_DATA };
#define PART_COUNT (PART_DATA + LINK_TEST_MOST_BYTES / CHUNK_BYTES)

struct link_test_transfer {
    struct net_transfer base;
    struct link_test *test;
};

struct link_test {
    const struct link_test_listener *listener; /* the control loop's own; NULL once closed */
    void *context;
    struct network_hold hold;
    struct message open, close, ready, ended, closed;
    struct work_item release;

    uint64_t id;
    struct net_address net_addresses[2];
    bool leads, over;
    struct net_comm *net_comm;
    struct net_member member;
    struct net_pool *pool;
    struct link_test_transfer transfers[PART_COUNT];
    unsigned pending;
    uint32_t round;
    uint64_t size, receipt; /* the buffers of those transfers */
    uint8_t *data;
    bool warm; /* a write has set up whatever the provider needs for one */

    uint64_t round_began, phase_began;
    size_t sample_count;
    uint64_t samples[LATENCY_ROUNDS];
    struct link_test_report report;
};

/* --- On the control loop --- */

static void tell_ready(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, ready);
    if (test->listener)
        test->listener->ready(test->context);
}

static void tell_ended(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, ended);
    if (test->listener)
        test->listener->ended(test->context, &test->report);
}

/* On the worker thread. */
static void release_data(struct work_item *work_item)
{
    struct link_test *test = CONTAINER_OF(work_item, struct link_test, release);
    if (net_pool_destroy(test->pool))
        munmap(test->data, LINK_TEST_MOST_BYTES);
}

static void link_test_free(struct work_item *work_item)
{
    struct link_test *test = CONTAINER_OF(work_item, struct link_test, release);
    network_release(&test->hold);
    free(test);
}

static void tell_closed(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, closed);
    work_item_start(&test->release, release_data, link_test_free);
    service_release();
}

/* --- On the engine --- */

static void link_test_end(struct link_test *test)
{
    if (test->over)
        return;
    test->over = true;
    if (test->net_comm)
        test->report.path_count = net_comm_paths(test->net_comm, test->leads, test->report.paths);
    engine_tell_control(&test->ended, tell_ended);
}

static void link_test_fail(struct link_test *test, const char *why)
{
    if (!test->over)
        error_format(&test->report.err, COLL_ERR_NETWORK, "%s", why);
    link_test_end(test);
}

static void on_failed(void *context, const struct net_fault *fault)
{
    link_test_fail(context, fault->kind == NET_FAULT_MISMATCH
                                ? "it sent other data than it announced"
                                : fault->err.text);
}

static void on_closed(void *context)
{
    engine_tell_control(&((struct link_test *)context)->closed, tell_closed);
}

static void on_done(struct net_transfer *transfer, bool delivered);

/* The leader is rank 0. */
static void link_test_post(struct link_test *test, uint32_t part, void *data, size_t bytes)
{
    bool backwards = part == PART_RECEIPT;
    struct net_label label = {
        .round = test->round, .tag = part, .sender = backwards, .receiver = !backwards};
    struct link_test_transfer *transfer = &test->transfers[part];
    *transfer = (struct link_test_transfer){
        {.chunk = {.label = label, .bytes = (uint32_t)bytes, .eager = part < PART_DATA},
         .data = data,
         .pool = part < PART_DATA ? NULL : test->pool,
         .done = on_done},
        test};
    test->pending++;
    (test->leads == backwards ? net_receive : net_send)(test->net_comm, &transfer->base);
}

static void link_test_post_data(struct link_test *test)
{
    for (size_t at = 0; at < test->size; at += CHUNK_BYTES)
        link_test_post(test, (uint32_t)(PART_DATA + at / CHUNK_BYTES), test->data + at,
                       min_u64(test->size - at, CHUNK_BYTES));
}

static void link_test_post_receipt(struct link_test *test)
{
    link_test_post(test, PART_RECEIPT, &test->receipt, sizeof test->receipt);
}

static void round_begin(struct link_test *test)
{
    test->round++;
    test->round_began = clock_now();
    link_test_post(test, PART_SIZE, &test->size, sizeof test->size);
    if (!test->leads)
        return;
    link_test_post_data(test);
    link_test_post_receipt(test);
}

static int time_compare(const void *first, const void *second)
{
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

/* Records the round that is over and chooses the next one's size. False if there is none. */
static bool leader_advance(struct link_test *test)
{
    struct link_test_report *report = &test->report;
    uint64_t now = clock_now(), took = max_u64(now - test->round_began, 1);
    if (test->size && !test->warm) {
        test->warm = true;
        test->phase_began = now;
        return true;
    }
    if (test->size) {
        double rate = (double)test->size * SECOND / (double)took;
        if (rate > report->bytes_per_second)
            report->bytes_per_second = rate;
        test->size = min_u64(2 * test->size, LINK_TEST_MOST_BYTES);
        return now - test->phase_began < BANDWIDTH_TIME;
    }
    if (test->round == 1) { /* It has made the link. */
        engine_tell_control(&test->ready, tell_ready);
        test->phase_began = now;
        return true;
    }
    test->samples[test->sample_count++] = took;
    if (test->sample_count == LATENCY_ROUNDS || now - test->phase_began > LATENCY_TIME) {
        qsort(test->samples, test->sample_count, sizeof *test->samples, time_compare);
        report->round_trip = test->samples[test->sample_count / 2];
        test->size = FIRST_BYTES;
        test->phase_began = now;
    }
    return true;
}

static void follower_advance(struct link_test *test, enum link_test_part finished)
{
    if (test->size > LINK_TEST_MOST_BYTES)
        link_test_fail(test, "it announced more data than a ping may have");
    else if (finished == PART_RECEIPT)
        round_begin(test);
    else if (finished == PART_SIZE && test->size)
        link_test_post_data(test);
    else
        link_test_post_receipt(test);
}

static void on_done(struct net_transfer *transfer, bool delivered)
{
    struct link_test *test = CONTAINER_OF(transfer, struct link_test_transfer, base)->test;
    if (!delivered)
        link_test_fail(test, "a transfer was not delivered");
    if (--test->pending || test->over)
        return;
    if (!test->leads)
        follower_advance(test, (enum link_test_part)transfer->chunk.label.tag);
    else
        (leader_advance(test) ? round_begin : link_test_end)(test);
}

static void run_open(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, open);
    static const struct net_listener listener = {.failed = on_failed, .closed = on_closed};
    static const uint32_t node_of[] = {0, 1}, member_of[] = {0, 0};
    struct net_comm_options options = {.id = test->id,
                                       .addresses = test->net_addresses,
                                       .node_count = 2,
                                       .self = test->member.rank = !test->leads,
                                       .size = 2,
                                       .node_of = node_of,
                                       .member_of = member_of,
                                       .members = &test->member,
                                       .member_count = 1,
                                       .doorbell = -1,
                                       .listener = &listener,
                                       .context = test};
    struct net_buffer buffer = {.data = test->data, .bytes = LINK_TEST_MOST_BYTES};
    if (net_pool_create(engine_net(), &buffer, &test->pool, &test->report.err) ||
        net_comm_open(engine_net(), &options, &test->net_comm, &test->report.err)) {
        link_test_end(test);
        return;
    }
    if (!test->leads)
        engine_tell_control(&test->ready, tell_ready);
    round_begin(test);
}

static void run_close(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, close);
    test->over = true;
    net_comm_close(test->net_comm);
    if (!test->net_comm)
        on_closed(test);
}

/* --- Opening and closing, on the control loop --- */

struct link_test *link_test_open(uint64_t id, const struct net_address net_addresses[2], bool leads,
                                 const struct link_test_listener *listener, void *context)
{
    struct link_test *test = malloc(sizeof *test);
    void *data = test ? mmap(NULL, LINK_TEST_MOST_BYTES, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                      : MAP_FAILED;
    if (data == MAP_FAILED) {
        free(test);
        return NULL;
    }
    *test = (struct link_test){.listener = listener,
                               .context = context,
                               .id = id,
                               .net_addresses = {net_addresses[0], net_addresses[1]},
                               .leads = leads,
                               .data = data};
    network_hold(&test->hold);
    service_hold();
    engine_post(&test->open, run_open);
    return test;
}

void link_test_close(struct link_test *test)
{
    if (!test)
        return;
    test->listener = NULL;
    engine_post(&test->close, run_close);
}
