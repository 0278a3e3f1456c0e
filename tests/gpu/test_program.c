/* Loading and launching the kernels. The same tests serve a real GPU and the simulator. */
#include "tests/gpu/fixture.h"
#include "tests/support/reference.h"

#include <string.h>

static struct gpu_program *program_load(void)
{
    if (!kernel_image("ptx"))
        skip();
    struct gpu_program *program = NULL;
    struct error err = {0};
    gpu_program_load(gpu, 0, &program, &err);
    assert_string_equal(err.text, "");
    return program;
}

/* Sums two rows of device memory and one of mapped host memory into a third row. */
enum { SUM_COUNT = 1003, SUM_BYTES = 4 * SUM_COUNT };
struct sum {
    struct gpu_program *program;
    coll_dtype dtype;
    char *rows;
    struct flags host;
    char expected[SUM_BYTES];
};

static struct reduce_job sum_job(const struct sum *sum, const void **inputs, void **output)
{
    return (struct reduce_job){.inputs = inputs,
                               .outputs = output,
                               .input_count = 3,
                               .output_count = 1,
                               .count = SUM_BYTES / dtype_size(sum->dtype),
                               .dtype = sum->dtype,
                               .op = COLL_SUM};
}

static void sum_prepare(struct sum *sum, uint64_t seed)
{
    char rows[3][SUM_BYTES];
    reference_fill(rows, sizeof rows / dtype_size(sum->dtype), sum->dtype, seed);
    device_write(sum->rows, rows, 2 * SUM_BYTES);
    memcpy(sum->host.host, rows[2], SUM_BYTES);
    OK(gpu->memory_fill(sum->rows + 2 * SUM_BYTES, 0xee, SUM_BYTES, stream));
    const void *inputs[] = {rows[0], rows[1], rows[2]};
    void *output = sum->expected;
    struct reduce_job job = sum_job(sum, inputs, &output);
    reference_reduce(&job);
}

static void sum_enqueue(struct sum *sum, void *on)
{
    const void *inputs[] = {sum->rows, sum->rows + SUM_BYTES, sum->host.mapped};
    void *output = sum->rows + 2 * SUM_BYTES;
    struct reduce_job job = sum_job(sum, inputs, &output);
    OK(gpu_program_reduce(sum->program, &job, on));
}

static void sum_check(struct sum *sum)
{
    char got[SUM_BYTES];
    device_read(got, sum->rows + 2 * SUM_BYTES, SUM_BYTES);
    size_t count = SUM_BYTES / dtype_size(sum->dtype);
    assert_int_equal(reference_first_difference(got, sum->expected, count, sum->dtype), count);
}

static struct sum sum_create(void)
{
    struct gpu_program *program = program_load();
    return (struct sum){program, COLL_FLOAT32, device_alloc(3 * SUM_BYTES), flags_create(), {0}};
}

static void sum_destroy(struct sum *sum)
{
    flags_destroy(sum->host);
    OK(gpu->memory_free(sum->rows));
    gpu_program_free(sum->program);
}

static void kernels_run(UNUSED void **state)
{
    struct sum sum = sum_create();
    const coll_dtype dtypes[] = {COLL_FLOAT32, COLL_BFLOAT16, COLL_INT32, COLL_UINT8};
    for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
        sum.dtype = dtypes[i];
        sum_prepare(&sum, i);
        sum_enqueue(&sum, stream);
        sum_check(&sum);
    }
    sum_destroy(&sum);

    void *module = NULL;
    void *function = NULL;
    assert_int_not_equal(gpu->module_load("not a module", &module), 0);
    OK(gpu->module_load(kernel_image(gpu->vendor == GPU_HIP ? "gfx942" : "ptx"), &module));
    assert_int_equal(gpu->module_function(module, "absent", &function), CUDA_NOT_FOUND);
    OK(gpu->module_unload(module));
}

static void kernels_reach_an_enabled_peer(UNUSED void **state)
{
    int count = 0;
    bool reaches = false;
    OK(gpu->device_count(&count));
    OK(gpu->device_enable_peer(0));
    assert_int_equal(gpu->device_enable_peer(count), API_INVALID_DEVICE);
    OK(gpu->device_reaches(0, count - 1, &reaches));
    if (count == 1 || !reaches)
        skip();

    struct sum sum = sum_create();
    struct gpu_scope scope;
    OK(gpu->memory_free(sum.rows));
    OK(gpu->enter(count - 1, &scope));
    sum.rows = device_alloc(3 * SUM_BYTES);
    gpu->leave(&scope);
    OK(gpu->device_enable_peer(count - 1));
    OK(gpu->device_enable_peer(count - 1));
    sum_prepare(&sum, 3);
    sum_enqueue(&sum, stream);
    sum_check(&sum);
    sum_destroy(&sum);
}

/* A kernel that was not fully loaded would wait for the other stream at its first launch. */
static void a_first_launch_passes_a_waiting_stream(UNUSED void **state)
{
    struct sum sum = sum_create();
    struct flags flags = flags_create();
    void *waiting = NULL;
    OK(gpu->stream_create(&waiting));
    sum_prepare(&sum, 7);
    OK(gpu->stream_wait64(waiting, flags.mapped, 1));
    sum_enqueue(&sum, stream);
    OK(gpu->stream_write32(stream, flags.mapped, 1));
    OK(gpu->stream_synchronize(waiting));
    sum_check(&sum);
    OK(gpu->stream_destroy(waiting));
    flags_destroy(flags);
    sum_destroy(&sum);
}

/* Captures a sum on a branch that forks from the stream and joins it again. */
static void *sum_capture(struct sum *sum)
{
    void *branch = NULL;
    void *event = NULL;
    void *executable = NULL;
    OK(gpu->stream_create(&branch));
    OK(gpu->event_create(&event));
    OK(gpu->capture_begin(stream));
    OK(gpu->event_record(event, stream));
    OK(gpu->stream_wait_event(branch, event));
    sum_enqueue(sum, branch);
    OK(gpu->event_record(event, branch));
    OK(gpu->stream_wait_event(stream, event));
    OK(gpu->capture_end(stream, &executable));
    OK(gpu->event_destroy(event));
    OK(gpu->stream_destroy(branch));
    return executable;
}

static void graphs_replay_on_fresh_inputs(UNUSED void **state)
{
    struct sum sum = sum_create();
    void *executable = sum_capture(&sum);
    for (uint64_t seed = 0; seed < 3; seed++) {
        sum_prepare(&sum, seed);
        OK(gpu->graph_launch(executable, stream));
        sum_check(&sum);
    }
    OK(gpu->graph_destroy(executable));
    sum_destroy(&sum);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_run),
        cmocka_unit_test(kernels_reach_an_enabled_peer),
        cmocka_unit_test(a_first_launch_passes_a_waiting_stream),
        cmocka_unit_test(graphs_replay_on_fresh_inputs),
    };
    return fixture_open() ? cmocka_run_group_tests(tests, NULL, NULL) : 77;
}
