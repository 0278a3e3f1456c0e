#include "libclient/nccl/result.h"

#include "base/util.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* As in NCCL, one for all threads: a watchdog asks about what another thread met. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char last[ERROR_TEXT_SIZE];

static bool warnings_are_wanted(void)
{
    const char *level = getenv("NCCL_DEBUG");
    return level && (!strcasecmp(level, "WARN") || !strcasecmp(level, "INFO") ||
                     !strcasecmp(level, "TRACE"));
}

static void result_note(const char text[ERROR_TEXT_SIZE], bool warns)
{
    pthread_mutex_lock(&lock);
    bool news = strcmp(last, text) != 0; /* A failed communicator is polled. */
    memcpy(last, text, sizeof last);
    pthread_mutex_unlock(&lock);
    if (warnings_are_wanted() ? news : warns)
        fprintf(stderr, "[%d] NCCL WARN colld: %s\n", getpid(), text);
}

void result_explain(const char *format, ...)
{
    char text[ERROR_TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    result_note(text, false);
}

void result_announce(const char *verdict)
{
    char text[ERROR_TEXT_SIZE];
    snprintf(text, sizeof text, "%s", verdict);
    result_note(text, true);
}

static ncclResult_t result_translate(coll_status status, const char *text)
{
    if (!status)
        return ncclSuccess;
    result_explain("%s", text);
    switch (status) {
    case COLL_ERR_INVALID:
        return ncclInvalidArgument;
    case COLL_ERR_MISMATCH:
    case COLL_ERR_LIMIT:
    case COLL_ERR_UNSUPPORTED:
        return ncclInvalidUsage;
    case COLL_ERR_DEVICE:
        return ncclUnhandledCudaError;
    case COLL_ERR_DAEMON:
    case COLL_ERR_NO_MEMORY:
        return ncclSystemError;
    default:
        return ncclRemoteError;
    }
}

ncclResult_t result_from(coll_status status)
{
    return result_translate(status, coll_last_error());
}

ncclResult_t result_from_error(const struct error *err)
{
    return result_translate(err->status, err->text);
}

const char *result_last_text(void)
{
    static _Thread_local char copy[ERROR_TEXT_SIZE];
    pthread_mutex_lock(&lock);
    memcpy(copy, last, sizeof copy);
    pthread_mutex_unlock(&lock);
    return copy;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "a GPU or its driver failed (NCCL_DEBUG=WARN says how)",
        [ncclSystemError] = "colld or a resource is missing (NCCL_DEBUG=WARN says which)",
        [ncclInternalError] = "internal error",
        [ncclInvalidArgument] = "invalid argument (NCCL_DEBUG=WARN says which)",
        [ncclInvalidUsage] = "invalid usage (NCCL_DEBUG=WARN says why)",
        [ncclRemoteError] = "another rank failed or is late (NCCL_DEBUG=WARN says which)",
        [ncclInProgress] = "in progress",
        [ncclTimeout] = "timed out",
    };
    return (unsigned)result < ncclNumResults ? texts[result] : "unknown result";
}
WITH_PROFILING_NAME(ncclGetErrorString);

/* NCCL_DEBUG is read at each warning, so there is nothing to read again. */
void ncclResetDebugInit(void)
{
}
WITH_PROFILING_NAME(ncclResetDebugInit);

ncclResult_t ncclGetVersion(int *version)
{
    if (!version)
        return result_null("version");
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclGetVersion);
