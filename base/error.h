/*
 * A status with its explanation for the user. A function that can fail takes one from its caller,
 * and it is filled in where the cause is known.
 */
#pragma once

#include "base/util.h"
#include <collclient.h>

#define ERROR_TEXT_SIZE 512

struct error {
    coll_status status;
    char text[ERROR_TEXT_SIZE];
};

void error_format(struct error *err, coll_status status, const char *format, ...) PRINTF_LIKE(3);

/* Fills in the error and yields its status. A macro, so that analysers see which. */
#define error_set(err, status, ...) (error_format(err, status, __VA_ARGS__), (status))

/* "COLL_ERR_TIMEOUT"; NULL for an unknown one. */
const char *status_name(coll_status status);
