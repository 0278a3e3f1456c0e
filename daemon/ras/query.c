#include "daemon/ras/query.h"

#include "daemon/core/json.h"
#include "daemon/ras/history.h"
#include "daemon/ras/inspection.h"
#include "daemon/telemetry/status.h"

#define ANSWER_MS 1000
#define MAX_INQUIRIES_PER_USER 16
/* From other nodes. With the rest it must fit what a session may leave unread. */
#define MOST_ANSWER_BYTES (12 * MIB)
/* Large jobs get fewer calls of each rank. */
#define MOST_CALLS_SHOWN 32768

/* A question under way: to a communicator's nodes, or to the coordinator about a join. */
struct summons {
    uint64_t communicator, ticket;
    json_t *join;
    bool *answered; /* [node] */
    uint32_t node_count;
};

struct inquiry {
    struct session_errand base;
    struct list node;
    uv_timer_t timer;
    Colld__Peer__Question question;
    json_t *charts, *joins;
    struct summons *entries;
    size_t entry_count, awaited, bytes;
};

static struct list inquiries = {&inquiries, &inquiries};

static void charts_append(json_t *charts, struct communicator *communicator,
                          const Colld__Peer__Question *question)
{
    if (!question->calls) {
        examination_run(communicator, question->id, question->watch_ms, charts);
        return;
    }
    CLEANUP(free_pointer) struct chart *chart = chart_take(communicator, question->calls);
    if (chart)
        json_array_append_new(charts, chart_describe(chart, question->calls));
}

void inquiry_answer(struct communicator *communicator, const Colld__Peer__Question *question)
{
    json_auto_t *charts = json_array();
    charts_append(charts, communicator, question);
    CLEANUP(free_pointer) char *text = json_dumps(charts, JSON_COMPACT);
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = question->id;
    answer.asker = question->asker;
    answer.json = text;
    if (text && strlen(text) < MOST_ANSWER_BYTES)
        communicator_tell(communicator, PEER_BODY(ANSWER), &answer);
}

/* --- Finishing --- */

static json_t *describe_ranks(const uint32_t *ranks, size_t count)
{
    json_t *all = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(all, json_integer(ranks[i]));
    return all;
}

static void silent_append(json_t *silent, const struct summons *entry, const struct roster *roster)
{
    const struct placement *placement = &roster->placement;
    for (uint32_t node = 0; node < entry->node_count; node++)
        if (!entry->answered[node])
            json_array_append_new(silent,
                                  json_pack("{s:o, s:s, s:o}", "id", json_id(roster->id), "node",
                                            roster->nodes[node].name, "ranks",
                                            describe_ranks(placement_ranks(placement, node),
                                                           placement_members(placement, node))));
}

static json_t *describe_silent(const struct inquiry *inquiry)
{
    json_t *silent = json_array();
    for (size_t i = 0; inquiry->awaited && i < inquiry->entry_count; i++)
        list_for_each(struct communicator, communicator, communicators_all(), node)
            if (communicator->roster.id == inquiry->entries[i].communicator &&
                communicator->roster.placement.node_count == inquiry->entries[i].node_count)
                silent_append(silent, &inquiry->entries[i], &communicator->roster);
    return silent;
}

static void on_closed(uv_handle_t *handle)
{
    session_errand_free(&CONTAINER_OF(handle, struct inquiry, timer)->base);
}

static void inquiry_finish(uv_timer_t *timer)
{
    static const struct fault too_much = {COLL_ERR_LIMIT,
                                          "the answer is too large: name one communicator"};
    struct inquiry *inquiry = CONTAINER_OF(timer, struct inquiry, timer);
    if (inquiry->bytes > MOST_ANSWER_BYTES)
        session_refuse(inquiry->base.session, inquiry->base.ask, &too_much);
    else
        status_reply(inquiry->base.session, inquiry->base.ask,
                     json_pack("{s:i, s:s, s:O, s:O, s:o}", "format", JSON_FORMAT, "node",
                               service.node, "charts", inquiry->charts, "joins", inquiry->joins,
                               "silent", describe_silent(inquiry)));
    json_decref(inquiry->charts);
    json_decref(inquiry->joins);
    for (size_t i = 0; i < inquiry->entry_count; i++)
        free(inquiry->entries[i].answered);
    free(inquiry->entries);
    list_remove(&inquiry->node);
    uv_close((uv_handle_t *)timer, on_closed);
}

void inquiries_close(void)
{
    list_for_each(struct inquiry, inquiry, &inquiries, node)
        inquiry_finish(&inquiry->timer);
}

static void inquiry_note(struct inquiry *inquiry, struct summons *entry,
                         const Colld__Peer__Answer *answer)
{
    if (answer->node >= entry->node_count || entry->answered[answer->node])
        return;
    entry->answered[answer->node] = true;
    inquiry->awaited--;
    inquiry->bytes += strlen(answer->json);
    if (entry->join) {
        json_object_set_new(entry->join, "missing",
                            describe_ranks(answer->missing, min_u64(answer->n_missing, MAX_RANKS)));
    } else if (inquiry->bytes <= MOST_ANSWER_BYTES) {
        json_auto_t *charts = json_loads(answer->json, 0, NULL);
        json_array_extend(inquiry->charts, charts);
    }
    if (!inquiry->awaited)
        inquiry_finish(&inquiry->timer);
}

void inquiry_take_answer(uint64_t communicator, const Colld__Peer__Answer *answer)
{
    list_for_each(struct inquiry, inquiry, &inquiries, node) {
        for (size_t i = 0; inquiry->question.id == answer->id && i < inquiry->entry_count; i++) {
            struct summons *entry = &inquiry->entries[i];
            if (entry->communicator == communicator && entry->ticket == answer->ticket) {
                inquiry_note(inquiry, entry, answer);
                return;
            }
        }
    }
}

/* --- Asking --- */

/* Returns NULL if memory runs out. */
static struct summons *inquiry_await(struct inquiry *inquiry, struct summons entry)
{
    struct summons *entries =
        reallocarray(inquiry->entries, inquiry->entry_count + 1, sizeof *entries);
    if (!entries)
        return NULL;
    inquiry->entries = entries;
    if (!(entry.answered = calloc(entry.node_count, sizeof *entry.answered)))
        return NULL;
    inquiry->awaited += entry.node_count;
    entries[inquiry->entry_count] = entry;
    return &entries[inquiry->entry_count++];
}

static void inquiry_ask_nodes(struct inquiry *inquiry, struct communicator *communicator)
{
    const struct roster *roster = &communicator->roster;
    charts_append(inquiry->charts, communicator, &inquiry->question);
    if (roster->placement.node_count == 1 || !communicator->uplink)
        return;
    struct summons *entry = inquiry_await(
        inquiry, (struct summons){roster->id, .node_count = roster->placement.node_count});
    if (!entry)
        return;
    entry->answered[roster->self] = true;
    inquiry->awaited--;
    communicator_tell(communicator, PEER_BODY(QUESTION), &inquiry->question);
}

static bool same_join(const struct membership *a, const struct membership *b)
{
    if (a->predecessor || b->predecessor)
        return a->predecessor && b->predecessor &&
               a->predecessor->communicator == b->predecessor->communicator;
    return a->session->user == b->session->user && a->spare == b->spare && a->launch == b->launch &&
           !strcmp(a->name, b->name) && !strcmp(a->token, b->token);
}

/* A join is described once, for the first of its ranks here. */
static bool join_is_described(const struct membership *membership)
{
    list_for_each(struct membership, other, &membership->uplink->memberships, of_uplink) {
        if (other == membership)
            break;
        if (same_join(other, membership))
            return true;
    }
    return false;
}

static bool json_array_holds(const json_t *array, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_equal(json_array_get(array, i), value))
            return true;
    return false;
}

static void inquiry_ask_about_join(struct inquiry *inquiry, const struct membership *membership)
{
    struct uplink *uplink = membership->uplink;
    if (!membership_is_unanswered(membership) && join_is_described(membership))
        return;
    char obstacle[FAULT_TEXT_SIZE] = "";
    membership_explain(membership, obstacle, sizeof obstacle);
    json_t *join =
        json_pack("{s:o, s:b, s:I, s:I, s:o}", "name", json_text(membership->name), "shrink",
                  membership->predecessor != NULL, "user", json_count(membership->session->user),
                  "size", json_count(membership->size), "obstacle", json_text(obstacle));
    if (membership_is_unanswered(membership) && json_array_holds(inquiry->joins, join)) {
        json_decref(join);
        return;
    }
    if (json_array_append_new(inquiry->joins, join) || !membership->enrolled ||
        !inquiry_await(inquiry, (struct summons){0, membership->handle, join, NULL, 1}))
        return;
    Colld__Peer__Question question = inquiry->question;
    question.ticket = membership->handle;
    if (membership->predecessor)
        question.shrinks = membership->predecessor->communicator->roster.id;
    peer_send(&uplink->peer, 0, PEER_BODY(QUESTION), &question);
}

static void inquiry_ask_about_joins(struct inquiry *inquiry, const char *selector)
{
    list_for_each(struct session, session, sessions_all(), node)
        list_for_each(struct membership, membership, &session->memberships, of_session)
            if (membership_is_gathering(membership) &&
                session_may_see(inquiry->base.session, session->user) &&
                selector_matches(selector, membership->name, 0))
                inquiry_ask_about_join(inquiry, membership);
}

static bool inquiry_covers(const struct inquiry *inquiry, const char *selector,
                           const struct communicator *communicator)
{
    return session_may_see(inquiry->base.session, communicator->user) &&
           selector_matches(selector, communicator->name, communicator->roster.id);
}

static void inquiry_launch(struct inquiry *inquiry, const char *selector)
{
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (inquiry_covers(inquiry, selector, communicator))
            inquiry_ask_nodes(inquiry, communicator);
    if (inquiry->awaited)
        uv_timer_start(&inquiry->timer, inquiry_finish, ANSWER_MS, 0);
    else
        inquiry_finish(&inquiry->timer);
}

/* Splits the argument. Returns NULL if it has refused the ask. */
static struct inquiry *inquiry_new(struct session *session, uint64_t ask, const char *argument,
                                   uint64_t *number, const char **selector)
{
    static const struct fault invalid = {COLL_ERR_INVALID, "the topic needs a number"};
    static const struct fault busy = {COLL_ERR_LIMIT, "colld already answers too many questions"};
    char *rest;
    *number = strtoull(argument, &rest, 10);
    *selector = rest + (*rest == ' ');
    unsigned open = 0;
    list_for_each(struct inquiry, other, &inquiries, node)
        open += other->base.session->user == session->user;
    if (rest == argument || open >= MAX_INQUIRIES_PER_USER) {
        session_refuse(session, ask, rest == argument ? &invalid : &busy);
        return NULL;
    }
    struct inquiry *inquiry = session_errand_new(session, ask, sizeof *inquiry);
    if (!inquiry)
        return NULL;
    colld__peer__question__init(&inquiry->question);
    inquiry->question.id = random_id();
    inquiry->charts = json_array();
    inquiry->joins = json_array();
    list_append(&inquiries, &inquiry->node);
    uv_timer_init(&service.loop, &inquiry->timer);
    return inquiry;
}

void inquiry_examine(struct session *session, uint64_t ask, const char *argument)
{
    uint64_t watch_ms;
    const char *selector;
    struct inquiry *inquiry = inquiry_new(session, ask, argument, &watch_ms, &selector);
    if (!inquiry)
        return;
    inquiry->question.watch_ms = watch_ms;
    inquiry_ask_about_joins(inquiry, selector);
    inquiry_launch(inquiry, selector);
}

static bool inquiry_covers_chart(const struct inquiry *inquiry, const char *selector,
                                 const struct chart *chart)
{
    return session_may_see(inquiry->base.session, chart->user) &&
           selector_matches(selector, chart->name, chart->id);
}

void inquiry_history(struct session *session, uint64_t ask, const char *argument)
{
    uint64_t calls, ranks = 1;
    const char *selector;
    struct inquiry *inquiry = inquiry_new(session, ask, argument, &calls, &selector);
    if (!inquiry)
        return;
    const struct list *archive = archive_charts();
    list_for_each(struct chart, chart, archive, node)
        ranks += inquiry_covers_chart(inquiry, selector, chart) ? chart->members : 0;
    list_for_each(struct communicator, communicator, communicators_all(), node)
        if (inquiry_covers(inquiry, selector, communicator))
            ranks += communicator->roster.placement.size;
    inquiry->question.calls = (uint32_t)max_u64(min_u64(calls, MOST_CALLS_SHOWN / ranks), 1);
    list_for_each(struct chart, chart, archive, node)
        if (inquiry_covers_chart(inquiry, selector, chart))
            json_array_append_new(inquiry->charts, chart_describe(chart, inquiry->question.calls));
    inquiry_launch(inquiry, selector);
}
