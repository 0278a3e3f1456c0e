#include "cli/ctl/doctor/snapshot_index.h"

#include "base/text.h"
#include "proto/limits.h"

#include <string.h>

void *ward_allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (memory)
        return memory;
    fputs("colld-ctl: out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

struct job *ward_find(const struct ward *ward, const char *id)
{
    const json_t *number = json_object_get(ward->job_numbers, id);
    return number ? &ward->jobs[json_integer_value(number)] : NULL;
}

static struct job *ward_admit(struct ward *ward, const json_t *chart)
{
    const char *id = text_at(chart, "id");
    struct job *job = ward_find(ward, id);
    if (!job) {
        json_object_set_new(ward->job_numbers, id, json_integer((json_int_t)ward->job_count));
        job = &ward->jobs[ward->job_count++];
        *job =
            (struct job){.id = id,
                         .name = text_at(chart, "name"),
                         .chart = chart,
                         .size = (uint32_t)min_u64((uint64_t)count_at(chart, "size"), MAX_RANKS)};
        job->patients = ward_allocate(job->size, sizeof *job->patients);
    }
    if (!job->error && is_set_at(chart, "error"))
        job->error = text_at(chart, "error");
    return job;
}

static struct patient *job_patient(const struct job *job, const json_t *entry)
{
    uint64_t rank = (uint64_t)count_at(entry, "rank");
    return job && rank < job->size ? &job->patients[rank] : NULL;
}

/* A daemon that cannot see a client's pid has 0 for it, and then the connection must do. */
static size_t process_number(json_t *processes, const json_t *chart, const json_t *entry)
{
    char key[128];
    long long pid = count_at(entry, "pid");
    snprintf(key, sizeof key, "%.64s %lld", text_at(chart, "daemon"),
             pid ? pid : -count_at(entry, "client"));
    if (!json_object_get(processes, key))
        json_object_set_new(processes, key, json_integer((json_int_t)json_object_size(processes)));
    return (size_t)count_at(processes, key);
}

void ward_init(struct ward *ward, const json_t *before, const json_t *now)
{
    const json_t *charts = json_object_get(now, "charts"), *chart, *entry;
    *ward = (struct ward){.jobs = ward_allocate(json_array_size(charts), sizeof *ward->jobs),
                          .job_numbers = json_object(),
                          .findings = json_array()};
    json_auto_t *processes = json_object();
    size_t i, j;
    json_array_foreach(charts, i, chart) {
        const struct job *job = ward_admit(ward, chart);
        json_array_foreach(json_object_get(chart, "ranks"), j, entry) {
            struct patient *patient = job_patient(job, entry);
            if (patient)
                *patient = (struct patient){entry, NULL, text_at(chart, "node"),
                                            process_number(processes, chart, entry)};
        }
    }
    ward->process_count = json_object_size(processes);
    json_array_foreach(json_object_get(before, "charts"), i, chart) {
        const struct job *job = ward_find(ward, text_at(chart, "id"));
        json_array_foreach(json_object_get(chart, "ranks"), j, entry) {
            struct patient *patient = job_patient(job, entry);
            if (patient)
                patient->before = entry;
        }
    }
}

void ward_clear(struct ward *ward)
{
    for (size_t i = 0; i < ward->job_count; i++)
        free(ward->jobs[i].patients);
    free(ward->jobs);
    json_decref(ward->job_numbers);
    json_decref(ward->findings);
}

/* A sentence may have been cut within a character. */
static json_t *json_sentence(const char *text)
{
    char safe[4 * SENTENCE_SIZE];
    return json_string(text_escape(safe, sizeof safe, text));
}

json_t *ward_note(struct ward *ward, const char *kind, const struct job *job, json_t *ranks,
                  const char *text)
{
    json_t *finding =
        json_pack("{s:s, s:s, s:s?, s:o, s:o, s:[]}", "kind", kind, "name", job->name, "id",
                  job->id, "ranks", ranks, "text", json_sentence(text), "details");
    return json_array_append_new(ward->findings, finding) ? NULL : finding;
}

void finding_add_detail(json_t *finding, const char *text)
{
    json_array_append_new(json_object_get(finding, "details"), json_sentence(text));
}

bool patient_is_stopped(const struct patient *patient)
{
    const char *state = text_at(patient->now, "process");
    return !strcmp(state, "stopped") ||
           (!strcmp(state, "traced") && !strcmp(text_at(patient->before, "process"), state));
}

const json_t *entry_last_call(const json_t *entry)
{
    const json_t *calls = json_object_get(entry, "calls");
    return json_array_get(calls, json_array_size(calls) - 1);
}

void say_rank(char *text, const struct job *job, uint32_t rank)
{
    const struct patient *patient = &job->patients[rank];
    say(text, "rank %u", rank);
    if (patient->now)
        say(text, " (node %s, pid %lld)", patient->node, count_at(patient->now, "pid"));
}

void say_ranks(char *text, const json_t *ranks)
{
    char list[160] = "";
    size_t count = json_array_size(ranks);
    CLEANUP(free_pointer) uint32_t *numbers = ward_allocate(count, sizeof *numbers);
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
