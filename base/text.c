#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

void text_append(char *buffer, size_t size, const char *format, ...)
{
    size_t used = strlen(buffer);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(buffer + used, size - used, format, arguments);
    va_end(arguments);
}

void text_append_global_ranks(char *buffer, size_t size, const uint32_t *global_ranks,
                              const uint32_t *ranks, size_t count)
{
    enum { MOST_RUNS = 8 };
    bool differ = false;
    for (size_t i = 0; i < count; i++)
        differ |= global_rank(global_ranks, ranks[i]) != ranks[i];
    text_append(buffer, size, "%s%s", differ ? "global " : "", count == 1 ? "rank" : "ranks");
    for (size_t next = 0, runs = 0; next < count; runs++) {
        if (runs == MOST_RUNS) {
            text_append(buffer, size, " and %zu more", count - next);
            return;
        }
        uint32_t first = global_rank(global_ranks, ranks[next++]), last = first;
        for (; next < count && global_rank(global_ranks, ranks[next]) == last + 1; next++)
            last++;
        text_append(buffer, size, "%s %u", runs ? "," : "", first);
        if (last > first)
            text_append(buffer, size, "-%u", last);
    }
}

void text_append_ranks(char *buffer, size_t size, const uint32_t *ranks, size_t count)
{
    text_append_global_ranks(buffer, size, NULL, ranks, count);
}

struct rank_name rank_name(uint32_t rank, uint32_t global)
{
    struct rank_name name;
    snprintf(name.text, sizeof name.text, "%srank %u", rank == global ? "" : "global ", global);
    return name;
}

/* The length of the printable UTF-8 character at text, or 0. */
static size_t printable_length(const unsigned char *text)
{
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};
    if (text[0] < 0x80)
        return text[0] >= 0x20 && text[0] != 0x7f;
    size_t length = (size_t)__builtin_clz(~((uint32_t)text[0] << 24));
    if (length < 2 || length > 4)
        return 0;
    uint32_t point = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3fU);
    }
    bool surrogate = point >= 0xd800 && point <= 0xdfff;
    bool reorders = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    return point < least[length] || point > 0x10ffff || surrogate || reorders ? 0 : length;
}

const char *text_escape(char *buffer, size_t size, const char *text)
{
    size_t used = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t length = printable_length(at);
        if (used + (length ? length : 4) >= size)
            break;
        if (length) {
            memcpy(buffer + used, at, length);
            used += length;
            at += length;
        } else {
            used += (size_t)snprintf(buffer + used, size - used, "\\x%02x", *at++);
        }
    }
    buffer[used] = '\0';
    return buffer;
}

bool text_to_number(const char *text, uint64_t max, uint64_t *value)
{
    if (*text < '0' || *text > '9')
        return false;
    char *end;
    errno = 0;
    unsigned long long parsed = strtoull(text, &end, 10);
    if (errno || *end || parsed > max)
        return false;
    *value = parsed;
    return true;
}

char *text_trim(char *text)
{
    static const char spaces[] = " \t\n\v\f\r";
    text += strspn(text, spaces);
    for (char *end = text + strlen(text); end > text && strchr(spaces, end[-1]);)
        *--end = '\0';
    return text;
}

bool text_is_among(const char *text, const char *words)
{
    for (const char *at = words; at;) {
        size_t length = strcspn(at, " ");
        if (length == strlen(text) && !strncasecmp(at, text, length))
            return true;
        at = at[length] ? at + length + 1 : NULL;
    }
    return false;
}
