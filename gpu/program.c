#include "gpu/program.h"

#include "gpu/api.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define OLDEST_PTX_TARGET 70

struct gpu_program {
    const struct gpu_driver *driver;
    struct module {
        void *handle;
        void *functions[KERNEL_MAX_COUNT];
    } kernels, direct, experts;
    _Atomic uint32_t room; /* as in its parameter */
    bool launches_early;   /* the gpu-direct lane's kernel */
};

static bool is_nvidia(const struct gpu_info *info)
{
    return strncmp(info->architecture, "sm_", 3) == 0;
}

static const void *image_find(const struct gpu_info *info)
{
    return kernel_image(is_nvidia(info) ? "ptx" : info->architecture);
}

coll_status gpu_program_check(const struct gpu_info *info, struct error *err)
{
    if (is_nvidia(info) && strtol(info->architecture + 3, NULL, 10) < OLDEST_PTX_TARGET)
        return error_set(err, COLL_ERR_DEVICE, "%s is %s, but colld's kernels need sm_%d or later",
                         info->name, info->architecture, OLDEST_PTX_TARGET);
    if (image_find(info))
        return COLL_OK;
    return error_set(
        err, COLL_ERR_DEVICE, "this build of colld has no kernels for %s (%s): build it with %s%s",
        info->name, info->architecture,
        is_nvidia(info) ? "-DCOLLD_CUDA=ON" : "-DCOLLD_HIP=ON -DCOLLD_HIP_ARCHITECTURES=",
        is_nvidia(info) ? "" : info->architecture);
}

static int image_load(const struct gpu_driver *driver, const char *prefix, const char *architecture,
                      void **module)
{
    char name[32];
    snprintf(name, sizeof name, "%s%s", prefix, architecture);
    const void *image = kernel_image(name);
    return image ? driver->module_load(image, module) : API_NOT_SUPPORTED;
}

/* Machine code for an NVIDIA GPU is optional, and may be too new for the driver. */
static int module_load(struct module *module, const struct gpu_driver *driver,
                       const struct gpu_info *info, const char *prefix, const char *ptx,
                       const char *(*name_of)(unsigned kernel))
{
    void *handle = NULL;
    int error = image_load(driver, prefix, info->architecture, &handle);
    if (error && is_nvidia(info))
        error = image_load(driver, prefix, ptx, &handle);
    if (error)
        return error;
    for (unsigned i = 0; !error && i < KERNEL_MAX_COUNT && name_of(i); i++)
        error = driver->module_function(handle, name_of(i), &module->functions[i]);
    if (error)
        driver->module_unload(handle);
    else
        module->handle = handle;
    return error;
}

coll_status gpu_program_load(const struct gpu_driver *driver, int device,
                             struct gpu_program **program, struct error *err)
{
    *program = NULL;
    struct gpu_info info;
    int error = driver->device_describe(device, &info);
    if (error)
        return gpu_error(err, driver, error, "describe the GPU");
    coll_status status = gpu_program_check(&info, err);
    if (status)
        return status;

    struct gpu_program *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot load the GPU kernels: out of memory");
    loaded->driver = driver;
    error = module_load(&loaded->kernels, driver, &info, "", "ptx", kernel_name);
    if (error) {
        gpu_program_free(loaded);
        return gpu_error(err, driver, error, "load the GPU kernels");
    }
    *program = loaded;
    return COLL_OK;
}

void gpu_program_free(struct gpu_program *program)
{
    if (!program)
        return;
    program->driver->module_unload(program->kernels.handle);
    program->driver->module_unload(program->direct.handle);
    program->driver->module_unload(program->experts.handle);
    free(program);
}

int gpu_program_load_direct(struct gpu_program *program, const struct gpu_info *info)
{
    if (program->direct.handle)
        return 0;
    program->launches_early = info->launches_early;
    return module_load(&program->direct, program->driver, info, "direct_",
                       info->launches_early ? "ptx90" : "ptx", direct_kernel_name);
}

void gpu_program_share(struct gpu_program *program, uint32_t room)
{
    room = (uint32_t)min_u64(max_u64(room, 1), MOST_ROOM);
    for (uint32_t old = 0;
         !atomic_compare_exchange_strong(&program->room, &old, room) && room < old;)
        continue;
}

static int direct_launch(struct gpu_program *program, struct direct_work *work, const u64 *words,
                         size_t count, bool early, void *stream)
{
    const struct gpu_driver *driver = program->driver;
    memcpy(work->words, words, count * sizeof *words);
    return (early ? driver->launch_early : driver->launch)(
        program->direct.functions[0], direct_blocks(work), DIRECT_THREADS, work,
        offsetof(struct direct_work, words) + count * sizeof *words, stream);
}

int gpu_program_run_direct(struct gpu_program *program, const u64 *words, size_t count,
                           uint32_t batch_count, u64 *list, void *stream)
{
    const struct device_batch *batches = (const struct device_batch *)words;
    /* In a graph, kernels follow each other faster without that. */
    bool early = program->launches_early && !(batches->flags & BATCH_CAPTURED);
    struct direct_work work;
    int error = 0;
    work.batch_count = work.shift = 0;
    work.room = program->room;
    for (size_t at = 0; !error && list && at < count; at += WORK_WORDS) {
        work.list = list + at;
        work.word_count = (u32)min_u64(count - at, WORK_WORDS);
        error = direct_launch(program, &work, words + at, work.word_count, early, stream);
    }
    work.list = list;
    work.word_count = (u32)count;
    work.batch_count = batch_count;
    work.shift = direct_shift(batches, batch_count, !list);
    return error ? error : direct_launch(program, &work, words, list ? 0 : count, early, stream);
}

int gpu_program_load_experts(struct gpu_program *program, const struct gpu_info *info)
{
    return program->experts.handle ? 0
                                   : module_load(&program->experts, program->driver, info,
                                                 "experts_", "ptx", experts_kernel_name);
}

int gpu_program_run_experts(struct gpu_program *program, enum experts_kernel kernel,
                            struct experts_job *job, void *stream)
{
    return program->driver->launch(program->experts.functions[kernel],
                                   (unsigned)divide_up(job->threads, EXPERTS_BLOCK_THREADS),
                                   (unsigned)min_u64(job->threads, EXPERTS_BLOCK_THREADS), job,
                                   sizeof *job, stream);
}

int gpu_program_launch(struct gpu_program *program, struct kernel_launch *launch, void *stream)
{
    return program->driver->launch(program->kernels.functions[launch->kernel], launch->blocks,
                                   launch->threads, launch->argument, launch->argument_bytes,
                                   stream);
}

int gpu_program_reduce(struct gpu_program *program, const struct reduce_job *job, void *stream)
{
    struct kernel_launch launch;
    kernel_launch_prepare(&launch, job);
    return gpu_program_launch(program, &launch, stream);
}
