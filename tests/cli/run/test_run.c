/* colld-run, as users run it. */
#include "tests/support/shell.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

/* Puts a copy of colld-run in the current folder, beside a script in place of the daemon. */
#define WITH_DAEMON(script)                                                                        \
    "cp \"$(which colld-run)\" . && printf '#!/bin/bash\\n%%s\\n' '" script "' >colld && "         \
    "chmod +x colld && "

static void ranks_get_their_place_in_blocks(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-run -n 5 --nodes 2 -- bash -c 'test -S $COLLD_SOCKET && echo $COLL_RANK "
              "$COLL_SIZE $COLL_NODE $COLL_LOCAL_RANK $COLLD_SOCKET $COLL_JOB' | sort >lines\n"
              "cut -d' ' -f1-4 lines\n"
              "cut -d' ' -f5 lines | uniq -c | awk '{ print $1 }'\n"
              "cut -d' ' -f6 lines | uniq | grep -c '@127.0.0.1:[1-9]'");
    assert_string_equal(shell->out, "0 5 0 0\n1 5 0 1\n2 5 0 2\n3 5 1 0\n4 5 1 1\n3\n2\n1\n");
}

static void the_example_runs_on_one_daemon_and_on_two(void **state)
{
    struct shell *shell = *state;
    for (int nodes = 1; nodes <= 2; nodes++) {
        shell_run(shell, 0, "set -o pipefail; colld-run -n 3 --nodes %d example-allreduce | sort",
                  nodes);
        assert_string_equal(shell->out,
                            "rank 0 of 3: 3 3 5\nrank 1 of 3: 3 3 5\nrank 2 of 3: 3 3 5\n");
        assert_string_equal(shell->err, "");
    }
}

static void a_running_daemon_is_used_and_jobs_have_their_own_names(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld --quiet --socket $COLLD_SOCKET &\n"
              "until colld-run -n 1 true 2>/dev/null; do sleep 0.01; done\n"
              "colld-run -n 1 printenv COLLD_SOCKET | grep -cx $PWD/colld.sock\n"
              "COLLD_SOCKET=none colld-run -n 1 --socket colld.sock printenv COLLD_SOCKET |\n"
              "    grep -cx $(realpath colld.sock)\n"
              "colld-run -n 1 --private printenv COLLD_SOCKET | grep -c ^$TMPDIR\n"
              "for run in 1 2; do colld-run -n 2 printenv COLL_JOB; done | uniq | wc -l\n"
              "kill $!; wait $!");
    assert_string_equal(shell->out, "1\n1\n1\n2\n");
}

static void settings_reach_every_private_daemon(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-run -n 2 --nodes 2 --set node_name=first --set=Node-Name=last "
              "--set log_level=info colld-ctl status --json | grep -c '\"node\": *\"last\"'");
    assert_string_equal(shell->out, "2\n");
    assert_contains(shell->err, "is ready");
    shell_run(shell, 1, "colld-run -n 1 --set provider=tcp echo ran");
    assert_contains(shell->err, "--set is for private daemons");
    assert_string_equal(shell->out, "");
}

static void nccl_is_preloaded_or_missed(void **state)
{
    struct shell *shell = *state;
    /* The last option lets a sanitized library be preloaded into a plain program. */
    shell_run(shell, 0,
              "ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0 "
              "colld-run -n 1 --private --nccl cat /proc/self/maps | grep -o 'colld/libnccl.*'");
    assert_contains(shell->out, "colld/libnccl.so.2\n");
    shell_run(shell, 2, "cp \"$(which colld-run)\" . && ./colld-run -n 1 --nccl true");
    assert_contains(shell->err, "--nccl: there is no");
}

static void a_named_daemon_must_be_there(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 1, "colld-run -n 1 echo ran");
    assert_contains(shell->err, "cannot reach colld at /tmp/colld-test.");
    assert_string_equal(shell->out, "");
    shell_run(shell, 1, "colld-run -n 1 --socket $PWD/$(printf %%0200d) echo ran");
    assert_contains(shell->err, "too long");
}

static void only_rank_0_reads_the_input(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "echo hello | colld-run -n 2 --private bash -c "
              "'[ $COLL_RANK = 1 ] || await done1; echo $COLL_RANK:$(cat); echo >done$COLL_RANK'");
    assert_string_equal(shell->out, "1:\n0:hello\n");
}

static void ranks_divide_the_cpus(void **state)
{
    struct shell *shell = *state;
    cpu_set_t allowed;
    assert_return_code(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    int cpus = CPU_COUNT(&allowed);
    if (cpus < 2)
        skip();
    shell_run(shell, 0,
              "unset OMP_NUM_THREADS\n"
              "total() { colld-run --private \"$@\" nproc | awk '{ n += $1 } END { print n }'; }\n"
              "echo $(total -n 1) $(total -n 2) $(total -n 2 --bind none) $(total -n 2 --bind core)"
              " $(total -n %d)\n"
              "colld-run -n 2 --private grep Cpus_allowed: /proc/self/status | uniq | wc -l",
              cpus + 1);
    char expected[64];
    snprintf(expected, sizeof expected, "%d %d %d 2 %d\n2\n", cpus, cpus, 2 * cpus,
             (cpus + 1) * cpus);
    assert_string_equal(shell->out, expected);
}

static void after_a_failure_the_others_get_five_seconds(void **state)
{
    struct shell *shell = *state;
    uint64_t start = clock_now();
    shell_run(shell, 3,
              "colld-run -n 3 --private bash -c 'case $COLL_RANK in\n"
              "    0) await err; sleep 1; echo saved; exit 4;;\n"
              "    1) exit 3;;\n"
              "    2) sleep 600;; esac'");
    assert_true(clock_now() - start >= 5 * SECOND);
    assert_string_equal(shell->out, "saved\n");
    assert_contains(shell->err, "rank 1 (pid ");
    assert_contains(shell->err, "exited with status 3");
    assert_contains(shell->err, "killing rank 2");
}

static void a_killed_rank_gives_its_signal(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 128 + SIGUSR1,
              "colld-run -n 2 --private bash -c '[ $COLL_RANK = 0 ] || kill -USR1 $$'");
    assert_contains(shell->err, "rank 1 (pid ");
    assert_contains(shell->err, "was killed by SIGUSR1");
}

static void a_command_that_cannot_run_is_named(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 127, "colld-run -n 3 --private ./missing");
    assert_string_equal(shell->err,
                        "colld-run: cannot run ./missing as rank 0: No such file or directory\n");
    shell_run(shell, 126, "touch plain; colld-run -n 1 --private ./plain");
}

static void signals_are_passed_on(void **state)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct shell *shell = *state;
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
        char script[512], ready[16];
        snprintf(ready, sizeof ready, "ready%d", signals[i]);
        snprintf(script, sizeof script,
                 "exec colld-run -n 2 --private bash -c 'trap \"echo caught; exit\" %d\n"
                 "[ $COLL_RANK = 0 ] && echo >first%s || { await first%s; echo >%s; }\n"
                 "while :; do sleep 0.05 & wait; done'",
                 signals[i], ready, ready, ready);
        shell_start(shell, script);
        shell_await_file(shell, ready);
        assert_return_code(kill(shell->pid, signals[i]), 0);
        shell_finish(shell, 128 + signals[i]);
        assert_string_equal(shell->out, "caught\ncaught\n");
    }
}

#define DETACH "(setsid bash -c \"sleep 600 & echo >detached; wait\" &); await detached"

static void detached_descendants_end_with_the_job(void **state)
{
    shell_run(*state, 0, "colld-run -n 2 --private bash -c '" DETACH "'");
}

/* A batch script leads its session, so its process group is orphaned. */
static void the_callers_stopped_processes_are_left_alone(void **state)
{
    shell_run(*state, 0,
              "setsid -w bash -ec 'sleep 600 & trap \"kill -KILL $!; wait\" EXIT; kill -STOP $!\n"
              "until grep -q ^State:.T /proc/$!/status; do sleep 0.01; done\n"
              "colld-run -n 2 --private true; grep -q ^State:.T /proc/$!/status'");
}

static void job_kill(struct shell *shell, bool whole_group)
{
    shell_start(shell, "exec colld-run -n 2 --nodes 2 bash -c '" DETACH "; sleep 600'");
    shell_await_file(shell, "detached");
    assert_return_code(kill(whole_group ? -shell->pid : shell->pid, SIGKILL), 0);
    shell_finish(shell, 128 + SIGKILL);
}

static void nothing_outlives_a_killed_launcher(void **state)
{
    job_kill(*state, false);
}

static void nothing_outlives_a_killed_process_group(void **state)
{
    job_kill(*state, true);
}

static void nothing_outlives_a_killed_supervisor(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 128 + SIGKILL,
              "colld-run -n 1 --private bash -c '" DETACH "; kill -KILL $PPID; sleep 600'");
    assert_contains(shell->err, "the supervisor was killed by SIGKILL");
}

static void a_daemon_that_does_not_start_is_an_error(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 1, WITH_DAEMON("exit 7") "./colld-run -n 1 --private echo ran");
    assert_contains(shell->err, "exited with status 7 before it was ready");
    assert_string_equal(shell->out, "");
    shell_run(shell, 1,
              WITH_DAEMON("sleep 600") "./colld-run -n 1 --private --startup-timeout 1 echo ran");
    assert_contains(shell->err, "was not ready after 1 s");
    assert_string_equal(shell->out, "");

    shell_run(shell, 0, "rm colld; ./colld-run -n 1 --private true");
    shell_run(shell, 1, "PATH=$PWD ./colld-run -n 1 --private /bin/true");
    assert_contains(shell->err, "cannot start colld");
}

static void a_daemon_that_dies_is_an_error(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 1,
              WITH_DAEMON("echo $$ >pid; exec colld \"$@\"") //
              "./colld-run -n 1 --private bash -c 'kill -KILL $(cat pid); await err'");
    assert_contains(shell->err, "the daemon of node 0 (pid ");
    assert_contains(shell->err, "was killed by SIGKILL");
}

static void a_long_tmpdir_works(void **state)
{
    for (int length = 40; length <= 120; length += 16)
        shell_run(*state, 0,
                  "export TMPDIR=$PWD/$(printf %%0%dd); mkdir $TMPDIR\n"
                  "colld-run -n 1 --private example-allreduce && rmdir $TMPDIR",
                  length);
}

static void bad_usage_is_explained(void **state)
{
    static const char *const cases[][2] = {
        {"true", "with -n"},
        {"-n 2", "no command"},
        {"-n", "-n needs a value"},
        {"-n 0 true", "from 1 to 4096, not \"0\""},
        {"-n 2x true", "not \"2x\""},
        {"-n 2 --nodes 3 true", "--nodes 3 needs at least as many ranks"},
        {"-n 2 --nodes 2 --socket here true", "--socket names a running daemon"},
        {"-n 2 --private --set provider true", "--set takes NAME=VALUE"},
        {"-n 2 --private --set provder=tcp true", "the nearest is \"provider\""},
        {"-n 2 --private --set peer_timeout=soon true", "--set: peer_timeout takes"},
        {"-n 2 --private --set socket=/tmp/s true", "chooses each private daemon's socket"},
        {"-n 2 --private $(yes -- --set=provider=tcp | head -49) true", "at most 48 times"},
        {"-n 2 --socket here --set provider=tcp true", "--set is for private ones"},
        {"-n 2 --bind socket true", "share, core or none"},
        {"-n 2 --frobnicate true", "unknown option --frobnicate"},
        {"-xn 2 true", "unknown option -x"},
    };
    struct shell *shell = *state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        shell_run(shell, 2, "colld-run %s", cases[i][0]);
        assert_contains(shell->err, cases[i][1]);
    }
    shell_run(shell, 0, "colld-run --help && colld-run --version");
    assert_contains(shell->out, "Examples:");
    assert_contains(shell->out, "colld-run " COLLD_VERSION "\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        shell_test(ranks_get_their_place_in_blocks),
        shell_test(the_example_runs_on_one_daemon_and_on_two),
        shell_test(a_running_daemon_is_used_and_jobs_have_their_own_names),
        shell_test(settings_reach_every_private_daemon),
        shell_test(nccl_is_preloaded_or_missed),
        shell_test(a_named_daemon_must_be_there),
        shell_test(only_rank_0_reads_the_input),
        shell_test(ranks_divide_the_cpus),
        shell_test(after_a_failure_the_others_get_five_seconds),
        shell_test(a_killed_rank_gives_its_signal),
        shell_test(a_command_that_cannot_run_is_named),
        shell_test(signals_are_passed_on),
        shell_test(detached_descendants_end_with_the_job),
        shell_test(the_callers_stopped_processes_are_left_alone),
        shell_test(nothing_outlives_a_killed_launcher),
        shell_test(nothing_outlives_a_killed_process_group),
        shell_test(nothing_outlives_a_killed_supervisor),
        shell_test(a_daemon_that_does_not_start_is_an_error),
        shell_test(a_daemon_that_dies_is_an_error),
        shell_test(a_long_tmpdir_works),
        shell_test(bad_usage_is_explained),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
