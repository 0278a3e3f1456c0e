#include "daemon/ping/link_test.h"

#include "daemon/core/service.h"
#include "daemon/engine/engine.h"

#define LATENCY_ROUNDS 1000
#define LATENCY_TIME (200 * MILLISECOND)
#define BANDWIDTH_TIME (400 * MILLISECOND)
#define FIRST_BYTES (64 * KIB) /* doubled each round, so that a slow link is not flooded */

enum part { PART_SIZE, PART_DATA, PART_RECEIPT, PART_COUNT };

struct link_test_transfer {
    struct net_transfer base;
    struct link_test *link_test;
};

struct link_test {
    const struct link_test_listener *listener; /* the control loop's own; NULL once closed */
    void *context;
    struct message open, close, ready, ended, closed;

    uint64_t id;
    struct net_address net_addresses[2];
    bool leads, over, closing;
    struct net_comm *net_comm;
    struct link_test_transfer transfers[PART_COUNT];
    unsigned pending;
    uint32_t round;
    uint64_t size, receipt; /* as they travel */
    void *data;

    uint64_t round_began, phase_began;
    size_t sample_count;
    uint64_t samples[LATENCY_ROUNDS];
    struct link_test_report report;
};

/* --- On the control loop --- */

static void tell_ready(struct message *message)
{
    struct link_test *link_test = CONTAINER_OF(message, struct link_test, ready);
    if (link_test->listener)
        link_test->listener->ready(link_test->context);
}

static void tell_ended(struct message *message)
{
    struct link_test *link_test = CONTAINER_OF(message, struct link_test, ended);
    if (link_test->listener)
        link_test->listener->ended(link_test->context, &link_test->report);
}

static void tell_closed(struct message *message)
{
    struct link_test *link_test = CONTAINER_OF(message, struct link_test, closed);
    free(link_test->data);
    free(link_test);
    service_release();
}

/* --- On the engine --- */

static void link_test_end(struct link_test *link_test)
{
    if (link_test->over)
        return;
    link_test->over = true;
    if (link_test->net_comm)
        link_test->report.path_count =
            net_comm_paths(link_test->net_comm, link_test->leads, link_test->report.paths);
    engine_tell_control(&link_test->ended, tell_ended);
}

static void on_lost(void *context, UNUSED uint32_t node, const char *why)
{
    struct link_test *link_test = context;
    if (!link_test->over)
        error_format(&link_test->report.err, COLL_ERR_NETWORK, "%s", why);
    link_test_end(link_test);
}

static void on_done(struct net_transfer *transfer, bool delivered);

static void link_test_post(struct link_test *link_test, enum part part)
{
    void *const places[PART_COUNT] = {&link_test->size, link_test->data, &link_test->receipt};
    struct link_test_transfer *transfer = &link_test->transfers[part];
    *transfer = (struct link_test_transfer){
        {.node = link_test->leads,
         .label = {.round = link_test->round, .tag = part},
         .data = places[part],
         .bytes = part == PART_DATA ? link_test->size : sizeof(uint64_t),
         .eager = part != PART_DATA,
         .done = on_done},
        link_test};
    link_test->pending++;
    (link_test->leads == (part == PART_RECEIPT) ? net_receive : net_send)(link_test->net_comm,
                                                                          &transfer->base);
}

static void round_begin(struct link_test *link_test)
{
    link_test->round++;
    link_test->round_began = clock_now();
    link_test_post(link_test, PART_SIZE);
    if (link_test->leads && link_test->size)
        link_test_post(link_test, PART_DATA);
    if (link_test->leads)
        link_test_post(link_test, PART_RECEIPT);
}

static int time_compare(const void *first, const void *second)
{
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

/* Records the round that is over and chooses the next one's size. False if there is none. */
static bool leader_advance(struct link_test *link_test)
{
    struct link_test_report *report = &link_test->report;
    uint64_t now = clock_now(), took = max_u64(now - link_test->round_began, 1);
    if (link_test->size) {
        double rate = (double)link_test->size * SECOND / (double)took;
        if (rate > report->bytes_per_second)
            report->bytes_per_second = rate;
        link_test->size = min_u64(2 * link_test->size, LINK_TEST_MOST_BYTES);
        return now - link_test->phase_began < BANDWIDTH_TIME;
    }
    if (link_test->round == 1) { /* It has made the link. */
        engine_tell_control(&link_test->ready, tell_ready);
        link_test->phase_began = now;
        return true;
    }
    link_test->samples[link_test->sample_count++] = took;
    if (link_test->sample_count == LATENCY_ROUNDS || now - link_test->phase_began > LATENCY_TIME) {
        qsort(link_test->samples, link_test->sample_count, sizeof *link_test->samples,
              time_compare);
        report->round_trip = link_test->samples[link_test->sample_count / 2];
        link_test->size = FIRST_BYTES;
        link_test->phase_began = now;
    }
    return true;
}

static void follower_advance(struct link_test *link_test, enum part finished)
{
    if (link_test->size > LINK_TEST_MOST_BYTES)
        on_lost(link_test, 0, "it announced more data than a ping may have");
    else if (finished == PART_RECEIPT)
        round_begin(link_test);
    else
        link_test_post(link_test,
                       finished == PART_SIZE && link_test->size ? PART_DATA : PART_RECEIPT);
}

static void on_done(struct net_transfer *transfer, bool delivered)
{
    struct link_test *link_test =
        CONTAINER_OF(transfer, struct link_test_transfer, base)->link_test;
    if (!delivered)
        on_lost(link_test, 0, "a transfer was not delivered");
    if (--link_test->pending)
        return;
    if (link_test->closing)
        engine_tell_control(&link_test->closed, tell_closed);
    else if (link_test->over)
        return;
    else if (!link_test->leads)
        follower_advance(link_test, (enum part)transfer->label.tag);
    else
        (leader_advance(link_test) ? round_begin : link_test_end)(link_test);
}

static void run_open(struct message *message)
{
    struct link_test *link_test = CONTAINER_OF(message, struct link_test, open);
    if (net_comm_open(engine_net(), link_test->id, link_test->net_addresses, 2, !link_test->leads,
                      on_lost, link_test, &link_test->net_comm, &link_test->report.err)) {
        link_test->net_comm = NULL;
        link_test_end(link_test);
        return;
    }
    if (!link_test->leads)
        engine_tell_control(&link_test->ready, tell_ready);
    round_begin(link_test);
}

static void run_close(struct message *message)
{
    struct link_test *link_test = CONTAINER_OF(message, struct link_test, close);
    link_test->over = link_test->closing = true;
    net_comm_close(link_test->net_comm);
    if (!link_test->pending)
        engine_tell_control(&link_test->closed, tell_closed);
}

/* --- Orders --- */

struct link_test *link_test_open(uint64_t id, const struct net_address net_addresses[2], bool leads,
                                 const struct link_test_listener *listener, void *context)
{
    struct link_test *link_test = malloc(sizeof *link_test);
    void *data = calloc(1, LINK_TEST_MOST_BYTES);
    if (!link_test || !data) {
        free(link_test);
        free(data);
        return NULL;
    }
    *link_test = (struct link_test){.listener = listener,
                                    .context = context,
                                    .id = id,
                                    .net_addresses = {net_addresses[0], net_addresses[1]},
                                    .leads = leads,
                                    .data = data};
    service_hold();
    engine_post(&link_test->open, run_open);
    return link_test;
}

void link_test_close(struct link_test *link_test)
{
    if (!link_test)
        return;
    link_test->listener = NULL;
    engine_post(&link_test->close, run_close);
}
