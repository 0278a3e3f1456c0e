/* `colld-ctl metrics`: prints the daemon's counters in Prometheus's text format. */
#include "cli/ctl/commands/commands.h"
#include "proto/admin/prometheus.h"

static void show(const json_t *document)
{
    prometheus_write(stdout, document);
}

static int run(const struct invocation *invocation)
{
    return command_show(invocation, "metrics", show);
}

const struct command metrics_command = {
    .name = "metrics",
    .synopsis = "[--json]",
    .summary = "Print counters and latency histograms in Prometheus's text format",
    .help = "Administrators get all users' figures; other users get theirs. The setting\n"
            "metrics_listen serves them over HTTP.\n"
            "\n"
            "Examples:\n"
            "  colld-ctl metrics | grep wait_seconds\n",
    .run = run,
};
