#include "daemon/ping/link_test.h"

#include "daemon/cluster/network.h"
#include "daemon/core/service.h"
#include "daemon/engine/engine.h"

#define LATENCY_ROUNDS 1000
#define LATENCY_TIME (200 * MILLISECOND)
#define BANDWIDTH_TIME (400 * MILLISECOND)
#define FIRST_BYTES (64 * KIB) /* doubled each round, so that a slow link is not flooded */

enum link_test_part { PART_SIZE, PART_DATA, PART_RECEIPT, PART_COUNT };

struct link_test_transfer {
    struct net_transfer base;
    struct link_test *test;
};

struct link_test {
    const struct link_test_listener *listener; /* the control loop's own; NULL once closed */
    void *context;
    struct network_hold hold;
    struct message open, close, ready, ended, closed;

    uint64_t id;
    struct net_address net_addresses[2];
    bool leads, over, closing;
    struct net_comm *net_comm;
    struct link_test_transfer transfers[PART_COUNT];
    unsigned pending;
    uint32_t round;
    uint64_t size, receipt; /* the buffers of those transfers */
    void *data;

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

static void tell_closed(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, closed);
    network_release(&test->hold);
    free(test->data);
    free(test);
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

static void on_lost(void *context, UNUSED uint32_t node, const char *why)
{
    struct link_test *test = context;
    if (!test->over)
        error_format(&test->report.err, COLL_ERR_NETWORK, "%s", why);
    link_test_end(test);
}

static void on_done(struct net_transfer *transfer, bool delivered);

static void link_test_post(struct link_test *test, enum link_test_part part)
{
    void *const places[PART_COUNT] = {&test->size, test->data, &test->receipt};
    struct link_test_transfer *transfer = &test->transfers[part];
    *transfer =
        (struct link_test_transfer){{.node = test->leads,
                                     .label = {.round = test->round, .tag = part},
                                     .data = places[part],
                                     .bytes = part == PART_DATA ? test->size : sizeof(uint64_t),
                                     .eager = part != PART_DATA,
                                     .done = on_done},
                                    test};
    test->pending++;
    (test->leads == (part == PART_RECEIPT) ? net_receive : net_send)(test->net_comm,
                                                                     &transfer->base);
}

static void round_begin(struct link_test *test)
{
    test->round++;
    test->round_began = clock_now();
    link_test_post(test, PART_SIZE);
    if (test->leads && test->size)
        link_test_post(test, PART_DATA);
    if (test->leads)
        link_test_post(test, PART_RECEIPT);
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
        on_lost(test, 0, "it announced more data than a ping may have");
    else if (finished == PART_RECEIPT)
        round_begin(test);
    else
        link_test_post(test, finished == PART_SIZE && test->size ? PART_DATA : PART_RECEIPT);
}

static void on_done(struct net_transfer *transfer, bool delivered)
{
    struct link_test *test = CONTAINER_OF(transfer, struct link_test_transfer, base)->test;
    if (!delivered)
        on_lost(test, 0, "a transfer was not delivered");
    if (--test->pending)
        return;
    if (test->closing)
        engine_tell_control(&test->closed, tell_closed);
    else if (test->over)
        return;
    else if (!test->leads)
        follower_advance(test, (enum link_test_part)transfer->label.tag);
    else
        (leader_advance(test) ? round_begin : link_test_end)(test);
}

static void run_open(struct message *message)
{
    struct link_test *test = CONTAINER_OF(message, struct link_test, open);
    if (net_comm_open(engine_net(), test->id, test->net_addresses, 2, !test->leads, on_lost, test,
                      &test->net_comm, &test->report.err)) {
        test->net_comm = NULL;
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
    test->over = test->closing = true;
    net_comm_close(test->net_comm);
    if (!test->pending)
        engine_tell_control(&test->closed, tell_closed);
}

/* --- Opening and closing, on the control loop --- */

struct link_test *link_test_open(uint64_t id, const struct net_address net_addresses[2], bool leads,
                                 const struct link_test_listener *listener, void *context)
{
    struct link_test *test = malloc(sizeof *test);
    void *data = calloc(1, LINK_TEST_MOST_BYTES);
    if (!test || !data) {
        free(test);
        free(data);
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
