#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_format(struct error *err, coll_status status, const char *format, ...)
{
    char text[ERROR_TEXT_SIZE]; /* An argument may be the error's own text. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(err->text, text, strlen(text) + 1);
    err->status = status;
}

const char *status_name(coll_status status)
{
    static const char *const names[] = {
        "COLL_OK",           "COLL_ERR_INVALID",   "COLL_ERR_MISMATCH",
        "COLL_ERR_TIMEOUT",  "COLL_ERR_PEER_LOST", "COLL_ERR_DAEMON",
        "COLL_ERR_ABORTED",  "COLL_ERR_NO_MEMORY", "COLL_ERR_LIMIT",
        "COLL_ERR_DEVICE",   "COLL_ERR_NETWORK",   "COLL_ERR_UNSUPPORTED",
        "COLL_ERR_NO_QUORUM"};
    return (unsigned)status < ARRAY_SIZE(names) ? names[status] : NULL;
}
