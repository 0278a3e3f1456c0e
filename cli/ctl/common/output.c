#include "cli/ctl/common/output.h"

#include "base/text.h"

#include <pwd.h>
#include <stdarg.h>
#include <string.h>

static bool colour_is_wanted(void)
{
    const char *refused = getenv("NO_COLOR"), *terminal = getenv("TERM");
    return isatty(STDOUT_FILENO) && !(refused && *refused) && terminal &&
           strcmp(terminal, "dumb") != 0;
}

void output_text(enum style style, const char *format, ...)
{
    static const int codes[] = {[STYLE_BOLD] = 1,
                                [STYLE_DIM] = 2,
                                [STYLE_GOOD] = 32,
                                [STYLE_WARNING] = 33,
                                [STYLE_BAD] = 31};
    char text[2048], safe[4 * sizeof text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(safe, sizeof safe, text);
    if (style != STYLE_PLAIN && colour_is_wanted())
        printf("\033[%dm%s\033[0m", codes[style], safe);
    else
        fputs(safe, stdout);
}

void output_heading(const char *title)
{
    putchar('\n');
    output_text(STYLE_BOLD, "%s", title);
    putchar('\n');
}

void output_json(const json_t *document)
{
    /* ASCII, since JSON itself lets the control characters above 0x7f through. */
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    putchar('\n');
}

const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "-";
}

long long count_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

double real_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

bool is_set_at(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return value && !json_is_null(value) && !json_is_false(value);
}

static struct short_text short_text_format(const char *format, ...) PRINTF_LIKE(1);

static struct short_text short_text_format(const char *format, ...)
{
    struct short_text result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

struct short_text format_bytes(long long bytes)
{
    if (bytes < (long long)KIB)
        return short_text_format("%lld B", bytes);
    double amount = (double)bytes / KIB;
    const char *prefix = "KMGTPE";
    for (; amount >= KIB - 0.05; prefix++)
        amount /= KIB;
    return short_text_format("%.1f %ciB", amount, *prefix);
}

struct short_text format_seconds(long long seconds)
{
    long long minutes = seconds / 60, hours = minutes / 60;
    if (hours >= 24)
        return short_text_format("%lld d %lld h", hours / 24, hours % 24);
    if (hours)
        return short_text_format("%lld h %lld min", hours, minutes % 60);
    return minutes ? short_text_format("%lld min", minutes) : short_text_format("%lld s", seconds);
}

struct short_text format_user(long long uid)
{
    const struct passwd *user = getpwuid((uid_t)uid);
    return user ? short_text_format("%s", user->pw_name) : short_text_format("%lld", uid);
}

struct short_text format_count_at(const json_t *object, const char *key)
{
    return is_set_at(object, key) ? short_text_format("%lld", count_at(object, key))
                                  : short_text_format("-");
}

const char *title_of(const json_t *object)
{
    return text_at(object, is_set_at(object, "description") ? "description" : "name");
}

long long global_rank_of(const json_t *rank)
{
    return count_at(rank, is_set_at(rank, "global_rank") ? "global_rank" : "rank");
}

void output_job(const json_t *object)
{
    if (is_set_at(object, "job"))
        output_text(STYLE_PLAIN, "job %s, ", text_at(object, "job"));
}

void *calloc_or_exit(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (memory)
        return memory;
    fputs("colld-ctl: out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

static int rank_compare(const void *a, const void *b)
{
    long long first = count_at(*(json_t *const *)a, "rank");
    long long second = count_at(*(json_t *const *)b, "rank");
    return (first > second) - (first < second);
}

void ranks_sort(json_t *ranks)
{
    size_t count = json_array_size(ranks);
    CLEANUP(free_pointer) json_t **entries = calloc_or_exit(count, sizeof(json_t *));
    for (size_t i = 0; i < count; i++)
        entries[i] = json_incref(json_array_get(ranks, i));
    qsort(entries, count, sizeof(json_t *), rank_compare);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(ranks, i, entries[i]);
}
