#include "cli/ctl/commands/clock_offset.h"

/* Either half's reading may be missing, and the other then stands for both. */
static const json_t *reading_at(const json_t *readings, size_t half)
{
    const json_t *reading = json_array_get(readings, half);
    return json_is_object(reading) ? reading : json_array_get(readings, 1 - half);
}

static long long reading_offset(const json_t *reading)
{
    return count_at(reading, "here_ns") - count_at(reading, "there_ns");
}

long long clock_to_here(const json_t *readings, long long there)
{
    const json_t *first = reading_at(readings, 0), *last = reading_at(readings, 1);
    long long from = count_at(first, "there_ns"), to = count_at(last, "there_ns");
    double share = there <= from ? 0
                   : there >= to ? 1
                                 : (double)(there - from) / (double)(to - from);
    return there + reading_offset(first) +
           (long long)(share * (double)(reading_offset(last) - reading_offset(first)));
}

long long clock_error(const json_t *readings)
{
    if (!json_is_object(reading_at(readings, 0)))
        return -1;
    return (long long)max_u64((uint64_t)count_at(reading_at(readings, 0), "round_trip_ns"),
                              (uint64_t)count_at(reading_at(readings, 1), "round_trip_ns")) /
           2;
}
