#include "libclient/p2p/staging.h"

#include "gpu/api.h"

#define ALIGNMENT 256
#define SMALLEST_AREA (64 * KIB)

struct staging_area {
    struct staging_area *next;
    char *base;
    uint64_t bytes, used;
};

static bool side_is_staged(const struct call *call, enum side side)
{
    const struct operand *operand = &call->spec.operands[side];
    return operand->span && operand->device != call->comm->device;
}

/* The host has fetched the factor of a call that it drives. */
static bool factor_is_staged(const struct call *call)
{
    return call->stream.in_kernel && call->spec.device_factor &&
           call->spec.factor_device != call->comm->device;
}

uint64_t staging_bytes(const struct call *call)
{
    uint64_t bytes = factor_is_staged(call) ? ALIGNMENT : 0;
    for (int side = 0; side < SIDE_COUNT; side++)
        bytes +=
            side_is_staged(call, side) ? round_up(call->spec.operands[side].span, ALIGNMENT) : 0;
    return bytes;
}

static struct staging_area **area_of(const struct call *call)
{
    return &call->op_queue->kernels.staging[call->stream.in_kernel];
}

/* Freeing would wait for the GPU's streams, so an area that is outgrown stays until the leave. */
int staging_reserve(struct call *call, uint64_t bytes)
{
    struct staging_area **place = area_of(call), *area = *place;
    if (area && area->bytes >= bytes) {
        area->used = 0;
        return 0;
    }
    bytes = max_u64(bytes, area ? 2 * area->bytes : SMALLEST_AREA);
    if (!(area = calloc(1, sizeof *area)))
        return API_OUT_OF_MEMORY;
    int error = call->comm->device->driver->memory_alloc(bytes, (void **)&area->base);
    if (error) {
        free(area);
        return error;
    }
    area->bytes = bytes;
    area->next = atomic_exchange(&call->comm->p2p->staging, area);
    *place = area;
    return 0;
}

static char *area_take(const struct call *call, uint64_t bytes)
{
    struct staging_area *area = *area_of(call);
    char *start = area->base + area->used;
    area->used += round_up(bytes, ALIGNMENT);
    return start;
}

int staging_copy_in(struct call *call, void *stream)
{
    const struct gpu_driver *driver = call->comm->device->driver;
    const struct call_spec *spec = &call->spec;
    int error = 0;
    for (int side = 0; side < SIDE_COUNT; side++)
        call->kernel.buffers[side] = side_is_staged(call, side)
                                         ? area_take(call, spec->operands[side].span)
                                         : spec->operands[side].base;
    call->kernel.factor = call->stream.in_kernel ? spec->device_factor : NULL;
    if (factor_is_staged(call)) {
        char *staged = area_take(call, ALIGNMENT);
        call->kernel.factor = staged;
        error = driver->stream_copy(stream, staged, spec->device_factor,
                                    dtype_size(spec->signature.dtype));
    }
    struct byte_range range;
    for (uint32_t block = 0; !error && side_is_staged(call, SIDE_INPUT) &&
                             (range = spec_next_range(spec, SIDE_INPUT, &block)).bytes;)
        error = driver->stream_copy(stream,
                                    call->kernel.buffers[SIDE_INPUT] +
                                        (range.start - spec->operands[SIDE_INPUT].base),
                                    range.start, range.bytes);
    return error;
}

int staging_copy_out(struct call *call, void *stream)
{
    const struct call_spec *spec = &call->spec;
    struct byte_range range;
    int error = 0;
    for (uint32_t block = 0; !error && side_is_staged(call, SIDE_OUTPUT) &&
                             (range = spec_next_range(spec, SIDE_OUTPUT, &block)).bytes;)
        error = call->comm->device->driver->stream_copy(
            stream, range.start,
            call->kernel.buffers[SIDE_OUTPUT] + (range.start - spec->operands[SIDE_OUTPUT].base),
            range.bytes);
    return error;
}

void staging_clear(struct coll_comm *comm)
{
    for (struct staging_area *area = comm->p2p->staging, *next; area; area = next) {
        next = area->next;
        comm->device->driver->memory_free(area->base);
        free(area);
    }
}
