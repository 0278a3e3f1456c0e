/*
 * NCCL's result codes, their translation from colld's, and the process's last error. Any thread may
 * call these.
 */
#pragma once

#include "base/error.h"
#include "libclient/nccl/functions.h"

void result_explain(const char *format, ...) PRINTF_LIKE(1);

/* The same, but prints it whatever NCCL_DEBUG says. */
void result_announce(const char *verdict);

/* Explains and yields the result. A macro, so that analysers see which. */
#define result_set(result, ...) (result_explain(__VA_ARGS__), (result))
#define result_null(name) result_set(ncclInvalidArgument, "%s: " name " is NULL", __func__)
#define result_no_memory() result_set(ncclSystemError, "out of memory")

/* Translates what libcollclient has just returned to this thread, and takes over its text. */
ncclResult_t result_from(coll_status status);
ncclResult_t result_from_error(const struct error *err);

/* A copy of the last error, valid until this thread asks again. */
const char *result_last_text(void);
