/* `colld-ctl top`: queries the status repeatedly, and shows the differences as rates. */
#include "cli/ctl/commands/commands.h"
#include "cli/ctl/commands/status.h"
#include "proto/rpc.h"

#include <string.h>
#include <sys/ioctl.h>

#define SHORTEST_INTERVAL_MS 50
#define LINES_BESIDE_ROWS 5
#define NAME_COLUMNS 24

enum { INTERVAL, COUNT };

static json_t *ranks_by_id(const json_t *status)
{
    json_t *index = json_object(), *communicator;
    size_t i;
    json_array_foreach(json_object_get(status, "communicators"), i, communicator)
        json_object_set(index, text_at(communicator, "id"), json_object_get(communicator, "ranks"));
    return index;
}

/* A communicator that is new since the last query has no earlier counts, so they are 0. */
static void rank_add_rates(json_t *rank, const json_t *earlier, double seconds)
{
    double calls = real_at(rank, "calls") - real_at(earlier, "calls");
    double bytes = real_at(rank, "bytes") - real_at(earlier, "bytes");
    double waited = (real_at(rank, "waited_us") - real_at(earlier, "waited_us")) / 1e6;
    json_object_set_new(rank, "calls_per_s", json_real(calls / seconds));
    json_object_set_new(rank, "bytes_per_s", json_real(bytes / seconds));
    /* A call counts when it ends, so its wait may be longer than the interval. */
    json_object_set_new(rank, "waiting_percent",
                        json_real(waited < seconds ? 100 * waited / seconds : 100));
}

static void status_add_rates(json_t *status, const json_t *earlier, double seconds)
{
    json_auto_t *index = ranks_by_id(earlier);
    json_t *communicator, *rank;
    size_t i, member;
    json_array_foreach(json_object_get(status, "communicators"), i, communicator) {
        const json_t *ranks = json_object_get(index, text_at(communicator, "id"));
        json_array_foreach(json_object_get(communicator, "ranks"), member, rank)
            rank_add_rates(rank, json_array_get(ranks, member), seconds);
    }
}

struct top_row {
    const json_t *communicator, *rank;
    double traffic; /* of the whole communicator */
    size_t place;
};

static int row_compare(const void *first, const void *second)
{
    const struct top_row *a = first, *b = second;
    if (a->traffic != b->traffic)
        return a->traffic > b->traffic ? -1 : 1;
    return a->place < b->place ? -1 : 1;
}

/* Returns how many there are. With rows == NULL, it only counts. */
static size_t rows_fill(struct top_row *rows, const json_t *status)
{
    const json_t *communicator, *rank;
    size_t i, j, count = 0;
    json_array_foreach(json_object_get(status, "communicators"), i, communicator) {
        const json_t *ranks = json_object_get(communicator, "ranks");
        double traffic = 0;
        json_array_foreach(ranks, j, rank)
            traffic += real_at(rank, "bytes_per_s") + real_at(rank, "calls_per_s");
        for (j = 0; rows && j < json_array_size(ranks); j++)
            rows[count + j] =
                (struct top_row){communicator, json_array_get(ranks, j), traffic, count + j};
        count += json_array_size(ranks);
    }
    return count;
}

static void row_add(struct text_table *table, const struct top_row *row)
{
    const json_t *rank = row->rank;
    double bytes = real_at(rank, "bytes_per_s");
    text_table_add(table, "%.*s", NAME_COLUMNS, text_at(row->communicator, "name"));
    text_table_add(table, "%s", format_user(count_at(row->communicator, "user")).text);
    text_table_add(table, "%lld", count_at(rank, "rank"));
    text_table_add(table, "%lld", count_at(rank, "pid"));
    text_table_add(table, "%s", text_at(rank, "lane"));
    text_table_add(table, "%.0f", real_at(rank, "calls_per_s"));
    text_table_add(table, "%s",
                   format_bytes(bytes > 0 && bytes < 1e18 ? (long long)bytes : 0).text);
    text_table_add(table, "%.0f%%", real_at(rank, "waiting_percent"));
    if (!is_set_at(row->communicator, "error")) {
        status_add_last_call(table, rank);
        return;
    }
    text_table_add(table, "(failed)");
    text_table_style(table, STYLE_BAD);
}

/* Clears a terminal. Returns how many rows fit. */
static size_t screen_begin(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) || size.ws_row <= LINES_BESIDE_ROWS)
        return SIZE_MAX;
    fputs("\033[H\033[2J", stdout);
    return size.ws_row - LINES_BESIDE_ROWS;
}

static bool show(const json_t *status)
{
    size_t count = rows_fill(NULL, status);
    CLEANUP(free_pointer) struct top_row *rows = calloc(count + 1, sizeof *rows);
    if (!rows)
        return program_fail("out of memory");
    qsort(rows, rows_fill(rows, status), sizeof *rows, row_compare);

    size_t shown = min_u64(count, screen_begin());
    status_show_title(json_object_get(status, "daemon"));
    struct text_table table = {.headings = {"COMMUNICATOR", "USER", ">RANK", ">PID", "LANE",
                                            ">CALLS/S", ">BYTES/S", ">WAITING", "LAST CALL"}};
    for (size_t i = 0; i < shown; i++)
        row_add(&table, &rows[i]);
    text_table_finish(&table);
    if (shown < count)
        printf("  and %zu more ranks\n", count - shown);
    puts(count ? "" : "  No communicators\n");
    return true;
}

static bool show_json(const json_t *status)
{
    json_dumpf(status, stdout, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    return putchar('\n') != EOF;
}

static int run(const struct invocation *invocation)
{
    uint64_t interval_ms = 1000, count = UINT64_MAX;
    const char *const *options = invocation->options;
    if (!command_time("--interval", options[INTERVAL], SHORTEST_INTERVAL_MS, &interval_ms) ||
        (options[COUNT] && !program_number("--count", options[COUNT], 1, INT32_MAX, &count)))
        return EXIT_USAGE;
    json_auto_t *status = NULL;
    int result = command_query(invocation, "status", RPC_TIMEOUT, &status);
    for (uint64_t then = clock_now(); !result && count--;) {
        struct timespec interval = timespec_from(interval_ms * MILLISECOND);
        nanosleep(&interval, NULL);
        json_auto_t *earlier = status;
        status = NULL;
        result = command_query(invocation, "status", RPC_TIMEOUT, &status);
        if (result)
            break;
        uint64_t now = clock_now();
        status_add_rates(status, earlier, (double)(now - then) / SECOND);
        then = now;
        if (!(invocation->json ? show_json : show)(status) || fflush(stdout))
            result = EXIT_FAILURE;
    }
    return result;
}

const struct command top_command = {
    .name = "top",
    .synopsis = "[--interval TIME] [--count N] [--json]",
    .summary = "Show each rank's traffic and waiting, live",
    .help = "The busiest communicators come first. WAITING is the share of the time that a rank's\n"
            "calls waited for the others to arrive, so a straggler has the least. --json prints\n"
            "one object a line.\n"
            "\n"
            "Options:\n"
            "      --interval TIME  between updates (default: 1s)\n"
            "      --count N        stop after so many (default: at Ctrl-C)\n"
            "\n"
            "Examples:\n"
            "  colld-ctl top\n"
            "  colld-ctl top --interval 10s --count 1 --json\n",
    .options = {[INTERVAL] = {"interval", true}, [COUNT] = {"count", true}},
    .run = run,
};
