#include "base/quantity.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define DIGITS "0123456789"

const struct unit units_of_things[] = {{"", 1}, {0}};

/* The empty name, between two spaces, lets a number stand alone. A duration has none, since "5"
 * could be s or ms. */
const struct unit units_of_bytes[] = {
    {"B  byte bytes", 1},
    {"KiB K KB Ki KByte KBytes kilobytes", KIB},
    {"MiB M MB Mi MByte MBytes megabytes", MIB},
    {"GiB G GB Gi GByte GBytes gigabytes", 1024 * MIB},
    {"TiB T TB Ti TByte TBytes terabytes", 1024 * 1024 * MIB},
    {0},
};

const struct unit units_of_milliseconds[] = {
    {"ms msec msecs millisecond milliseconds", 1},
    {"s sec secs second seconds", 1000},
    {"min m mins minute minutes", 60 * 1000},
    {"h hr hrs hour hours", 60 * 60 * 1000},
    {0},
};

bool quantity_may_be_grouped(const char *text)
{
    size_t whole = strspn(text, DIGITS);
    return whole >= 1 && whole <= 3 && *text != '0' && text[whole] == '.' &&
           strspn(text + whole + 1, DIGITS) == 3;
}

/* The number is digits / scale. */
struct decimal {
    long double digits, scale;
    bool has_fraction;
};

/* Not strtold(), which follows the application's locale. Returns what comes after the number. */
static const char *decimal_read(struct decimal *number, const char *text)
{
    *number = (struct decimal){.scale = 1};
    for (; *text >= '0' && *text <= '9'; text++)
        number->digits = 10 * number->digits + (*text - '0');
    if (*text != '.' || !strspn(text + 1, DIGITS))
        return text;
    for (text++; *text >= '0' && *text <= '9'; text++) {
        number->digits = 10 * number->digits + (*text - '0');
        number->scale *= 10;
        number->has_fraction |= *text != '0';
    }
    return text;
}

/* Nobody means a fraction by 4.096 connections, 2.500 ms or 4.096 MB, but 1.125 GB is one. */
static bool decimal_suits(const struct decimal *number, const char *text, const struct unit *units,
                          const struct unit *unit)
{
    bool grouped = quantity_may_be_grouped(text);
    if (units == units_of_milliseconds)
        return !grouped || unit->factor > 1;
    if (unit->factor == 1)
        return !grouped && !number->has_fraction;
    return !grouped || !number->has_fraction || (uint64_t)number->digits % 512 != 0;
}

bool quantity_parse(const struct unit *units, const char *text, uint64_t *value)
{
    struct decimal number;
    const char *end = decimal_read(&number, text);
    for (const struct unit *unit = units; end > text && unit->factor; unit++) {
        long double amount = number.digits / number.scale * unit->factor + 0.5L;
        if (text_is_among(end + strspn(end, " \t"), unit->names) && amount < INT64_MAX &&
            decimal_suits(&number, text, units, unit)) {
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
