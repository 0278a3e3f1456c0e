/* Modules and launches. A module must be colld's PTX; what runs is its source, built for the CPU.
 */
#include "benchmarks/race/spin.h"
#include "kernels/direct/work.h"
#include "kernels/gpu/job.h"
#include "tests/support/simulated_gpu/emulated_kernels.h"
#include "tests/support/simulated_gpu/simulator.h"

#include <stdio.h>
#include <string.h>

#define MAX_THREADS 1024

#define LIST_KERNEL(name, function, format) {#name, format, sizeof(struct gpu_job), false},
#define LIST_DIRECT_KERNEL {DIRECT_KERNEL, FORMAT_INT8, sizeof(struct direct_work), true},
#define LIST_EXPERTS_KERNEL(name, function) {#name, FORMAT_INT8, sizeof(struct experts_job), false},
#define SPIN_KERNEL {SPIN_NAME, FORMAT_INT8, sizeof(struct spin_argument), false}
static const struct kernel {
    const char *name;
    enum format format;
    size_t argument_bytes;
    bool is_direct;
} kernels[] = {FOR_EACH_KERNEL(LIST_KERNEL) FOR_EACH_EXPERTS_KERNEL(LIST_EXPERTS_KERNEL)
                   LIST_DIRECT_KERNEL SPIN_KERNEL};

struct function {
    struct context *context; /* NULL if the module lacks it */
    unsigned kernel;
};

struct module {
    struct function functions[ARRAY_SIZE(kernels)];
};

/* Like the real driver at its worst, waits for all of the device's streams. */
int cuModuleLoadData(api_module *handle, const void *image)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    if (!strstr(image, ".target sm_"))
        return CUDA_INVALID_IMAGE;
    int error = device_wait(context_current()->device);
    if (error)
        return error;
    struct module *module = simulator_alloc(sizeof *module);
    for (unsigned i = 0; i < ARRAY_SIZE(kernels); i++) {
        char entry[128];
        snprintf(entry, sizeof entry, ".entry %s(", kernels[i].name);
        if (strstr(image, entry))
            module->functions[i] = (struct function){context_current(), i};
    }
    *handle = module;
    return 0;
}

int cuModuleUnload(api_module module)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    int error = module ? device_wait(context_current()->device) : CUDA_INVALID_HANDLE;
    free(module);
    return error;
}

int cuModuleGetFunction(api_function *function, api_module handle, const char *name)
{
    ENTER(NEEDS_CONTEXT);
    struct module *module = handle;
    for (unsigned i = 0; i < ARRAY_SIZE(kernels); i++) {
        if (module->functions[i].context && strcmp(kernels[i].name, name) == 0) {
            *function = &module->functions[i];
            return 0;
        }
    }
    return CUDA_NOT_FOUND;
}

int cuFuncLoad(api_function function)
{
    ENTER(NEEDS_CONTEXT);
    return function ? 0 : CUDA_INVALID_HANDLE;
}

static bool argument_read(struct kernel_launch *launch, void **extra)
{
    const void *argument = NULL;
    for (; extra && (uintptr_t)extra[0] != CUDA_LAUNCH_END; extra += 2) {
        if ((uintptr_t)extra[0] == API_LAUNCH_BUFFER)
            argument = extra[1];
        else if ((uintptr_t)extra[0] == API_LAUNCH_BUFFER_SIZE)
            launch->argument_bytes = *(size_t *)extra[1];
        else
            return false;
    }
    const struct kernel *kernel = &kernels[launch->kernel];
    if (!argument || launch->argument_bytes > kernel->argument_bytes ||
        (launch->argument_bytes < kernel->argument_bytes && !kernel->is_direct))
        return false;
    memcpy(launch->argument, argument, launch->argument_bytes);
    return true;
}

int cuLaunchKernel(api_function handle, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads_x, unsigned threads_y, unsigned threads_z,
                   unsigned shared_bytes, api_stream stream_handle, void **parameters, void **extra)
{
    ENTER(NEEDS_CONTEXT);
    launch_wait();
    const struct function *function = handle;
    struct stream *stream = NULL;
    if (!function || stream_resolve(stream_handle, &stream) || stream->context != function->context)
        return CUDA_INVALID_HANDLE;
    if (parameters || shared_bytes || blocks_y * blocks_z != 1 || threads_y * threads_z != 1)
        return API_NOT_SUPPORTED;
    struct work work = {
        .kind = WORK_KERNEL,
        .launch = {.kernel = function->kernel, .blocks = blocks_x, .threads = threads_x},
    };
    if (!blocks_x || blocks_x > INT32_MAX || !threads_x || threads_x > MAX_THREADS ||
        !argument_read(&work.launch, extra))
        return API_INVALID_VALUE;
    return stream_submit(stream, &work);
}

/* A kernel that may start early is simply started late. */
int cuLaunchKernelEx(const struct cuda_launch *launch, api_function handle, void **parameters,
                     void **extra)
{
    for (unsigned i = 0; i < launch->attribute_count; i++)
        if (launch->attributes[i].id != CUDA_LAUNCH_EARLY)
            return API_NOT_SUPPORTED;
    return cuLaunchKernel(handle, launch->blocks[0], launch->blocks[1], launch->blocks[2],
                          launch->threads[0], launch->threads[1], launch->threads[2],
                          launch->shared_bytes, launch->stream, parameters, extra);
}

static size_t operand_bytes(const struct kernel *kernel, const struct gpu_job *job, bool wide)
{
    bool counts_bytes = strcmp(kernel->name, "colld_copy") == 0;
    return job->count * (wide && !counts_bytes ? sizeof(float) : format_size(kernel->format));
}

static void *operand_translate(const struct kernel *kernel, const void *address, size_t bytes,
                               int device)
{
    void *backing = region_translate(address, bytes, device);
    if (!backing)
        simulator_trap("%s on device %d cannot reach %zu bytes at %p", kernel->name, device, bytes,
                       address);
    return backing;
}

/* Spoils a kernel on the machine's first GPU, as SIMULATED_DEFECT asks. */
static void defect_strike(const struct kernel *kernel, const struct gpu_job *job, int device)
{
    const char *defect = getenv("SIMULATED_DEFECT");
    if (!defect || machine.physical_ids[device] != 0)
        return;
    if (strcmp(defect, "trap") == 0) {
        pthread_mutex_lock(&simulator_lock);
        simulator_trap("%s traps, as SIMULATED_DEFECT asks", kernel->name);
        pthread_mutex_unlock(&simulator_lock);
        return;
    }
    if (strcmp(defect, "wrong") == 0)
        ((char *)job->outputs[0])[(job->count - 1) * format_size(kernel->format)] ^= 1;
    else if (strcmp(defect, "hang") == 0)
        pause();
    else
        abort();
}

/* The benchmarks' own kernel, with the host's clock for the GPU's. */
static void spin_run(const struct kernel *kernel, const struct work *work, int device)
{
    struct spin_argument argument;
    memcpy(&argument, work->launch.argument, sizeof argument);
    struct spin_stamps *stamps = operand_translate(kernel, argument.stamps, sizeof *stamps, device);
    if (!stamps || !argument.nanoseconds)
        return;
    pthread_mutex_unlock(&simulator_lock);
    stamps->start = clock_now();
    usleep(argument.nanoseconds / MICROSECOND);
    stamps->end = clock_now();
    pthread_mutex_lock(&simulator_lock);
}

/* Of the gpu-direct lane's launches, SIMULATED_DEFECT=wrong spoils those with three batches or
 * more. */
static void defect_strike_direct(const struct kernel_launch *launch, int device)
{
    const char *defect = getenv("SIMULATED_DEFECT");
    struct direct_work work;
    memcpy(&work, launch->argument, launch->argument_bytes);
    if (!defect || strcmp(defect, "wrong") != 0 || machine.physical_ids[device] != 0 ||
        work.batch_count < 3 || work.list)
        return;
    struct device_call base;
    memcpy(&base, &work.words[work.batch_count * BATCH_WORDS], sizeof base);
    char *output = region_translate(base.output, 1, device);
    if (output)
        *output ^= 1;
}

void kernel_run(struct work *work, int device)
{
    const struct kernel *kernel = &kernels[work->launch.kernel];
    if (kernel->is_direct) {
        direct_run(work, device);
        defect_strike_direct(&work->launch, device);
        return;
    }
    if (strstr(kernel->name, "_experts_")) {
        experts_run(kernel->name, work, device);
        return;
    }
    if (strcmp(kernel->name, SPIN_NAME) == 0) {
        spin_run(kernel, work, device);
        return;
    }
    struct gpu_job job;
    memcpy(&job, work->launch.argument, sizeof job);
    const struct recipe *recipe = &job.recipe;
    bool poisons = strcmp(kernel->name, "colld_poison") == 0;
    for (u32 i = 0; i < recipe->input_count; i++)
        job.inputs[i] = operand_translate(kernel, job.inputs[i],
                                          operand_bytes(kernel, &job, recipe->wide_inputs), device);
    for (u32 i = 0; i < recipe->output_count; i++) {
        size_t bytes = poisons ? job.factors[i] : operand_bytes(kernel, &job, recipe->wide_outputs);
        job.outputs[i] = operand_translate(kernel, job.outputs[i], bytes, device);
    }
    if (sticky_error)
        return;
    pthread_mutex_unlock(&simulator_lock);
    if (!kernel_emulate(kernel->name, work->launch.blocks, work->launch.threads, &job))
        abort();
    defect_strike(kernel, &job, device);
    pthread_mutex_lock(&simulator_lock);
}
