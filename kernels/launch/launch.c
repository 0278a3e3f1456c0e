/* Picks the kernel for a job and fills in its parameter. */
#include "kernels/launch/launch.h"

#include "base/util.h"
#include "kernels/describe.h"
#include "kernels/direct/work.h"
#include "kernels/experts/job.h"
#include "kernels/gpu/job.h"
#include <string.h>

/* A wave's accesses are cheapest from the start of a line of this size. */
#define CACHE_LINE_BYTES 128
#define WARP_THREADS 32
/* HIP counts a grid's threads in 32 bits. Beyond this, each thread takes several packs. */
#define MAX_BLOCKS ((uint64_t)1 << 22)

#define KERNEL_ENUMERATOR(name, function, format) KERNEL_##name,
enum kernel { FOR_EACH_KERNEL(KERNEL_ENUMERATOR) KERNEL_COUNT };

_Static_assert(KERNEL_COUNT <= KERNEL_MAX_COUNT, "callers have room for every kernel");
_Static_assert(GPU_MAX_OPERANDS == KERNEL_MAX_OPERANDS, "the parameter holds every operand");
_Static_assert(sizeof(struct gpu_job) <= KERNEL_ARGUMENT_BYTES, "the parameter fits");

const char *kernel_name(unsigned kernel)
{
#define KERNEL_NAME(name, function, format) #name,
    static const char *const names[] = {FOR_EACH_KERNEL(KERNEL_NAME)};
    return kernel < KERNEL_COUNT ? names[kernel] : NULL;
}

const char *direct_kernel_name(unsigned kernel)
{
    return kernel ? NULL : DIRECT_KERNEL;
}

const char *experts_kernel_name(unsigned kernel)
{
#define EXPERTS_KERNEL_NAME(name, function) #name,
    static const char *const names[] = {FOR_EACH_EXPERTS_KERNEL(EXPERTS_KERNEL_NAME)};
    return kernel < EXPERTS_KERNELS ? names[kernel] : NULL;
}

static bool job_is_copy(const struct reduce_job *job)
{
    return job->input_count == 1 && !job->factors && job->divisor <= 1 &&
           job->wide_inputs == job->wide_outputs;
}

/* Whether one skew puts the packs of all operands at multiples of their size. */
static bool job_is_alignable(const struct reduce_job *job)
{
    uintptr_t first = (uintptr_t)job->outputs[0];
    uintptr_t differences = 0;
    for (uint32_t i = 0; i < job->input_count; i++)
        differences |= (uintptr_t)job->inputs[i] ^ first;
    for (uint32_t i = 1; i < job->output_count; i++)
        differences |= (uintptr_t)job->outputs[i] ^ first;
    return differences % GPU_PACK_BYTES == 0 && first % dtype_size(job->dtype) == 0;
}

static enum kernel kernel_choose(const struct reduce_job *job, const struct recipe *recipe)
{
#define FOLD_KERNEL(name, format) [format] = KERNEL_colld_fold_##name,
    static const u8 fold_kernels[FORMAT_COUNT] = {FOR_EACH_FORMAT(FOLD_KERNEL)};

    uint32_t inputs = job->input_count;
    if (recipe_is_plain_sum(recipe) && inputs >= 2 && inputs <= 8 && job_is_alignable(job)) {
        if (job->dtype == COLL_FLOAT32)
            return inputs == 2 ? KERNEL_colld_sum2_float32 : KERNEL_colld_sum8_float32;
        if (job->dtype == COLL_FLOAT16)
            return inputs == 2 ? KERNEL_colld_sum2_float16 : KERNEL_colld_sum8_float16;
        if (job->dtype == COLL_BFLOAT16)
            return inputs == 2 ? KERNEL_colld_sum2_bfloat16 : KERNEL_colld_sum8_bfloat16;
    }
    return (enum kernel)fold_kernels[job_format(job)];
}

void kernel_launch_prepare(struct kernel_launch *launch, const struct reduce_job *job)
{
    struct gpu_job argument = {.recipe = job_recipe(job), .count = job->count};
    for (uint32_t i = 0; i < job->input_count; i++) {
        argument.inputs[i] = job->inputs[i];
        argument.factors[i] = job->factors ? job->factors[i] : 0;
    }
    for (uint32_t i = 0; i < job->output_count; i++)
        argument.outputs[i] = job->outputs[i];

    size_t size = dtype_size(job->dtype);
    size_t output_size = job->wide_outputs ? sizeof(float) : size;
    if (job_is_copy(job)) {
        launch->kernel = KERNEL_colld_copy;
        argument.count *= output_size;
        size = output_size = 1;
    } else {
        launch->kernel = kernel_choose(job, &argument.recipe);
    }

    argument.skew = (u32)((uintptr_t)job->outputs[0] % CACHE_LINE_BYTES / output_size);
    uint64_t packs = divide_up(argument.skew + argument.count, GPU_PACK_BYTES / size);
    launch->threads = GPU_BLOCK_THREADS;
    launch->blocks = (unsigned)min_u64(divide_up(packs, GPU_BLOCK_THREADS), MAX_BLOCKS);
    argument.grid_threads = (uint64_t)launch->blocks * launch->threads;
    launch->argument_bytes = sizeof argument;
    memcpy(launch->argument, &argument, sizeof argument);
}

/* For a kernel of one block. */
static void launch_fill(struct kernel_launch *launch, enum kernel kernel, unsigned threads,
                        const struct gpu_job *argument)
{
    *launch = (struct kernel_launch){
        .kernel = kernel, .blocks = 1, .threads = threads, .argument_bytes = sizeof *argument};
    memcpy(launch->argument, argument, sizeof *argument);
}

static void flag_launch_prepare(struct kernel_launch *launch, enum kernel kernel, void *flag,
                                uint64_t value)
{
    struct gpu_job argument = {
        .recipe.output_count = 1, .count = 1, .outputs = {flag}, .factors = {value}};
    launch_fill(launch, kernel, 1, &argument);
}

void kernel_launch_prepare_write32(struct kernel_launch *launch, void *flag, uint32_t value)
{
    flag_launch_prepare(launch, KERNEL_colld_flag_write32, flag, value);
}

void kernel_launch_prepare_wait64(struct kernel_launch *launch, void *flag, uint64_t at_least)
{
    flag_launch_prepare(launch, KERNEL_colld_flag_wait64, flag, at_least);
}

/* One warp, which reads the word in one access: that is all it does for a call that succeeds. */
void kernel_launch_prepare_poison(struct kernel_launch *launch, const void *word, uint32_t least,
                                  const struct byte_range *ranges, uint32_t count)
{
    struct gpu_job argument = {.recipe = {.input_count = 1, .output_count = count},
                               .skew = least,
                               .count = 1,
                               .grid_threads = WARP_THREADS,
                               .inputs = {word}};
    for (uint32_t i = 0; i < count; i++) {
        argument.outputs[i] = ranges[i].start;
        argument.factors[i] = ranges[i].bytes;
    }
    launch_fill(launch, KERNEL_colld_poison, WARP_THREADS, &argument);
}
