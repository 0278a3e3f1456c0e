/*
 * Who waits for whom. A *wait* is a call that was under way at both looks; it leads to the ranks
 * that have not made theirs, and their processes lead on to the waits that they are in themselves.
 * All ranks in one collective share a wait, which keeps the graph as small as the job.
 */
#include "base/text.h"
#include "cli/ctl/doctor/diagnosis.h"

#include <string.h>

#define MOST_DETAILS 8
#define MOST_CYCLES 8

struct wait {
    struct job *job;
    const json_t *call;
    json_t *waiters, *awaited; /* arrays of ranks */
    long long waited_ms;

    enum { UNVISITED, ON_PATH, VISITED } mark;
    struct wait *from;              /* on the search's path */
    size_t next_awaited, next_wait; /* where the search goes on */
};

struct graph {
    struct snapshot_index *snapshot_index;
    struct wait *waits;
    size_t count;
    json_t **waits_of; /* [process]: an array of indices, or NULL */
};

static uint32_t number_in(const json_t *array, size_t index)
{
    return (uint32_t)json_integer_value(json_array_get(array, index));
}

/* The entry's pending call with that peer, or its collective if peer is NULL. */
static const json_t *entry_pending(const json_t *entry, const char *name, const json_t *peer,
                                   long long seq)
{
    size_t i;
    const json_t *call;
    json_array_foreach(json_object_get(entry, "pending"), i, call)
        if (count_at(call, "turn") == seq &&
            (peer ? json_equal(json_object_get(call, "peer"), peer) &&
                        !strcmp(text_at(call, "collective"), name)
                  : !is_set_at(call, "peer")))
            return call;
    return NULL;
}

static const json_t *call_peer(const json_t *call)
{
    return is_set_at(call, "peer") ? json_object_get(call, "peer") : NULL;
}

static void wait_find_absent(struct wait *wait, uint32_t waiter)
{
    const struct job *job = wait->job;
    long long seq = count_at(wait->call, "turn");
    if (call_peer(wait->call)) {
        uint64_t peer = (uint64_t)count_at(wait->call, "peer");
        json_auto_t *own = json_integer(waiter);
        const char *opposite = strcmp(text_at(wait->call, "collective"), "send") ? "send" : "recv";
        if (peer < job->size && (!entry_pending(job->rank_views[peer].now, opposite, own, seq) ||
                                 rank_view_is_stopped(&job->rank_views[peer])))
            json_array_append_new(wait->awaited, json_integer((json_int_t)peer));
        return;
    }
    /* Ranks that have not come are to blame first, then stopped ones, then those out of sight. */
    for (int tier = 0; tier < 3 && !json_array_size(wait->awaited); tier++) {
        for (uint32_t rank = 0; rank < job->size; rank++) {
            const struct rank_view *rank_view = &job->rank_views[rank];
            bool suspect[] = {rank_view_is_present(rank_view) &&
                                  count_at(rank_view->now, "turn") < seq,
                              rank_view_is_stopped(rank_view), !rank_view->now};
            if (suspect[tier])
                json_array_append_new(wait->awaited, json_integer(rank));
        }
    }
}

/* collectives holds the job's waits in collectives so far, by the parity of their turn. */
static void graph_add(struct graph *graph, struct job *job, uint32_t rank, const json_t *call,
                      struct wait *collectives[2])
{
    long long seq = count_at(call, "turn");
    struct wait *own = NULL, **slot = call_peer(call) ? &own : &collectives[seq & 1];
    if (!*slot || count_at((*slot)->call, "turn") != seq) {
        *slot = &graph->waits[graph->count++];
        **slot = (struct wait){job, call, json_array(), .awaited = json_array()};
        wait_find_absent(*slot, rank);
    }
    struct wait *wait = *slot;
    json_array_append_new(wait->waiters, json_integer(rank));
    if (count_at(call, "waited_ms") > wait->waited_ms)
        wait->waited_ms = count_at(call, "waited_ms");
    json_t **waits = &graph->waits_of[job->rank_views[rank].process];
    *waits = *waits ? *waits : json_array();
    json_array_append_new(*waits, json_integer(wait - graph->waits));
    job->stuck = true;
}

static void graph_add_job(struct graph *graph, struct job *job)
{
    struct wait *collectives[2] = {NULL}; /* Ranks are at most one turn apart. */
    for (uint32_t rank = 0; rank < job->size; rank++) {
        const struct rank_view *rank_view = &job->rank_views[rank];
        size_t i;
        const json_t *call;
        json_array_foreach(json_object_get(rank_view->now, "pending"), i, call)
            if (!rank_view_is_stopped(rank_view) &&
                entry_pending(rank_view->before, text_at(call, "collective"), call_peer(call),
                              count_at(call, "turn")))
                graph_add(graph, job, rank, call, collectives);
    }
}

static void graph_init(struct graph *graph, struct snapshot_index *snapshot_index)
{
    size_t most = 0;
    for (const struct job *job = snapshot_index->jobs;
         job < snapshot_index->jobs + snapshot_index->job_count; job++)
        for (uint32_t rank = 0; rank < job->size; rank++)
            most += json_array_size(json_object_get(job->rank_views[rank].now, "pending"));
    *graph =
        (struct graph){snapshot_index, snapshot_index_allocate(most, sizeof *graph->waits), 0,
                       snapshot_index_allocate(snapshot_index->process_count, sizeof(json_t *))};
    for (struct job *job = snapshot_index->jobs;
         job < snapshot_index->jobs + snapshot_index->job_count; job++)
        if (!job->error)
            graph_add_job(graph, job);
}

static void graph_clear(struct graph *graph)
{
    for (size_t i = 0; i < graph->count; i++) {
        json_decref(graph->waits[i].waiters);
        json_decref(graph->waits[i].awaited);
    }
    for (size_t i = 0; i < graph->snapshot_index->process_count; i++)
        json_decref(graph->waits_of[i]);
    free(graph->waits);
    free(graph->waits_of);
}

static const json_t *graph_waits_of(const struct graph *graph, const struct rank_view *rank_view)
{
    return rank_view->now ? graph->waits_of[rank_view->process] : NULL;
}

static void say_wait(char *text, const struct wait *wait)
{
    say_call(text, wait->call);
    say(text, " on \"%s\"", wait->job->name);
}

/* --- Cycles --- */

/* The next wait that this one leads to, or NULL. next_awaited stays at the rank between them. */
static struct wait *wait_follow(const struct graph *graph, struct wait *wait)
{
    for (; wait->next_awaited < json_array_size(wait->awaited); wait->next_awaited++) {
        uint32_t rank = number_in(wait->awaited, wait->next_awaited);
        const json_t *waits = graph_waits_of(graph, &wait->job->rank_views[rank]);
        if (wait->next_wait < json_array_size(waits))
            return &graph->waits[number_in(waits, wait->next_wait++)];
        wait->next_wait = 0;
    }
    return NULL;
}

/* The path leads from first to last, and last back to first. */
static void cycle_note(struct snapshot_index *snapshot_index, const struct wait *first,
                       const struct wait *last)
{
    json_auto_t *steps = json_array();
    size_t length = 0;
    bool several = false;
    for (const struct wait *wait = last, *next = first; wait != first->from;
         next = wait, wait = wait->from) {
        char text[SENTENCE_SIZE] = "", safe[4 * SENTENCE_SIZE];
        say_wait(text, wait);
        say(text, " waits for ");
        say_rank(text, wait->job, number_in(wait->awaited, wait->next_awaited));
        say(text, ", which is in ");
        say_wait(text, next);
        if (length++ < MOST_DETAILS)
            json_array_insert_new(steps, 0, json_string(text_escape(safe, sizeof safe, text)));
        several |= wait->job != first->job;
    }
    char text[SENTENCE_SIZE] = "";
    say(text,
        "deadlock: a cycle of %zu call%s %s; only a rank whose call is not blocking could "
        "still end it",
        length, length == 1 ? "" : "s",
        several ? "between communicators, which the ranks use in different orders"
                : "whose ranks wait for each other");
    json_t *ranks = json_pack("[i]", (int)number_in(first->awaited, first->next_awaited));
    json_object_set(snapshot_index_note(snapshot_index, "cycle", first->job, ranks, text),
                    "details", steps);
}

static void graph_find_cycles(const struct graph *graph)
{
    unsigned found = 0;
    for (size_t i = 0; i < graph->count; i++) {
        struct wait *wait = graph->waits[i].mark == UNVISITED ? &graph->waits[i] : NULL;
        bool noted = false;
        while (wait) {
            wait->mark = ON_PATH;
            struct wait *next = wait_follow(graph, wait);
            if (!next) {
                wait->mark = VISITED;
                wait = wait->from;
            } else if (next->mark == UNVISITED) {
                next->from = wait;
                wait = next;
            } else if (next->mark == ON_PATH && !noted && found++ < MOST_CYCLES) {
                cycle_note(graph->snapshot_index, next, wait);
                noted = true;
            }
        }
    }
}

/* --- Waits --- */

static void say_doing(char *text, const struct graph *graph, const struct rank_view *rank_view)
{
    const json_t *waits = graph_waits_of(graph, rank_view), *call = entry_last_call(rank_view->now);
    if (!rank_view->now) {
        say(text, " is on a node that was not reached: ask there");
        return;
    }
    if (!rank_view_is_present(rank_view)) {
        say(text, " has %s", is_set_at(rank_view->now, "died") ? "died" : "left");
    } else if (rank_view_is_stopped(rank_view)) {
        say(text, " is stopped");
    } else if (waits) {
        say(text, " itself waits in ");
        say_wait(text, &graph->waits[number_in(waits, 0)]);
    } else if (is_set_at(rank_view->now, "joining")) {
        say(text, " itself waits to join \"%s\"", text_at(rank_view->now, "joining"));
    } else if (!strcmp(text_at(rank_view->now, "process"), "uninterruptible")) {
        say(text, " is blocked in the kernel, as on a disk or a driver");
    } else {
        say(text, " is busy or blocked elsewhere, or its stream is");
    }
    say(text, call ? "; its last call here was " : "; it has made no call here");
    if (call)
        say_call(text, call);
}

static void wait_note(const struct graph *graph, const struct wait *wait)
{
    char text[SENTENCE_SIZE] = "";
    size_t count = json_array_size(wait->awaited);
    say_ranks(text, wait->waiters);
    say(text, json_array_size(wait->waiters) == 1 ? " waits in " : " wait in ");
    say_wait(text, wait);
    if (count) {
        say(text, " for ");
        say_ranks(text, wait->awaited);
    }
    if (wait->waited_ms >= 1000)
        say(text, ", %s so far", words_for_seconds(wait->waited_ms / 1000).text);
    json_t *finding = snapshot_index_note(graph->snapshot_index, "waiting", wait->job,
                                          json_incref(wait->awaited), text);
    json_object_set(finding, "waiting_ranks", wait->waiters);
    if (!count)
        finding_add_detail(finding, "all ranks have arrived, so the call is large, or a GPU or a "
                                    "link is slow: try `colld-ctl ping`");
    for (size_t i = 0; i < min_u64(count, MOST_DETAILS); i++) {
        uint32_t rank = number_in(wait->awaited, i);
        *text = '\0';
        say_rank(text, wait->job, rank);
        say_doing(text, graph, &wait->job->rank_views[rank]);
        finding_add_detail(finding, text);
    }
}

void diagnose_waits(struct snapshot_index *snapshot_index)
{
    CLEANUP(graph_clear) struct graph graph;
    graph_init(&graph, snapshot_index);
    graph_find_cycles(&graph);
    for (size_t i = 0; i < graph.count; i++)
        wait_note(&graph, &graph.waits[i]);
}
