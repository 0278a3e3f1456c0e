#include "daemon/telemetry/metrics_sum.h"

#include "base/text.h"
#include "daemon/core/sibling.h"

#define OF_ONE_PROCESS "colld_info colld_uptime_seconds colld_draining colld_processes"
#define LONGEST_OF_ALL "colld_join_stall_seconds"

struct filter {
    const struct session *session; /* or NULL for all users */
    bool named, only_lasting;
};

static json_t *kept;

static const char *text_in(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static void number_add(json_t *sum, const json_t *term, const char *key, bool larger)
{
    json_t *a = json_object_get(sum, key), *b = json_object_get(term, key);
    if (larger && json_number_value(b) > json_number_value(a))
        json_object_set(sum, key, b);
    else if (!larger && json_is_integer(a))
        json_integer_set(a, (json_int_t)min_u64((uint64_t)json_integer_value(a) +
                                                    (uint64_t)json_integer_value(b),
                                                INT64_MAX));
    else if (!larger)
        json_real_set(a, json_number_value(a) + json_number_value(b));
}

/* A release may have other bounds. Each bucket takes the last of the term's that fits in it. */
static void histogram_add(json_t *sum, const json_t *term)
{
    size_t i, j;
    json_t *bucket, *other;
    json_array_foreach(json_object_get(sum, "buckets"), i, bucket) {
        const json_t *fitting = NULL;
        json_array_foreach(json_object_get(term, "buckets"), j, other)
            if (json_number_value(json_object_get(other, "le")) <=
                json_number_value(json_object_get(bucket, "le")))
                fitting = other;
        number_add(bucket, fitting, "count", false);
    }
    number_add(sum, term, "sum", false);
    number_add(sum, term, "count", false);
}

static bool filter_passes(const struct filter *filter, const json_t *labels)
{
    const char *user = text_in(labels, "user");
    uint64_t uid;
    if (filter->only_lasting && json_object_get(labels, "id"))
        return false;
    return !filter->session || filter->session->admin || !*user ||
           (text_to_number(user, UINT32_MAX, &uid) && session_may_see(filter->session, (uid_t)uid));
}

/* Returns the sample that has the same labels. If there is none, this one is entered. */
static json_t *index_enter(json_t *index, json_t *sample)
{
    CLEANUP(free_pointer) char *key = json_dumps(json_object_get(sample, "labels"), JSON_SORT_KEYS);
    json_t *same = key ? json_object_get(index, key) : NULL;
    if (key && !same)
        json_object_set(index, key, sample);
    return same;
}

static void metric_add(json_t *sum, const json_t *term, const struct filter *filter)
{
    json_auto_t *index = json_object();
    json_t *samples = json_object_get(sum, "samples"), *sample;
    size_t i;
    json_array_foreach(samples, i, sample)
        index_enter(index, sample);
    json_array_foreach(json_object_get(term, "samples"), i, sample) {
        if (!filter_passes(filter, json_object_get(sample, "labels")))
            continue;
        json_auto_t *copy = json_deep_copy(sample);
        static const char *const names[] = {"communicator", "description", "job_id"};
        for (size_t j = 0; !filter->named && j < ARRAY_SIZE(names); j++)
            json_object_del(json_object_get(copy, "labels"), names[j]);
        json_t *same = index_enter(index, copy);
        if (!same)
            json_array_append(samples, copy);
        else if (json_is_object(json_object_get(same, "value")))
            histogram_add(json_object_get(same, "value"), json_object_get(copy, "value"));
        else
            number_add(same, copy, "value", text_is_among(text_in(sum, "name"), LONGEST_OF_ALL));
    }
}

/* Finds the metric of that name, or appends an empty one. */
static json_t *metric_like(json_t *metrics, const json_t *model)
{
    size_t i;
    json_t *metric;
    json_array_foreach(metrics, i, metric)
        if (!strcmp(text_in(metric, "name"), text_in(model, "name")))
            return metric;
    metric = json_pack("{s:s, s:s, s:s, s:[]}", "name", text_in(model, "name"), "type",
                       text_in(model, "type"), "help", text_in(model, "help"), "samples");
    return json_array_append_new(metrics, metric) ? NULL : metric;
}

static void metrics_add(json_t *metrics, const json_t *terms, const struct filter *filter)
{
    size_t i;
    const json_t *term;
    json_array_foreach(terms, i, term)
        if (!text_is_among(text_in(term, "name"), OF_ONE_PROCESS) &&
            !(filter->only_lasting && !strcmp(text_in(term, "type"), "gauge")))
            metric_add(metric_like(metrics, term), term, filter);
}

static void metrics_add_text(json_t *metrics, const char *text, const struct filter *filter)
{
    json_auto_t *document = text ? json_loads(text, 0, NULL) : NULL;
    metrics_add(metrics, json_object_get(document, "metrics"), filter);
}

void metrics_sum_keep(const char *text)
{
    kept = kept ? kept : json_array();
    metrics_add_text(kept, text, &(struct filter){.only_lasting = true});
}

void metrics_sum_add_kept(json_t *metrics, const struct session *session)
{
    metrics_add(metrics, kept, &(struct filter){.session = session});
}

void metrics_sum_add_siblings(json_t *metrics, const struct session *session, bool named)
{
    list_for_each(struct sibling, sibling, siblings_all(), node)
        metrics_add_text(metrics, sibling->metrics, &(struct filter){session, named, false});
}
