/* What coll_last_error() shows. */
#pragma once

#include "base/error.h"

/* Makes the fault this thread's last error. Returns its status. */
coll_status last_error_publish(const struct error *err);

struct error *last_error_of_thread(void);

#define last_error_set(status, ...) error_set(last_error_of_thread(), status, __VA_ARGS__)
#define last_error_null(function, argument)                                                        \
    last_error_set(COLL_ERR_INVALID, "%s: %s is NULL", function, argument)

/*
 * Copies an option struct that starts with its size, and may be NULL or from another release.
 * first_size is the size that it had in the first.
 */
coll_status options_read(void *to, size_t size, size_t first_size, const void *from,
                         const char *name, struct error *err);
