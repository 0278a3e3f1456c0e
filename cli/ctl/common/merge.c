#include "cli/ctl/common/merge.h"

#include "base/text.h"
#include "cli/ctl/common/output.h"

#include <string.h>

static void array_extend(json_t *answer, const json_t *other, const char *key)
{
    json_array_extend(json_object_get(answer, key), json_object_get(other, key));
}

static void count_add(json_t *object, const json_t *other, const char *key)
{
    json_object_set_new(object, key, json_integer(count_at(object, key) + count_at(other, key)));
}

/* Appends the entries whose text at those keys is new. With `replace`, the others count too. */
static void array_unite(json_t *array, const json_t *more, const char *key, const char *second_key,
                        const char *replace)
{
    json_auto_t *places = json_object();
    size_t own = json_array_size(array), all = own + json_array_size(more);
    for (size_t i = 0; i < all; i++) {
        json_t *entry = i < own ? json_array_get(array, i) : json_array_get(more, i - own);
        char name[512];
        snprintf(name, sizeof name, "%s %s", text_at(entry, key), text_at(entry, second_key));
        bool is_new = !json_object_get(places, name);
        if (is_new)
            json_object_set_new(places, name,
                                json_integer((json_int_t)(i < own ? i : json_array_size(array))));
        if (i >= own && is_new)
            json_array_append(array, entry);
        else if (i >= own && replace && !strcmp(text_at(entry, second_key), replace))
            json_array_set(array, (size_t)count_at(places, name), entry);
    }
}

static void merge_status(json_t **answer, json_t *other)
{
    json_t *daemon = json_object_get(*answer, "daemon"), *value;
    const char *key;
    count_add(daemon, json_object_get(other, "daemon"), "clients");
    count_add(daemon, json_object_get(other, "daemon"), "resident_bytes");
    json_object_foreach(json_object_get(other, "memory"), key, value)
        count_add(json_object_get(*answer, "memory"), json_object_get(other, "memory"), key);
    size_t i;
    json_array_foreach(json_object_get(other, "communicators"), i, value)
        json_object_set(value, "retired_pid",
                        json_object_get(json_object_get(other, "daemon"), "pid"));
    array_extend(*answer, other, "communicators");
    array_extend(*answer, other, "joining");
    array_unite(json_object_get(*answer, "gpus"), json_object_get(other, "gpus"), "uuid", "vendor",
                NULL);
    array_unite(json_object_get(*answer, "peers"), json_object_get(other, "peers"), "node", "role",
                NULL);
}

/* Both may have a snapshot, from the stored history or from another node. Its maker's is newest. */
static void merge_snapshots(json_t **answer, json_t *other)
{
    array_unite(json_object_get(*answer, "charts"), json_object_get(other, "charts"), "id",
                "daemon", text_at(other, "daemon"));
    array_unite(json_object_get(*answer, "silent"), json_object_get(other, "silent"), "id", "node",
                NULL);
    array_extend(*answer, other, "joins");
    json_object_set_new(
        *answer, "daemon",
        json_sprintf("%s %s", text_at(*answer, "daemon"), text_at(other, "daemon")));
}

/* Its recording becomes a part like another node's, whose clock is this one's. */
static void merge_trace(json_t **answer, json_t *other)
{
    json_t *clocks = json_object_get(*answer, "clocks");
    json_int_t now = count_at(other, "started_ns");
    json_object_update_missing(clocks, json_object_get(other, "clocks"));
    json_object_set_new(
        clocks, text_at(other, "daemon"),
        json_pack("[{s:I, s:I, s:i}, n]", "here_ns", now, "there_ns", now, "round_trip_ns", 0));
    array_extend(*answer, other, "parts");
    count_add(*answer, other, "parts_missing");
    json_object_del(other, "parts");
    CLEANUP(free_pointer) char *text = json_dumps(other, JSON_COMPACT);
    json_array_append_new(json_object_get(*answer, "parts"), json_string(text));
}

static void merge_abort(json_t **answer, json_t *other)
{
    *answer = *answer ? *answer : json_incref(other);
}

answer_merger *merger_for(const char *topic)
{
    char word[16];
    snprintf(word, sizeof word, "%.*s", (int)strcspn(topic, " "), topic);
    if (text_is_among(word, "inspect history activity stack"))
        return merge_snapshots;
    if (!strcmp(word, "status"))
        return merge_status;
    if (!strcmp(word, "trace"))
        return merge_trace;
    return strcmp(word, "abort") ? NULL : merge_abort;
}
