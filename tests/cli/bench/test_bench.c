/* colld-bench, as users run it. */
#include "tests/support/shell.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

#define QUICK "--time 1 --iterations 2"

/* Keeps one report at a time, so that the tests need not free it. */
static json_t *report_parse(const struct shell *shell)
{
    static json_t *report;
    json_error_t error;
    json_decref(report);
    report = json_loads(shell->out, 0, &error);
    if (!report)
        fail_msg("%s in:\n%s", error.text, shell->out);
    return report;
}

static double number_at(const json_t *object, const char *key)
{
    assert_true(json_is_number(json_object_get(object, key)));
    return json_number_value(json_object_get(object, key));
}

static json_t *result_at(const json_t *report, size_t index)
{
    return json_array_get(json_object_get(report, "results"), index);
}

static void assert_close(double value, double expected)
{
    if (fabs(value - expected) > 1e-4 * expected)
        fail_msg("%g is not %g", value, expected);
}

static void every_collective_is_right(void **state)
{
    static const struct {
        const char *name;
        int count; /* for 48 KiB of float32 on three ranks */
        double bus_factor;
        bool in_place;
    } cases[] = {
        {"allreduce", 12288, 4. / 3, true},     {"reduce", 12288, 1, true},
        {"broadcast", 12288, 1, true},          {"allgather", 4096, 2. / 3, true},
        {"reduce-scatter", 4096, 2. / 3, true}, {"alltoall", 4096, 2. / 3, false},
        {"gather", 4096, 2. / 3, true},         {"scatter", 4096, 2. / 3, true},
        {"allgatherv", 4096, 2. / 3, true},     {"reduce-scatterv", 4096, 2. / 3, true},
        {"alltoallv", 4096, 2. / 3, false},     {"gatherv", 4096, 2. / 3, true},
        {"scatterv", 4096, 2. / 3, true},       {"sendrecv", 12288, 1, false},
    };
    struct shell *shell = *state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        for (int in_place = 0; in_place <= cases[i].in_place; in_place++) {
            shell_run(shell, 0, "colld-bench %s -n 3 --private --root 1 --sizes 8,48K --json %s %s",
                      cases[i].name, QUICK, in_place ? "--in-place --memory shared,malloc" : "");
            json_t *report = report_parse(shell), *result = result_at(report, 1);
            assert_string_equal(json_string_value(json_object_get(report, "collective")),
                                cases[i].name);
            assert_int_equal(number_at(report, "wrong"), 0);
            assert_int_equal(number_at(result, "bytes"), 48 * KIB);
            assert_int_equal(number_at(result, "count"), cases[i].count);
            assert_close(number_at(result, "bus_gb_per_s"),
                         number_at(result, "algorithm_gb_per_s") * cases[i].bus_factor);
        }
    }
}

static void experts_are_timed_and_checked(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-bench experts -n 4 --nodes 2 --type bfloat16 --hidden 300 --sizes 0,96000 "
              "--json " QUICK);
    json_t *report = report_parse(shell), *last = result_at(report, 3);
    assert_int_equal(number_at(report, "wrong"), 0);
    assert_int_equal(number_at(json_object_get(report, "experts"), "count"), 256);
    assert_string_equal(json_string_value(json_object_get(last, "call")), "combine");
    assert_int_equal(number_at(last, "count"), 20);
    shell_run(shell, 2, "colld-bench allreduce --tokens 4");
}

static void either_order_is_checked_across_nodes(void **state)
{
    static const char *const orders[] = {"fixed", "any"};
    for (size_t i = 0; i < ARRAY_SIZE(orders); i++) {
        shell_run(*state, 0,
                  "colld-bench allreduce -n 4 --nodes 2 --type bfloat16 --order %s "
                  "--sizes 1K,1M --json " QUICK,
                  orders[i]);
        json_t *report = report_parse(*state);
        assert_string_equal(json_string_value(json_object_get(report, "order")), orders[i]);
        assert_int_equal(number_at(report, "wrong"), 0);
    }
}

static void a_barrier_has_one_row(void **state)
{
    shell_run(*state, 0, "colld-bench barrier -n 2 --private --json " QUICK);
    json_t *report = report_parse(*state);
    assert_true(number_at(result_at(report, 0), "median_us") > 0);
    assert_null(result_at(report, 1));
}

static void json_describes_the_run(void **state)
{
    shell_run(
        *state, 0,
        "COLL_LANE=daemon colld-run -n 3 --nodes 2 colld-bench allreduce --json -b 1k -e 9KiB "
        "-f 3 --type BFLOAT16 --op max --memory malloc,shared --offset 2 --fresh --seed 5 "
        "--time 1 --iterations 7 --warmup 0");
    json_t *report = report_parse(*state);
    json_auto_t *expected = json_loads(
        "{\"version\": 1, \"collective\": \"allreduce\", \"ranks\": 3, \"type\": \"bfloat16\","
        " \"op\": \"max\", \"order\": \"fixed\","
        " \"root\": null, \"memory\": [\"malloc\", \"shared\", \"malloc\"],"
        " \"lane\": \"daemon\", \"in_place\": false, \"offset\": 2, \"fresh\": true,"
        " \"graph\": false, \"kernel_between\": false, \"seed\": 5, \"gpu\": null, \"wrong\": 0}",
        0, NULL);
    assert_non_null(expected);
    const char *key;
    json_t *value;
    json_object_foreach(expected, key, value)
        if (!json_equal(json_object_get(report, key), value))
            fail_msg("\"%s\" is wrong in:\n%s", key, ((struct shell *)*state)->out);
    for (size_t i = 0, bytes = KIB; i < 3; i++, bytes *= 3) {
        json_t *result = result_at(report, i);
        assert_int_equal(number_at(result, "bytes"), bytes);
        assert_int_equal(number_at(result, "count"), bytes / 2);
        assert_int_equal(number_at(result, "samples"), 7);
        assert_int_equal(number_at(result, "calls_per_sample"), 1);
        assert_true(number_at(result, "p99_us") >= number_at(result, "median_us"));
        assert_close(number_at(result, "algorithm_gb_per_s"),
                     (double)bytes / number_at(result, "median_us") / 1000);
    }
    assert_null(result_at(report, 3));
}

static void alone_it_is_one_rank(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-run -n 1 --private env -u COLL_JOB -u COLL_RANK colld-bench sendrecv --sizes "
              "0,1K " QUICK);
    assert_contains(shell->out, "sendrecv, 1 rank,");
    assert_contains(shell->out, " 1024         256     float32 ");
    assert_contains(shell->out, "# All values are right.");
    shell_run(shell, 1, "colld-bench allreduce");
    assert_contains(shell->err, "colld.sock");
}

static void ops_reach_the_library(void **state)
{
    static const char *const cases[][2] = {
        {"premul-sum", "float16"}, {"avg", "int8"}, {"prod", "float64"}, {"bxor", "uint64"}};
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        shell_run(*state, 0, "colld-bench allreduce -n 3 --private --sizes 1K --op %s --type %s %s",
                  cases[i][0], cases[i][1], QUICK);
}

#define ON_SIMULATED_GPU                                                                           \
    "unset CUDA_VISIBLE_DEVICES; export SIMULATED_MACHINE=bench$$ SIMULATED_GPUS=1 "               \
    "LD_LIBRARY_PATH='" SIMULATED_DIR "'\n"

static void a_busy_stream_changes_no_result(void **state)
{
    shell_run(*state, 0,
              ON_SIMULATED_GPU "colld-bench allreduce -n 2 --private --memory gpu,malloc --json "
                               "--sizes 4K --busy-stream " QUICK);
    json_t *report = report_parse(*state);
    assert_true(json_is_true(json_object_get(report, "busy_stream")));
}

static void gpu_runs_are_held_against_the_copy_rate(void **state)
{
    shell_run(*state, 0,
              ON_SIMULATED_GPU
              "colld-bench allreduce -n 2 --private --memory gpu,gpu-shared --json "
              "--sizes 8,4K --graph --kernel-between --fresh --in-place " QUICK);
    json_t *report = report_parse(*state), *gpu = json_object_get(report, "gpu");
    json_t *result = result_at(report, 1);
    assert_true(json_is_true(json_object_get(gpu, "shared_by_all_ranks")));
    double traffic = 2 * 2 * 4096 / number_at(result, "median_us") / 1000;
    assert_close(number_at(result, "percent_of_copy"),
                 100 * traffic / number_at(gpu, "copy_gb_per_s"));
}

static void host_and_gpu_ranks_mix(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              ON_SIMULATED_GPU "colld-bench allgather -n 2 --private --memory malloc,gpu --fresh "
                               "--sizes 4K " QUICK);
    assert_contains(shell->out, "# All values are right.");
}

/* Their counts are too many for a kernel's parameter. Two of the nodes have GPUs. */
static void kernels_take_counts_for_a_hundred_ranks(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              ON_SIMULATED_GPU
              "kinds=$(printf gpu,%%.0s $(seq 5); printf malloc,%%.0s $(seq 44))malloc\n"
              "SIMULATED_GPUS=8 SIMULATED_LOG=$PWD/log colld-bench alltoallv -n 100 --nodes 20 "
              "--memory $kinds --sizes 4000 --iterations 1 --warmup 0 --set tcp_streams=1 &&\n"
              "echo $(grep -c 'opens GPU' log) processes opened a GPU");
    assert_contains(shell->out, "# All values are right.");
    assert_contains(shell->out, "\n10 processes opened a GPU"); /* so no daemon did */
}

static void wrong_values_fail_the_run(void **state)
{
    static const char *const cases[][2] = {
        {"value", "wrong elements in the output: 1\n"},
        {"stale", "wrong elements in the output: 256\n"},
        {"overrun", "changed bytes beside the output: 4\n"},
        {"input", "changed elements in the input: 1\n"},
    };
    struct shell *shell = *state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        shell_run(shell, 1, "FAULT=%s test-faulty-bench allreduce -n 2 --private --sizes 1K " QUICK,
                  cases[i][0]);
        assert_contains(shell->err, "rank 1: allreduce of 1024 bytes");
        assert_contains(shell->err, cases[i][1]);
        assert_contains(shell->out, "# FAILED");
    }
}

static void any_launcher_can_start_it(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-run -n 2 --private sh -c 'exec env -u COLL_JOB -u COLL_RANK RANK=$COLL_RANK "
              "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 colld-bench allreduce --sizes 8 --json " QUICK "'");
    assert_true(number_at(report_parse(shell), "ranks") == 2);
}

static void the_daemon_loads_what_tuning_prints(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0,
              "colld-bench --tune -n 2 --nodes 2 " QUICK " >tuned && cat tuned && "
              "colld --socket s --set tuning_file=tuned --check-config");
    assert_contains(shell->out, "2 ranks on 2 nodes");
    assert_contains(shell->out, "#    allreduce");
    assert_contains(shell->out, "#     alltoall");
    shell_run(shell, 1, "colld-bench --tune -n 1 --private");
    assert_contains(shell->err, "needs the ranks of a usual job");
}

static void bad_usage_is_explained(void **state)
{
    static const char *const cases[][2] = {
        {"", "name a collective"},
        {"allreduce 8", "unexpected argument \"8\""},
        {"scan", "unknown collective \"scan\": choose from allreduce, reduce, "},
        {"allreduce --type float", "unknown type \"float\": choose from int8, "},
        {"allreduce --memory malloc,", "unknown kind of memory \"\""},
        {"allreduce --sizes 8,1Q", "not \"1Q\""},
        {"allreduce --sizes -8", "not \"-8\""},
        {"allreduce -e 99999999999999999999", "--max takes a size"},
        {"allreduce -b 0", "--min must not be 0"},
        {"allreduce -b 2K -e 1K", "--min 2048 is more than --max 1024"},
        {"allreduce -f 1", "--factor takes a number from 2"},
        {"allreduce --sizes 8 -e 1K", "either --sizes or"},
        {"allreduce --graph", "need --memory gpu"},
        {"allreduce --op band", "integer types only"},
        {"alltoall --in-place", "alltoall has no in-place form"},
        {"reduce --root 1", "the last rank is 0"},
        {"allreduce -n 0", "-n takes a number"},
        {"allreduce --tune", "--tune chooses its own calls"},
        {"allreduce --frobnicate", "unknown option --frobnicate"},
    };
    struct shell *shell = *state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        shell_run(shell, 2, "colld-bench %s", cases[i][0]);
        assert_contains(shell->err, cases[i][1]);
    }
    shell_run(shell, 2, "COLL_JOB=job COLL_SIZE=2 COLL_RANK=2 colld-bench allreduce");
    assert_contains(shell->err, "rank 2 of only 2");
    shell_run(shell, 2, "COLL_JOB=job colld-bench allreduce -n 2");
    assert_contains(shell->err, "this is one already");
    shell_run(shell, 0, "colld-bench --help && colld-bench --version");
    assert_contains(shell->out, "Examples:");
    assert_contains(shell->out, "colld-bench " COLLD_VERSION "\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        shell_test(every_collective_is_right),
        shell_test(either_order_is_checked_across_nodes),
        shell_test(experts_are_timed_and_checked),
        shell_test(a_barrier_has_one_row),
        shell_test(json_describes_the_run),
        shell_test(alone_it_is_one_rank),
        shell_test(ops_reach_the_library),
        shell_test(wrong_values_fail_the_run),
        shell_test(bad_usage_is_explained),
        shell_test(gpu_runs_are_held_against_the_copy_rate),
        shell_test(a_busy_stream_changes_no_result),
        shell_test(host_and_gpu_ranks_mix),
        shell_test(kernels_take_counts_for_a_hundred_ranks),
        shell_test(any_launcher_can_start_it),
        shell_test(the_daemon_loads_what_tuning_prints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
