#include "cli/ctl/doctor/diagnosis.h"

#include "base/text.h"

#include <string.h>

#define DIAGNOSIS_FORMAT 1
#define MOST_DETAILS 8

/* Fewer say nothing about who is always last. */
#define FEWEST_COLLECTIVES 3
#define FEWEST_SAMPLES 20
/* Of the time: how much less than the typical rank a straggler spends in collectives. */
#define STRAGGLER_LEAD_PERCENT 25

static void find_stopped(struct snapshot_index *snapshot_index)
{
    CLEANUP(free_pointer)
    bool *named = snapshot_index_allocate(snapshot_index->process_count, sizeof *named);
    for (const struct job *job = snapshot_index->jobs;
         job < snapshot_index->jobs + snapshot_index->job_count; job++) {
        json_auto_t *ranks = json_array();
        for (uint32_t rank = 0; rank < job->size; rank++) {
            const struct rank_view *rank_view = &job->rank_views[rank];
            if (!rank_view_is_stopped(rank_view) || named[rank_view->process])
                continue;
            named[rank_view->process] = true;
            json_array_append_new(ranks, json_integer(rank));
        }
        size_t count = json_array_size(ranks);
        if (!count)
            continue;
        char text[SENTENCE_SIZE] = "";
        say_ranks(text, ranks);
        say(text, " of \"%s\" %s stopped", job->name, count == 1 ? "is" : "are");
        json_t *finding =
            snapshot_index_note(snapshot_index, "stopped", job, json_incref(ranks), text);
        for (size_t i = 0; i < min_u64(count, MOST_DETAILS); i++) {
            uint32_t rank = (uint32_t)json_integer_value(json_array_get(ranks, i));
            const json_t *entry = job->rank_views[rank].now;
            *text = '\0';
            say_rank(text, job, rank);
            if (strcmp(text_at(entry, "process"), "traced") != 0)
                say(text, " goes on after `kill -CONT %lld` there", count_at(entry, "pid"));
            else
                say(text, " is held by a debugger");
            finding_add_detail(finding, text);
        }
    }
}

static void find_silent(struct snapshot_index *snapshot_index, const json_t *now)
{
    size_t i;
    const json_t *silent;
    json_array_foreach(json_object_get(now, "silent"), i, silent) {
        const struct job *job = snapshot_index_find(snapshot_index, text_at(silent, "id"));
        if (!job)
            continue;
        char text[SENTENCE_SIZE] = "";
        json_t *ranks = json_object_get(silent, "ranks");
        say(text, "node %s, with ", text_at(silent, "node"));
        say_ranks(text, ranks);
        say(text,
            " of \"%s\", does not answer: its daemon or the coordinator is stopped or cut off",
            job->name);
        snapshot_index_note(snapshot_index, "silent", job, json_deep_copy(ranks), text);
    }
}

static void find_failed(struct snapshot_index *snapshot_index)
{
    for (const struct job *job = snapshot_index->jobs;
         job < snapshot_index->jobs + snapshot_index->job_count; job++) {
        if (!job->error)
            continue;
        char text[SENTENCE_SIZE] = "";
        say(text, "\"%s\" has failed, and its ranks have yet to leave it", job->name);
        finding_add_detail(snapshot_index_note(snapshot_index, "failed", job, json_array(), text),
                           job->error);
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

static void find_joins(struct snapshot_index *snapshot_index, const json_t *before,
                       const json_t *now)
{
    size_t i;
    const json_t *join;
    json_array_foreach(json_object_get(now, "joins"), i, join) {
        const json_t *missing = json_object_get(join, "missing");
        if (!joins_include(json_object_get(before, "joins"), join) ||
            (missing && !json_array_size(missing)))
            continue;
        const struct job job = {.name = text_at(join, "name")};
        char text[SENTENCE_SIZE] = "";
        bool shrink = is_set_at(join, "shrink");
        say(text, "the %s of \"%s\" waits", shrink ? "shrink" : "join", job.name);
        if (missing) {
            say(text, " for ");
            say_ranks(text, missing);
            say(text, " of %lld; %s", count_at(join, "size"),
                shrink ? "it ends when they call it or die, or at its time-out"
                       : "all ranks need the same user, name and token");
        } else {
            say(text, ": %s", text_at(join, "obstacle"));
        }
        snapshot_index_note(snapshot_index, "joining", &job,
                            missing ? json_deep_copy(missing) : json_array(), text);
    }
}

/* Ranks can write anything on their shm segments, so this must not overflow. */
static uint64_t rank_view_gain(const struct rank_view *rank_view, const char *key)
{
    uint64_t now = (uint64_t)count_at(rank_view->now, key);
    return rank_view->before ? now - min_u64(now, (uint64_t)count_at(rank_view->before, key)) : 0;
}

/* That all ranks in view started between the two looks. */
static uint64_t job_collectives(const struct job *job)
{
    uint64_t fewest = UINT64_MAX;
    for (const struct rank_view *at = job->rank_views; at < job->rank_views + job->size; at++)
        if (rank_view_is_present(at) && at->before)
            fewest = min_u64(fewest, rank_view_gain(at, "turn"));
    return fewest == UINT64_MAX ? 0 : fewest;
}

/* The percentage of the time that it spent in collectives, or -1 if that is not known. */
static int rank_view_share(const struct rank_view *rank_view)
{
    uint64_t samples = rank_view_gain(rank_view, "samples");
    if (samples < FEWEST_SAMPLES)
        return -1;
    return (int)(min_u64(rank_view_gain(rank_view, "samples_in_call"), samples) * 100 / samples);
}

/* The upper median. */
static int job_typical_share(const struct job *job)
{
    uint32_t counts[101] = {0}, known = 0;
    for (uint32_t rank = 0; rank < job->size; rank++) {
        int share = rank_view_share(&job->rank_views[rank]);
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

/* The rank that comes last waits least. That needs no common clock, and holds in every lane. */
static void find_stragglers(struct snapshot_index *snapshot_index, const struct job *job)
{
    uint64_t collectives = job_collectives(job);
    if (job->error || collectives < FEWEST_COLLECTIVES)
        return;
    int typical = job_typical_share(job), least = 100;
    uint32_t last = 0;
    json_auto_t *ranks = json_array();
    for (uint32_t rank = 0; rank < job->size; rank++) {
        int share = rank_view_share(&job->rank_views[rank]);
        if (share < 0 || share > typical / 2 || share > typical - STRAGGLER_LEAD_PERCENT)
            continue;
        json_array_append_new(ranks, json_integer(rank));
        last = share < least ? rank : last;
        least = share < least ? share : least;
    }
    if (!json_array_size(ranks))
        return;
    char text[SENTENCE_SIZE] = "", detail[SENTENCE_SIZE] = "";
    say_ranks(text, ranks);
    say(text, " of \"%s\" %s always last, and the others wait", job->name,
        json_array_size(ranks) == 1 ? "is" : "are");
    say(detail, "over %llu collectives, ", (unsigned long long)collectives);
    say_rank(detail, job, last);
    say(detail, " spent %d%% of the time in them, and a typical rank %d%%", least, typical);
    finding_add_detail(
        snapshot_index_note(snapshot_index, "straggler", job, json_incref(ranks), text), detail);
}

static const char *job_activity(const struct job *job)
{
    if (job->error)
        return "failed";
    if (job->stuck)
        return "waiting";
    for (const struct rank_view *at = job->rank_views; at < job->rank_views + job->size; at++) {
        const json_t *call = entry_last_call(at->now);
        if (call && !json_equal(call, entry_last_call(at->before)))
            return "moving";
    }
    return "idle";
}

static json_t *job_summarize(const struct job *job)
{
    json_int_t seen = 0;
    for (uint32_t rank = 0; rank < job->size; rank++)
        seen += job->rank_views[rank].now != NULL;
    return json_pack("{s:s, s:s, s:I, s:I, s:I, s:I, s:s, s:I}", "name", job->name, "id", job->id,
                     "user", count_at(job->snapshot, "user"), "size", (json_int_t)job->size,
                     "nodes", count_at(job->snapshot, "nodes"), "ranks_seen", seen, "activity",
                     job_activity(job), "collectives", (json_int_t)job_collectives(job));
}

json_t *diagnose(const json_t *before, const json_t *now)
{
    CLEANUP(snapshot_index_clear) struct snapshot_index snapshot_index;
    snapshot_index_init(&snapshot_index, before, now);
    find_stopped(&snapshot_index);
    find_silent(&snapshot_index, now);
    diagnose_waits(&snapshot_index);
    find_joins(&snapshot_index, before, now);
    find_failed(&snapshot_index);
    json_t *summaries = json_array();
    for (const struct job *job = snapshot_index.jobs;
         job < snapshot_index.jobs + snapshot_index.job_count; job++) {
        find_stragglers(&snapshot_index, job);
        json_array_append_new(summaries, job_summarize(job));
    }
    return json_pack("{s:i, s:s, s:o, s:O}", "format", DIAGNOSIS_FORMAT, "node",
                     text_at(now, "node"), "communicators", summaries, "findings",
                     snapshot_index.findings);
}
