#include "base/fault.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void fault_format(struct fault *fault, coll_status status, const char *format, ...)
{
    char text[FAULT_TEXT_SIZE]; /* An argument may be the fault's own text. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(fault->text, text, strlen(text) + 1);
    fault->status = status;
}
