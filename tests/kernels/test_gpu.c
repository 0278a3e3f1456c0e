/* The suite on the first GPU of each vendor. With --bandwidth, their speed instead. */
#include "gpu/program.h"
#include "tests/kernels/suite.h"

#include <stdio.h>
#include <string.h>

#define SKIPPED 77
#define BUFFER_BYTES (256 * MIB)
#define BUFFER_SPACING (BUFFER_BYTES + 2 * MIB)
#define MAX_RANKS 8
#define REPEATS 20

static const struct gpu_driver *driver;
static struct gpu_program *program;
static void *stream;
static char *memory;

static void succeed(int error)
{
    if (error)
        fail_msg("%s: %s", driver->name, driver->error_name(error));
}

static void gpu_run(const struct reduce_job *job, char *arena, size_t bytes)
{
    const void *inputs[KERNEL_MAX_OPERANDS];
    void *outputs[KERNEL_MAX_OPERANDS];
    for (uint32_t i = 0; i < job->input_count; i++)
        inputs[i] = memory + ((const char *)job->inputs[i] - arena);
    for (uint32_t i = 0; i < job->output_count; i++)
        outputs[i] = memory + ((char *)job->outputs[i] - arena);
    struct reduce_job moved = *job;
    moved.inputs = inputs;
    moved.outputs = outputs;

    succeed(driver->stream_copy(stream, memory, arena, bytes));
    succeed(gpu_program_reduce(program, &moved, stream));
    succeed(driver->stream_copy(stream, arena, memory, bytes));
    succeed(driver->stream_synchronize(stream));
}

/* Each rank has one input and one output. No ranks stands for the driver's own copy. */
struct measurement {
    const char *name;
    coll_dtype dtype;
    coll_op op;
    uint32_t ranks;
    unsigned step; /* operand k is misaligned by k times this */
};

static void measurement_enqueue(const struct measurement *what)
{
    const void *inputs[MAX_RANKS];
    void *outputs[MAX_RANKS];
    for (size_t i = 0; i < MAX_RANKS; i++) {
        inputs[i] = memory + 2 * i * (BUFFER_SPACING + what->step);
        outputs[i] = memory + (2 * i + 1) * (BUFFER_SPACING + what->step);
    }
    struct reduce_job job = {.inputs = inputs,
                             .outputs = outputs,
                             .input_count = what->ranks,
                             .output_count = what->ranks,
                             .count = BUFFER_BYTES / dtype_size(what->dtype),
                             .dtype = what->dtype,
                             .op = what->op};
    succeed(what->ranks ? gpu_program_reduce(program, &job, stream)
                        : driver->stream_copy(stream, outputs[0], inputs[0], BUFFER_BYTES));
}

/* GB/s read and written: the best of a few rounds. */
static double measurement_run(const struct measurement *what)
{
    uint64_t best = UINT64_MAX;
    for (int round = 0; round < 5; round++) {
        uint64_t start = clock_now();
        for (int i = 0; i < REPEATS; i++)
            measurement_enqueue(what);
        succeed(driver->stream_synchronize(stream));
        best = min_u64(best, clock_now() - start);
    }
    return (double)(2 * max_u64(what->ranks, 1) * BUFFER_BYTES * REPEATS) / (double)best;
}

static void bandwidth_print(UNUSED void **state)
{
    static const struct measurement measurements[] = {
        {"device copy", COLL_UINT8, COLL_BOR, 0, 0},
        {"float32 sum, 2 to 2", COLL_FLOAT32, COLL_SUM, 2, 0},
        {"bfloat16 sum, 2 to 2", COLL_BFLOAT16, COLL_SUM, 2, 0},
        {"float16 sum, 2 to 2", COLL_FLOAT16, COLL_SUM, 2, 0},
        {"float32 sum, 4 to 4", COLL_FLOAT32, COLL_SUM, 4, 0},
        {"bfloat16 sum, 4 to 4", COLL_BFLOAT16, COLL_SUM, 4, 0},
        {"float32 sum, 8 to 8", COLL_FLOAT32, COLL_SUM, 8, 0},
        {"float32 sum, 2 to 2, misaligned", COLL_FLOAT32, COLL_SUM, 2, 4},
        {"bfloat16 sum, 2 to 2, misaligned", COLL_BFLOAT16, COLL_SUM, 2, 2},
        {"float32 max, 2 to 2", COLL_FLOAT32, COLL_MAX, 2, 0},
        {"int32 sum, 2 to 2", COLL_INT32, COLL_SUM, 2, 0},
        {"e4m3 sum, 2 to 2", COLL_FLOAT8_E4M3, COLL_SUM, 2, 0},
        {"copy kernel", COLL_UINT8, COLL_BOR, 1, 0},
        {"copy kernel, misaligned", COLL_UINT8, COLL_BOR, 1, 1},
    };
    succeed(driver->memory_fill(memory, 0x3c, 2 * BUFFER_SPACING * MAX_RANKS, stream));
    double ceiling = 0;
    for (size_t i = 0; i < ARRAY_SIZE(measurements); i++) {
        double speed = measurement_run(&measurements[i]);
        ceiling = i == 0 ? speed : ceiling;
        printf("%-34s %6.0f GB/s %4.0f%%\n", measurements[i].name, speed, 100 * speed / ceiling);
    }
}

static coll_status resources_open(size_t bytes, struct error *err)
{
    int error = driver->stream_create(&stream);
    if (!error)
        error = driver->memory_alloc(bytes, (void **)&memory);
    if (error)
        return gpu_error(err, driver, error, "make a stream and a buffer");
    return gpu_program_load(driver, 0, &program, err);
}

static void resources_close(void)
{
    gpu_program_free(program);
    if (memory)
        driver->memory_free(memory);
    if (stream)
        driver->stream_destroy(stream);
    program = NULL;
    memory = NULL;
    stream = NULL;
}

/* Returns how many tests failed. */
static int driver_test(bool bandwidth)
{
    struct gpu_scope scope;
    int error = driver->enter(0, &scope);
    if (error) {
        fprintf(stderr, "cannot open %s device 0: %s\n", driver->name, driver->error_name(error));
        return 1;
    }

    const struct CMUnitTest measurements[] = {cmocka_unit_test(bandwidth_print)};
    struct error err;
    int failures = 1;
    if (resources_open(bandwidth ? 2 * BUFFER_SPACING * MAX_RANKS : ARENA_BYTES, &err) != COLL_OK)
        fprintf(stderr, "%s\n", err.text);
    else if (bandwidth)
        failures = cmocka_run_group_tests_name(driver->name, measurements, NULL, NULL);
    else
        failures = suite_run(&(struct runner){driver->name, KERNEL_MAX_OPERANDS, gpu_run});
    resources_close();
    driver->leave(&scope);
    return failures;
}

int main(int argc, char **argv)
{
    bool bandwidth = argc == 2 && strcmp(argv[1], "--bandwidth") == 0;
    if (argc > 1 && !bandwidth) {
        fprintf(stderr, "usage: %s [--bandwidth]\n", argv[0]);
        return 2;
    }

    int failures = 0;
    bool found = false;
    for (enum gpu_vendor vendor = 0; vendor < GPU_VENDOR_COUNT; vendor++) {
        struct error err;
        driver = gpu_driver_load(vendor, &err);
        found |= driver != NULL;
        if (driver)
            failures += driver_test(bandwidth);
        else
            printf("skipped: %s\n", err.text);
    }
    return found ? failures != 0 : SKIPPED;
}
