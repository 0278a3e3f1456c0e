#include "cli/ctl/doctor/stacks.h"

#include "cli/ctl/doctor/finding.h"

#define MOST_STACKS 4
#define STACKS_TIME (3 * SECOND)
#define FIRST_PAUSE_US 10000 /* doubled each round, since each question reaches every node */

struct suspect {
    json_t *finding;
    const struct comm_view *comm;
    uint32_t rank;
    bool settled;
};

struct suspects {
    struct suspect all[MOST_STACKS];
    size_t count;
};

static const struct rank_view *suspect_view(const struct suspect *suspect)
{
    return &suspect->comm->ranks[suspect->rank];
}

static void suspects_add(struct suspects *suspects, struct suspect suspect)
{
    const struct rank_view *view = suspect_view(&suspect);
    for (size_t i = 0; i < suspects->count; i++)
        if (suspect_view(&suspects->all[i])->process == view->process)
            return;
    if (suspects->count < MOST_STACKS && rank_view_is_present(view) && !rank_view_is_stopped(view))
        suspects->all[suspects->count++] = suspect;
}

/* `waits` has an entry for each process, and only those that have none are taken. */
static void suspects_find(struct suspects *suspects, const struct snapshot_index *index,
                          const json_t *findings, const bool *waits)
{
    size_t i;
    json_t *finding;
    json_array_foreach(findings, i, finding) {
        const struct comm_view *comm = snapshot_index_find(index, text_at(finding, "id"));
        const json_t *ranks = json_object_get(finding, "ranks");
        if (!comm || !text_is_among(text_at(finding, "kind"), "waiting straggler"))
            continue;
        for (size_t j = 0; j < json_array_size(ranks); j++)
            if (!waits[comm->ranks[number_at(ranks, j)].process])
                suspects_add(suspects, (struct suspect){finding, comm, number_at(ranks, j), false});
    }
}

/* A late rank that itself waits is seldom the cause, so those come last. */
static void suspects_choose(struct suspects *suspects, const struct snapshot_index *index,
                            const json_t *findings)
{
    CLEANUP(free_pointer) bool *waits = calloc_or_exit(index->process_count, sizeof *waits);
    for (const struct comm_view *comm = index->comms; comm < index->comms + index->comm_count;
         comm++)
        for (const struct rank_view *at = comm->ranks; at < comm->ranks + comm->size; at++)
            waits[at->process] |= json_array_size(json_object_get(at->now, "pending")) > 0;
    suspects_find(suspects, index, findings, waits);
    CLEANUP(free_pointer) bool *none = calloc_or_exit(index->process_count, sizeof *none);
    if (!suspects->count)
        suspects_find(suspects, index, findings, none);
}

static void suspect_settle(struct suspect *suspect, json_t *lines)
{
    char text[SENTENCE_SIZE] = "";
    say_rank(text, suspect->comm, suspect->rank);
    if (!json_object_get(suspect->finding, "stacks"))
        json_object_set_new(suspect->finding, "stacks", json_array());
    json_array_append_new(json_object_get(suspect->finding, "stacks"),
                          json_pack("{s:i, s:i, s:s, s:o}", "rank", (int)suspect->rank,
                                    "global_rank", (int)suspect->comm->global_ranks[suspect->rank],
                                    "who", text, "lines", lines));
    suspect->settled = true;
}

static void suspect_ask(struct suspect *suspect, const struct invocation *invocation,
                        uint64_t began)
{
    const struct rank_view *view = suspect_view(suspect);
    char topic[96];
    snprintf(topic, sizeof topic, "stack %.16s %lld", text_at(view->snapshot, "daemon"),
             count_at(view->now, "client"));
    json_auto_t *answer = NULL;
    command_query_selected(invocation, topic, (clock_now() - began) / MILLISECOND + 100, &answer);
    const json_t *stack = json_array_get(json_object_get(answer, "charts"), 0);
    if (is_set_at(stack, "lines"))
        suspect_settle(suspect, json_incref(json_object_get(stack, "lines")));
    else if (!stack)
        suspect_settle(suspect, json_pack("[s]", "no stack: it has gone, or has COLL_STACKS=off"));
    else if (clock_now() - began > STACKS_TIME)
        suspect_settle(suspect, json_pack("[s]", "no stack: it does not answer, as if frozen"));
}

void stacks_add(const struct invocation *invocation, const struct snapshot_index *index,
                json_t *findings)
{
    struct suspects suspects = {0};
    suspects_choose(&suspects, index, findings);
    uint64_t began = clock_now();
    for (useconds_t pause = FIRST_PAUSE_US;; pause = pause < 500000 ? 2 * pause : pause) {
        bool settled = true;
        for (struct suspect *at = suspects.all; at < suspects.all + suspects.count; at++) {
            if (!at->settled)
                suspect_ask(at, invocation, began);
            settled &= at->settled;
        }
        if (settled)
            return;
        usleep(pause);
    }
}
