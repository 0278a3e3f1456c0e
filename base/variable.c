#include "base/variable.h"

#include "base/quantity.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Longer than any value that is accepted, so one that is cut is refused. */
#define VALUE_SIZE 64

static bool variable_read(const char *name, char value[VALUE_SIZE])
{
    const char *text = getenv(name);
    CLEANUP(free_pointer) char *copy = text ? strdup(text) : NULL;
    return *text_escape(value, VALUE_SIZE, copy ? text_trim(copy) : text ? text : "");
}

coll_status variable_milliseconds(const char *name, uint64_t least, uint64_t *milliseconds,
                                  struct error *err)
{
    char value[VALUE_SIZE];
    if (!variable_read(name, value))
        return COLL_OK;
    if ((text_to_number(value, UINT64_MAX, milliseconds) ||
         quantity_parse(units_of_milliseconds, value, milliseconds)) &&
        *milliseconds >= least)
        return COLL_OK;
    return error_set(err, COLL_ERR_INVALID,
                     "%s takes a whole number of milliseconds from %" PRIu64
                     " up, such as 30000, or a time such as 30s, not \"%s\"",
                     name, least, value);
}

coll_status variable_switch(const char *name, const char *off_words, const char *on_words, bool *on,
                            struct error *err)
{
    char value[VALUE_SIZE];
    if (!variable_read(name, value))
        return COLL_OK;
    *on = text_is_among(value, on_words);
    if (*on || text_is_among(value, off_words))
        return COLL_OK;
    return error_set(err, COLL_ERR_INVALID, "%s takes %.*s or %.*s, not \"%s\"", name,
                     (int)strcspn(off_words, " "), off_words, (int)strcspn(on_words, " "), on_words,
                     value);
}
