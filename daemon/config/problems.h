/*
 * Collects the errors and warnings in the settings. Reading goes on after an error, so that one run
 * shows them all.
 */
#pragma once

#include "base/error.h"

/* Gets LOG_ERR or LOG_WARNING. */
typedef void problem_reporter(int priority, const char *text);

struct problems {
    problem_reporter *report; /* or NULL */
    unsigned errors;
    struct error first; /* of the errors */
};

void problems_error(struct problems *problems, const char *format, ...) PRINTF_LIKE(2);
void problems_warn(const struct problems *problems, const char *format, ...) PRINTF_LIKE(2);
