/*
 * The library's environment variables. One that is unset or blank leaves the result as it is, and
 * one that cannot be read is refused. Letter case and surrounding spaces do not matter.
 */
#pragma once

#include "base/error.h"

/* A number of milliseconds, or a time with its unit. */
coll_status variable_milliseconds(const char *name, uint64_t least, uint64_t *milliseconds,
                                  struct error *err);

/* Chooses between two lists of words, separated by spaces. A message shows the first of each. */
coll_status variable_switch(const char *name, const char *off_words, const char *on_words, bool *on,
                            struct error *err);

static inline coll_status variable_order_is_any(bool *any, struct error *err)
{
    return variable_switch("COLL_ORDER", "fixed", "any", any, err);
}
