/* Numbers with units, as people write them: "64M", "1.5 GiB", "500ms". */
#pragma once

#include "base/util.h"

struct unit {
    const char *names; /* separated by spaces; the first is printed */
    uint64_t factor;   /* ascending; 0 ends a list */
};

extern const struct unit units_of_things[];
extern const struct unit units_of_bytes[];
extern const struct unit units_of_milliseconds[];

/*
 * Ignores letter case. A fraction of a unit is rounded to the nearest whole value. Refuses a
 * fraction of a thing or a byte, and a point that must have been meant to separate thousands.
 */
bool quantity_parse(const struct unit *units, const char *text, uint64_t *value);

/* Whether it starts like "1.500", which is 1500 in many countries. */
bool quantity_may_be_grouped(const char *text);

/* Exactly, in the largest unit that allows it. Returns text. */
#define QUANTITY_TEXT_SIZE 32
const char *quantity_format(char text[QUANTITY_TEXT_SIZE], const struct unit *units,
                            uint64_t value);
