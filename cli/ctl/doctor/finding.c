#include "cli/ctl/doctor/finding.h"

#include <string.h>

/* A sentence may have been cut within a character. */
static json_t *json_sentence(const char *text)
{
    char safe[4 * SENTENCE_SIZE];
    return json_string(text_escape(safe, sizeof safe, text));
}

static uint32_t comm_view_global_rank(const struct comm_view *comm, uint32_t rank)
{
    return rank < comm->size ? comm->global_ranks[rank] : rank;
}

json_t *finding_add(json_t *findings, const char *kind, const struct comm_view *comm, json_t *ranks,
                    const char *text)
{
    json_t *global_ranks = json_array();
    for (size_t i = 0; i < json_array_size(ranks); i++)
        json_array_append_new(global_ranks,
                              json_integer(comm_view_global_rank(comm, number_at(ranks, i))));
    json_t *finding =
        json_pack("{s:s, s:s, s:O?, s:O?, s:s?, s:o, s:o, s:o, s:[]}", "kind", kind, "name",
                  text_at(comm->snapshot, "name"), "description",
                  json_object_get(comm->snapshot, "description"), "job",
                  json_object_get(comm->snapshot, "job"), "id", comm->id, "ranks", ranks,
                  "global_ranks", global_ranks, "text", json_sentence(text), "details");
    return json_array_append_new(findings, finding) ? NULL : finding;
}

void finding_add_detail(json_t *finding, const char *text)
{
    json_array_append_new(json_object_get(finding, "details"), json_sentence(text));
}

void say_rank(char *text, const struct comm_view *comm, uint32_t rank)
{
    const struct rank_view *view = &comm->ranks[rank];
    say(text, "%s", RANK_NAME(comm->global_ranks, rank));
    if (view->now)
        say(text, " (node %s, pid %lld)", text_at(view->snapshot, "node"),
            count_at(view->now, "pid"));
}

void say_ranks(char *text, const struct comm_view *comm, const json_t *ranks)
{
    char list[160] = "";
    size_t count = 0;
    CLEANUP(free_pointer)
    uint32_t *numbers = calloc_or_exit(json_array_size(ranks), sizeof *numbers);
    for (size_t i = 0; i < json_array_size(ranks); i++)
        if (number_at(ranks, i) < comm->size)
            numbers[count++] = number_at(ranks, i);
    text_append_global_ranks(list, sizeof list, comm->global_ranks, numbers, count);
    say(text, "%s", list);
}

void say_call(char *text, const json_t *call)
{
    const char *name = text_at(call, "collective");
    uint32_t peer = (uint32_t)count_at(call, "peer");
    uint32_t global =
        is_set_at(call, "global_peer") ? (uint32_t)count_at(call, "global_peer") : peer;
    say(text, "%s #%lld", name, count_at(call, "number"));
    if (is_set_at(call, "peer"))
        say(text, " %s %s", strcmp(name, "recv") ? "to" : "from", rank_name(peer, global).text);
}
