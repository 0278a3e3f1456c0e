#include "daemon/ras/history.h"

#define KEPT_FOR (3600 * SECOND)
#define MOST_CHARTS 4096
#define MOST_BYTES (32 * MIB)

/*
 * Each user has one shelf for communicators that ended in trouble and one for the others, so that
 * neither another user nor a loop of short jobs pushes out the evidence.
 */
#define SHELF_BYTES (4 * MIB)
#define TROUBLED_PER_SHELF 256
#define UNTROUBLED_PER_SHELF 16

static struct list charts = {&charts, &charts};
static size_t chart_count, chart_bytes;

static void archive_drop(struct chart *chart)
{
    chart_count--;
    chart_bytes -= chart->bytes;
    list_remove(&chart->node);
    free(chart);
}

/* Expiry needs no timer, which would wake an idle daemon: nobody looks but through here. */
const struct list *archive_charts(void)
{
    uint64_t now = clock_now();
    list_for_each(struct chart, chart, &charts, node) {
        if (now - chart->ended < KEPT_FOR && chart_count <= MOST_CHARTS &&
            chart_bytes <= MOST_BYTES)
            break;
        archive_drop(chart);
    }
    return &charts;
}

static void shelf_trim(uid_t user, bool troubled)
{
    size_t count = 0, bytes = 0, most = troubled ? TROUBLED_PER_SHELF : UNTROUBLED_PER_SHELF;
    for (struct list *node = charts.previous; node != &charts;) {
        struct chart *chart = CONTAINER_OF(node, struct chart, node);
        node = node->previous;
        if (chart->user != user || chart->troubled != troubled)
            continue;
        bytes += chart->bytes;
        if (++count > most || bytes > SHELF_BYTES)
            archive_drop(chart);
    }
}

void archive_add(const struct communicator *communicator)
{
    struct chart *chart = chart_take(communicator, BOARD_HISTORY);
    if (!chart)
        return;
    chart->ended = clock_now();
    list_append(&charts, &chart->node);
    chart_count++;
    chart_bytes += chart->bytes;
    shelf_trim(chart->user, chart->troubled);
    archive_charts();
}

void archive_clear(void)
{
    list_for_each(struct chart, chart, &charts, node)
        archive_drop(chart);
}
