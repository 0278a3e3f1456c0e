#include "proto/admin/prometheus.h"

#include <string.h>

static const char *text_of(const json_t *value)
{
    return json_is_string(value) ? json_string_value(value) : "";
}

static void label_write(FILE *stream, char before, const char *name, const char *value)
{
    fprintf(stream, "%c%s=\"", before, name);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            fputc('\\', stream);
        fputc(*value == '\n' ? 'n' : *value, stream);
    }
    fputc('"', stream);
}

/* bound is a bucket's, or NULL. */
static void line_write(FILE *stream, const char *name, const char *suffix, json_t *labels,
                       const char *bound, const json_t *value)
{
    fprintf(stream, "%s%s", name, suffix);
    char before = '{';
    const char *label;
    const json_t *text;
    json_object_foreach(labels, label, text) {
        label_write(stream, before, label, text_of(text));
        before = ',';
    }
    if (bound)
        label_write(stream, before, "le", bound);
    if (bound || before == ',')
        fputc('}', stream);
    if (json_is_integer(value))
        fprintf(stream, " %lld\n", json_integer_value(value));
    else
        fprintf(stream, " %.9f\n", json_real_value(value));
}

static void sample_write(FILE *stream, const char *name, const json_t *sample)
{
    json_t *labels = json_object_get(sample, "labels");
    const json_t *value = json_object_get(sample, "value"), *bucket;
    if (!json_is_object(value)) {
        line_write(stream, name, "", labels, NULL, value);
        return;
    }
    size_t i;
    json_array_foreach(json_object_get(value, "buckets"), i, bucket) {
        char bound[32];
        snprintf(bound, sizeof bound, "%g", json_number_value(json_object_get(bucket, "le")));
        line_write(stream, name, "_bucket", labels, bound, json_object_get(bucket, "count"));
    }
    line_write(stream, name, "_bucket", labels, "+Inf", json_object_get(value, "count"));
    line_write(stream, name, "_sum", labels, NULL, json_object_get(value, "sum"));
    line_write(stream, name, "_count", labels, NULL, json_object_get(value, "count"));
}

void prometheus_write(FILE *stream, const json_t *document)
{
    size_t i, j;
    const json_t *metric, *sample;
    json_array_foreach(json_object_get(document, "metrics"), i, metric) {
        const char *name = text_of(json_object_get(metric, "name"));
        fprintf(stream, "# HELP %s %s\n# TYPE %s %s\n", name,
                text_of(json_object_get(metric, "help")), name,
                text_of(json_object_get(metric, "type")));
        json_array_foreach(json_object_get(metric, "samples"), j, sample)
            sample_write(stream, name, sample);
    }
}
