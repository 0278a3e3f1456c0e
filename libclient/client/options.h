/* Reads the API's option structs, whose size differs between releases. */
#pragma once

#include "base/error.h"
#include "base/util.h"

/*
 * Copies an option struct that starts with its size, and may be NULL or from another release.
 * first_size is the size that it had in the first.
 */
coll_status options_read(void *to, size_t size, size_t first_size, const void *from,
                         const char *name, struct error *err);
