#include "daemon/config/quantity.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

const struct unit units_of_things[] = {{"", 1}, {0}};

/* The empty name, between two spaces, lets a number stand alone. A duration has none, since "5"
 * could be s or ms. */
const struct unit units_of_bytes[] = {
    {"B  byte bytes", 1},
    {"KiB K KB", KIB},
    {"MiB M MB", MIB},
    {"GiB G GB", 1024 * MIB},
    {"TiB T TB", 1024 * 1024 * MIB},
    {0},
};

const struct unit units_of_milliseconds[] = {
    {"ms msec millisecond milliseconds", 1},
    {"s sec second seconds", 1000},
    {"min m minute minutes", 60 * 1000},
    {"h hour hours", 60 * 60 * 1000},
    {0},
};

static bool unit_is_called(const struct unit *unit, const char *name)
{
    for (const char *at = unit->names;; at++) {
        size_t length = strcspn(at, " ");
        if (length == strlen(name) && !strncasecmp(at, name, length))
            return true;
        at += length;
        if (!*at)
            return false;
    }
}

bool quantity_parse(const struct unit *units, const char *text, uint64_t *value)
{
    const char *end = text + strspn(text, DIGITS);
    if (*end == '.' && strspn(end + 1, DIGITS))
        end += 1 + strspn(end + 1, DIGITS);
    for (const struct unit *unit = units; end > text && unit->factor; unit++) {
        long double amount = strtold(text, NULL) * unit->factor + 0.5L;
        if (unit_is_called(unit, end + strspn(end, " \t")) && amount < INT64_MAX) {
            *value = (uint64_t)amount;
            return true;
        }
    }
    return false;
}

const char *quantity_format(char text[QUANTITY_TEXT_SIZE], const struct unit *units, uint64_t value)
{
    const struct unit *unit = units;
    while (value && unit[1].factor && value % unit[1].factor == 0)
        unit++;
    snprintf(text, QUANTITY_TEXT_SIZE, "%" PRIu64 "%s%.*s", value / unit->factor,
             *unit->names ? " " : "", (int)strcspn(unit->names, " "), unit->names);
    return text;
}
