/* The GPU kernels' logic and their launches, run on the host, and the embedded modules. */
#include "kernels/direct/work.h"
#include "kernels/gpu/job.h"
#include "kernels/launch/launch.h"
#include "tests/kernels/fences.h"
#include "tests/kernels/suite.h"
#include "tests/support/simulated_gpu/emulated_kernels.h"

#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static bool launched[KERNEL_MAX_COUNT];

static void launch_run(const struct kernel_launch *launch)
{
    assert_true(kernel_emulate(kernel_name(launch->kernel), launch->blocks, launch->threads,
                               launch->argument));
    launched[launch->kernel] = true;
}

static void grid_run(const struct reduce_job *job, UNUSED char *arena, UNUSED size_t bytes)
{
    struct kernel_launch launch;
    kernel_launch_prepare(&launch, job);
    launch_run(&launch);
}

/* Runs only the first threads of a launch, with the given distance between a thread's packs. */
static void strided_run(const struct reduce_job *job, unsigned threads, uint64_t stride)
{
    struct kernel_launch launch;
    kernel_launch_prepare(&launch, job);
    memcpy(launch.argument + offsetof(struct gpu_job, grid_threads), &stride, sizeof stride);
    launch.blocks = 1;
    launch.threads = threads;
    launch_run(&launch);
}

static void few_threads_run(const struct reduce_job *job, UNUSED char *arena, UNUSED size_t bytes)
{
    strided_run(job, 3, 3);
}

static const struct runner grid = {"emulated GPU", KERNEL_MAX_OPERANDS, grid_run};
static const struct runner few_threads = {"three GPU threads", KERNEL_MAX_OPERANDS,
                                          few_threads_run};

static void *flag_wait(void *flags)
{
    struct kernel_launch launch;
    kernel_launch_prepare_wait64(&launch, flags, (uint64_t)1 << 40);
    launch_run(&launch);
    kernel_launch_prepare_write32(&launch, (uint64_t *)flags + 1, 7);
    launch_run(&launch);
    return NULL;
}

static void test_flags(UNUSED void **state)
{
    _Atomic uint64_t flags[] = {((uint64_t)1 << 40) - 1, UINT64_MAX};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, flag_wait, flags), 0);
    usleep(10000);
    uint64_t early = flags[1];
    flags[0]++;
    pthread_join(thread, NULL);
    assert_int_equal(early, UINT64_MAX);
    assert_int_equal(flags[1], 0xffffffff00000007);
}

static void test_poison_covers_exactly_its_ranges(UNUSED void **state)
{
    enum { HALF = 1024, LEAST = 7 };
    _Alignas(16) char memory[2 * HALF];
    for (size_t start = 0; start < 17; start++) {
        for (size_t bytes = 0; bytes < HALF - start; bytes += 1 + bytes / 8) {
            uint32_t word = LEAST - (start + bytes) % 2;
            struct byte_range ranges[] = {{memory + start, bytes}, {memory + HALF + start, bytes}};
            struct kernel_launch launch;
            memset(memory, 0, sizeof memory);
            kernel_launch_prepare_poison(&launch, &word, LEAST, ranges, ARRAY_SIZE(ranges));
            launch_run(&launch);
            for (size_t at = 0; at < sizeof memory; at++)
                assert_int_equal((uint8_t)memory[at],
                                 word < LEAST && at % HALF - start < bytes ? UINT8_MAX : 0);
        }
    }
}

static void test_the_suite_reached_every_kernel(UNUSED void **state)
{
    for (unsigned kernel = 0; kernel_name(kernel); kernel++)
        if (!launched[kernel])
            fail_msg("no job ran %s", kernel_name(kernel));
    assert_false(kernel_emulate("colld_unknown", 1, 1, &(struct gpu_job){0}));
}

static void test_nothing_outside_is_read(UNUSED void **state)
{
    fences_check(&grid);
}

static const char *kernel_for(uint32_t inputs, size_t input_shift, size_t output_shift)
{
    _Alignas(16) static char memory[64];
    const void *sources[KERNEL_MAX_OPERANDS];
    for (uint32_t i = 0; i < inputs; i++)
        sources[i] = memory + input_shift;
    struct kernel_launch launch;
    kernel_launch_prepare(&launch,
                          &(struct reduce_job){.inputs = sources,
                                               .outputs = (void *[]){memory + output_shift},
                                               .input_count = inputs,
                                               .output_count = 1,
                                               .count = 1,
                                               .dtype = COLL_FLOAT32});
    return kernel_name(launch.kernel);
}

static void test_alignable_sums_get_the_fast_kernels(UNUSED void **state)
{
    assert_string_equal(kernel_for(1, 0, 3), "colld_copy");
    assert_string_equal(kernel_for(2, 0, 16), "colld_sum2_float32");
    assert_string_equal(kernel_for(8, 4, 20), "colld_sum8_float32");
    assert_string_equal(kernel_for(9, 0, 0), "colld_fold_float32");
    assert_string_equal(kernel_for(2, 4, 8), "colld_fold_float32");
    assert_string_equal(kernel_for(2, 1, 1), "colld_fold_float32");
}

/* One thread takes the first pack and the one after element 2^32; the rest is never touched. */
static void test_counts_have_64_bits(UNUSED void **state)
{
    size_t far = (size_t)1 << 32;
    size_t bytes = (far + 8) * sizeof(uint16_t);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    uint16_t *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    skip_unless(data != MAP_FAILED);
    struct reduce_job job = {.inputs = (const void *[]){data, data},
                             .outputs = (void *[]){data},
                             .input_count = 2,
                             .output_count = 1,
                             .count = far + 8,
                             .dtype = COLL_BFLOAT16};
    data[far + 7] = (uint16_t)reference_encode(3, COLL_BFLOAT16);
    strided_run(&job, 1, far / 8);
    job.op = COLL_PROD;
    strided_run(&job, 1, far / 8);
    assert_true(reference_decode(data[far + 7], COLL_BFLOAT16) == 36);

    struct kernel_launch launch;
    job.count = (size_t)1 << 45;
    kernel_launch_prepare(&launch, &job);
    assert_in_range((uint64_t)launch.blocks * launch.threads, 1 << 20, UINT32_MAX);
    munmap(data, bytes);
}

/* ptxas fuses arithmetic that names no rounding. */
static void ptx_check_arithmetic(const char *ptx)
{
    static const char *const banned[] = {".ftz",    ".approx", "fma.",    "mad.rn", "div.full",
                                         "add.f32", "mul.f32", "add.f64", "mul.f64"};
    for (size_t i = 0; i < ARRAY_SIZE(banned); i++)
        if (strstr(ptx, banned[i]))
            fail_msg("the PTX contains %s", banned[i]);
}

static void ptx_check_entry(const char *ptx, const char *name, size_t bytes, const char *bounds)
{
    char entry[128];
    snprintf(entry, sizeof entry, "%s_param_0[%zu]\n)%s", name, bytes, bounds);
    assert_non_null(strstr(ptx, entry));
}

/* A copy of the parameter in each thread makes a small call seven times as slow. */
static void ptx_check_stack(const char *ptx)
{
    for (const char *at = ptx; (at = strstr(at, ".local .align")); at++)
        assert_in_range(strtoul(strchr(at, '[') + 1, NULL, 10), 1, 256);
}

static void test_ptx_keeps_the_contract(UNUSED void **state)
{
    const char *ptx = kernel_image("ptx"), *direct = kernel_image("direct_ptx");
    assert_int_equal(ptx != NULL, strstr(GPU_ARCHITECTURES, "ptx") != NULL);
    skip_unless(ptx);
    ptx_check_arithmetic(ptx);
    ptx_check_arithmetic(direct);
    /* A local array means a spilled parameter. */
    assert_null(strstr(ptx, ".local"));
    for (unsigned kernel = 0; kernel_name(kernel); kernel++)
        ptx_check_entry(ptx, kernel_name(kernel), sizeof(struct gpu_job), "");
    ptx_check_entry(direct, DIRECT_KERNEL, sizeof(struct direct_work),
                    "\n.maxntid 512, 1, 1\n.minnctapersm 2");
    ptx_check_arithmetic(kernel_image("direct_ptx90"));
    ptx_check_stack(direct);
    ptx_check_stack(kernel_image("direct_ptx90"));
    assert_non_null(strstr(kernel_image("direct_ptx90"), "griddepcontrol.wait"));
}

/* The start of an amdgcn kernel descriptor, as in LLVM's "User Guide for AMDGPU Backend". */
struct descriptor {
    uint32_t shared_bytes, private_bytes, argument_bytes;
    uint32_t unused[9];
    uint32_t resources; /* COMPUTE_PGM_RSRC1 */
};

static const struct descriptor *descriptor_find(const char *image, const char *kernel)
{
    char name[96];
    snprintf(name, sizeof name, "%s.kd", kernel);
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++) {
        const Elf64_Sym *symbols = (const void *)(image + table->sh_offset);
        for (size_t i = 0; table->sh_type == SHT_DYNSYM && i < table->sh_size / sizeof *symbols;
             i++) {
            const Elf64_Shdr *home = &sections[symbols[i].st_shndx];
            if (strcmp(image + sections[table->sh_link].sh_offset + symbols[i].st_name, name) == 0)
                return (const void *)(image + home->sh_offset + symbols[i].st_value -
                                      home->sh_addr);
        }
    }
    return NULL;
}

static void code_object_check(const char *architecture)
{
    const char *image = kernel_image(architecture);
    assert_non_null(image);
    assert_memory_equal(image, ELFMAG, SELFMAG);
    const Elf64_Ehdr *header = (const void *)image;
    char target[64];
    int length = snprintf(target, sizeof target, "amdgcn-amd-amdhsa--%s", architecture);
    assert_non_null(memmem(image, header->e_shoff, target, (size_t)length));
    assert_int_equal(header->e_ident[EI_ABIVERSION], 2); /* code object version 4, for ROCm 5 */
    for (unsigned kernel = 0; kernel_name(kernel); kernel++) {
        const struct descriptor *descriptor = descriptor_find(image, kernel_name(kernel));
        assert_non_null(descriptor);
        assert_int_equal(descriptor->argument_bytes, sizeof(struct gpu_job));
        assert_true(descriptor->private_bytes < sizeof(struct gpu_job)); /* it was not copied */
        /* Round to nearest even, and keep subnormals, at every precision. */
        assert_int_equal(descriptor->resources >> 12 & 0xff, 0xf0);
    }
}

static void test_code_objects_keep_the_contract(UNUSED void **state)
{
    assert_null(kernel_image("gfx1"));
    char architectures[] = GPU_ARCHITECTURES;
    char *rest = strstr(architectures, "gfx");
    skip_unless(rest);
    while (rest)
        code_object_check(strsep(&rest, " "));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_flags),
        cmocka_unit_test(test_poison_covers_exactly_its_ranges),
        cmocka_unit_test(test_the_suite_reached_every_kernel),
        cmocka_unit_test(test_nothing_outside_is_read),
        cmocka_unit_test(test_alignable_sums_get_the_fast_kernels),
        cmocka_unit_test(test_counts_have_64_bits),
        cmocka_unit_test(test_ptx_keeps_the_contract),
        cmocka_unit_test(test_code_objects_keep_the_contract),
    };
    int failures = suite_run(&grid);
    failures += suite_run_jobs(&few_threads);
    failures += cmocka_run_group_tests_name("launches", tests, NULL, NULL);
    return failures != 0;
}
