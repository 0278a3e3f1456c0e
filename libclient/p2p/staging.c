#include "libclient/p2p/staging.h"

#include "gpu/api.h"
#include "libclient/gpu/host_copies.h"

#include <sys/mman.h>

#define ALIGNMENT 256
#define SMALLEST_AREA (64 * KIB)

enum area_kind { AREA_GPU, AREA_PINNED, AREA_NONE };

struct staging_area {
    struct staging_area *next;
    char *base; /* for the kernel */
    char *host; /* NULL on the GPU */
    uint64_t bytes, used;
};

static enum area_kind side_area(const struct call *call, enum side side)
{
    const struct operand *operand = &call->spec.operands[side];
    if (!operand->span || operand->device == call->comm->device)
        return AREA_NONE;
    return operand->device ? AREA_GPU : AREA_PINNED;
}

/* The host has fetched the factor of a call that it drives. */
static bool factor_is_staged(const struct call *call)
{
    return call->stream.in_kernel && call->spec.device_factor &&
           call->spec.factor_device != call->comm->device;
}

void staging_decide(struct call *call)
{
    call->kernel.factor = call->stream.in_kernel ? call->spec.device_factor : NULL;
    call->kernel.is_staged = factor_is_staged(call);
    for (int side = 0; side < SIDE_COUNT; side++) {
        call->kernel.buffers[side] = call->spec.operands[side].base;
        call->kernel.is_staged |= side_area(call, side) != AREA_NONE;
    }
}

static struct staging_area **area_of(const struct call *call, enum area_kind kind)
{
    return &call->op_queue->kernels.staging[call->stream.in_kernel][kind];
}

static int area_pin(struct staging_area *area, const struct client_device *device)
{
    area->host = mmap(NULL, area->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (area->host == MAP_FAILED)
        return API_OUT_OF_MEMORY;
    device_draw_near(device, area->host, area->bytes);
    int error = device->driver->host_register(area->host, area->bytes, (void **)&area->base);
    if (error)
        munmap(area->host, area->bytes);
    return error;
}

/* Freeing would wait for the GPU's streams, so an area that is outgrown stays until the leave. */
static int area_reserve(const struct call *call, struct staging_area **place, enum area_kind kind,
                        uint64_t bytes)
{
    const struct gpu_driver *driver = call->comm->device->driver;
    struct staging_area *area = *place;
    if (area && area->bytes >= bytes) {
        area->used = 0;
        return 0;
    }
    bytes = max_u64(round_up(bytes, SMALLEST_AREA), area ? 2 * area->bytes : SMALLEST_AREA);
    if (!(area = calloc(1, sizeof *area)))
        return API_OUT_OF_MEMORY;
    area->bytes = bytes;
    int error = kind == AREA_PINNED ? area_pin(area, call->comm->device)
                                    : driver->memory_alloc(bytes, (void **)&area->base);
    if (error) {
        free(area);
        return error;
    }
    area->next = atomic_exchange(&call->comm->p2p->staging, area);
    *place = area;
    return 0;
}

int staging_reserve(struct call *const *calls, size_t count)
{
    uint64_t bytes[AREA_NONE + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        if (calls[i]->op_queue != calls[0]->op_queue)
            continue;
        bytes[AREA_GPU] += factor_is_staged(calls[i]) ? ALIGNMENT : 0;
        for (int side = 0; side < SIDE_COUNT; side++)
            bytes[side_area(calls[i], side)] +=
                round_up(calls[i]->spec.operands[side].span, ALIGNMENT);
    }
    int error = 0;
    for (enum area_kind kind = 0; !error && kind < AREA_NONE; kind++)
        error =
            bytes[kind] ? area_reserve(calls[0], area_of(calls[0], kind), kind, bytes[kind]) : 0;
    return error;
}

int staging_reserve_list(const struct call *call, size_t bytes, u64 **room)
{
    struct staging_area **place = &call->op_queue->kernels.work_list[call->stream.in_kernel];
    int error = area_reserve(call, place, AREA_GPU, bytes);
    *room = error ? NULL : (u64 *)(*place)->base;
    return error;
}

int staging_keep(const struct call *call, size_t bytes, void **host, void **mapped)
{
    struct staging_area **place = &call->comm->p2p->kept;
    bytes = round_up(bytes, ALIGNMENT);
    if (*place && (*place)->bytes - (*place)->used < bytes)
        *place = NULL;
    int error = *place ? 0 : area_reserve(call, place, AREA_PINNED, bytes);
    if (error)
        return error;
    *host = (*place)->host + (*place)->used;
    *mapped = (*place)->base + (*place)->used;
    (*place)->used += bytes;
    return 0;
}

static char *area_take(const struct call *call, enum area_kind kind, uint64_t bytes)
{
    struct staging_area *area = *area_of(call, kind);
    char *start = area->base + area->used;
    area->used += round_up(bytes, ALIGNMENT);
    return start;
}

static int side_copy(struct call *call, enum side side, void *stream)
{
    const struct call_spec *spec = &call->spec;
    enum area_kind kind = side_area(call, side);
    if (kind == AREA_NONE)
        return 0;
    const struct staging_area *area = *area_of(call, kind);
    char *staged = area->host ? area->host + (call->kernel.buffers[side] - area->base)
                              : call->kernel.buffers[side];
    struct host_copies *copies = NULL;
    struct byte_range range;
    int error = 0;
    for (uint32_t block = 0; !error && (range = spec_next_range(spec, side, &block)).bytes;) {
        char *other = staged + (range.start - spec->operands[side].base);
        char *to = side == SIDE_INPUT ? other : range.start;
        const char *from = side == SIDE_INPUT ? range.start : other;
        if (kind == AREA_GPU)
            error = call->comm->device->driver->stream_copy(stream, to, from, range.bytes);
        else if (call->stream.in_kernel)
            error = host_copies_add(&copies, to, from, range.bytes);
        else
            memcpy(to, from, range.bytes);
    }
    return error ? error : host_copies_enqueue(&copies, call, stream);
}

int staging_copy_in(struct call *call, void *stream)
{
    const struct call_spec *spec = &call->spec;
    for (int side = 0; side < SIDE_COUNT; side++) {
        enum area_kind kind = side_area(call, side);
        if (kind != AREA_NONE)
            call->kernel.buffers[side] = area_take(call, kind, spec->operands[side].span);
    }
    int error = 0;
    if (factor_is_staged(call)) {
        char *staged = area_take(call, AREA_GPU, ALIGNMENT);
        call->kernel.factor = staged;
        error = call->comm->device->driver->stream_copy(stream, staged, spec->device_factor,
                                                        dtype_size(spec->signature.dtype));
    }
    return error ? error : side_copy(call, SIDE_INPUT, stream);
}

int staging_copy_out(struct call *call, void *stream)
{
    return side_copy(call, SIDE_OUTPUT, stream);
}

void staging_clear(struct coll_comm *comm)
{
    const struct gpu_driver *driver = comm->device->driver;
    for (struct staging_area *area = comm->p2p->staging, *next; area; area = next) {
        next = area->next;
        if (area->host) {
            driver->host_unregister(area->host);
            munmap(area->host, area->bytes);
        } else {
            driver->memory_free(area->base);
        }
        free(area);
    }
}
