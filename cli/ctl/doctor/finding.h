/*
 * A finding is one thing that the doctor reports: a JSON object with a kind, the ranks concerned, a
 * sentence, and more sentences as details. This also has the phrases that the sentences share.
 */
#pragma once

#include "base/text.h"
#include "cli/ctl/doctor/snapshot_index.h"

#define SENTENCE_SIZE 1024

/* Appends a finding to the array, and returns it. Takes over the reference to `ranks`. */
json_t *finding_add(json_t *findings, const char *kind, const struct comm_view *comm, json_t *ranks,
                    const char *text);
void finding_add_detail(json_t *finding, const char *text);

/* These append to a sentence: "rank 3 (node b, pid 7)", "ranks 0-2, 5", "send #3 to rank 1". */
void say_rank(char *text, const struct comm_view *comm, uint32_t rank);
void say_ranks(char *text, const struct comm_view *comm, const json_t *ranks);
void say_call(char *text, const json_t *call);
#define say(text, ...) text_append(text, SENTENCE_SIZE, __VA_ARGS__)
