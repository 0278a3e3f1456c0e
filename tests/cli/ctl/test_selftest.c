/* `colld-ctl selftest` on simulated machines, sound and defective. */
#include "kernels/launch/launch.h"
#include "tests/support/shell.h"

#include <jansson.h>
#include <string.h>

#define ON_HIP "COLL_HIP_LIBRARY=" SIMULATED_HIP " "

static void kernels_require(void)
{
    if (!kernel_image("ptx") || !kernel_image("gfx942"))
        skip();
}

static void a_node_without_gpus_passes_unless_they_are_required(void **state)
{
    struct shell *shell = *state;
    shell_run(shell, 0, "SIMULATED_VERSION=11040 colld-ctl selftest");
    assert_contains(shell->out, "cuda: no GPU was tested: the NVIDIA driver offers CUDA 11.4");
    assert_contains(shell->out, "Passed, with 0 working GPUs");
    shell_run(shell, 1, "SIMULATED_GPUS=0 colld-ctl selftest --gpus 1");
    assert_contains(shell->out, "Failed, with 0 working GPUs of the 1 required");
    shell_run(shell, 2, "colld-ctl selftest --gpus many");
}

static void both_vendors_pass_every_check(void **state)
{
    struct shell *shell = *state;
    kernels_require();
    shell_run(shell, 0, ON_HIP "SIMULATED_GPUS=2 colld-ctl selftest --gpus 4 --json");
    json_auto_t *report = json_loads(shell->out, 0, NULL);
    const json_t *devices = json_object_get(report, "devices");
    assert_true(json_is_true(json_object_get(report, "passed")));
    assert_int_equal(json_array_size(devices), 5);
    for (size_t i = 1; i < 5; i++) {
        const json_t *gpu = json_array_get(devices, i);
        assert_string_equal(json_string_value(json_object_get(gpu, "backend")),
                            i < 3 ? "cuda" : "hip");
        assert_int_equal(json_array_size(json_object_get(gpu, "checks")), 9);
        size_t index = 0;
        const json_t *check = NULL;
        json_array_foreach(json_object_get(gpu, "checks"), index, check)
            assert_string_equal(json_string_value(json_object_get(check, "result")), "passed");
    }
}

static void an_unknown_architecture_fails_alone(void **state)
{
    struct shell *shell = *state;
    kernels_require();
    shell_run(shell, 1, ON_HIP "SIMULATED_HIP_ARCHITECTURE=gfx600 colld-ctl selftest");
    assert_contains(shell->out,
                    "failed: this build of colld has no kernels for Simulated GPU (gfx600)");
    assert_contains(shell->out, "Failed, with 1 working GPU\n");
}

static void an_old_rocm_skips_graphs(void **state)
{
    struct shell *shell = *state;
    kernels_require();
    shell_run(shell, 0, ON_HIP "SIMULATED_HIP_VERSION=507 colld-ctl selftest --gpus 2");
    assert_contains(shell->out, "skipped: graphs need ROCm 6.2 or later");
}

static void defects_are_found(void **state)
{
    struct shell *shell = *state;
    kernels_require();
    shell_run(shell, 1, "SIMULATED_DEFECT=wrong colld-ctl selftest");
    assert_contains(shell->out, "arithmetic    failed: int8 sum of 2 inputs: element 9000 is");
    assert_contains(shell->out,
                    "collectives   failed: allreduce of 61 uint32: element 0 on rank 0");
    assert_contains(shell->out, "links         skipped: it reaches no other GPU");
    shell_run(shell, 1, "ulimit -c 0; SIMULATED_GPUS=2 SIMULATED_DEFECT=crash colld-ctl selftest");
    assert_contains(shell->out,
                    "arithmetic    failed: the process died: Aborted\n  sharing       not run");
    shell_run(shell, 1, "SIMULATED_DEFECT=hang colld-ctl selftest --timeout 1");
    assert_contains(shell->out, "failed: no answer in 1 s");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        shell_test(a_node_without_gpus_passes_unless_they_are_required),
        shell_test(both_vendors_pass_every_check),
        shell_test(an_unknown_architecture_fails_alone),
        shell_test(an_old_rocm_skips_graphs),
        shell_test(defects_are_found),
    };
    setenv("COLL_HIP_LIBRARY", "/nonexistent", 1); /* keeps a real AMD GPU out of it */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
