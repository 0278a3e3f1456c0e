#include "daemon/config/ports.h"

#include <ctype.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct port_range {
    unsigned long first, last;
};

static bool port_read(const char **text, unsigned long *port)
{
    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    *port = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return *port && *port <= UINT16_MAX;
}

/* Moves on to the next range. */
static bool range_read(const char **text, struct port_range *range)
{
    if (!port_read(text, &range->first))
        return false;
    range->last = range->first;
    if (**text == '-') {
        ++*text;
        if (!port_read(text, &range->last))
            return false;
    }
    *text += **text == ',';
    return range->first <= range->last;
}

bool ports_are_valid(const char *list)
{
    for (struct port_range range; range_read(&list, &range);)
        if (!*list)
            return true;
    return false;
}

bool ports_include(const char *list, unsigned port)
{
    for (struct port_range range; range_read(&list, &range);)
        if (range.first <= port && port <= range.last)
            return true;
    return false;
}
