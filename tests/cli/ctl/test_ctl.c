/* colld and colld-ctl, as an administrator runs them. */
#include "tests/cli/ctl/canned.h"

#include <jansson.h>
#include <string.h>

/* Runs the commands while a daemon with these options serves, and fails if one of them does. */
#define WITH_DAEMON(options, commands)                                                             \
    "colld --socket $COLLD_SOCKET " options " 2>log &\n"                                           \
    "until colld-ctl status &>/dev/null; do kill -0 $! || exit; sleep 0.01; done\n"                \
    "(set -e; " commands "); status=$?\n"                                                          \
    "kill $!; wait $! && exit $status"

#define SIMULATED "export LD_LIBRARY_PATH=" SIMULATED_DIR " "

static void assert_lacks(const char *text, const char *part)
{
    if (strstr(text, part))
        fail_msg("\"%s\" is in:\n%s", part, text);
}

static void status_describes_a_live_daemon(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              WITH_DAEMON("--set node_name=alpha --listen 127.0.0.1:0",
                          "colld-ctl status >&2; COLLD_SOCKET=none colld-ctl status --json "
                          "--socket colld.sock"));
    assert_contains(shell->err, "colld " COLLD_VERSION " on alpha: pid ");
    assert_contains(shell->err, "listens on 127.0.0.1:");
    assert_contains(shell->err, "No communicators");
    json_auto_t *status = json_loads(shell->out, 0, NULL);
    const char *node = NULL;
    int clients = -1;
    assert_int_equal(json_unpack(status, "{s:{s:s, s:i, s:n}, s:[!]}", "daemon", "node", &node,
                                 "clients", &clients, "key", "communicators"),
                     0);
    assert_string_equal(node, "alpha");
    assert_int_equal(clients, 0);
}

static void only_the_second_socket_makes_an_administrator(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              WITH_DAEMON("",
                          "stat -c %%a colld.sock colld.sock.admin; ln colld.sock mounted\n"
                          "colld-ctl status --json; colld-ctl --socket mounted status --json >&2"));
    assert_contains(shell->out, "666\n600\n");
    assert_contains(shell->out, "\"administrator\": true");
    assert_contains(shell->err, "\"administrator\": false");
    shell_run(shell, 0, "test ! -e colld.sock.admin");
}

static void topology_shows_the_machine(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              SIMULATED
              "SIMULATED_GPUS=2 SIMULATED_REFUSE_CONTEXT=1 "
              "HWLOC_SYNTHETIC='package:2 [numa(memory=1073741824)] core:4 pu:2'\n" WITH_DAEMON(
                  "", "colld-ctl topology; colld-ctl topology --dot; "
                      "colld-ctl --json topology >&2"));
    assert_contains(shell->out, "  INDEX  PACKAGE  CORES  CPUS   MEMORY\n"
                                "      0        0      4  0-7   1.0 GiB\n"
                                "      1        1      4  8-15  1.0 GiB\n");
    assert_contains(shell->out, "\n  cuda:1  ");
    assert_contains(shell->out, "127.0.0.1/8");
    assert_contains(shell->out, "daemon0 -- numa1;");
    json_auto_t *topology = json_loads(shell->err, 0, NULL);
    assert_int_equal(json_array_size(json_object_get(topology, "packages")), 2);
    assert_true(json_array_size(json_object_get(topology, "gpus")) >= 2);
}

static void topology_says_why_a_driver_is_not_used(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              SIMULATED "SIMULATED_VERSION=11040\n" WITH_DAEMON("", "colld-ctl topology"));
    assert_contains(shell->out, "cuda: the NVIDIA driver offers CUDA 11.4");
    shell_run(shell, 0,
              SIMULATED "COLL_HIP_LIBRARY=" SIMULATED_DIR
                        "/libsimulated-hip.so SIMULATED_HIP_ARCHITECTURE=gfx803\n" WITH_DAEMON(
                            "", "colld-ctl topology | grep '^  GPU-.*: '"));
    assert_contains(shell->out, "gfx803");
}

static const char busy[] =
    "{\"communicators\": [{\"name\": \"a\\u001b[2J\\n\\u009b\", \"id\": \"1f\", \"user\": 0,"
    " \"size\": 4, \"nodes\": 2, \"state\": \"failed\", \"error\": \"rank 3\\u0007 died\","
    " \"ranks\": [{\"rank\": 0, \"pid\": 70, \"calls\": 12, \"bytes\": 1572864, \"lane\": "
    "\"gpu-direct\", \"gpu\": \"GPU-01234567-89ab\", \"gpu_placement\": \"ranks\", \"last_call\": "
    "{\"collective\": \"allreduce\", \"number\": 12, \"count\": 256, \"type\": \"float32\"}},"
    " {\"rank\": 1, \"pid\": 71, \"left\": true, \"lane\": \"daemon\", \"gpu\": null}]}],"
    " \"joining\": [{\"name\": \"\\u8a13\\u7df4\", \"rank\": 1, \"size\": 2, \"pid\": 9}],"
    " \"node\": \"x\\\"]; \\\\N &lt;\"}";

static void ranks_are_shown_with_lane_and_placement(void **state)
{
    struct shell *shell = *state;
    canned_run(shell, busy, "colld-ctl status");
    assert_contains(
        shell->out,
        "  \"a\\x1b[2J\\x0a\\xc2\\x9b\" failed: user root, 4 ranks on 2 nodes, id 1f\n"
        "    rank 3\\x07 died\n"
        "    RANK  PID  LANE        GPU           PLACEMENT  CALLS    BYTES  LAST CALL\n"
        "       0   70  gpu-direct  GPU-01234567  ranks         12  1.5 MiB  allreduce #12, 256 "
        "float32\n"
        "       1   71  daemon      -             -              0      0 B  (has left)\n");
    assert_contains(shell->out,
                    "  NAME  JOB  USER  RANK  SIZE  PID  WAITED\n  \u8a13\u7df4  -    root     1");
    assert_lacks(shell->out, "\033");
}

static void names_stay_text_in_json_and_dot(void **state)
{
    struct shell *shell = *state;
    canned_run(shell, busy, "colld-ctl status --json");
    assert_contains(shell->out, "\"a\\u001B[2J\\n\\u009B\"");
    canned_run(shell, busy, "colld-ctl topology --dot");
    assert_contains(shell->out, "label=\"x\\\"]; \\\\N &amp;lt;\\ncolld\"];");
}

static void colour_is_for_terminals(void **state)
{
    struct shell *shell = *state;
    canned_run(shell, busy,
               "TERM=xterm NO_COLOR= script -qec 'colld-ctl status' /dev/null </dev/null");
    assert_contains(shell->out, "\033[31mfailed\033[0m");
    canned_run(shell, busy,
               "TERM=xterm NO_COLOR=1 script -qec 'colld-ctl status' /dev/null </dev/null");
    assert_contains(shell->out, " failed:");
    assert_lacks(shell->out, "\033");
}

static void exit_statuses_tell_failures_apart(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 3, "colld-ctl status");
    assert_contains(shell->err, "colld-ctl: cannot reach colld at /tmp/colld-test.");
    static const char *const misuses[][2] = {
        {"colld-ctl", "name a command"},
        {"colld-ctl stats", "unknown command \"stats\""},
        {"colld-ctl status --dot", "unknown option --dot"},
        {"colld-ctl status now", "usage: colld-ctl status"},
        {"colld-ctl topology --dot --json", "either"},
        {"colld-ctl --socket", "--socket needs a value"},
        {"colld --socket x --set listen", "NAME=VALUE"},
        {"colld --socket x start", "unexpected argument"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(misuses); i++) {
        shell_run(shell, 2, "%s", misuses[i][0]);
        assert_contains(shell->err, misuses[i][1]);
    }
    shell_run(shell, 0, "colld-ctl --help && colld-ctl topology -h");
    assert_contains(shell->out, "  keygen ");
    assert_contains(shell->out, "dot -Tsvg");
    shell_run(shell, 1, "colld-ctl --help >/dev/full");
}

static void check_config_prints_what_is_in_force(void **state)
{
    struct shell *shell = *state;
    shell_run(
        shell, 0,
        "colld-ctl keygen key | grep -o '[0-9a-f]\\{16\\}' >print; stat -c %%a key\n"
        "printf 'key_file = key\\nmemory_limit = 64M\\nlog_level = info\\ninterfaces = lo' >conf\n"
        "colld --config conf --quiet --check-config | tee all; grep -qf print all");
    assert_contains(shell->out, "600\n");
    assert_contains(shell->out, "log_level = warning\nmemory_limit = 64 MiB\n");
    shell_run(shell, 1, "echo lisen = x >conf; colld --config conf --check-config");
    assert_string_equal(shell->err,
                        "colld: conf:1: unknown setting \"lisen\"; the nearest is \"listen\"\n");
    shell_run(shell, 1, "colld-ctl keygen key");
}

static void check_config_tries_the_settings_on_this_node(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 1,
              "colld-ctl keygen key; touch file\n"
              "printf 'key_file = key\\nlog_level = 3\\nlisten = 192.0.2.1\\nprovider = tpc\\n"
              "socket = file\\nadmin_socket = no/such/socket' >conf\n"
              "colld --config conf --check-config");
    assert_contains(shell->err, "conf:2: log_level takes");
    assert_contains(shell->err, "192.0.2.1: this node has no such address");
    assert_contains(shell->err, "no provider \"tpc\"; choose from efa");
    assert_contains(shell->err, "file exists and is not a socket");
    assert_contains(shell->err, "the folder no does not exist");

    const char *check = "colld --socket s --set key_file=key --check-config --set";
    shell_run(shell, 1, "%s interfaces=no-such0", check);
    assert_contains(shell->err, "no interface that is up matches");
    shell_run(shell, 0, "%s interfaces=lo,no-such0 --set provider=TCP", check);
    assert_contains(shell->err, "warning: `interfaces` lists no-such0, but");
}

static void a_reload_takes_what_it_can_and_a_bad_one_nothing(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-ctl keygen old >&2; colld-ctl keygen new >&2\n"
              "printf 'key_file = old\\nnode_name = a\\nlisten = none' >conf\n"
              "key() { colld-ctl status | grep -o 'key .*'; }\n"
              "reload() { printf \"$2\" >conf; kill -HUP $1\n"
              "           until grep -q \"$3\" log; do sleep 0.01; done; }\n" WITH_DAEMON(
                  "--config conf",
                  "first=$(key)\n"
                  "reload $! 'key_file = new\\nnode_nam = b' 'old settings: conf:2'\n"
                  "reload $! 'key_file = none' 'only a restart removes'\n"
                  "test \"$(key)\" = \"$first\"\n"
                  "reload $! 'key_file = new\\nnode_name = b\\nlisten = none' "
                  "'at a restart: node_name$'\n"
                  "test \"$(key)\" != \"$first\"; colld-ctl status"));
    assert_contains(shell->out, " on a: ");
}

static void clients_are_held_to_the_memory_limit(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 1,
              WITH_DAEMON("--set memory_limit=64M",
                          "bench='colld-bench allreduce --memory shared --iterations 1 --sizes'\n"
                          "$bench 1M; $bench 65M"));
    assert_contains(shell->out, "All values are right");
    assert_contains(shell->err, "memory_limit");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        shell_test(status_describes_a_live_daemon),
        shell_test(only_the_second_socket_makes_an_administrator),
        shell_test(topology_shows_the_machine),
        shell_test(topology_says_why_a_driver_is_not_used),
        shell_test(ranks_are_shown_with_lane_and_placement),
        shell_test(names_stay_text_in_json_and_dot),
        shell_test(colour_is_for_terminals),
        shell_test(exit_statuses_tell_failures_apart),
        shell_test(check_config_prints_what_is_in_force),
        shell_test(check_config_tries_the_settings_on_this_node),
        shell_test(a_reload_takes_what_it_can_and_a_bad_one_nothing),
        shell_test(clients_are_held_to_the_memory_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
