/*
 * That the simulator catches the mistakes it is there to catch, and how the loader treats machines
 * of each kind. Each case runs in a new process, since a driver starts once and errors stick.
 */
#include "tests/gpu/fixture.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* Shared by all processes. */
static struct {
    _Atomic uint64_t exported, imported, freed;
    uint8_t handle[GPU_HANDLE_BYTES];
    struct gpu_info infos[2];
} *shared;

static pid_t process_start(void (*run)(void))
{
    pid_t child = fork();
    if (child)
        return child;
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    signal(SIGSEGV, SIG_DFL);
    alarm(60);
    run();
    _exit(0);
}

static int process_finish(pid_t child)
{
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

struct isolated {
    void (*run)(void);
};

static void isolated_run(void **state)
{
    memset(shared, 0, sizeof *shared);
    assert_int_equal(process_finish(process_start(((struct isolated *)*state)->run)), 0);
}

static void open_with(const char *name, const char *value)
{
    setenv(name, value, 1);
    assert_true(fixture_open());
}

static void a_driver_is_noticed_once_started(void)
{
    assert_null(gpu_driver_in_use());
    assert_null(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
    assert_true(cuda_extra_load(&cuda, &extra));
    assert_null(gpu_driver_in_use());
    int count = 0;
    assert_int_equal(cuda.device_count(&count), CUDA_NOT_INITIALIZED);
    assert_int_equal(cuda.init(0), 0);
    const struct gpu_driver *driver = gpu_driver_in_use();
    assert_true(driver && driver->vendor == GPU_CUDA && driver->version == 13000);
}

static void no_gpu_is_explained(void)
{
    struct error err;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_null(gpu_driver_load(GPU_CUDA, &err));
    assert_string_equal(err.text, "the CUDA driver finds no GPU");
    assert_null(gpu_driver_in_use());
}

static void an_old_driver_is_explained(void)
{
    struct error err;
    setenv("SIMULATED_VERSION", "11040", 1);
    assert_null(gpu_driver_load(GPU_CUDA, &err));
    assert_non_null(strstr(err.text, "offers CUDA 11.4, but stream flags need 11.7"));
}

static void a_missing_runtime_is_explained(void)
{
    struct error err;
    setenv("COLL_HIP_LIBRARY", "/nonexistent/libamdhip64.so", 1);
    assert_null(gpu_driver_load(GPU_HIP, &err));
    assert_non_null(strstr(err.text, "cannot load the HIP runtime: /nonexistent/libamdhip64.so"));
    assert_non_null(gpu_driver_load(GPU_CUDA, &err));
}

static void an_old_runtime_is_explained(void)
{
    struct error err;
    setenv("COLL_HIP_LIBRARY", SIMULATED_HIP, 1);
    setenv("SIMULATED_HIP_VERSION", "405", 1);
    assert_null(gpu_driver_load(GPU_HIP, &err));
    assert_string_equal(err.text, "the HIP runtime is version 4.5, but colld knows only 5.2 to 7");
}

static void an_unknown_architecture_is_explained(void)
{
    struct error err;
    struct gpu_program *program = NULL;
    setenv("COLL_HIP_LIBRARY", SIMULATED_HIP, 1);
    open_with("SIMULATED_HIP_ARCHITECTURE", "gfx600");
    assert_int_equal(gpu_program_load(gpu, 0, &program, &err), COLL_ERR_DEVICE);
    assert_string_equal(err.text, "this build of colld has no kernels for Simulated GPU (gfx600): "
                                  "build it with -DCOLLD_HIP=ON -DCOLLD_HIP_ARCHITECTURES=gfx600");

    const struct gpu_info old = {.name = "Tesla P100", .architecture = "sm_60"};
    assert_int_equal(gpu_program_check(&old, &err), COLL_ERR_DEVICE);
    assert_string_equal(err.text, "Tesla P100 is sm_60, but colld's kernels need sm_70 or later");
}

static void a_runtime_is_noticed_once_started(void)
{
    setenv("COLL_HIP_LIBRARY", SIMULATED_HIP, 1);
    void *runtime = dlopen(SIMULATED_HIP, RTLD_LAZY);
    assert_null(gpu_driver_in_use());
    assert_int_equal(((int (*)(unsigned))dlsym(runtime, "hipInit"))(0), 0);
    const struct gpu_driver *driver = gpu_driver_in_use();
    assert_true(driver && driver->vendor == GPU_HIP);
}

static void memory_is_pinned_once_for_each_vendor(void)
{
    struct error err;
    void *mapped = NULL;
    assert_true(fixture_open());
    struct flags flags = flags_create();
    assert_int_equal(gpu->host_register(flags.host, 64, &mapped), API_ALREADY_REGISTERED);
    setenv("COLL_HIP_LIBRARY", SIMULATED_HIP, 1);
    OK(gpu_driver_load(GPU_HIP, &err)->host_register(flags.host, 64, &mapped));
    assert_ptr_equal(mapped, flags.mapped);
}

static void a_context_can_be_refused(void)
{
    struct error err;
    struct gpu_scope scope;
    struct gpu_info info;
    void *pointer = NULL;
    setenv("SIMULATED_REFUSE_CONTEXT", "1", 1);
    gpu = gpu_driver_load(GPU_CUDA, &err);
    OK(gpu->device_describe(0, &info));
    assert_int_equal(gpu->enter(0, &scope), CUDA_DEVICE_UNAVAILABLE);
    assert_int_equal(gpu->memory_alloc(1, &pointer), CUDA_INVALID_CONTEXT);
}

static void describe_the_third(void)
{
    assert_true(fixture_open());
    OK(gpu->device_describe(2, &shared->infos[0]));
}

static void visible_devices_keep_their_identity(void)
{
    setenv("SIMULATED_GPUS", "3", 1);
    assert_int_equal(process_finish(process_start(describe_the_third)), 0);
    setenv("SIMULATED_MPS", "1", 1);
    setenv("SIMULATED_PEER_ACCESS", "0", 1);
    open_with("CUDA_VISIBLE_DEVICES", "2,0");
    int count = 0;
    bool reaches = true;
    OK(gpu->device_count(&count));
    OK(gpu->device_describe(0, &shared->infos[1]));
    OK(gpu->device_reaches(0, 1, &reaches));
    assert_memory_equal(shared->infos[0].uuid, shared->infos[1].uuid, GPU_UUID_BYTES);
    assert_true(count == 2 && !reaches && shared->infos[1].concurrent &&
                !shared->infos[0].concurrent);
}

static void touch_device_memory(void)
{
    assert_true(fixture_open());
    *(volatile char *)device_alloc(1) = 1;
}

static void device_memory_is_out_of_the_cpus_reach(void)
{
    int status = process_finish(process_start(touch_device_memory));
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void memory_is_poisoned_bounded_and_reused(void)
{
    open_with("SIMULATED_MEMORY_MIB", "2");
    char *first = device_alloc(MIB);
    void *refused = NULL;
    char byte = 0;
    OK(gpu->memory_fill(first, 0, MIB, stream));
    assert_int_equal(gpu->memory_fill(first + 1, 0, MIB, stream), API_INVALID_VALUE);
    assert_int_equal(gpu->memory_alloc(MIB + 1, &refused), API_OUT_OF_MEMORY);
    OK(gpu->memory_free(first));
    assert_int_equal(gpu->stream_copy(stream, &byte, first, 1), API_INVALID_VALUE);
    assert_ptr_equal(device_alloc(MIB), first);
    OK(gpu->stream_copy(stream, &byte, first, 1)); /* pageable, so it is done on return */
    assert_int_not_equal(byte, 0);
}

static void a_flag_needs_its_mapped_address(void)
{
    assert_true(fixture_open());
    void *pointer = NULL;
    OK(gpu->stream_write32(stream, flags_create().host, 1));
    assert_int_equal(gpu->stream_synchronize(stream), CUDA_ILLEGAL_ADDRESS);
    assert_int_equal(gpu->memory_alloc(1, &pointer), CUDA_ILLEGAL_ADDRESS);
}

static void copy_by_kernel(const void *input, size_t bytes, int expected)
{
    struct gpu_program *program = NULL;
    struct error err;
    assert_int_equal(gpu_program_load(gpu, 0, &program, &err), COLL_OK);
    void *output = device_alloc(bytes);
    struct reduce_job job = {.inputs = &input,
                             .outputs = &output,
                             .input_count = 1,
                             .output_count = 1,
                             .count = bytes,
                             .dtype = COLL_UINT8,
                             .op = COLL_BOR};
    OK(gpu_program_reduce(program, &job, stream));
    assert_int_equal(gpu->stream_synchronize(stream), expected);
}

static void a_kernel_stays_within_its_allocation(void)
{
    assert_true(fixture_open());
    char *input = device_alloc(100);
    copy_by_kernel(input, 100, 0);
    copy_by_kernel(input + 1, 100, CUDA_ILLEGAL_ADDRESS);
}

static void a_kernel_cannot_read_pageable_memory(void)
{
    assert_true(fixture_open());
    copy_by_kernel("pageable", 8, CUDA_ILLEGAL_ADDRESS);
}

static void a_kernel_cannot_read_another_device(void)
{
    open_with("SIMULATED_GPUS", "2");
    struct gpu_scope scope;
    OK(gpu->enter(1, &scope));
    void *input = device_alloc(8);
    gpu->leave(&scope);
    copy_by_kernel(input, 8, CUDA_ILLEGAL_ADDRESS);
}

static void the_legacy_stream_waits_for_blocking_streams(void)
{
    assert_true(fixture_open());
    struct flags flags = flags_create();
    void *blocking = NULL;
    OK(cuda.stream_create(&blocking, 0));
    OK(gpu->stream_wait64(blocking, flags.mapped, 1));
    assert_int_equal(gpu->stream_query(NULL), GPU_NOT_READY);
    flags.host[0] = 1;
    OK(gpu->stream_synchronize(NULL));
    OK(gpu->stream_query(blocking));
}

static void captures_must_be_closed(void)
{
    assert_true(fixture_open());
    struct flags flags = flags_create();
    void *branch = NULL;
    void *event = NULL;
    void *executable = NULL;
    OK(gpu->stream_create(&branch));
    OK(gpu->event_create(&event));
    OK(gpu->event_record(event, branch));
    OK(gpu->capture_begin(stream));
    assert_int_equal(gpu->stream_wait_event(stream, event), CUDA_CAPTURE_ISOLATION);
    assert_int_equal(gpu->capture_end(stream, &executable), API_CAPTURE_INVALIDATED);

    OK(gpu->capture_begin(stream));
    OK(gpu->event_record(event, stream));
    OK(gpu->stream_wait_event(branch, event));
    OK(gpu->stream_write32(branch, flags.mapped, 1));
    assert_int_equal(gpu->capture_end(stream, &executable), CUDA_CAPTURE_UNJOINED);

    struct gpu_scope scope;
    OK(gpu->capture_begin(stream));
    OK(gpu->enter(0, &scope));
    OK(gpu->stream_synchronize(branch));
    assert_int_equal(gpu->stream_synchronize(stream), CUDA_CAPTURE_UNSUPPORTED);
}

static uint64_t memory_used(void)
{
    size_t free = 0;
    struct gpu_info info;
    OK(gpu->device_describe(0, &info));
    OK(gpu->memory_available(&free));
    return info.memory_bytes - free;
}

static void import_and_hold(void)
{
    void *base = NULL;
    size_t bytes = 0;
    assert_true(fixture_open() && flag_await(&shared->exported));
    OK(gpu->ipc_open(shared->handle, &base, &bytes));
    shared->imported = 1;
    assert_true(flag_await(&shared->freed));
    char byte = 0;
    device_read(&byte, base, 1);
    assert_int_equal(byte, 'x');
    OK(gpu->ipc_close(base));
    assert_int_equal(gpu->ipc_open(shared->handle, &base, &bytes), CUDA_INVALID_HANDLE);
}

static void an_import_keeps_memory_alive(void)
{
    char name[32];
    snprintf(name, sizeof name, "import-%d", getpid());
    setenv("SIMULATED_MACHINE", name, 1);
    pid_t importer = process_start(import_and_hold);
    assert_true(fixture_open());
    void *memory = device_alloc(MIB);
    device_write(memory, "x", 1);
    OK(gpu->ipc_export(memory, shared->handle));
    shared->exported = 1;
    assert_true(flag_await(&shared->imported));
    assert_int_equal(memory_used(), MIB);
    OK(gpu->memory_free(memory));
    assert_int_equal(memory_used(), MIB);
    shared->freed = 1;
    assert_int_equal(process_finish(importer), 0);
    assert_int_equal(memory_used(), 0);
}

static void needs_kernels(void **state)
{
    if (!kernel_image("ptx"))
        skip();
    isolated_run(state);
}

#define CASE(runner, function)                                                                     \
    {                                                                                              \
        #function, runner, NULL, NULL, &(struct isolated)                                          \
        {                                                                                          \
            function                                                                               \
        }                                                                                          \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(isolated_run, a_driver_is_noticed_once_started),
        CASE(isolated_run, no_gpu_is_explained),
        CASE(isolated_run, an_old_driver_is_explained),
        CASE(isolated_run, a_missing_runtime_is_explained),
        CASE(isolated_run, an_old_runtime_is_explained),
        CASE(isolated_run, an_unknown_architecture_is_explained),
        CASE(isolated_run, a_runtime_is_noticed_once_started),
        CASE(isolated_run, memory_is_pinned_once_for_each_vendor),
        CASE(isolated_run, a_context_can_be_refused),
        CASE(isolated_run, visible_devices_keep_their_identity),
        CASE(isolated_run, device_memory_is_out_of_the_cpus_reach),
        CASE(isolated_run, memory_is_poisoned_bounded_and_reused),
        CASE(isolated_run, a_flag_needs_its_mapped_address),
        CASE(needs_kernels, a_kernel_stays_within_its_allocation),
        CASE(needs_kernels, a_kernel_cannot_read_pageable_memory),
        CASE(needs_kernels, a_kernel_cannot_read_another_device),
        CASE(isolated_run, the_legacy_stream_waits_for_blocking_streams),
        CASE(isolated_run, captures_must_be_closed),
        CASE(isolated_run, an_import_keeps_memory_alive),
    };
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return shared == MAP_FAILED ? 1 : cmocka_run_group_tests(tests, NULL, NULL);
}
