#include "tests/support/check.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static int own_rank;
static _Thread_local char private_text[CASE_TEXT_SIZE];
static _Thread_local char *shared_text;

static char *case_text(void)
{
    return shared_text ? shared_text : private_text;
}

void check_bind(int rank, char text[CASE_TEXT_SIZE])
{
    own_rank = rank;
    shared_text = text;
}

void check_case(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(case_text(), CASE_TEXT_SIZE, format, arguments);
    va_end(arguments);
}

void check_skip(const char *reason)
{
    check_case("%s", reason);
    _exit(EXIT_SKIPPED);
}

void check_fail(const char *file, int line, const char *format, ...)
{
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    const char *slash = strrchr(file, '/');
    dprintf(STDOUT_FILENO, "  rank %d, %s:%d: %s\n    case: %s\n", own_rank,
            slash ? slash + 1 : file, line, cause, case_text());
    _exit(EXIT_FAILURE);
}

static bool text_has_one_of(const char *text, const char *choices)
{
    for (;;) {
        size_t length = strcspn(choices, "|");
        if (memmem(text, strlen(text), choices, length))
            return true;
        if (!choices[length])
            return false;
        choices += length + 1;
    }
}

void check_status(const char *file, int line, const char *call, coll_status status,
                  coll_status expected, const char *const *words)
{
    const char *text = status ? coll_last_error() : "";
    if (status != expected)
        check_fail(file, line, "%s gave %s, not %s: %s", call, coll_status_name(status),
                   coll_status_name(expected), text);
    for (; words && *words; words++)
        if (!text_has_one_of(text, *words))
            check_fail(file, line, "%s does not mention \"%s\": %s", call, *words, text);
}
