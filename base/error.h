/* A failure and its explanation, filled in where the cause is known. */
#pragma once

#include "base/util.h"
#include <collclient.h>

#define FAULT_TEXT_SIZE 512

struct fault {
    coll_status status;
    char text[FAULT_TEXT_SIZE];
};

void fault_format(struct fault *fault, coll_status status, const char *format, ...) PRINTF_LIKE(3);

/* Fills in the fault and yields its status. A macro, so that analysers see which. */
#define fault_set(fault, status, ...) (fault_format(fault, status, __VA_ARGS__), (status))

/* "COLL_ERR_TIMEOUT"; NULL for an unknown one. */
const char *status_name(coll_status status);
