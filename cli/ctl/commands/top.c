/*
 * `colld-ctl top`: queries the activity of this node's jobs on all their nodes, again and again,
 * and shows the differences as rates.
 */
#include "cli/ctl/commands/commands.h"
#include "cli/ctl/commands/status.h"
#include "cli/ctl/commands/waits.h"
#include "proto/rpc.h"

#include <string.h>
#include <sys/ioctl.h>

#define SHORTEST_INTERVAL_MS 50
#define LINES_BESIDE_ROWS 5
#define NAME_COLUMNS 24
#define MOST_PICTURES 3
#define STALLED_TRAFFIC 1e18 /* which puts a stalled communicator first */

enum { INTERVAL, COUNT };

/* By id, each with the ranks of all its nodes. */
static json_t *communicators_merge(const json_t *activity)
{
    json_t *by_id = json_object(), *share;
    size_t i;
    json_array_foreach(json_object_get(activity, "charts"), i, share) {
        const json_t *first = json_object_get(by_id, text_at(share, "id"));
        if (first)
            json_array_extend(json_object_get(first, "ranks"), json_object_get(share, "ranks"));
        else
            json_object_set(by_id, text_at(share, "id"), share);
    }
    const char *id;
    json_object_foreach(by_id, id, share)
        ranks_sort(json_object_get(share, "ranks"));
    return by_id;
}

/* A call adds to the counters only when it ends, so the one that is stalled is added here. */
static double seconds_waited(const json_t *rank, bool with_transfers)
{
    bool stall_counts = with_transfers || !is_set_at(rank, "stalled_peer");
    return real_at(rank, with_transfers ? "waited_us" : "collectives_waited_us") / 1e6 +
           (stall_counts ? real_at(rank, "stalled_ms") / 1e3 : 0);
}

static json_t *percent_waited(const json_t *rank, const json_t *earlier, bool with_transfers,
                              double seconds)
{
    double share =
        (seconds_waited(rank, with_transfers) - seconds_waited(earlier, with_transfers)) / seconds;
    return json_real(share < 0 ? 0 : share < 1 ? 100 * share : 100);
}

static void rank_add_rates(json_t *rank, const json_t *earlier, double seconds)
{
    double calls = real_at(rank, "calls") - real_at(earlier, "calls");
    double bytes = real_at(rank, "bytes") - real_at(earlier, "bytes");
    json_object_update_new(rank, json_pack("{s:f, s:f, s:o, s:o}", "calls_per_s", calls / seconds,
                                           "bytes_per_s", bytes / seconds, "waiting_percent",
                                           percent_waited(rank, earlier, true, seconds),
                                           "collectives_waiting_percent",
                                           percent_waited(rank, earlier, false, seconds)));
}

/* A new communicator has no earlier counts, so they are 0. A node that was silent has no rates. */
static void ranks_add_rates(json_t *ranks, const json_t *earlier_ranks, double seconds)
{
    size_t i, place = 0;
    json_t *rank;
    json_array_foreach(ranks, i, rank) {
        const json_t *earlier;
        while ((earlier = json_array_get(earlier_ranks, place)) &&
               count_at(earlier, "rank") < count_at(rank, "rank"))
            place++;
        if (earlier_ranks && (!earlier || count_at(earlier, "rank") != count_at(rank, "rank")))
            earlier = rank;
        rank_add_rates(rank, earlier, seconds);
    }
    waits_add(ranks);
}

static json_t *communicators_with_rates(json_t *by_id, const json_t *earlier_by_id, double seconds)
{
    json_t *all = json_array(), *communicator;
    const char *id;
    json_object_foreach(by_id, id, communicator) {
        ranks_add_rates(json_object_get(communicator, "ranks"),
                        json_object_get(json_object_get(earlier_by_id, id), "ranks"), seconds);
        json_array_append(all, communicator);
    }
    return all;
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
            traffic += real_at(rank, "bytes_per_s") + real_at(rank, "calls_per_s") +
                       (count_at(rank, "stalled_ms") ? STALLED_TRAFFIC : 0);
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
    text_table_add(table, "%.*s", NAME_COLUMNS, title_of(row->communicator));
    text_table_add(table, "%.*s", NAME_COLUMNS, text_at(row->communicator, "job"));
    text_table_add(table, "%s", format_user(count_at(row->communicator, "user")).text);
    text_table_add(table, "%lld", global_rank_of(rank));
    text_table_add(table, "%.*s", NAME_COLUMNS, text_at(rank, "node"));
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

/* The communicators in which ranks wait longest for others. Returns how many rows are left. */
static size_t show_pictures(const json_t *communicators, size_t rows)
{
    json_auto_t *left = json_copy((json_t *)communicators);
    for (int drawn = 0; drawn < MOST_PICTURES; drawn++) {
        size_t i, best = 0;
        double greatest = 0;
        const json_t *communicator;
        json_array_foreach(left, i, communicator) {
            double percent = waits_greatest(json_object_get(communicator, "ranks"));
            best = percent > greatest ? i : best;
            greatest = percent > greatest ? percent : greatest;
        }
        if (greatest <= 0 || waits_height(json_array_get(left, best)) > (drawn ? rows / 2 : rows))
            break;
        waits_draw(json_array_get(left, best));
        rows -= waits_height(json_array_get(left, best));
        json_array_remove(left, best);
    }
    return rows;
}

static bool show(const json_t *status)
{
    size_t count = rows_fill(NULL, status), room = screen_begin();
    CLEANUP(free_pointer) struct top_row *rows = calloc_or_exit(count, sizeof *rows);
    qsort(rows, rows_fill(rows, status), sizeof *rows, row_compare);

    status_show_title(json_object_get(status, "daemon"));
    size_t shown = min_u64(count, show_pictures(json_object_get(status, "communicators"), room));
    struct text_table table = {.headings = {"COMMUNICATOR", "JOB", "USER", ">RANK", "NODE", ">PID",
                                            "LANE", ">CALLS/S", ">BYTES/S", ">WAITING",
                                            "LAST CALL"}};
    for (size_t i = 0; i < shown; i++)
        row_add(&table, &rows[i]);
    text_table_finish(&table);
    if (shown < count)
        printf("  and %zu more ranks\n", count - shown);
    const json_t *silent = json_array_get(json_object_get(status, "silent"), 0);
    if (silent)
        output_text(STYLE_BAD, "  node %s does not answer", text_at(silent, "node"));
    puts(count ? "" : "  No communicators\n");
    return true;
}

static bool show_json(const json_t *status)
{
    json_dumpf(status, stdout, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    return putchar('\n') != EOF;
}

struct look {
    json_t *by_id;
    uint64_t at;
};

/* Replaces the earlier look, and shows the difference from it. Returns the exit status. */
static int look_again(const struct invocation *invocation, struct look *look)
{
    json_auto_t *status = NULL, *activity = NULL, *earlier = look->by_id;
    uint64_t now = clock_now();
    look->by_id = NULL;
    int result = command_query_selected(invocation, "activity", 0, &activity);
    if (result)
        return result;
    double seconds = (double)(now - look->at) / SECOND;
    *look = (struct look){communicators_merge(activity), now};
    if (!earlier)
        return command_check_selector(invocation, activity);
    if ((result = command_query(invocation, "status", RPC_TIMEOUT, &status)))
        return result;
    json_object_set_new(status, "communicators",
                        communicators_with_rates(look->by_id, earlier, seconds));
    json_object_set(status, "silent", json_object_get(activity, "silent"));
    return (invocation->json ? show_json : show)(status) && !fflush(stdout) ? EXIT_SUCCESS
                                                                            : EXIT_FAILURE;
}

static int run(const struct invocation *invocation)
{
    uint64_t interval_ms = 1000, count = UINT64_MAX;
    const char *const *options = invocation->options;
    if (!command_time("--interval", options[INTERVAL], SHORTEST_INTERVAL_MS, &interval_ms) ||
        (options[COUNT] && !program_number("--count", options[COUNT], 1, INT32_MAX, &count)))
        return EXIT_USAGE;
    struct look look = {0};
    int result = look_again(invocation, &look);
    while (!result && count--) {
        struct timespec interval = timespec_from(interval_ms * MILLISECOND);
        nanosleep(&interval, NULL);
        result = look_again(invocation, &look);
    }
    json_decref(look.by_id);
    return result;
}

const struct command top_command = {
    .name = "top",
    .synopsis = "[NAME|JOB|ID] [--interval TIME] [--count N] [--json]",
    .summary = "Show each rank's traffic and who waits for whom, live",
    .help =
        "It covers this node's jobs on all their nodes. Stalled communicators come first, and\n"
        "then the busiest. WAITING is the share of the time that a rank's calls waited for the\n"
        "others to arrive, so a straggler has the least. --json prints one object a line.\n"
        "\n"
        "Options:\n"
        "      --interval TIME  between updates (default: 1s)\n"
        "      --count N        stop after so many (default: at Ctrl-C)\n"
        "\n"
        "Examples:\n"
        "  colld-ctl top\n"
        "  colld-ctl top train --interval 10s --count 1 --json\n",
    .options = {[INTERVAL] = {"interval", true}, [COUNT] = {"count", true}},
    .most_arguments = 1,
    .run = run,
};
