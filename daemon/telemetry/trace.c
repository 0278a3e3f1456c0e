#include "daemon/telemetry/trace.h"

#include "daemon/core/json.h"
#include "daemon/ras/job.h"
#include "daemon/ras/query.h"
#include "daemon/ras/selector.h"
#include "daemon/session/pending_rpc.h"
#include "daemon/telemetry/recording.h"

/* With the node's own calls, these keep the answer within what a session may have unsent. */
#define CALLS_FROM_OTHERS 65536
#define MOST_BYTES_FROM_OTHERS (8 * MIB)
#define FEWEST_CALLS_OF_A_NODE 64

#define PARTS_TIME (3 * SECOND) /* for the other nodes to answer, after the end */
#define QUICK_READINGS 8        /* of the clocks, one in each tick after a node was first asked */
#define READING_INTERVAL (500 * MILLISECOND)

struct trace {
    struct pending_rpc base;
    struct list node;
    uv_timer_t timer;
    char selector[MAX_NAME_BYTES + 1];
    uint64_t id, until;
    struct recording recording;
    bool stopped; /* it only waits for the parts */

    size_t awaited, left_out, part_bytes;
    uint32_t most_nodes; /* of any communicator so far */
    unsigned quick_readings;
    uint64_t next_reading;
    json_t *parts;  /* as the text that they came in */
    json_t *clocks; /* by daemon: the best reading of each half, or null */
    char *answer;
};

static struct list traces = {&traces, &traces};

/* --- The other nodes --- */

static bool trace_goes_through(const struct trace *trace, const struct communicator *communicator)
{
    return communicator->rank_map.placement.node_count > 1 && communicator->coord_conn &&
           session_may_see(trace->base.session, communicator->user) &&
           selector_picks_job(trace->selector, communicator);
}

static void trace_ask(const struct trace *trace, const struct communicator *communicator,
                      Colld__Peer__Question__Kind kind)
{
    uint64_t now = clock_now();
    Colld__Peer__Question question = COLLD__PEER__QUESTION__INIT;
    question.id = trace->id;
    question.kind = kind;
    question.selector = (char *)trace->selector;
    question.watch_ms = (max_u64(trace->until, now) - now) / MILLISECOND;
    question.calls =
        (uint32_t)max_u64(CALLS_FROM_OTHERS / (trace->most_nodes - 1), FEWEST_CALLS_OF_A_NODE);
    question.asked_at = kind == QUESTION(TRACE) ? 0 : now;
    control_conn_send(&communicator->coord_conn->conn, communicator->rank_map.id,
                      PEER_BODY(QUESTION), &question);
}

static void trace_ask_all(const struct trace *trace, Colld__Peer__Question__Kind kind)
{
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (trace_goes_through(trace, communicator))
            trace_ask(trace, communicator, kind);
}

static void trace_note_clock(struct trace *trace, const Colld__Peer__Answer *answer)
{
    char daemon[ID_TEXT_SIZE];
    uint64_t round_trip = clock_now() - answer->asked_at, at = answer->asked_at + round_trip / 2;
    if (!json_object_get(trace->clocks, id_format(daemon, answer->daemon)))
        json_object_set_new(trace->clocks, daemon, json_pack("[n, n]"));
    json_t *halves = json_object_get(trace->clocks, daemon);
    size_t half = at > trace->recording.started / 2 + trace->until / 2;
    const json_t *best = json_object_get(json_array_get(halves, half), "round_trip_ns");
    if (!best || json_count(round_trip) < json_integer_value(best))
        json_array_set_new(halves, half,
                           json_pack("{s:I, s:I, s:I}", "here_ns", json_count(at), "there_ns",
                                     json_count(answer->clock), "round_trip_ns",
                                     json_count(round_trip)));
}

static void trace_note_part(struct trace *trace, const char *json)
{
    size_t bytes = strlen(json);
    trace->awaited -= trace->awaited > 0;
    trace->part_bytes += bytes;
    if (bytes && (trace->part_bytes > MOST_BYTES_FROM_OTHERS ||
                  json_array_append_new(trace->parts, json_string_nocheck(json))))
        trace->left_out++;
}

/* The coordinator answers any question with nothing for a node whose ranks have all gone. */
void traces_take_answer(const Colld__Peer__Answer *answer)
{
    list_for_each(struct trace, trace, &traces, node) {
        if (trace->id != answer->id || uv_is_closing((uv_handle_t *)&trace->timer))
            continue;
        if (answer->daemon)
            trace_note_clock(trace, answer);
        else if (!answer->asked_at)
            trace_note_part(trace, answer->json);
    }
}

static void trace_count_nodes(struct trace *trace, const struct communicator *communicator)
{
    if (trace_goes_through(trace, communicator))
        trace->most_nodes =
            (uint32_t)max_u64(trace->most_nodes, communicator->rank_map.placement.node_count);
}

static void trace_adopt(struct trace *trace, const struct communicator *communicator)
{
    if (session_may_see(trace->base.session, communicator->user) &&
        selector_picks(trace->selector, communicator))
        recording_adopt(&trace->recording, communicator);
    if (!trace_goes_through(trace, communicator))
        return;
    trace_count_nodes(trace, communicator);
    trace->awaited += communicator->rank_map.placement.node_count - 1;
    trace->quick_readings = QUICK_READINGS;
    trace_ask(trace, communicator, QUESTION(TRACE));
    trace_ask(trace, communicator, QUESTION(CLOCK));
}

void traces_adopt(const struct communicator *communicator)
{
    list_for_each(struct trace, trace, &traces, node)
        if (!trace->stopped)
            trace_adopt(trace, communicator);
}

/* --- Ending --- */

static void trace_write_answer(struct work_item *work_item)
{
    struct trace *trace = CONTAINER_OF(work_item, struct trace, base.work_item);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t unix_time = (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
    json_auto_t *document = recording_describe(&trace->recording);
    json_object_update_new(
        document,
        json_pack("{s:I, s:O, s:O, s:I}", "started_unix_us",
                  json_count((unix_time - (clock_now() - trace->recording.started)) / MICROSECOND),
                  "parts", trace->parts, "clocks", trace->clocks, "parts_missing",
                  json_count(trace->awaited + trace->left_out)));
    trace->answer = document ? json_dumps(document, JSON_COMPACT) : NULL;
}

static void trace_free(struct trace *trace)
{
    free(trace->answer);
    recording_clear(&trace->recording);
    json_decref(trace->parts);
    json_decref(trace->clocks);
    pending_rpc_free(&trace->base);
}

static void trace_answer(struct work_item *work_item)
{
    struct trace *trace = CONTAINER_OF(work_item, struct trace, base.work_item);
    session_reply_text(trace->base.session, trace->base.rpc_id, trace->answer);
    list_remove(&trace->node);
    trace_free(trace);
}

static void on_closed(uv_handle_t *handle)
{
    struct trace *trace = CONTAINER_OF(handle, struct trace, timer);
    work_item_start(&trace->base.work_item, trace_write_answer, trace_answer);
}

static void trace_stop(struct trace *trace)
{
    trace->stopped = true;
    trace->until = min_u64(trace->until, clock_now());
    recording_stop(&trace->recording);
    trace_ask_all(trace, QUESTION(TRACE_END));
}

static void trace_advance(struct trace *trace, uint64_t now)
{
    recording_collect(&trace->recording);
    if (trace->quick_readings || now >= trace->next_reading) {
        trace->quick_readings -= trace->quick_readings > 0;
        trace->next_reading = now + READING_INTERVAL;
        trace_ask_all(trace, QUESTION(CLOCK));
    }
    if (trace->recording.full || now >= trace->until || !trace->base.session->connection)
        trace_stop(trace);
}

static void on_tick(uv_timer_t *timer)
{
    struct trace *trace = CONTAINER_OF(timer, struct trace, timer);
    uint64_t now = clock_now();
    if (!trace->stopped)
        trace_advance(trace, now);
    if (trace->stopped &&
        (!trace->awaited || now >= trace->until + PARTS_TIME || !trace->base.session->connection))
        uv_close((uv_handle_t *)timer, on_closed);
}

/* --- Starting --- */

/* One for each user. An administrator's is never turned away for others'. */
static bool trace_may_start(const struct session *session)
{
    size_t count = 0;
    list_for_each(struct trace, trace, &traces, node) {
        const struct session *other = trace->base.session;
        if (other->user == session->user && other->admin == session->admin)
            return false;
        count++;
    }
    return count < MAX_TRACES || session->admin;
}

static coll_status trace_check(const struct session *session, const char *argument,
                               uint64_t *milliseconds, const char **name, struct error *err)
{
    char number[24];
    size_t length = strcspn(argument, " ");
    snprintf(number, sizeof number, "%.*s", (int)length, argument);
    *name = argument + length + (argument[length] != 0);
    if (!text_to_number(number, LONGEST_TRACE_MS, milliseconds) || strlen(*name) > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID,
                         "a trace takes a time of up to 1 h, and a name of up to %d bytes",
                         MAX_NAME_BYTES);
    if (!trace_may_start(session))
        return error_set(err, COLL_ERR_LIMIT,
                         "colld takes one trace a user and %d in all at a time: try again later",
                         MAX_TRACES);
    return COLL_OK;
}

void trace_query(struct session *session, uint64_t rpc_id, const char *argument)
{
    uint64_t milliseconds = 0;
    const char *selector;
    struct error err;
    if (trace_check(session, argument, &milliseconds, &selector, &err)) {
        session_refuse(session, rpc_id, &err);
        return;
    }
    struct trace *trace = pending_rpc_new(session, rpc_id, sizeof *trace);
    if (!trace)
        return;
    if (!recording_start(&trace->recording, MAX_TRACED_CALLS)) {
        session_refuse(session, rpc_id, &out_of_memory);
        trace_free(trace);
        return;
    }
    memcpy(trace->selector, selector, strlen(selector) + 1);
    trace->id = random_id();
    trace->until = trace->recording.started + milliseconds * MILLISECOND;
    trace->most_nodes = 2;
    trace->parts = json_array();
    trace->clocks = json_object();
    list_append(&traces, &trace->node);
    list_for_each(struct communicator, communicator, communicators_all(), node)
        trace_count_nodes(trace, communicator);
    list_for_each(struct communicator, communicator, communicators_all(), node)
        trace_adopt(trace, communicator);
    uv_timer_init(&service.loop, &trace->timer);
    uv_timer_start(&trace->timer, on_tick, COLLECT_INTERVAL_MS, COLLECT_INTERVAL_MS);
}
