#include "cli/ctl/doctor/wait_graph.h"

#include "cli/ctl/doctor/finding.h"

#include <string.h>

#define MOST_DETAILS 8
#define MOST_CYCLES 8

struct call_wait {
    struct comm_view *comm;
    const json_t *call;
    json_t *waiters, *awaited; /* arrays of ranks */
    long long waited_ms;

    enum { UNVISITED, ON_PATH, VISITED } mark;
    struct call_wait *from;         /* on the search's path */
    size_t next_awaited, next_wait; /* where the search goes on */
};

struct wait_graph {
    struct snapshot_index *index;
    struct call_wait *waits;
    size_t count;
    json_t **waits_of; /* [process]: an array of indices, or NULL */
};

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

static void wait_find_absent(struct call_wait *wait, uint32_t waiter)
{
    const struct comm_view *comm = wait->comm;
    long long seq = count_at(wait->call, "turn");
    if (call_peer(wait->call)) {
        uint64_t peer = (uint64_t)count_at(wait->call, "peer");
        json_auto_t *own = json_integer(waiter);
        const char *opposite = strcmp(text_at(wait->call, "collective"), "send") ? "send" : "recv";
        if (peer < comm->size && (!entry_pending(comm->ranks[peer].now, opposite, own, seq) ||
                                  rank_view_is_stopped(&comm->ranks[peer])))
            json_array_append_new(wait->awaited, json_integer((json_int_t)peer));
        return;
    }
    /* Ranks that have not come are to blame first, then stopped ones, then unreached ones. */
    for (int tier = 0; tier < 3 && !json_array_size(wait->awaited); tier++) {
        for (uint32_t rank = 0; rank < comm->size; rank++) {
            const struct rank_view *view = &comm->ranks[rank];
            bool suspect[] = {rank_view_is_present(view) && count_at(view->now, "turn") < seq,
                              rank_view_is_stopped(view), !view->now};
            if (suspect[tier])
                json_array_append_new(wait->awaited, json_integer(rank));
        }
    }
}

/* collectives holds the communicator's waits in collectives so far, by the parity of their seq. */
static void graph_add(struct wait_graph *graph, struct comm_view *comm, uint32_t rank,
                      const json_t *call, struct call_wait *collectives[2])
{
    long long seq = count_at(call, "turn");
    struct call_wait *own = NULL, **slot = call_peer(call) ? &own : &collectives[seq & 1];
    if (!*slot || count_at((*slot)->call, "turn") != seq) {
        *slot = &graph->waits[graph->count++];
        **slot = (struct call_wait){comm, call, json_array(), .awaited = json_array()};
        wait_find_absent(*slot, rank);
    }
    struct call_wait *wait = *slot;
    json_array_append_new(wait->waiters, json_integer(rank));
    if (count_at(call, "waited_ms") > wait->waited_ms)
        wait->waited_ms = count_at(call, "waited_ms");
    json_t **waits = &graph->waits_of[comm->ranks[rank].process];
    *waits = *waits ? *waits : json_array();
    json_array_append_new(*waits, json_integer(wait - graph->waits));
    comm->stuck = true;
}

static void graph_add_comm(struct wait_graph *graph, struct comm_view *comm)
{
    struct call_wait *collectives[2] = {NULL}; /* The ranks' seqs differ by at most one. */
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        const struct rank_view *view = &comm->ranks[rank];
        size_t i;
        const json_t *call;
        json_array_foreach(json_object_get(view->now, "pending"), i, call)
            if (!rank_view_is_stopped(view) &&
                entry_pending(view->before, text_at(call, "collective"), call_peer(call),
                              count_at(call, "turn")))
                graph_add(graph, comm, rank, call, collectives);
    }
}

static void graph_init(struct wait_graph *graph, struct snapshot_index *index)
{
    size_t most = 0;
    for (const struct comm_view *comm = index->comms; comm < index->comms + index->comm_count;
         comm++)
        for (uint32_t rank = 0; rank < comm->size; rank++)
            most += json_array_size(json_object_get(comm->ranks[rank].now, "pending"));
    *graph = (struct wait_graph){index, calloc_or_exit(most, sizeof *graph->waits), 0,
                                 calloc_or_exit(index->process_count, sizeof(json_t *))};
    for (struct comm_view *comm = index->comms; comm < index->comms + index->comm_count; comm++)
        if (!comm->error)
            graph_add_comm(graph, comm);
}

static void graph_clear(struct wait_graph *graph)
{
    for (size_t i = 0; i < graph->count; i++) {
        json_decref(graph->waits[i].waiters);
        json_decref(graph->waits[i].awaited);
    }
    for (size_t i = 0; i < graph->index->process_count; i++)
        json_decref(graph->waits_of[i]);
    free(graph->waits);
    free(graph->waits_of);
}

static const json_t *graph_waits_of(const struct wait_graph *graph, const struct rank_view *view)
{
    return view->now ? graph->waits_of[view->process] : NULL;
}

static void say_wait(char *text, const struct call_wait *wait)
{
    say_call(text, wait->call);
    say(text, " on \"%s\"", wait->comm->name);
}

/* --- Cycles --- */

/* The next wait that this one leads to, or NULL. next_awaited stays at the rank between them. */
static struct call_wait *wait_follow(const struct wait_graph *graph, struct call_wait *wait)
{
    for (; wait->next_awaited < json_array_size(wait->awaited); wait->next_awaited++) {
        uint32_t rank = number_at(wait->awaited, wait->next_awaited);
        const json_t *waits = graph_waits_of(graph, &wait->comm->ranks[rank]);
        if (wait->next_wait < json_array_size(waits))
            return &graph->waits[number_at(waits, wait->next_wait++)];
        wait->next_wait = 0;
    }
    return NULL;
}

/* The path leads from first to last, and last back to first. */
static void cycle_report(json_t *findings, const struct call_wait *first,
                         const struct call_wait *last)
{
    json_auto_t *steps = json_array();
    size_t length = 0;
    bool several = false;
    for (const struct call_wait *wait = last, *next = first; wait != first->from;
         next = wait, wait = wait->from) {
        char text[SENTENCE_SIZE] = "", safe[4 * SENTENCE_SIZE];
        say_wait(text, wait);
        say(text, " waits for ");
        say_rank(text, wait->comm, number_at(wait->awaited, wait->next_awaited));
        say(text, ", which is in ");
        say_wait(text, next);
        if (length++ < MOST_DETAILS)
            json_array_insert_new(steps, 0, json_string(text_escape(safe, sizeof safe, text)));
        several |= wait->comm != first->comm;
    }
    char text[SENTENCE_SIZE] = "";
    say(text,
        "deadlock: a cycle of %zu call%s %s; only a rank whose call is not blocking could "
        "still end it",
        length, length == 1 ? "" : "s",
        several ? "between communicators, which the ranks use in different orders"
                : "whose ranks wait for each other");
    json_t *ranks = json_pack("[i]", (int)number_at(first->awaited, first->next_awaited));
    json_object_set(finding_add(findings, "cycle", first->comm, ranks, text), "details", steps);
}

static void graph_find_cycles(const struct wait_graph *graph, json_t *findings)
{
    unsigned found = 0;
    for (size_t i = 0; i < graph->count; i++) {
        struct call_wait *wait = graph->waits[i].mark == UNVISITED ? &graph->waits[i] : NULL;
        bool reported = false;
        while (wait) {
            wait->mark = ON_PATH;
            struct call_wait *next = wait_follow(graph, wait);
            if (!next) {
                wait->mark = VISITED;
                wait = wait->from;
            } else if (next->mark == UNVISITED) {
                next->from = wait;
                wait = next;
            } else if (next->mark == ON_PATH && !reported && found++ < MOST_CYCLES) {
                cycle_report(findings, next, wait);
                reported = true;
            }
        }
    }
}

/* --- Waits --- */

static void say_doing(char *text, const struct wait_graph *graph, const struct rank_view *view)
{
    const json_t *waits = graph_waits_of(graph, view), *call = entry_last_call(view->now);
    if (!view->now) {
        say(text, " is on a node that was not reached: ask there");
        return;
    }
    if (!rank_view_is_present(view)) {
        say(text, " has %s", is_set_at(view->now, "died") ? "died" : "left");
    } else if (rank_view_is_stopped(view)) {
        say(text, " is stopped");
    } else if (waits) {
        say(text, " itself waits in ");
        say_wait(text, &graph->waits[number_at(waits, 0)]);
    } else if (is_set_at(view->now, "joining")) {
        say(text, " itself waits to join \"%s\"", text_at(view->now, "joining"));
    } else if (!strcmp(text_at(view->now, "process"), "uninterruptible")) {
        say(text, " is blocked in the kernel, as on a disk or a driver");
    } else {
        say(text, " is busy or blocked elsewhere, or its stream is");
    }
    say(text, call ? "; its last call here was " : "; it has made no call here");
    if (call)
        say_call(text, call);
}

static void wait_report(const struct wait_graph *graph, const struct call_wait *wait,
                        json_t *findings)
{
    char text[SENTENCE_SIZE] = "";
    size_t count = json_array_size(wait->awaited);
    say_ranks(text, wait->comm, wait->waiters);
    say(text, json_array_size(wait->waiters) == 1 ? " waits in " : " wait in ");
    say_wait(text, wait);
    if (count) {
        say(text, " for ");
        say_ranks(text, wait->comm, wait->awaited);
    }
    if (wait->waited_ms >= 1000)
        say(text, ", %s so far", format_seconds(wait->waited_ms / 1000).text);
    json_t *finding =
        finding_add(findings, "waiting", wait->comm, json_incref(wait->awaited), text);
    json_object_set(finding, "waiting_ranks", wait->waiters);
    json_object_set_new(finding, "waited_ms", json_integer(wait->waited_ms));
    if (!count)
        finding_add_detail(finding, "all ranks have arrived, so the call is large, or a GPU or a "
                                    "link is slow");
    for (size_t i = 0; i < min_u64(count, MOST_DETAILS); i++) {
        uint32_t rank = number_at(wait->awaited, i);
        *text = '\0';
        say_rank(text, wait->comm, rank);
        say_doing(text, graph, &wait->comm->ranks[rank]);
        finding_add_detail(finding, text);
    }
}

void wait_graph_diagnose(struct snapshot_index *index, json_t *findings)
{
    CLEANUP(graph_clear) struct wait_graph graph;
    graph_init(&graph, index);
    graph_find_cycles(&graph, findings);
    for (size_t i = 0; i < graph.count; i++)
        wait_report(&graph, &graph.waits[i], findings);
}
