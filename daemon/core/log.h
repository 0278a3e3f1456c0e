/*
 * The daemon's log: lines on standard error, or entries with fields if that leads to systemd's
 * journal. Only the control loop may log.
 */
#pragma once

#include "base/error.h"

#include <syslog.h>

void log_init(void);
void log_set_level(int least_urgent);

/* Escapes the whole line, so users' text may be passed as it is. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2);

/* For a line that a user has caused. Each user's lines have a limited rate, as have the rest. */
void log_for(uid_t user, int priority, const char *format, ...) PRINTF_LIKE(3);

/* The job that a line is about. In the journal these become fields, to filter by. */
struct log_subject {
    const char *name;
    uint64_t id;
    uid_t user;
    coll_status status; /* or COLL_OK */
    const char *job;    /* its id, or empty */
};

void log_about(int priority, const struct log_subject *subject, const char *format, ...)
    PRINTF_LIKE(3);
