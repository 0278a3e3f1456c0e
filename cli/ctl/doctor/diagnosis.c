#include "cli/ctl/doctor/diagnosis.h"

#include "cli/ctl/doctor/finding.h"
#include "cli/ctl/doctor/wait_graph.h"
#include "proto/limits.h"

#include <string.h>

#define DIAGNOSIS_FORMAT 1
#define MOST_DETAILS 8

/* With fewer than these, no rank is called a straggler. */
#define FEWEST_COLLECTIVES 3
#define FEWEST_SAMPLES 20
/* A straggler spends this many percentage points less time in collectives than a typical rank. */
#define STRAGGLER_LEAD_PERCENT 25
/* If even the last rank to come spends this long in collectives, they are what takes the time. */
#define BOUND_PERCENT 50

static void find_stopped(const struct snapshot_index *index, json_t *findings)
{
    CLEANUP(free_pointer)
    bool *named = calloc_or_exit(index->process_count, sizeof *named);
    for (const struct comm_view *comm = index->comms; comm < index->comms + index->comm_count;
         comm++) {
        json_auto_t *ranks = json_array();
        for (uint32_t rank = 0; rank < comm->size; rank++) {
            const struct rank_view *view = &comm->ranks[rank];
            if (!rank_view_is_stopped(view) || named[view->process])
                continue;
            named[view->process] = true;
            json_array_append_new(ranks, json_integer(rank));
        }
        size_t count = json_array_size(ranks);
        if (!count)
            continue;
        char text[SENTENCE_SIZE] = "";
        say_ranks(text, comm, ranks);
        say(text, " of \"%s\" %s stopped", comm->name, count == 1 ? "is" : "are");
        json_t *finding = finding_add(findings, "stopped", comm, json_incref(ranks), text);
        for (size_t i = 0; i < min_u64(count, MOST_DETAILS); i++) {
            uint32_t rank = (uint32_t)json_integer_value(json_array_get(ranks, i));
            const json_t *entry = comm->ranks[rank].now;
            *text = '\0';
            say_rank(text, comm, rank);
            if (strcmp(text_at(entry, "process"), "traced") != 0)
                say(text, " goes on after `kill -CONT %lld` there", count_at(entry, "pid"));
            else
                say(text, " is held by a debugger");
            finding_add_detail(finding, text);
        }
    }
}

static void find_silent(const struct snapshot_index *index, const json_t *now, json_t *findings)
{
    size_t i;
    const json_t *silent;
    json_array_foreach(json_object_get(now, "silent"), i, silent) {
        const struct comm_view *comm = snapshot_index_find(index, text_at(silent, "id"));
        if (!comm)
            continue;
        char text[SENTENCE_SIZE] = "";
        json_t *ranks = json_object_get(silent, "ranks");
        say(text, "node %s, with ", text_at(silent, "node"));
        say_ranks(text, comm, ranks);
        say(text,
            " of \"%s\", does not answer: its daemon or the coordinator is stopped or cut off",
            comm->name);
        finding_add(findings, "silent", comm, json_deep_copy(ranks), text);
    }
}

static void find_failed(const struct snapshot_index *index, json_t *findings)
{
    for (const struct comm_view *comm = index->comms; comm < index->comms + index->comm_count;
         comm++) {
        if (!comm->error)
            continue;
        char text[SENTENCE_SIZE] = "";
        say(text, "\"%s\" has failed, and its ranks have yet to leave it", comm->name);
        finding_add_detail(finding_add(findings, "failed", comm, json_array(), text), comm->error);
    }
}

static bool joins_include(const json_t *joins, const json_t *join)
{
    size_t i;
    const json_t *other;
    json_array_foreach(joins, i, other)
        if (!strcmp(text_at(other, "name"), text_at(join, "name")) &&
            count_at(other, "user") == count_at(join, "user"))
            return true;
    return false;
}

static void join_report(const json_t *join, const json_t *missing, json_t *findings)
{
    uint32_t size = (uint32_t)min_u64((uint64_t)count_at(join, "size"), MAX_RANKS);
    CLEANUP(free_pointer) uint32_t *global_ranks = global_ranks_read(join, size);
    const struct comm_view comm = {
        .name = title_of(join), .snapshot = join, .size = size, .global_ranks = global_ranks};
    char text[SENTENCE_SIZE] = "";
    bool shrink = is_set_at(join, "shrink");
    say(text, "the %s of \"%s\" waits", shrink ? "shrink" : "join", comm.name);
    if (missing) {
        say(text, " for ");
        say_ranks(text, &comm, missing);
        say(text, " of %u; %s", size,
            shrink ? "it ends when they call it or die, or at its time-out"
                   : "all ranks need the same user, name and token");
        if (!shrink && is_set_at(join, "one_node"))
            say(text, ", and must be on this node, whose colld does not listen for others");
    } else {
        say(text, ": %s", text_at(join, "obstacle"));
    }
    json_object_set_new(finding_add(findings, "joining", &comm,
                                    missing ? json_deep_copy(missing) : json_array(), text),
                        "waited_ms", json_integer(count_at(join, "waited_ms")));
}

static void find_joins(const json_t *before, const json_t *now, json_t *findings)
{
    size_t i;
    const json_t *join;
    json_array_foreach(json_object_get(now, "joins"), i, join) {
        const json_t *missing = json_object_get(join, "missing");
        if (joins_include(json_object_get(before, "joins"), join) &&
            (!missing || json_array_size(missing)))
            join_report(join, missing, findings);
    }
}

/* Ranks can write anything in their shm segments, so this must not overflow. */
static uint64_t rank_view_increase(const struct rank_view *view, const char *key)
{
    uint64_t now = (uint64_t)count_at(view->now, key);
    return view->before ? now - min_u64(now, (uint64_t)count_at(view->before, key)) : 0;
}

/* How many collectives all the reached ranks started between the two queries. */
static uint64_t comm_view_collectives(const struct comm_view *comm)
{
    uint64_t fewest = UINT64_MAX;
    for (const struct rank_view *at = comm->ranks; at < comm->ranks + comm->size; at++)
        if (rank_view_is_present(at) && at->before)
            fewest = min_u64(fewest, rank_view_increase(at, "turn"));
    return fewest == UINT64_MAX ? 0 : fewest;
}

/* The percentage of the time that it spent in collectives, or -1 if that is not known. */
static int rank_view_share(const struct rank_view *view)
{
    uint64_t samples = rank_view_increase(view, "samples");
    if (samples < FEWEST_SAMPLES)
        return -1;
    return (int)(min_u64(rank_view_increase(view, "samples_in_call"), samples) * 100 / samples);
}

/* The upper median. */
static int comm_view_typical_share(const struct comm_view *comm)
{
    uint32_t counts[101] = {0}, known = 0;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        int share = rank_view_share(&comm->ranks[rank]);
        if (share >= 0) {
            counts[share]++;
            known++;
        }
    }
    int share = 0;
    for (uint32_t below = counts[0]; known && below <= known / 2;)
        below += counts[++share];
    return share;
}

/* By process: the sum of its ranks' shares. The caller frees them. */
static int *process_shares(const struct snapshot_index *index)
{
    int *shares = calloc_or_exit(index->process_count, sizeof *shares);
    for (const struct comm_view *comm = index->comms; comm < index->comms + index->comm_count;
         comm++)
        for (const struct rank_view *at = comm->ranks; at < comm->ranks + comm->size; at++)
            shares[at->process] += rank_view_share(at) > 0 ? rank_view_share(at) : 0;
    return shares;
}

/*
 * The rank that comes last waits least. That needs no common clock, and holds in every lane. One
 * that is late because it waits in another communicator is a victim, and is not named.
 */
static void find_stragglers(const struct comm_view *comm, const int *shares, json_t *findings)
{
    uint64_t collectives = comm_view_collectives(comm);
    if (comm->error || collectives < FEWEST_COLLECTIVES)
        return;
    int typical = comm_view_typical_share(comm), least = 100;
    uint32_t last = 0;
    json_auto_t *ranks = json_array();
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        int share = rank_view_share(&comm->ranks[rank]);
        if (share < 0 || share > typical / 2 ||
            shares[comm->ranks[rank].process] > typical - STRAGGLER_LEAD_PERCENT)
            continue;
        json_array_append_new(ranks, json_integer(rank));
        last = share < least ? rank : last;
        least = share < least ? share : least;
    }
    if (!json_array_size(ranks))
        return;
    char text[SENTENCE_SIZE] = "", detail[SENTENCE_SIZE] = "";
    say_ranks(text, comm, ranks);
    say(text, " of \"%s\" %s always last, and the others wait", comm->name,
        json_array_size(ranks) == 1 ? "is" : "are");
    say(detail, "over %llu collectives, ", (unsigned long long)collectives);
    say_rank(detail, comm, last);
    say(detail, " spent %d%% of the time in them, and a typical rank %d%%", least, typical);
    finding_add_detail(finding_add(findings, "straggler", comm, json_incref(ranks), text), detail);
}

/* A slow rank is outside the collectives while the others wait. A slow link keeps all ranks in. */
static void find_network_bound(const struct comm_view *comm, json_t *findings)
{
    uint64_t collectives = comm_view_collectives(comm), bytes = 0;
    int least = 100;
    for (const struct rank_view *at = comm->ranks; at < comm->ranks + comm->size; at++) {
        int share = rank_view_share(at);
        least = share < least ? share : least;
        bytes = max_u64(bytes, rank_view_increase(at, "bytes"));
    }
    if (comm->error || count_at(comm->snapshot, "nodes") < 2 || !collectives ||
        least < BOUND_PERCENT)
        return;
    char text[SENTENCE_SIZE] = "", detail[SENTENCE_SIZE] = "";
    say(text, "no rank of \"%s\" is late: its time goes into the collectives themselves",
        comm->name);
    say(detail, "every rank spent at least %d%% of the time in %llu of them, of %s on average",
        least, (unsigned long long)collectives,
        format_bytes((long long)(bytes / collectives)).text);
    finding_add_detail(finding_add(findings, "network", comm, json_array(), text), detail);
}

static const char *comm_view_activity(const struct comm_view *comm)
{
    if (comm->error)
        return "failed";
    if (comm->stuck)
        return "waiting";
    for (const struct rank_view *at = comm->ranks; at < comm->ranks + comm->size; at++) {
        const json_t *call = entry_last_call(at->now);
        if (call && !json_equal(call, entry_last_call(at->before)))
            return "moving";
    }
    return "idle";
}

static json_t *comm_view_summarize(const struct comm_view *comm)
{
    json_int_t seen = 0;
    for (uint32_t rank = 0; rank < comm->size; rank++)
        seen += comm->ranks[rank].now != NULL;
    return json_pack("{s:s, s:O?, s:O?, s:s, s:I, s:I, s:I, s:I, s:s, s:I}", "name",
                     text_at(comm->snapshot, "name"), "description",
                     json_object_get(comm->snapshot, "description"), "job",
                     json_object_get(comm->snapshot, "job"), "id", comm->id, "user",
                     count_at(comm->snapshot, "user"), "size", (json_int_t)comm->size, "nodes",
                     count_at(comm->snapshot, "nodes"), "ranks_seen", seen, "activity",
                     comm_view_activity(comm), "collectives",
                     (json_int_t)comm_view_collectives(comm));
}

json_t *diagnose(const json_t *before, const json_t *now)
{
    CLEANUP(snapshot_index_clear) struct snapshot_index index;
    snapshot_index_init(&index, before, now);
    json_auto_t *findings = json_array();
    find_stopped(&index, findings);
    find_silent(&index, now, findings);
    wait_graph_diagnose(&index, findings);
    find_joins(before, now, findings);
    find_failed(&index, findings);
    CLEANUP(free_pointer) int *shares = process_shares(&index);
    json_t *summaries = json_array();
    for (const struct comm_view *comm = index.comms; comm < index.comms + index.comm_count;
         comm++) {
        find_stragglers(comm, shares, findings);
        find_network_bound(comm, findings);
        json_array_append_new(summaries, comm_view_summarize(comm));
    }
    return json_pack("{s:i, s:s, s:o, s:O}", "format", DIAGNOSIS_FORMAT, "node",
                     text_at(now, "node"), "communicators", summaries, "findings", findings);
}
