#include "daemon/telemetry/trace_part.h"

#include "daemon/core/work_item.h"
#include "daemon/ras/job.h"
#include "daemon/ras/query.h"
#include "daemon/ras/selector.h"
#include "daemon/telemetry/recording.h"

#define MAX_TRACE_PARTS (2 * MAX_TRACES)
#define MOST_CARRIERS 64

struct trace_part {
    struct list node;
    uv_timer_t timer;
    struct work_item work_item;
    uint64_t id, until;
    uint64_t coordinator, route; /* the way back: a daemon's id, and the number that it gave */
    char selector[MAX_NAME_BYTES + 1];
    uint64_t carriers[MOST_CARRIERS]; /* the communicators on which it was asked */
    size_t carrier_count;
    struct recording recording;
    char *json;
};

static struct list parts = {&parts, &parts};

static bool part_is_running(const struct trace_part *part)
{
    return !uv_is_closing((const uv_handle_t *)&part->timer);
}

static bool part_has_carrier(const struct trace_part *part, const struct communicator *communicator)
{
    for (size_t i = 0; i < part->carrier_count; i++)
        if (part->carriers[i] == communicator->rank_map.id)
            return true;
    return false;
}

static void part_consider(struct trace_part *part, const struct communicator *communicator)
{
    if (!part_is_running(part) || !selector_picks(part->selector, communicator))
        return;
    list_for_each(struct communicator, carrier, communicators_all(), node)
        if (part_has_carrier(part, carrier) && communicators_share_process(carrier, communicator))
            recording_adopt(&part->recording, communicator);
}

void trace_parts_adopt(const struct communicator *communicator)
{
    list_for_each(struct trace_part, part, &parts, node)
        part_consider(part, communicator);
}

static void part_write(struct work_item *work_item)
{
    struct trace_part *part = CONTAINER_OF(work_item, struct trace_part, work_item);
    json_auto_t *document = recording_describe(&part->recording);
    part->json = document ? json_dumps(document, JSON_COMPACT) : NULL;
}

/* The carriers may have ended by now, but the connection to their coordinator stays. */
static void part_send(struct work_item *work_item)
{
    struct trace_part *part = CONTAINER_OF(work_item, struct trace_part, work_item);
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = part->id;
    answer.route = part->route;
    answer.json = part->json;
    struct coord_conn *coord_conn = coord_conn_to(part->coordinator);
    if (coord_conn && part->json)
        control_conn_send(&coord_conn->conn, 0, PEER_BODY(ANSWER), &answer);
    recording_clear(&part->recording);
    list_remove(&part->node);
    free(part->json);
    free(part);
}

static void on_closed(uv_handle_t *handle)
{
    struct trace_part *part = CONTAINER_OF(handle, struct trace_part, timer);
    recording_stop(&part->recording);
    work_item_start(&part->work_item, part_write, part_send);
}

static void part_finish(struct trace_part *part)
{
    recording_collect(&part->recording);
    uv_close((uv_handle_t *)&part->timer, on_closed);
}

static void on_tick(uv_timer_t *timer)
{
    struct trace_part *part = CONTAINER_OF(timer, struct trace_part, timer);
    recording_collect(&part->recording);
    if (part->recording.full || clock_now() >= part->until || list_empty(&part->recording.comms))
        part_finish(part);
}

void trace_parts_close(void)
{
    list_for_each(struct trace_part, part, &parts, node)
        if (part_is_running(part))
            part_finish(part);
}

static struct trace_part *part_new(const struct communicator *carrier,
                                   const Colld__Peer__Question *question)
{
    size_t count = 0;
    list_for_each(struct trace_part, part, &parts, node)
        count++;
    struct trace_part *part = count < MAX_TRACE_PARTS ? calloc(1, sizeof *part) : NULL;
    if (!part)
        return NULL;
    if (!recording_start(&part->recording, min_u64(question->calls, MAX_TRACED_CALLS))) {
        recording_clear(&part->recording);
        free(part);
        return NULL;
    }
    part->id = question->id;
    part->route = question->route;
    part->coordinator = carrier->coord_conn->conn.daemon;
    part->until = clock_now() + min_u64(question->watch_ms, LONGEST_TRACE_MS) * MILLISECOND;
    snprintf(part->selector, sizeof part->selector, "%s", question->selector);
    list_append(&parts, &part->node);
    uv_timer_init(&service.loop, &part->timer);
    uv_timer_start(&part->timer, on_tick, COLLECT_INTERVAL_MS, COLLECT_INTERVAL_MS);
    return part;
}

static struct trace_part *part_find(uint64_t id)
{
    list_for_each(struct trace_part, part, &parts, node)
        if (part->id == id && part_is_running(part))
            return part;
    return NULL;
}

/* Returns false without a part. */
static bool part_add_carrier(struct trace_part *part, const struct communicator *carrier)
{
    if (!part)
        return false;
    if (part->carrier_count < MOST_CARRIERS)
        part->carriers[part->carrier_count++] = carrier->rank_map.id;
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (selector_picks(part->selector, communicator) &&
            communicators_share_process(carrier, communicator))
            recording_adopt(&part->recording, communicator);
    return true;
}

void trace_part_answer(struct communicator *carrier, const Colld__Peer__Question *question)
{
    struct trace_part *part = part_find(question->id);
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = question->id;
    answer.route = question->route;
    if (question->kind == QUESTION(TRACE_END)) {
        if (part)
            part_finish(part);
    } else if (question->kind == QUESTION(CLOCK)) {
        answer.daemon = service.id;
        answer.asked_at = question->asked_at;
        answer.clock = clock_now();
        communicator_tell(carrier, PEER_BODY(ANSWER), &answer);
    } else if (part_add_carrier(part, carrier)) {
        communicator_tell(carrier, PEER_BODY(ANSWER), &answer);
    } else {
        part_add_carrier(part_new(carrier, question), carrier); /* or the asker finds it missing */
    }
}
