/*
 * `colld-ctl drain`: has the daemon refuse new jobs, and polls until the running ones have ended.
 */
#include "cli/ctl/commands/commands.h"
#include "proto/rpc.h"

#define POLL_INTERVAL_US 100000

enum { TIMEOUT, IF_IDLE, CANCEL };

static long long users_left(const json_t *state)
{
    return count_at(state, "clients") + count_at(state, "peers");
}

static void show_left(const char *lead, const json_t *state)
{
    long long clients = count_at(state, "clients"), peers = count_at(state, "peers");
    printf("%s %lld client%s", lead, clients, clients == 1 ? "" : "s");
    if (peers)
        printf(", and %lld node%s whose jobs it coordinates", peers, peers == 1 ? "" : "s");
    puts(".");
    fflush(stdout);
}

static int drain_await(const struct invocation *invocation, uint64_t timeout_ms, json_t **state)
{
    uint64_t started = clock_now();
    long long shown = 0;
    int status = EXIT_SUCCESS;
    while (!status && is_set_at(*state, "draining") && users_left(*state) &&
           (clock_now() - started) / MILLISECOND < timeout_ms) {
        if (!invocation->json && users_left(*state) != shown)
            show_left("New jobs are refused. Waiting for", *state);
        shown = users_left(*state);
        usleep(POLL_INTERVAL_US);
        json_decref(*state);
        *state = NULL;
        status = command_query(invocation, "drain", RPC_TIMEOUT, state);
    }
    return status;
}

static void show_outcome(const struct invocation *invocation, const json_t *state)
{
    bool draining = is_set_at(state, "draining");
    if (invocation->json)
        output_json(state);
    else if (draining && users_left(state))
        show_left("New jobs are still refused. colld still serves", state);
    else if (draining)
        puts("Drained. New jobs are refused until a restart, or `colld-ctl drain --cancel`.");
    else if (invocation->options[IF_IDLE])
        show_left("Not draining: colld serves", state);
    else
        puts("The drain is cancelled: colld takes jobs.");
}

static int run(const struct invocation *invocation)
{
    const char *const *options = invocation->options;
    if (!!options[TIMEOUT] + !!options[IF_IDLE] + !!options[CANCEL] > 1) {
        program_complain("give only one of --timeout, --if-idle and --cancel");
        return EXIT_USAGE;
    }
    uint64_t timeout_ms = options[IF_IDLE] ? 0 : UINT64_MAX;
    if (!command_time("--timeout", options[TIMEOUT], 0, &timeout_ms))
        return EXIT_USAGE;
    const char *topic = options[IF_IDLE] ? "drain if-idle" : "drain start";
    json_auto_t *state = NULL;
    int status =
        command_query(invocation, options[CANCEL] ? "drain cancel" : topic, RPC_TIMEOUT, &state);
    if (!status)
        status = drain_await(invocation, timeout_ms, &state);
    if (status)
        return status;
    show_outcome(invocation, state);
    bool drained = is_set_at(state, "draining") && !users_left(state);
    return drained || options[CANCEL] ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command drain_command = {
    .name = "drain",
    .synopsis = "[--timeout TIME | --if-idle | --cancel] [--json]",
    .summary = "Refuse new jobs, and wait for the running ones to end",
    .help = "For administrators. Processes that are connected carry on, and may form new\n"
            "communicators. The exit status is 0 once none is left. The drain lasts until it is\n"
            "cancelled or the daemon restarts, even if this command is interrupted.\n"
            "\n"
            "Options:\n"
            "      --timeout TIME  stop waiting after this time, such as 30min\n"
            "      --if-idle       do nothing, and exit with 1, if any job runs\n"
            "      --cancel        take jobs again\n"
            "\n"
            "Examples:\n"
            "  colld-ctl drain && systemctl restart colld\n",
    .options = {[TIMEOUT] = {"timeout", true},
                [IF_IDLE] = {"if-idle", false},
                [CANCEL] = {"cancel", false}},
    .run = run,
};
