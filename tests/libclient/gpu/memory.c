/* The kinds of memory that the CUDA driver offers. */
#include "tests/libclient/gpu/device.h"

#define MARGIN (MIB + 512)

static void gpu_copy(void *to, const void *from, size_t bytes)
{
    CHECK_GPU(device.driver->stream_copy(device.own_stream, to, from, bytes));
    CHECK_GPU(device.driver->stream_synchronize(device.own_stream));
}

static void device_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.driver->memory_alloc(buffer->bytes, (void **)&buffer->base));
}

static void device_release(struct buffer *buffer)
{
    CHECK_GPU(device.driver->memory_free(buffer->base));
}

static void middle_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.driver->memory_alloc(buffer->bytes + 2 * MARGIN, (void **)&buffer->base));
    buffer->base += MARGIN;
}

static void middle_release(struct buffer *buffer)
{
    CHECK_GPU(device.driver->memory_free(buffer->base - MARGIN));
}

static void large_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.driver->memory_alloc(64 * MIB, (void **)&buffer->base));
}

static void shared_allocate(struct buffer *buffer)
{
    CHECK_OK(coll_mem_alloc(buffer->client, buffer->bytes, device.ordinal, (void **)&buffer->base));
}

static void shared_release(struct buffer *buffer)
{
    CHECK_OK(coll_mem_free(buffer->client, buffer->base));
}

static void pooled_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.cuda.pool_alloc((void **)&buffer->base, buffer->bytes, device.own_stream));
    CHECK_GPU(device.driver->stream_synchronize(device.own_stream));
}

static void pooled_release(struct buffer *buffer)
{
    CHECK_GPU(device.cuda.pool_free(buffer->base, device.own_stream));
}

static api_physical_properties mapped_properties(void)
{
    return (api_physical_properties){CUDA_PHYSICAL_PINNED,
                                     .location = {CUDA_LOCATION_DEVICE, device.ordinal}};
}

static size_t mapped_bytes(const struct buffer *buffer)
{
    api_physical_properties properties = mapped_properties();
    size_t granularity = 1;
    CHECK_GPU(device.cuda.physical_granularity(&granularity, &properties, 0));
    return round_up(buffer->bytes, granularity);
}

static void pages_map(void *base, size_t bytes)
{
    api_physical_properties properties = mapped_properties();
    api_access access = {properties.location, CUDA_ACCESS_READ_WRITE};
    unsigned long long physical = 0;
    CHECK_GPU(device.api.physical_create(&physical, bytes, &properties, 0));
    CHECK_GPU(device.api.address_map(base, bytes, 0, physical, 0));
    CHECK_GPU(device.api.physical_release(physical));
    CHECK_GPU(device.api.address_allow(base, bytes, &access, 1));
}

static void mapped_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.api.address_reserve((void **)&buffer->base, mapped_bytes(buffer), 0, NULL, 0));
    pages_map(buffer->base, mapped_bytes(buffer));
}

void memory_remap(void *address)
{
    static char contents[2 * MIB];
    char *base = (char *)address - (uintptr_t)address % sizeof contents;
    gpu_copy(contents, base, sizeof contents);
    CHECK_GPU(device.api.address_unmap(base, sizeof contents));
    pages_map(base, sizeof contents);
    gpu_copy(base, contents, sizeof contents);
}

static void mapped_release(struct buffer *buffer)
{
    CHECK_GPU(device.api.address_unmap(buffer->base, mapped_bytes(buffer)));
    CHECK_GPU(device.api.address_free(buffer->base, mapped_bytes(buffer)));
}

/* The application's own, as from NCCL's ncclMemAlloc(). HIP's has none. */
static void virtual_allocate(struct buffer *buffer)
{
    if (!device.driver->virtual_alloc || !suite_setting("SIMULATED_PEER_ACCESS", 1))
        mapped_allocate(buffer);
    else
        CHECK_GPU(device.driver->virtual_alloc(mapped_bytes(buffer), (void **)&buffer->base));
}

static void managed_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.cuda.managed_alloc((void **)&buffer->base, buffer->bytes, CUDA_ATTACH_GLOBAL));
}

static void pinned_allocate(struct buffer *buffer)
{
    CHECK_GPU(device.cuda.pinned_alloc((void **)&buffer->base, buffer->bytes));
}

static void pinned_release(struct buffer *buffer)
{
    CHECK_GPU(device.cuda.pinned_free(buffer->base));
}

const struct memory memory_device = {"cuMemAlloc", device_allocate, device_release, gpu_copy,
                                     false};
const struct memory memory_middle = {"inside cuMemAlloc", middle_allocate, middle_release, gpu_copy,
                                     false};
const struct memory memory_in_large = {"in a large cuMemAlloc", large_allocate, device_release,
                                       gpu_copy, false};
const struct memory memory_shared_gpu = {"coll_mem_alloc on the GPU", shared_allocate,
                                         shared_release, gpu_copy, false};
const struct memory memory_pooled = {"cuMemAllocAsync", pooled_allocate, pooled_release, gpu_copy,
                                     false};
const struct memory memory_mapped = {"cuMemCreate", mapped_allocate, mapped_release, gpu_copy,
                                     false};
const struct memory memory_virtual = {"cuMemCreate with a descriptor", virtual_allocate,
                                      mapped_release, gpu_copy, false};
const struct memory memory_managed = {"managed", managed_allocate, device_release, gpu_copy, false};
const struct memory memory_pinned = {"pinned", pinned_allocate, pinned_release, NULL, false};

#define EVERY_MODE                                                                                 \
    MODES(&mode_stream, &mode_blocking, &mode_stream, &mode_request, &mode_default_stream)

const struct palette device_palette = {
    MEMORIES(&memory_device, &memory_middle, &memory_device, &memory_shared_gpu), EVERY_MODE};
const struct palette staged_palette = {
    MEMORIES(&memory_pooled, &memory_mapped, &memory_virtual, &memory_managed), EVERY_MODE};
const struct palette mixed_palette = {MEMORIES(&memory_device, &memory_middle, &memory_shared_gpu,
                                               &memory_pooled, &memory_mapped, &memory_managed,
                                               &memory_pinned, &memory_heap, &memory_shared),
                                      EVERY_MODE};
