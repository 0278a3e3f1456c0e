#include "tests/gpu/fixture.h"

#include <stdio.h>
#include <sys/mman.h>

#define FLAGS_BYTES 65536

const struct gpu_driver *gpu;
struct cuda_api cuda;
struct cuda_extra extra;
void *stream;

bool fixture_open(void)
{
    struct error err;
    gpu = gpu_driver_load(getenv("COLL_HIP_LIBRARY") ? GPU_HIP : GPU_CUDA, &err);
    if (!gpu) {
        printf("skipped: %s\n", err.text);
        return false;
    }
    void *primary = NULL;
    assert_true(cuda_extra_load(&cuda, &extra));
    OK(cuda.context_retain(&primary, 0));
    OK(cuda.context_set(primary));
    OK(gpu->stream_create(&stream));
    return true;
}

void *device_alloc(size_t bytes)
{
    void *pointer = NULL;
    OK(gpu->memory_alloc(bytes, &pointer));
    return pointer;
}

void device_write(void *to, const void *from, size_t bytes)
{
    OK(gpu->stream_copy(stream, to, from, bytes));
    OK(gpu->stream_synchronize(stream));
}

void device_read(void *to, const void *from, size_t bytes)
{
    device_write(to, from, bytes);
}

char *segments_map(size_t *granule)
{
    struct cuda_location location = {CUDA_LOCATION_DEVICE, 0};
    struct cuda_physical_properties properties = {.type = CUDA_PHYSICAL_PINNED,
                                                  .location = location};
    OK(extra.physical_granularity(granule, &properties, 0));
    void *base = NULL;
    OK(cuda.address_reserve(&base, 4 * *granule, 0, NULL, 0));
    for (size_t i = 0; i < 2; i++) {
        unsigned long long physical = 0;
        OK(cuda.physical_create(&physical, *granule, &properties, 0));
        OK(cuda.address_map((char *)base + i * *granule, *granule, 0, physical, 0));
        OK(cuda.physical_release(physical));
    }
    struct cuda_access access = {location, CUDA_ACCESS_READ_WRITE};
    OK(cuda.address_allow(base, 2 * *granule, &access, 1));
    return base;
}

void segments_unmap(char *base, size_t granule)
{
    OK(cuda.address_unmap(base, granule));
    OK(cuda.address_unmap(base + granule, granule));
    OK(cuda.address_free(base, 4 * granule));
}

/* A shared memfd, as a communicator's shm segment is. */
struct flags flags_create(void)
{
    CLEANUP(close_fd) int fd = memfd_create("flags", MFD_CLOEXEC);
    assert_return_code(ftruncate(fd, FLAGS_BYTES), 0);
    void *host = mmap(NULL, FLAGS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(host, MAP_FAILED);
    void *mapped = NULL;
    OK(gpu->host_register(host, FLAGS_BYTES, &mapped));
    return (struct flags){host, mapped};
}

void flags_destroy(struct flags flags)
{
    OK(gpu->host_unregister(flags.host));
    munmap(flags.host, FLAGS_BYTES);
}

uint64_t flag_await(_Atomic uint64_t *flag)
{
    for (uint64_t deadline = clock_now() + 30 * SECOND; !*flag && clock_now() < deadline;)
        usleep(100);
    return *flag;
}
