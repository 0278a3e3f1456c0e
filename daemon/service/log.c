#include "daemon/service/log.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define LINES_PER_SECOND 100

static struct {
    int least_urgent;
    bool journal;
    uint64_t second, lines;
} state = {.least_urgent = LOG_INFO};

void log_set_level(int least_urgent)
{
    state.least_urgent = least_urgent;
}

void log_init(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    char own[64];
    if (!stream || fstat(STDERR_FILENO, &file))
        return;
    snprintf(own, sizeof own, "%llu:%llu", (unsigned long long)file.st_dev,
             (unsigned long long)file.st_ino);
    state.journal = !strcmp(stream, own);
}

void log_line(int priority, const char *format, ...)
{
    if (priority > state.least_urgent)
        return;
    uint64_t second = clock_now() / SECOND;
    state.lines = second == state.second ? state.lines + 1 : 1;
    state.second = second;
    if (state.lines > LINES_PER_SECOND + 1)
        return;
    char line[1024] = "too many messages; dropping the rest of this second's", safe[1024];
    va_list arguments;
    va_start(arguments, format);
    if (state.lines <= LINES_PER_SECOND)
        vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    text_escape(safe, sizeof safe, line);
    if (state.journal)
        fprintf(stderr, "<%d>%s\n", priority, safe);
    else
        fprintf(stderr, "colld: %s\n", safe);
}
