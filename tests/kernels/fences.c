#include "tests/kernels/fences.h"

#include <sys/mman.h>

/* Both operands are in one page, one at each end. */
static void page_check(const struct runner *runner, struct reduce_job job, char *page, size_t size)
{
    size_t input_bytes = job.count * (job.wide_inputs ? sizeof(float) : dtype_size(job.dtype));
    coll_dtype dtype = job.wide_outputs ? COLL_FLOAT32 : job.dtype;
    size_t output_bytes = job.count * dtype_size(dtype);
    for (int input_first = 0; input_first < 2; input_first++) {
        char *input = input_first ? page : page + size - input_bytes;
        void *output = input_first ? page + size - output_bytes : page;
        reference_fill(page, size / dtype_size(job.dtype), job.dtype, job.count);
        uint64_t expected[256];
        job.inputs = (const void *[]){input, input};
        job.outputs = (void *[]){expected};
        reference_reduce(&job);
        job.outputs = &output;
        runner->run(&job, page, size);
        assert_int_equal(reference_first_difference(output, expected, job.count, dtype), job.count);
    }
}

void fences_check(const struct runner *runner)
{
    static const size_t counts[] = {1, 3, 4, 7, 16, 31, 67, 255};
    skip_unless(runner->run);
    size_t size = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 3 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(pages != MAP_FAILED);
    assert_int_equal(mprotect(pages + size, size, PROT_READ | PROT_WRITE), 0);

    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
            struct reduce_job job = {
                .dtype = dtype, .count = counts[i], .input_count = 2, .output_count = 1};
            page_check(runner, job, pages + size, size);
            job.op = COLL_MAX;
            job.wide_inputs = job.wide_outputs = dtype_is_narrow(dtype);
            page_check(runner, job, pages + size, size);
        }
    }
    munmap(pages, 3 * size);
}
