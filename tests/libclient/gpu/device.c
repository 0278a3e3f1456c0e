#include "tests/libclient/gpu/device.h"

#include "base/text.h"

#include <dlfcn.h>

struct device device;

void check_driver(const char *file, int line, const char *call, int error)
{
    if (error)
        check_fail(file, line, "%s gave %s", call, device.driver->error_name(error));
}

static void gpus_rotate(uint64_t count, uint64_t first)
{
    char list[128] = "";
    for (uint64_t i = 0; i < suite_setting("COLLD_TEST_VISIBLE_GPUS", count); i++)
        text_append(list, sizeof list, "%s%d", i ? "," : "", (int)((first + i) % count));
    setenv("CUDA_VISIBLE_DEVICES", list, 1);
}

void device_open(int rank)
{
    if (device.driver)
        return;
    uint64_t rotated = suite_setting("COLLD_TEST_ROTATE_GPUS", 0);
    if (rotated)
        gpus_rotate(rotated, (uint64_t)rank);
    struct error err;
    uint64_t every = suite_setting("COLLD_TEST_HIP_EVERY", 0);
    device.driver =
        gpu_driver_load(every && (uint64_t)rank % every == 0 ? GPU_HIP : GPU_CUDA, &err);
    if (!device.driver)
        check_skip(err.text);
    CHECK(cuda_extra_load(&device.api, &device.cuda));

    struct gpu_info info;
    api_context context = NULL;
    CHECK_GPU(device.driver->device_count(&device.count));
    device.ordinal = rotated ? 0 : rank % device.count;
    CHECK_GPU(device.driver->device_describe(device.ordinal, &info));
    device.concurrent = info.concurrent;
    /* Not enter(), which would also relax the rules of capture. */
    CHECK_GPU(device.api.context_retain(&context, device.ordinal));
    CHECK_GPU(device.api.context_set(context));
    if (device.driver->vendor == GPU_HIP) /* which has a current device of its own */
        CHECK_GPU(device.driver->enter(device.ordinal, &(struct gpu_scope){0}));
    CHECK_GPU(device.driver->stream_create(&device.streams[0]));
    CHECK_GPU(device.driver->stream_create(&device.streams[1]));
    CHECK_GPU(device.driver->stream_create(&device.own_stream));
}

/* HIP and CUDA ranks take one device for two GPUs. */
bool gpu_is_shared(const struct test_rank *self)
{
    int vendors = suite_setting("COLLD_TEST_HIP_EVERY", 0) > 1 ? 2 : 1;
    return device.count * vendors < self->size;
}

bool kernels_run_calls(const struct test_rank *self)
{
    int members = 0;
    for (int rank = 0; rank < self->size; rank++)
        members += self->nodes[rank] == self->nodes[self->rank];
    return members == 1 || !gpu_is_shared(self) ||
           ((device.concurrent || suite_setting("CUDA_DEVICE_MAX_CONNECTIONS", 0) == 1) &&
            !suite_setting("COLLD_TEST_HIP_EVERY", 0));
}

static void doze(void *milliseconds)
{
    usleep(1000 * (useconds_t)(uintptr_t)milliseconds);
}

void stream_delay(void *stream, unsigned milliseconds)
{
    CHECK_GPU(device.api.stream_call(stream, doze, (void *)(uintptr_t)milliseconds));
}

static void stream_fill(struct trial *trial, UNUSED enum role role, coll_call *call)
{
    if (trial->recipe.mode != &mode_default_stream)
        trial->stream = device.streams[trial->recipe.mode == &mode_second_stream];
    call->flags = COLL_ON_STREAM;
    call->stream = trial->stream;
}

static coll_status stream_wait(struct trial *trial)
{
    CHECK_GPU(device.driver->stream_synchronize(trial->stream));
    return coll_comm_error(trial->self->comm);
}

const struct mode mode_stream = {"on a stream", stream_fill, stream_wait};
const struct mode mode_second_stream = {"on a second stream", stream_fill, stream_wait};
const struct mode mode_default_stream = {"on the default stream", stream_fill, stream_wait};

void kernels_join_with(struct test_rank *self, uint32_t flags)
{
    CHECK_OK(
        rank_join(self, "kernels", &(coll_comm_options){.flags = flags, .tuning = ONLY_KERNELS}));
}

static void *simulator_find(const char *function)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, function) : NULL;
}

bool gpu_is_simulated(void)
{
    return simulator_find("simulated_open_imports");
}

long simulator_count(const struct test_rank *self, const char *function)
{
    unsigned (*ask)(void) = simulator_find(function);
    return ask && kernels_run_calls(self) ? (long)ask() : -1;
}
