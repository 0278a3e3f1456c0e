/*
 * How colld-ctl's commands read the daemon's JSON and print it. Names and errors come from other
 * users' jobs, so all text that goes through here has its control characters escaped.
 */
#pragma once

#include "base/util.h"

#include <jansson.h>

enum style { STYLE_PLAIN, STYLE_BOLD, STYLE_DIM, STYLE_GOOD, STYLE_WARNING, STYLE_BAD };

/* In colour only on a terminal, and unless NO_COLOR is set. A newline would be escaped too. */
void output_text(enum style style, const char *format, ...) PRINTF_LIKE(2);

/* A blank line and a title. */
void output_heading(const char *title);
void output_json(const json_t *document);

/* Members of an object. The daemon may be older, so a missing one gives "-" or 0. */
const char *text_at(const json_t *object, const char *key);
long long count_at(const json_t *object, const char *key);
double real_at(const json_t *object, const char *key);
bool is_set_at(const json_t *object, const char *key); /* neither null nor false */

/* Of a communicator or a join: its description, or else its name. */
const char *title_of(const json_t *object);
long long global_rank_of(const json_t *rank);

/* Prints "job 4711, " if it has one. */
void output_job(const json_t *object);

/* Sorts objects by their "rank". */
void ranks_sort(json_t *ranks);

/* Zeroed. Ends the program if memory runs out. */
__attribute__((returns_nonnull)) void *calloc_or_exit(size_t count, size_t size);

/* Returned by value, so that several can be arguments of one call. */
struct short_text {
    char text[40];
};

struct short_text format_bytes(long long bytes);     /* "1.5 MiB" */
struct short_text format_seconds(long long seconds); /* "3 h 20 min" */
struct short_text format_user(long long uid);
struct short_text format_count_at(const json_t *object, const char *key); /* a number, or "-" */
