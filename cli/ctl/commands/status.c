/* `colld-ctl status`: prints the daemon, its peers, and the ranks on this node. */
#include "cli/ctl/commands/status.h"
#include "base/text.h"
#include "cli/ctl/commands/commands.h"
#include "cli/ctl/common/text_table.h"

#include <string.h>

/* "GPU-" and eight digits tell a node's GPUs apart. */
#define SHORT_UUID 12

void status_show_title(const json_t *daemon)
{
    output_text(STYLE_BOLD, "colld %s on %s", text_at(daemon, "version"), text_at(daemon, "node"));
    printf(": pid %lld, up %s, %lld client%s\n", count_at(daemon, "pid"),
           format_seconds(count_at(daemon, "uptime_seconds")).text, count_at(daemon, "clients"),
           count_at(daemon, "clients") == 1 ? "" : "s");
    if (is_set_at(daemon, "draining")) {
        output_text(STYLE_WARNING, "  draining: new jobs are refused");
        putchar('\n');
    }
}

static void show_daemon(const json_t *daemon, const json_t *memory)
{
    status_show_title(daemon);
    output_text(STYLE_PLAIN, "  socket   %s", text_at(daemon, "socket"));
    printf("\n  network  ");
    if (is_set_at(daemon, "listen"))
        output_text(STYLE_PLAIN, "listens on %s", text_at(daemon, "listen"));
    else
        printf("does not listen");
    if (is_set_at(daemon, "key"))
        output_text(STYLE_PLAIN, ", key %s", text_at(daemon, "key"));
    if (is_set_at(daemon, "provider"))
        output_text(STYLE_PLAIN, ", provider %s", text_at(daemon, "provider"));
    printf("\n  memory   %s resident, %s shared, %s on GPUs, %s scratch\n",
           format_bytes(count_at(daemon, "resident_bytes")).text,
           format_bytes(count_at(memory, "host_bytes")).text,
           format_bytes(count_at(memory, "gpu_bytes")).text,
           format_bytes(count_at(memory, "scratch_bytes")).text);
    output_text(STYLE_PLAIN, "  kernels  %s", text_at(daemon, "cpu_kernels"));
    putchar('\n');
}

static void show_retired(const json_t *processes)
{
    struct text_table table = {.headings = {">PID", "VERSION", ">UP", ">CLIENTS", ">PEERS"}};
    size_t i;
    const json_t *process;
    json_array_foreach(processes, i, process) {
        text_table_add(&table, "%lld", count_at(process, "pid"));
        text_table_add(&table, "%s", text_at(process, "version"));
        text_table_add(&table, "%s", format_seconds(count_at(process, "uptime_seconds")).text);
        text_table_add(&table, "%lld", count_at(process, "clients"));
        text_table_add(&table, "%lld", count_at(process, "peers"));
    }
    if (table.count)
        output_heading("Retired processes, which end with their last job");
    text_table_finish(&table);
}

static void show_gpus(const json_t *gpus)
{
    struct text_table table = {.headings = {"UUID", "VENDOR", "NAME", "KERNELS", "STATE"}};
    size_t i;
    const json_t *gpu;
    json_array_foreach(gpus, i, gpu) {
        text_table_add(&table, "%.*s", SHORT_UUID, text_at(gpu, "uuid"));
        text_table_add(&table, "%s", text_at(gpu, "vendor"));
        text_table_add(&table, "%s", text_at(gpu, "name"));
        text_table_add(&table, "%s", is_set_at(gpu, "concurrent") ? "concurrent" : "take turns");
        text_table_add(&table, "%s", is_set_at(gpu, "failed") ? "failed" : "ok");
        text_table_style(&table, is_set_at(gpu, "failed") ? STYLE_BAD : STYLE_GOOD);
    }
    if (table.count)
        output_heading("Open GPUs");
    text_table_finish(&table);
}

void status_show_peers(const json_t *peers)
{
    struct text_table table = {.headings = {"NODE", "ROLE", "ADDRESS"}};
    size_t i;
    const json_t *peer;
    json_array_foreach(peers, i, peer) {
        text_table_add(&table, "%s", text_at(peer, "node"));
        text_table_add(&table, "%s", text_at(peer, "role"));
        text_table_add(&table, "%s", text_at(peer, "address"));
    }
    if (table.count)
        output_heading("Peers");
    text_table_finish(&table);
}

static long long stall_seconds(const json_t *rank)
{
    return count_at(rank, "stalled_ms") / 1000;
}

void status_add_last_call(struct text_table *table, const json_t *rank)
{
    const json_t *call = json_object_get(rank, "last_call");
    if (is_set_at(rank, "left") || !json_is_object(call)) {
        text_table_add(table, is_set_at(rank, "left") ? "(has left)" : "-");
        return;
    }
    char more[128] = "";
    if (count_at(call, "count"))
        text_append(more, sizeof more, ", %lld %s", count_at(call, "count"), text_at(call, "type"));
    if (stall_seconds(rank))
        text_append(more, sizeof more, " (stalled for %s)",
                    format_seconds(stall_seconds(rank)).text);
    text_table_add(table, "%s #%lld%s", text_at(call, "collective"), count_at(call, "number"),
                   more);
    text_table_style(table, stall_seconds(rank) ? STYLE_BAD : STYLE_PLAIN);
}

static void show_ranks(const json_t *ranks)
{
    struct text_table table = {
        .headings = {">RANK", ">PID", "LANE", "GPU", "PLACEMENT", ">CALLS", ">BYTES", "LAST CALL"},
        .indent = 1};
    size_t i;
    const json_t *rank;
    json_array_foreach(ranks, i, rank) {
        text_table_add(&table, "%lld", global_rank_of(rank));
        text_table_add(&table, "%lld", count_at(rank, "pid"));
        text_table_add(&table, "%s", text_at(rank, "lane"));
        text_table_add(&table, "%.*s", SHORT_UUID, text_at(rank, "gpu"));
        text_table_add(&table, "%s", text_at(rank, "gpu_placement"));
        text_table_add(&table, "%lld", count_at(rank, "calls"));
        text_table_add(&table, "%s", format_bytes(count_at(rank, "bytes")).text);
        status_add_last_call(&table, rank);
    }
    text_table_finish(&table);
}

static long long longest_stall_seconds(const json_t *ranks)
{
    long long longest = 0;
    size_t i;
    const json_t *rank;
    json_array_foreach(ranks, i, rank)
        longest = stall_seconds(rank) > longest ? stall_seconds(rank) : longest;
    return longest;
}

static void show_communicator(const json_t *communicator)
{
    const char *state = text_at(communicator, "state");
    bool failed = is_set_at(communicator, "error");
    long long size = count_at(communicator, "size"), nodes = count_at(communicator, "nodes");
    output_text(STYLE_BOLD, "  \"%s\" ", title_of(communicator));
    enum style style = strcmp(state, "running") ? STYLE_WARNING : STYLE_GOOD;
    output_text(failed ? STYLE_BAD : style, "%s", state);
    long long stalled = longest_stall_seconds(json_object_get(communicator, "ranks"));
    if (stalled)
        output_text(STYLE_BAD, ", stalled for %s", format_seconds(stalled).text);
    printf(": ");
    output_job(communicator);
    output_text(STYLE_PLAIN, "user %s, %lld rank%s on %lld node%s, id %s",
                format_user(count_at(communicator, "user")).text, size, size == 1 ? "" : "s", nodes,
                nodes == 1 ? "" : "s", text_at(communicator, "id"));
    if (is_set_at(communicator, "retired_pid"))
        printf(", served by pid %lld", count_at(communicator, "retired_pid"));
    putchar('\n');
    if (failed) {
        output_text(STYLE_BAD, "    %s", text_at(communicator, "error"));
        putchar('\n');
    }
    show_ranks(json_object_get(communicator, "ranks"));
}

static void show_joining(const json_t *joining)
{
    struct text_table table = {
        .headings = {"NAME", "JOB", "USER", ">RANK", ">SIZE", ">PID", ">WAITED"}};
    size_t i;
    const json_t *rank;
    json_array_foreach(joining, i, rank) {
        text_table_add(&table, "%s", title_of(rank));
        text_table_add(&table, "%s", text_at(rank, "job"));
        text_table_add(&table, "%s", format_user(count_at(rank, "user")).text);
        text_table_add(&table, "%lld", global_rank_of(rank));
        text_table_add(&table, "%lld", count_at(rank, "size"));
        text_table_add(&table, "%lld", count_at(rank, "pid"));
        text_table_add(&table, "%s", format_seconds(stall_seconds(rank)).text);
    }
    if (table.count)
        output_heading("Waiting to join");
    text_table_finish(&table);
}

static void show(const json_t *status)
{
    show_daemon(json_object_get(status, "daemon"), json_object_get(status, "memory"));
    show_retired(json_object_get(status, "retired"));
    show_gpus(json_object_get(status, "gpus"));
    status_show_peers(json_object_get(status, "peers"));
    const json_t *communicators = json_object_get(status, "communicators"), *communicator;
    output_heading(json_array_size(communicators) ? "Communicators" : "No communicators");
    size_t i;
    json_array_foreach(communicators, i, communicator)
        show_communicator(communicator);
    show_joining(json_object_get(status, "joining"));
}

static int run(const struct invocation *invocation)
{
    return command_show(invocation, "status", show);
}

const struct command status_command = {
    .name = "status",
    .synopsis = "[--json]",
    .summary = "Show the daemon, its peers, and each communicator's ranks on this node",
    .help = "Administrators see all communicators; other users see theirs.\n"
            "\n"
            "Examples:\n"
            "  colld-ctl status\n"
            "  colld-ctl status --json | jq -r '.communicators[].name'\n",
    .run = run,
};
