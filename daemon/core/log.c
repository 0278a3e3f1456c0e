#include "daemon/core/log.h"

#include "base/text.h"
#include "daemon/core/quota.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SD_JOURNAL_SUPPRESS_LOCATION /* It would always be this file. */
#include <systemd/sd-journal.h>

#define LINE_SIZE 1024
#define BURST_LINES 1000
#define LINE_INTERVAL (100 * MILLISECOND)
#define NOTICE_INTERVAL (10 * SECOND)

static struct {
    int least_urgent;
    bool journal;
    struct log_allowance own;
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

static void log_emit(int priority, const struct log_subject *subject, char line[LINE_SIZE])
{
    char safe[LINE_SIZE];
    if (subject && *subject->job)
        text_append(line, LINE_SIZE, " (job %s)", subject->job);
    text_escape(safe, sizeof safe, line);
    if (!state.journal)
        fprintf(stderr, "colld: %s\n", safe);
    else if (!journal_write(priority, subject, safe))
        fprintf(stderr, "<%d>%s\n", priority, safe);
}

static bool log_admit(struct account *account)
{
    struct log_allowance *allowance = account ? &account->control.log : &state.own;
    uint64_t now = clock_now();
    if (rate_allows(&allowance->lines, now, BURST_LINES * LINE_INTERVAL)) {
        rate_spend(&allowance->lines, now, LINE_INTERVAL);
        return true;
    }
    if (!rate_allows(&allowance->notices, now, 1))
        return false;
    rate_spend(&allowance->notices, now, NOTICE_INTERVAL);
    char line[LINE_SIZE] = "dropping messages, as there are too many";
    if (account)
        text_append(line, sizeof line, " about user %u", account->user);
    if (LOG_NOTICE <= state.least_urgent)
        log_emit(LOG_NOTICE, NULL, line);
    return false;
}

__attribute__((format(printf, 4, 0))) static void log_write(struct account *account, int priority,
                                                            const struct log_subject *subject,
                                                            const char *format, va_list arguments)
{
    if (priority > state.least_urgent || !log_admit(account))
        return;
    char line[LINE_SIZE];
    vsnprintf(line, sizeof line, format, arguments);
    log_emit(priority, subject, line);
}

void log_for(uid_t user, int priority, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(account_of(user), priority, NULL, format, arguments);
    va_end(arguments);
}

void log_line(int priority, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(NULL, priority, NULL, format, arguments);
    va_end(arguments);
}

void log_about(int priority, const struct log_subject *subject, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(account_of(subject->user), priority, subject, format, arguments);
    va_end(arguments);
}
