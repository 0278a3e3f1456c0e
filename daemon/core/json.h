/* Makes valid JSON values from numbers and text of any origin, for the answers to colld-ctl. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <jansson.h>

/* Rises only if a key changes its meaning. */
#define JSON_FORMAT 1

static inline json_int_t json_count(uint64_t value)
{
    return (json_int_t)min_u64(value, INT64_MAX);
}

static inline json_t *json_count_if(bool known, uint64_t value)
{
    return known ? json_integer(json_count(value)) : json_null();
}

static inline json_t *json_ranks(const uint32_t *ranks, size_t count)
{
    json_t *all = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(all, json_integer(ranks[i]));
    return all;
}

/* JSON must be valid UTF-8, which a name or a cut text need not be. NULL gives null. */
static inline json_t *json_text(const char *text)
{
    char safe[4 * ERROR_TEXT_SIZE];
    json_t *value = text ? json_string(text) : json_null();
    return value || !text ? value : json_string(text_escape(safe, sizeof safe, text));
}

/* A communicator's id, in hexadecimal. */
static inline json_t *json_id(uint64_t id)
{
    return json_sprintf("%016llx", (unsigned long long)id);
}
