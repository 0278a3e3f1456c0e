#include "cli/ctl/commands/waits.h"

#include <stdlib.h>

#define LEAST_PERCENT 5
#define MOST_AWAITED 16 /* for each rank */
#define MOST_ROWS 16    /* with more ranks, a row stands for several */

static double waiting_of(const json_t *rank)
{
    return real_at(rank, "collectives_waiting_percent");
}

static int waiting_compare(const void *first, const void *second)
{
    double a = waiting_of(*(json_t *const *)first), b = waiting_of(*(json_t *const *)second);
    return (a > b) - (a < b);
}

/* They are sorted by rank, but those of silent nodes are missing. */
static size_t ranks_find(const json_t *ranks, long long wanted)
{
    size_t place = min_u64((uint64_t)wanted, json_array_size(ranks) - 1);
    while (place && count_at(json_array_get(ranks, place), "rank") > wanted)
        place--;
    return place;
}

static void wait_append(json_t *waits, const json_t *awaited, double percent)
{
    if (percent >= LEAST_PERCENT)
        json_array_append_new(waits, json_pack("{s:I, s:I, s:f}", "rank", count_at(awaited, "rank"),
                                               "global_rank", global_rank_of(awaited), "percent",
                                               percent));
}

void waits_add(json_t *ranks)
{
    size_t count = 0, i;
    json_t *rank;
    CLEANUP(free_pointer)
    json_t **latest = calloc_or_exit(json_array_size(ranks), sizeof(json_t *));
    json_array_foreach(ranks, i, rank)
        if (!is_set_at(rank, "left"))
            latest[count++] = rank;
    qsort(latest, count, sizeof(json_t *), waiting_compare);
    json_array_foreach(ranks, i, rank) {
        json_t *waits = json_array();
        long long peer = count_at(rank, "stalled_peer");
        const json_t *awaited = json_array_get(ranks, ranks_find(ranks, peer));
        if (is_set_at(rank, "stalled_peer") && count_at(awaited, "rank") == peer)
            wait_append(waits, awaited, real_at(rank, "waiting_percent") - waiting_of(rank));
        for (size_t j = 0; j < min_u64(count, MOST_AWAITED); j++)
            wait_append(waits, latest[j], waiting_of(rank) - waiting_of(latest[j]));
        json_object_set_new(rank, "waits_for", waits);
    }
}

double waits_greatest(const json_t *ranks)
{
    double greatest = 0;
    size_t i, j;
    const json_t *rank, *wait;
    json_array_foreach(ranks, i, rank)
        json_array_foreach(json_object_get(rank, "waits_for"), j, wait)
            greatest = real_at(wait, "percent") > greatest ? real_at(wait, "percent") : greatest;
    return greatest;
}

static size_t ranks_per_row(const json_t *ranks)
{
    return max_u64(divide_up(json_array_size(ranks), MOST_ROWS), 1);
}

size_t waits_height(const json_t *communicator)
{
    const json_t *ranks = json_object_get(communicator, "ranks");
    return 3 + divide_up(json_array_size(ranks), ranks_per_row(ranks));
}

static void row_draw(const json_t *ranks, size_t first, size_t step, int width)
{
    double cells[MOST_ROWS] = {0};
    size_t j;
    const json_t *wait;
    for (size_t i = first; i < first + step; i++) {
        json_array_foreach(json_object_get(json_array_get(ranks, i), "waits_for"), j, wait) {
            double *cell = &cells[ranks_find(ranks, count_at(wait, "rank")) / step];
            *cell = real_at(wait, "percent") > *cell ? real_at(wait, "percent") : *cell;
        }
    }
    printf("  %*lld", width, global_rank_of(json_array_get(ranks, first)));
    for (size_t column = 0; column * step < json_array_size(ranks); column++) {
        if (cells[column] > 0)
            output_text(cells[column] < 50 ? STYLE_WARNING : STYLE_BAD, "%*.0f", width,
                        cells[column]);
        else
            output_text(STYLE_DIM, "%*s", width, ".");
    }
    putchar('\n');
}

void waits_draw(const json_t *communicator)
{
    const json_t *ranks = json_object_get(communicator, "ranks");
    size_t count = json_array_size(ranks), step = ranks_per_row(ranks);
    int width = 4;
    for (size_t i = 0; i < count; i += step) {
        int needed = snprintf(NULL, 0, " %lld", global_rank_of(json_array_get(ranks, i)));
        width = needed > width ? needed : width;
    }
    output_text(STYLE_BOLD, "  \"%s\"", title_of(communicator));
    printf(": %% of the time that a row's rank waits for a column's");
    if (step > 1)
        printf("; each stands for %zu", step);
    printf("\n  %*s", width, "");
    for (size_t i = 0; i < count; i += step)
        output_text(STYLE_BOLD, "%*lld", width, global_rank_of(json_array_get(ranks, i)));
    putchar('\n');
    for (size_t i = 0; i < count; i += step)
        row_draw(ranks, i, step, width);
    putchar('\n');
}
