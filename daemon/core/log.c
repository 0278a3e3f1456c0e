#include "daemon/core/log.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SD_JOURNAL_SUPPRESS_LOCATION /* It would always be this file. */
#include <systemd/sd-journal.h>

#define LINE_SIZE 1024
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

static bool journal_write(int priority, const struct log_subject *subject, const char *line)
{
    if (!subject)
        return !sd_journal_send("MESSAGE=%s", line, "PRIORITY=%d", priority, NULL);
    char name[LINE_SIZE], job[LINE_SIZE];
    const char *status = status_name(subject->status);
    return !sd_journal_send("MESSAGE=%s", line, "PRIORITY=%d", priority, "COLLD_COMMUNICATOR=%s",
                            text_escape(name, sizeof name, subject->name),
                            "COLLD_COMMUNICATOR_ID=%016llx", (unsigned long long)subject->id,
                            "COLLD_USER=%u", subject->user, "COLLD_STATUS=%s",
                            status ? status : "unknown", "COLLD_JOB=%s",
                            text_escape(job, sizeof job, subject->job), NULL);
}

__attribute__((format(printf, 3, 0))) static void
log_write(int priority, const struct log_subject *subject, const char *format, va_list arguments)
{
    if (priority > state.least_urgent)
        return;
    uint64_t second = clock_now() / SECOND;
    state.lines = second == state.second ? state.lines + 1 : 1;
    state.second = second;
    if (state.lines > LINES_PER_SECOND + 1)
        return;
    char line[LINE_SIZE] = "too many messages; dropping the rest of this second's", safe[LINE_SIZE];
    if (state.lines <= LINES_PER_SECOND)
        vsnprintf(line, sizeof line, format, arguments);
    else
        subject = NULL;
    if (subject && *subject->job)
        text_append(line, sizeof line, " (job %s)", subject->job);
    text_escape(safe, sizeof safe, line);
    if (!state.journal)
        fprintf(stderr, "colld: %s\n", safe);
    else if (!journal_write(priority, subject, safe))
        fprintf(stderr, "<%d>%s\n", priority, safe);
}

void log_line(int priority, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(priority, NULL, format, arguments);
    va_end(arguments);
}

void log_about(int priority, const struct log_subject *subject, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(priority, subject, format, arguments);
    va_end(arguments);
}
