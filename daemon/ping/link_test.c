#include "daemon/ping/link_test.h"

#include "daemon/engine/engine.h"
#include "daemon/service.h"

#define LATENCY_ROUNDS 1000
#define LATENCY_TIME (200 * MILLISECOND)
#define BANDWIDTH_TIME (400 * MILLISECOND)
#define FIRST_BYTES (64 * KIB) /* doubled each round, so that a slow link is not flooded */

enum part { PART_SIZE, PART_DATA, PART_RECEIPT, PART_COUNT };

struct probe_transfer {
    struct net_transfer base;
    struct probe *probe;
};

struct probe {
    const struct probe_listener *listener; /* the control loop's own; NULL once closed */
    void *context;
    struct message open, close, ready, ended, closed;

    uint64_t id;
    struct net_card cards[2];
    bool leads, over, closing;
    struct net_channel *channel;
    struct probe_transfer transfers[PART_COUNT];
    unsigned pending;
    uint32_t round;
    uint64_t size, receipt; /* as they travel */
    void *data;

    uint64_t round_began, phase_began;
    size_t sample_count;
    uint64_t samples[LATENCY_ROUNDS];
    struct probe_report report;
};

/* --- On the control loop --- */

static void tell_ready(struct message *message)
{
    struct probe *probe = CONTAINER_OF(message, struct probe, ready);
    if (probe->listener)
        probe->listener->ready(probe->context);
}

static void tell_ended(struct message *message)
{
    struct probe *probe = CONTAINER_OF(message, struct probe, ended);
    if (probe->listener)
        probe->listener->ended(probe->context, &probe->report);
}

static void tell_closed(struct message *message)
{
    struct probe *probe = CONTAINER_OF(message, struct probe, closed);
    free(probe->data);
    free(probe);
    service_release();
}

/* --- On the engine --- */

static void probe_end(struct probe *probe)
{
    if (probe->over)
        return;
    probe->over = true;
    if (probe->channel)
        probe->report.path_count =
            net_channel_paths(probe->channel, probe->leads, probe->report.paths);
    engine_tell_control(&probe->ended, tell_ended);
}

static void on_lost(void *context, UNUSED uint32_t node, const char *why)
{
    struct probe *probe = context;
    if (!probe->over)
        fault_format(&probe->report.fault, COLL_ERR_NETWORK, "%s", why);
    probe_end(probe);
}

static void on_done(struct net_transfer *transfer, bool delivered);

static void probe_post(struct probe *probe, enum part part)
{
    void *const places[PART_COUNT] = {&probe->size, probe->data, &probe->receipt};
    struct probe_transfer *transfer = &probe->transfers[part];
    *transfer =
        (struct probe_transfer){{.node = probe->leads,
                                 .label = {.round = probe->round, .tag = part},
                                 .data = places[part],
                                 .bytes = part == PART_DATA ? probe->size : sizeof(uint64_t),
                                 .eager = part != PART_DATA,
                                 .done = on_done},
                                probe};
    probe->pending++;
    (probe->leads == (part == PART_RECEIPT) ? net_receive : net_send)(probe->channel,
                                                                      &transfer->base);
}

static void round_begin(struct probe *probe)
{
    probe->round++;
    probe->round_began = clock_now();
    probe_post(probe, PART_SIZE);
    if (probe->leads && probe->size)
        probe_post(probe, PART_DATA);
    if (probe->leads)
        probe_post(probe, PART_RECEIPT);
}

static int time_compare(const void *first, const void *second)
{
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

/* Records the round that is over and chooses the next one's size. False if there is none. */
static bool leader_advance(struct probe *probe)
{
    struct probe_report *report = &probe->report;
    uint64_t now = clock_now(), took = max_u64(now - probe->round_began, 1);
    if (probe->size) {
        double rate = (double)probe->size * SECOND / (double)took;
        if (rate > report->bytes_per_second)
            report->bytes_per_second = rate;
        probe->size = min_u64(2 * probe->size, PROBE_MOST_BYTES);
        return now - probe->phase_began < BANDWIDTH_TIME;
    }
    if (probe->round == 1) { /* It has made the link. */
        engine_tell_control(&probe->ready, tell_ready);
        probe->phase_began = now;
        return true;
    }
    probe->samples[probe->sample_count++] = took;
    if (probe->sample_count == LATENCY_ROUNDS || now - probe->phase_began > LATENCY_TIME) {
        qsort(probe->samples, probe->sample_count, sizeof *probe->samples, time_compare);
        report->round_trip = probe->samples[probe->sample_count / 2];
        probe->size = FIRST_BYTES;
        probe->phase_began = now;
    }
    return true;
}

static void follower_advance(struct probe *probe, enum part finished)
{
    if (probe->size > PROBE_MOST_BYTES)
        on_lost(probe, 0, "it announced more data than a ping may have");
    else if (finished == PART_RECEIPT)
        round_begin(probe);
    else
        probe_post(probe, finished == PART_SIZE && probe->size ? PART_DATA : PART_RECEIPT);
}

static void on_done(struct net_transfer *transfer, bool delivered)
{
    struct probe *probe = CONTAINER_OF(transfer, struct probe_transfer, base)->probe;
    if (!delivered)
        on_lost(probe, 0, "a transfer was not delivered");
    if (--probe->pending)
        return;
    if (probe->closing)
        engine_tell_control(&probe->closed, tell_closed);
    else if (probe->over)
        return;
    else if (!probe->leads)
        follower_advance(probe, (enum part)transfer->label.tag);
    else
        (leader_advance(probe) ? round_begin : probe_end)(probe);
}

static void run_open(struct message *message)
{
    struct probe *probe = CONTAINER_OF(message, struct probe, open);
    if (net_channel_open(engine_net(), probe->id, probe->cards, 2, !probe->leads, on_lost, probe,
                         &probe->channel, &probe->report.fault)) {
        probe->channel = NULL;
        probe_end(probe);
        return;
    }
    if (!probe->leads)
        engine_tell_control(&probe->ready, tell_ready);
    round_begin(probe);
}

static void run_close(struct message *message)
{
    struct probe *probe = CONTAINER_OF(message, struct probe, close);
    probe->over = probe->closing = true;
    net_channel_close(probe->channel);
    if (!probe->pending)
        engine_tell_control(&probe->closed, tell_closed);
}

/* --- Orders --- */

struct probe *probe_open(uint64_t id, const struct net_card cards[2], bool leads,
                         const struct probe_listener *listener, void *context)
{
    struct probe *probe = malloc(sizeof *probe);
    void *data = calloc(1, PROBE_MOST_BYTES);
    if (!probe || !data) {
        free(probe);
        free(data);
        return NULL;
    }
    *probe = (struct probe){.listener = listener,
                            .context = context,
                            .id = id,
                            .cards = {cards[0], cards[1]},
                            .leads = leads,
                            .data = data};
    service_hold();
    engine_post(&probe->open, run_open);
    return probe;
}

void probe_close(struct probe *probe)
{
    if (!probe)
        return;
    probe->listener = NULL;
    engine_post(&probe->close, run_close);
}
