#include "cli/ctl/doctor/snapshot_index.h"

#include "base/text.h"
#include "proto/limits.h"

#include <string.h>

void *snapshot_index_allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (memory)
        return memory;
    fputs("colld-ctl: out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

struct job *snapshot_index_find(const struct snapshot_index *snapshot_index, const char *id)
{
    const json_t *number = json_object_get(snapshot_index->job_numbers, id);
    return number ? &snapshot_index->jobs[json_integer_value(number)] : NULL;
}

static struct job *snapshot_index_admit(struct snapshot_index *snapshot_index,
                                        const json_t *snapshot)
{
    const char *id = text_at(snapshot, "id");
    struct job *job = snapshot_index_find(snapshot_index, id);
    if (!job) {
        json_object_set_new(snapshot_index->job_numbers, id,
                            json_integer((json_int_t)snapshot_index->job_count));
        job = &snapshot_index->jobs[snapshot_index->job_count++];
        *job = (struct job){.id = id,
                            .name = text_at(snapshot, "name"),
                            .snapshot = snapshot,
                            .size =
                                (uint32_t)min_u64((uint64_t)count_at(snapshot, "size"), MAX_RANKS)};
        job->rank_views = snapshot_index_allocate(job->size, sizeof *job->rank_views);
    }
    if (!job->error && is_set_at(snapshot, "error"))
        job->error = text_at(snapshot, "error");
    return job;
}

static struct rank_view *job_rank_view(const struct job *job, const json_t *entry)
{
    uint64_t rank = (uint64_t)count_at(entry, "rank");
    return job && rank < job->size ? &job->rank_views[rank] : NULL;
}

/* A daemon that cannot see a client's pid has 0 for it, and then the connection must do. */
static size_t process_number(json_t *processes, const json_t *snapshot, const json_t *entry)
{
    char key[128];
    long long pid = count_at(entry, "pid");
    snprintf(key, sizeof key, "%.64s %lld", text_at(snapshot, "daemon"),
             pid ? pid : -count_at(entry, "client"));
    if (!json_object_get(processes, key))
        json_object_set_new(processes, key, json_integer((json_int_t)json_object_size(processes)));
    return (size_t)count_at(processes, key);
}

void snapshot_index_init(struct snapshot_index *snapshot_index, const json_t *before,
                         const json_t *now)
{
    const json_t *snapshots = json_object_get(now, "charts"), *snapshot, *entry;
    *snapshot_index = (struct snapshot_index){
        .jobs = snapshot_index_allocate(json_array_size(snapshots), sizeof *snapshot_index->jobs),
        .job_numbers = json_object(),
        .findings = json_array()};
    json_auto_t *processes = json_object();
    size_t i, j;
    json_array_foreach(snapshots, i, snapshot) {
        const struct job *job = snapshot_index_admit(snapshot_index, snapshot);
        json_array_foreach(json_object_get(snapshot, "ranks"), j, entry) {
            struct rank_view *rank_view = job_rank_view(job, entry);
            if (rank_view)
                *rank_view = (struct rank_view){entry, NULL, text_at(snapshot, "node"),
                                                process_number(processes, snapshot, entry)};
        }
    }
    snapshot_index->process_count = json_object_size(processes);
    json_array_foreach(json_object_get(before, "charts"), i, snapshot) {
        const struct job *job = snapshot_index_find(snapshot_index, text_at(snapshot, "id"));
        json_array_foreach(json_object_get(snapshot, "ranks"), j, entry) {
            struct rank_view *rank_view = job_rank_view(job, entry);
            if (rank_view)
                rank_view->before = entry;
        }
    }
}

void snapshot_index_clear(struct snapshot_index *snapshot_index)
{
    for (size_t i = 0; i < snapshot_index->job_count; i++)
        free(snapshot_index->jobs[i].rank_views);
    free(snapshot_index->jobs);
    json_decref(snapshot_index->job_numbers);
    json_decref(snapshot_index->findings);
}

/* A sentence may have been cut within a character. */
static json_t *json_sentence(const char *text)
{
    char safe[4 * SENTENCE_SIZE];
    return json_string(text_escape(safe, sizeof safe, text));
}

json_t *snapshot_index_note(struct snapshot_index *snapshot_index, const char *kind,
                            const struct job *job, json_t *ranks, const char *text)
{
    json_t *finding =
        json_pack("{s:s, s:s, s:s?, s:o, s:o, s:[]}", "kind", kind, "name", job->name, "id",
                  job->id, "ranks", ranks, "text", json_sentence(text), "details");
    return json_array_append_new(snapshot_index->findings, finding) ? NULL : finding;
}

void finding_add_detail(json_t *finding, const char *text)
{
    json_array_append_new(json_object_get(finding, "details"), json_sentence(text));
}

bool rank_view_is_stopped(const struct rank_view *rank_view)
{
    const char *state = text_at(rank_view->now, "process");
    return !strcmp(state, "stopped") ||
           (!strcmp(state, "traced") && !strcmp(text_at(rank_view->before, "process"), state));
}

const json_t *entry_last_call(const json_t *entry)
{
    const json_t *calls = json_object_get(entry, "calls");
    return json_array_get(calls, json_array_size(calls) - 1);
}

void say_rank(char *text, const struct job *job, uint32_t rank)
{
    const struct rank_view *rank_view = &job->rank_views[rank];
    say(text, "rank %u", rank);
    if (rank_view->now)
        say(text, " (node %s, pid %lld)", rank_view->node, count_at(rank_view->now, "pid"));
}

void say_ranks(char *text, const json_t *ranks)
{
    char list[160] = "";
    size_t count = json_array_size(ranks);
    CLEANUP(free_pointer) uint32_t *numbers = snapshot_index_allocate(count, sizeof *numbers);
    for (size_t i = 0; i < count; i++)
        numbers[i] = (uint32_t)json_integer_value(json_array_get(ranks, i));
    text_append_ranks(list, sizeof list, numbers, count);
    say(text, "%s", list);
}

void say_call(char *text, const json_t *call)
{
    const char *name = text_at(call, "collective");
    say(text, "%s #%lld", name, count_at(call, "number"));
    if (is_set_at(call, "peer"))
        say(text, " %s rank %lld", strcmp(name, "recv") ? "to" : "from", count_at(call, "peer"));
}
