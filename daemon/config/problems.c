#include "daemon/config/problems.h"

#include <stdarg.h>
#include <stdio.h>
#include <syslog.h>

/* With more errors than there are settings, it must be the wrong file. */
#define MOST_ERRORS 50

void problems_error(struct problems *problems, const char *format, ...)
{
    struct error err = {.status = COLL_ERR_INVALID};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err.text, sizeof err.text, format, arguments);
    va_end(arguments);
    if (!problems->errors++)
        problems->first = err;
    if (problems->report && problems->errors <= MOST_ERRORS + 1)
        problems->report(LOG_ERR, problems->errors <= MOST_ERRORS ? err.text
                                                                  : "further errors are not shown");
}

void problems_warn(const struct problems *problems, const char *format, ...)
{
    char text[ERROR_TEXT_SIZE] = "warning: ";
    size_t start = sizeof "warning: " - 1;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + start, sizeof text - start, format, arguments);
    va_end(arguments);
    if (problems->report)
        problems->report(LOG_WARNING, text);
}
