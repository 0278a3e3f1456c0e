#include "libclient/gpu/poison.h"

#include "libclient/call/gpu_work.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/copy.h"
#include "libclient/gpu/host_function.h"

/* The rank needs a queue of its own to carry out a poison request that the daemon leaves. */
#define FEWEST_QUEUES_FOR_REQUESTS 4

struct poison {
    const _Atomic uint32_t *word;
    uint32_t least;
    size_t count, room;
    struct poison_target {
        struct byte_range range;
        struct client_device *device; /* NULL in host memory */
    } targets[];
};

static void poison_now_on_gpu(struct call *call, struct client_device *device)
{
    DEVICE_GUARD(guard, device);
    struct byte_range range;
    for (uint32_t block = 0;
         !guard.error && (range = spec_next_range(&call->spec, SIDE_OUTPUT, &block)).bytes;)
        guard.driver->memory_fill(range.start, UINT8_MAX, range.bytes, device->stream);
    if (call_record_event(call, 0, device, device->stream))
        call_drop_events(call);
}

void poison_now(struct call *call)
{
    struct client_device *device = call->spec.operands[SIDE_OUTPUT].device;
    struct byte_range range;
    if (device)
        poison_now_on_gpu(call, device);
    for (uint32_t block = 0;
         !device && (range = spec_next_range(&call->spec, SIDE_OUTPUT, &block)).bytes;)
        memset(range.start, UINT8_MAX, range.bytes);
}

static bool call_may_request_poison(const struct call *call)
{
    const struct coll_comm *comm = call->comm;
    const struct operand *output = &call->spec.operands[SIDE_OUTPUT];
    return comm->gpus_shared && !call->stream.capture && output->device && output->region &&
           output->device == comm->device && !comm->device->daemon_concurrent &&
           comm->device->info.queues >= FEWEST_QUEUES_FOR_REQUESTS &&
           !call->spec.shapes[SIDE_OUTPUT].extents && !request_is_staged(&call->proxy.request) &&
           !(call->proxy.request.flags & REQUEST_RELEASES_OUTPUT);
}

static void poison_request(const struct call *call)
{
    const struct operand *output = &call->spec.operands[SIDE_OUTPUT];
    struct poison_request *request =
        shm_poison_request(&call->comm->shm, call->comm->member, call->proxy.request.sync_point);
    request->region = output->region;
    request->address = (uintptr_t)output->where.base;
    uint32_t block = 0;
    for (size_t i = 0; i < ARRAY_SIZE(request->ranges); i++) {
        struct byte_range range = spec_next_range(&call->spec, SIDE_OUTPUT, &block);
        request->ranges[i] = (struct extent){
            range.bytes ? (uintptr_t)range.start - request->address : 0, range.bytes};
    }
    atomic_store(&request->state, POISON_DUE);
}

static bool poison_add(struct poison **poison, struct poison_target target)
{
    size_t count = *poison ? (*poison)->count : 0;
    if (!count || count == (*poison)->room) {
        struct poison *larger = realloc(*poison, sizeof *larger + (2 * count + 1) * sizeof target);
        if (!larger)
            return false;
        *poison = larger;
        larger->room = 2 * count + 1;
    }
    (*poison)->targets[count] = target;
    (*poison)->count = count + 1;
    return true;
}

static coll_status poison_add_output(struct call *call, const struct call_spec *spec,
                                     struct error *err)
{
    struct poison_target target = {.device = spec->operands[SIDE_OUTPUT].device};
    for (uint32_t block = 0; (target.range = spec_next_range(spec, SIDE_OUTPUT, &block)).bytes;)
        if (!poison_add(&call->stream.poison, target))
            return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    if (!target.device || target.device->program)
        return COLL_OK;
    return device_load_program(call->comm->client, target.device, false, err);
}

coll_status poison_prepare(struct call *call, struct call *source, struct error *err)
{
    if (!comm_poisons(call->comm))
        return COLL_OK;
    if (call == source && call_may_request_poison(call)) {
        poison_request(call);
        return COLL_OK;
    }
    list_for_each(struct call, piece, &source->pieces, in_queue)
        if (poison_add_output(call, &piece->spec, err))
            return err->status;
    return list_empty(&source->pieces) ? poison_add_output(call, &source->spec, err) : COLL_OK;
}

static void poison_on_host(void *argument)
{
    const struct poison *poison = argument;
    for (size_t i = 0; atomic_load(poison->word) < poison->least && i < poison->count; i++)
        if (!poison->targets[i].device)
            memset(poison->targets[i].range.start, UINT8_MAX, poison->targets[i].range.bytes);
}

int poison_enqueue(struct call *call, const _Atomic uint32_t *word, const void *mapped_word,
                   uint32_t least)
{
    struct poison *poison = call->stream.poison;
    struct byte_range ranges[KERNEL_MAX_OPERANDS];
    uint32_t count = 0;
    bool on_host = false;
    int error = 0;
    for (size_t i = 0; poison && !error && i < poison->count; i++) {
        struct client_device *device = poison->targets[i].device;
        on_host |= !device;
        if (!device)
            continue;
        ranges[count++] = poison->targets[i].range;
        if (count < ARRAY_SIZE(ranges) && i + 1 < poison->count &&
            poison->targets[i + 1].device == device)
            continue;
        struct kernel_launch launch;
        kernel_launch_prepare_poison(&launch, mapped_word, least, ranges, count);
        error = call_launch_on(call, device, &launch);
        count = 0;
    }
    if (error || !on_host)
        return error;
    call->stream.poison = NULL;
    poison->word = word;
    poison->least = least;
    return host_function_enqueue(call, call->spec.stream, poison_on_host, poison);
}
