#include "daemon/ras/query.h"

#include "daemon/core/json.h"
#include "daemon/ras/activity.h"
#include "daemon/ras/history.h"
#include "daemon/ras/inspection.h"
#include "daemon/ras/job.h"
#include "daemon/ras/selector.h"
#include "daemon/ras/stack.h"
#include "daemon/session/pending_rpc.h"

#define ANSWER_MS 1000
#define MAX_RAS_QUERIES_PER_USER 16
/* From other nodes. With the rest it must fit what a session may leave unread. */
#define MOST_ANSWER_BYTES (12 * MIB)
/* Large jobs get fewer calls of each rank. */
#define MOST_CALLS_SHOWN 32768

/* A question under way: to a communicator's nodes, or to the coordinator about a join. */
struct ras_question {
    uint64_t communicator, join_id;
    json_t *join;
    bool *answered; /* [node] */
    uint32_t node_count;
};

struct ras_query {
    struct pending_rpc base;
    struct list node;
    uv_timer_t timer;
    Colld__Peer__Question question;
    json_t *snapshots, *joins;
    struct ras_question *entries;
    size_t entry_count, awaited, bytes;
};

static struct list ras_queries = {&ras_queries, &ras_queries};

static json_t *describe_history(const struct communicator *communicator, uint32_t calls)
{
    CLEANUP(free_pointer) struct snapshot *snapshot = snapshot_take(communicator, calls);
    return snapshot ? snapshot_describe(snapshot, calls) : NULL;
}

/* Adds the communicator and the others of its processes, but none twice for one question. */
static void job_append(json_t *snapshots, const struct communicator *communicator,
                       const Colld__Peer__Question *question)
{
    list_for_each(struct communicator, other, communicators_all(), node) {
        if (other->notes.question == question->id ||
            !communicators_share_process(communicator, other))
            continue;
        other->notes.question = question->id;
        json_array_append_new(snapshots,
                              question->kind == QUESTION(ACTIVITY)
                                  ? activity_describe(other)
                                  : inspection_run(other, question->watch_ms, !question->route));
    }
}

static void snapshots_append(json_t *snapshots, const struct communicator *communicator,
                             const Colld__Peer__Question *question)
{
    if (question->calls)
        json_array_append_new(snapshots, describe_history(communicator, question->calls));
    else if (question->kind != QUESTION(STACK))
        job_append(snapshots, communicator, question);
    else if (question->daemon == service.id)
        json_array_append_new(
            snapshots, stack_describe(question->client, communicator->user, question->watch_ms));
}

void ras_query_answer(struct communicator *communicator, const Colld__Peer__Question *question)
{
    json_auto_t *snapshots = json_array();
    snapshots_append(snapshots, communicator, question);
    CLEANUP(free_pointer) char *text = json_dumps(snapshots, JSON_COMPACT);
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = question->id;
    answer.asker = question->asker;
    answer.json = text;
    if (text && strlen(text) < MOST_ANSWER_BYTES)
        communicator_tell(communicator, PEER_BODY(ANSWER), &answer);
}

/* --- Finishing --- */

static void silent_append(json_t *silent, const struct ras_question *entry,
                          const struct rank_map *rank_map)
{
    const struct placement *placement = &rank_map->placement;
    for (uint32_t node = 0; node < entry->node_count; node++)
        if (!entry->answered[node])
            json_array_append_new(silent,
                                  json_pack("{s:o, s:s, s:o}", "id", json_id(rank_map->id), "node",
                                            rank_map->nodes[node].name, "ranks",
                                            json_ranks(placement_ranks(placement, node),
                                                       placement_members(placement, node))));
}

static json_t *describe_silent(const struct ras_query *query)
{
    json_t *silent = json_array();
    for (size_t i = 0; query->awaited && i < query->entry_count; i++)
        list_for_each(struct communicator, communicator, communicators_all(), node)
            if (communicator->rank_map.id == query->entries[i].communicator &&
                communicator->rank_map.placement.node_count == query->entries[i].node_count)
                silent_append(silent, &query->entries[i], &communicator->rank_map);
    return silent;
}

static void on_closed(uv_handle_t *handle)
{
    pending_rpc_free(&CONTAINER_OF(handle, struct ras_query, timer)->base);
}

static void ras_query_finish(uv_timer_t *timer)
{
    static const struct error too_much = {COLL_ERR_LIMIT,
                                          "the answer is too large: name one communicator"};
    struct ras_query *query = CONTAINER_OF(timer, struct ras_query, timer);
    if (query->bytes > MOST_ANSWER_BYTES)
        session_refuse(query->base.session, query->base.rpc_id, &too_much);
    else
        session_reply_json(query->base.session, query->base.rpc_id,
                           json_pack("{s:i, s:o, s:s, s:O, s:O, s:o}", "format", JSON_FORMAT,
                                     "daemon", json_id(service.id), "node", service.node, "charts",
                                     query->snapshots, "joins", query->joins, "silent",
                                     describe_silent(query)));
    json_decref(query->snapshots);
    json_decref(query->joins);
    for (size_t i = 0; i < query->entry_count; i++)
        free(query->entries[i].answered);
    free(query->entries);
    list_remove(&query->node);
    uv_close((uv_handle_t *)timer, on_closed);
}

void ras_queries_close(void)
{
    list_for_each(struct ras_query, query, &ras_queries, node)
        ras_query_finish(&query->timer);
}

static void ras_query_note(struct ras_query *query, struct ras_question *entry,
                           const Colld__Peer__Answer *answer)
{
    if (answer->node >= entry->node_count || entry->answered[answer->node])
        return;
    entry->answered[answer->node] = true;
    query->awaited--;
    query->bytes += strlen(answer->json);
    if (entry->join) {
        json_object_set_new(entry->join, "missing",
                            json_ranks(answer->missing, min_u64(answer->n_missing, MAX_RANKS)));
    } else if (query->bytes <= MOST_ANSWER_BYTES) {
        json_auto_t *snapshots = json_loads(answer->json, 0, NULL);
        json_array_extend(query->snapshots, snapshots);
    }
    if (!query->awaited)
        ras_query_finish(&query->timer);
}

void ras_query_take_answer(uint64_t communicator, const Colld__Peer__Answer *answer)
{
    list_for_each(struct ras_query, query, &ras_queries, node) {
        for (size_t i = 0; query->question.id == answer->id && i < query->entry_count; i++) {
            struct ras_question *entry = &query->entries[i];
            if (entry->communicator == communicator && entry->join_id == answer->join_id) {
                ras_query_note(query, entry, answer);
                return;
            }
        }
    }
}

/* --- Asking --- */

/* Returns NULL if memory runs out. */
static struct ras_question *ras_query_await(struct ras_query *query, struct ras_question entry)
{
    struct ras_question *entries =
        reallocarray(query->entries, query->entry_count + 1, sizeof *entries);
    if (!entries)
        return NULL;
    query->entries = entries;
    if (!(entry.answered = calloc(entry.node_count, sizeof *entry.answered)))
        return NULL;
    query->awaited += entry.node_count;
    entries[query->entry_count] = entry;
    return &entries[query->entry_count++];
}

static void ras_query_ask_nodes(struct ras_query *query, struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    snapshots_append(query->snapshots, communicator, &query->question);
    if (rank_map->placement.node_count == 1 || !communicator->coord_conn)
        return;
    struct ras_question *entry = ras_query_await(
        query, (struct ras_question){rank_map->id, .node_count = rank_map->placement.node_count});
    if (!entry)
        return;
    entry->answered[rank_map->self] = true;
    query->awaited--;
    communicator_tell(communicator, PEER_BODY(QUESTION), &query->question);
}

static bool same_join(const struct membership *a, const struct membership *b)
{
    if (a->shrink.from || b->shrink.from)
        return a->shrink.from && b->shrink.from &&
               a->shrink.from->communicator == b->shrink.from->communicator;
    return a->session->user == b->session->user && a->join.spare == b->join.spare &&
           a->join.launch == b->join.launch && !strcmp(a->name, b->name) &&
           !strcmp(a->join.token, b->join.token);
}

/* A join is described once, for the first of its ranks here. */
static bool join_is_described(const struct membership *membership)
{
    list_for_each(struct membership, other, &membership->join.coord_conn->memberships,
                  join.of_coord_conn) {
        if (other == membership)
            break;
        if (same_join(other, membership))
            return true;
    }
    return false;
}

static bool same_at(const json_t *first, const json_t *second, const char *key)
{
    return json_equal(json_object_get(first, key), json_object_get(second, key));
}

static bool joins_hold(const json_t *joins, const json_t *join)
{
    size_t i;
    const json_t *other;
    json_array_foreach(joins, i, other)
        if (same_at(other, join, "name") && same_at(other, join, "user") &&
            same_at(other, join, "obstacle"))
            return true;
    return false;
}

static void join_add_details(json_t *join, const struct membership *membership)
{
    const struct membership *old = membership->shrink.from;
    const uint32_t *global_ranks =
        old ? old->communicator->rank_map.global_ranks : membership->labels.global_ranks;
    const struct coord_conn *coord_conn = membership->join.coord_conn;
    describe_labels(join, &membership->labels);
    if (coord_conn && !*coord_conn->coordinator && !service.nodes.accepted)
        json_object_set_new(join, "one_node", json_true());
    json_object_set_new(join, "waited_ms",
                        json_integer(json_count(membership_stalled_for(membership) / MILLISECOND)));
    if (global_ranks)
        json_object_set_new(join, "global_ranks",
                            json_ranks(global_ranks, old ? old->size : membership->size));
}

static void ras_query_ask_about_join(struct ras_query *query, const struct membership *membership)
{
    struct coord_conn *coord_conn = membership->join.coord_conn;
    if (!membership_is_unanswered(membership) && join_is_described(membership))
        return;
    char obstacle[ERROR_TEXT_SIZE] = "";
    membership_explain(membership, obstacle, sizeof obstacle);
    json_t *join =
        json_pack("{s:o, s:b, s:I, s:I, s:o}", "name", json_text(membership->name), "shrink",
                  membership->shrink.from != NULL, "user", json_count(membership->session->user),
                  "size", json_count(membership->size), "obstacle", json_text(obstacle));
    if (membership_is_unanswered(membership) && joins_hold(query->joins, join)) {
        json_decref(join);
        return;
    }
    join_add_details(join, membership);
    if (json_array_append_new(query->joins, join) || !membership->join.sent ||
        !ras_query_await(query, (struct ras_question){0, membership->handle, join, NULL, 1}))
        return;
    Colld__Peer__Question question = query->question;
    question.join_id = membership->handle;
    if (membership->shrink.from)
        question.shrinks = membership->shrink.from->communicator->rank_map.id;
    control_conn_send(&coord_conn->conn, 0, PEER_BODY(QUESTION), &question);
}

static void ras_query_ask_about_joins(struct ras_query *query, const char *selector)
{
    list_for_each(struct session, session, sessions_all(), node)
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (membership_is_in_rendezvous(membership) &&
                session_may_see(query->base.session, session->user) &&
                selector_matches(selector, membership->name, &membership->labels, 0))
                ras_query_ask_about_join(query, membership);
}

static bool ras_query_covers(const struct ras_query *query, const char *selector,
                             const struct communicator *communicator)
{
    return session_may_see(query->base.session, communicator->user) &&
           (query->question.calls ? selector_picks(selector, communicator)
                                  : selector_picks_job(selector, communicator));
}

static void ras_query_launch(struct ras_query *query, const char *selector)
{
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (ras_query_covers(query, selector, communicator))
            ras_query_ask_nodes(query, communicator);
    if (query->awaited)
        uv_timer_start(&query->timer, ras_query_finish, ANSWER_MS, 0);
    else
        ras_query_finish(&query->timer);
}

/* Splits the argument. Returns NULL if it has refused the RPC. */
static struct ras_query *ras_query_new(struct session *session, uint64_t rpc_id,
                                       const char *argument, uint64_t *number,
                                       const char **selector)
{
    static const struct error invalid = {COLL_ERR_INVALID, "the topic needs a number"};
    static const struct error busy = {COLL_ERR_LIMIT, "colld already answers too many questions"};
    char *rest;
    *number = strtoull(argument, &rest, 10);
    *selector = rest + (*rest == ' ');
    unsigned open = 0;
    list_for_each(struct ras_query, other, &ras_queries, node)
        open += other->base.session->user == session->user;
    if (rest == argument || open >= MAX_RAS_QUERIES_PER_USER) {
        session_refuse(session, rpc_id, rest == argument ? &invalid : &busy);
        return NULL;
    }
    struct ras_query *query = pending_rpc_new(session, rpc_id, sizeof *query);
    if (!query)
        return NULL;
    colld__peer__question__init(&query->question);
    query->question.id = random_id();
    query->snapshots = json_array();
    query->joins = json_array();
    list_append(&ras_queries, &query->node);
    uv_timer_init(&service.loop, &query->timer);
    return query;
}

void ras_query_inspect(struct session *session, uint64_t rpc_id, const char *argument)
{
    uint64_t watch_ms;
    const char *selector;
    struct ras_query *query = ras_query_new(session, rpc_id, argument, &watch_ms, &selector);
    if (!query)
        return;
    query->question.watch_ms = watch_ms;
    ras_query_ask_about_joins(query, selector);
    ras_query_launch(query, selector);
}

void ras_query_activity(struct session *session, uint64_t rpc_id, const char *argument)
{
    uint64_t unused;
    const char *selector;
    struct ras_query *query = ras_query_new(session, rpc_id, argument, &unused, &selector);
    if (!query)
        return;
    query->question.kind = QUESTION(ACTIVITY);
    ras_query_launch(query, selector);
}

void ras_query_stack(struct session *session, uint64_t rpc_id, const char *argument)
{
    char *rest;
    uint64_t daemon = strtoull(argument, &rest, 16), client = strtoull(rest, &rest, 10), age_ms;
    const char *selector;
    struct ras_query *query = ras_query_new(session, rpc_id, rest, &age_ms, &selector);
    if (!query)
        return;
    query->question.kind = QUESTION(STACK);
    query->question.daemon = daemon;
    query->question.client = client;
    query->question.watch_ms = age_ms;
    ras_query_launch(query, selector);
}

static bool ras_query_covers_snapshot(const struct ras_query *query, const char *selector,
                                      const struct snapshot *snapshot)
{
    return !snapshot->provisional && session_may_see(query->base.session, snapshot->user) &&
           selector_matches(selector, snapshot->name, &snapshot->labels, snapshot->id);
}

void ras_query_history(struct session *session, uint64_t rpc_id, const char *argument)
{
    uint64_t calls, ranks = 1;
    const char *selector;
    struct ras_query *query = ras_query_new(session, rpc_id, argument, &calls, &selector);
    if (!query)
        return;
    const struct list *history = history_snapshots();
    list_for_each(struct snapshot, snapshot, history, node)
        ranks += ras_query_covers_snapshot(query, selector, snapshot) ? snapshot->members : 0;
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (ras_query_covers(query, selector, communicator))
            ranks += communicator->rank_map.placement.size;
    query->question.calls = (uint32_t)max_u64(min_u64(calls, MOST_CALLS_SHOWN / ranks), 1);
    list_for_each(struct snapshot, snapshot, history, node)
        if (ras_query_covers_snapshot(query, selector, snapshot))
            json_array_append_new(query->snapshots,
                                  snapshot_describe(snapshot, query->question.calls));
    ras_query_launch(query, selector);
}
