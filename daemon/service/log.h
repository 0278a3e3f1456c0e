/* Lines on standard error, with their priority if that is the journal. Control loop only. */
#pragma once

#include "base/util.h"

#include <syslog.h>

void log_init(void);
void log_set_level(int least_urgent);

/* Escapes the whole line, so users' text may be passed as it is. Drops lines past 100 a second. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2);
