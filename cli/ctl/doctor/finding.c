#include "cli/ctl/doctor/finding.h"

#include <string.h>

/* A sentence may have been cut within a character. */
static json_t *json_sentence(const char *text)
{
    char safe[4 * SENTENCE_SIZE];
    return json_string(text_escape(safe, sizeof safe, text));
}

json_t *finding_add(json_t *findings, const char *kind, const struct comm_view *comm, json_t *ranks,
                    const char *text)
{
    json_t *finding =
        json_pack("{s:s, s:s, s:s?, s:o, s:o, s:[]}", "kind", kind, "name", comm->name, "id",
                  comm->id, "ranks", ranks, "text", json_sentence(text), "details");
    return json_array_append_new(findings, finding) ? NULL : finding;
}

void finding_add_detail(json_t *finding, const char *text)
{
    json_array_append_new(json_object_get(finding, "details"), json_sentence(text));
}

void say_rank(char *text, const struct comm_view *comm, uint32_t rank)
{
    const struct rank_view *view = &comm->ranks[rank];
    say(text, "rank %u", rank);
    if (view->now)
        say(text, " (node %s, pid %lld)", view->node, count_at(view->now, "pid"));
}

void say_ranks(char *text, const json_t *ranks)
{
    char list[160] = "";
    size_t count = json_array_size(ranks);
    CLEANUP(free_pointer) uint32_t *numbers = calloc_or_exit(count, sizeof *numbers);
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
