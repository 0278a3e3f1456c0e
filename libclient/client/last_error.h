/* Each thread's last error, which coll_last_error() shows. */
#pragma once

#include "base/error.h"

/* Makes it this thread's last error. Returns its status. */
coll_status last_error_publish(const struct error *err);

struct error *last_error_of_thread(void);

#define last_error_set(status, ...) error_set(last_error_of_thread(), status, __VA_ARGS__)
#define last_error_null(function, argument)                                                        \
    last_error_set(COLL_ERR_INVALID, "%s: %s is NULL", function, argument)
