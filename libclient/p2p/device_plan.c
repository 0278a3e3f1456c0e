#include "libclient/p2p/device_plan.h"

#include "kernels/describe.h"
#include "libclient/call/gpu_work.h"
#include "libclient/comm/failure.h"
#include "libclient/p2p/p2p_buffer.h"
#include "libclient/p2p/p2p_plan.h"

/* A channel's chunk is a multiple of this, so that its parts stay aligned. */
#define CHUNK_UNIT_BYTES 512
/* With less, another channel costs more than it saves. */
#define LEAST_CHUNK_BYTES (8 * KIB)

_Static_assert(sizeof(struct counters) == offsetof(struct device_plan_counters, calls),
               "a device plan reads the shm segment's counters as it does its own");

bool device_plan_suits(const struct call *call)
{
    if (!p2p_suits(call) || !call->comm->p2p->channels || !list_empty(&call->pieces))
        return false;
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct operand *operand = &call->spec.operands[side];
        if (operand->span &&
            (operand->device != call->comm->device || operand->where.memory != GPU_MEMORY_DEVICE))
            return false;
    }
    return true;
}

/* Depends only on what the ranks must agree on. The counters are left to the caller. */
static struct device_plan_layout device_plan_divide(const struct call *call)
{
    const struct p2p_buffer *p2p = call->comm->p2p;
    const struct signature *signature = &call->spec.signature;
    /* Pushing uses both sides, and is through with a slot before it needs the next. */
    bool pushes = p2p_algorithm(call) == DIRECT_PUSH;
    uint64_t rings = (uint64_t)p2p->channels * signature_most_blocks(signature, call->comm->size);
    uint64_t element = dtype_size(signature->dtype);
    uint64_t chunk = P2P_BUFFER_DEVICE_PLAN_BYTES / rings / CHUNK_UNIT_BYTES * CHUNK_UNIT_BYTES;
    uint64_t channels = p2p->channels;
    if (signature_traits(signature)->counts != COUNTS_PRIVATE) {
        uint64_t bytes = signature->count * element;
        uint64_t share = divide_up(bytes, channels * divide_up(bytes, channels * chunk));
        chunk = min_u64(chunk, max_u64(round_up(share, CHUNK_UNIT_BYTES), LEAST_CHUNK_BYTES));
        channels = min_u64(channels, divide_up(bytes, chunk));
    }
    return (struct device_plan_layout){.channels = (uint32_t)channels,
                                       .slots = pushes ? 1 : RING_SLOTS,
                                       .chunk = (uint32_t)(chunk / element),
                                       .first = P2P_BUFFER_STEP_BYTES,
                                       .one_gpu = p2p->one_gpu};
}

static void device_plan_add_ref(struct device_plan *device_plan, const struct call *call,
                                const struct ref *ref)
{
    bool own = ref->buffer < BUFFER_SHOWN_INPUT;
    char *base;
    if (own)
        base = call->spec.operands[ref->buffer].base +
               shape_offset(&call->spec.shapes[ref->buffer], ref->block) *
                   dtype_size(call->spec.signature.dtype);
    else
        base = p2p_buffer_side(call->comm->p2p, ref->member, ref->buffer - BUFFER_SHOWN_INPUT);
    device_plan->bases[device_plan->ref_count] = base;
    device_plan->refs[device_plan->ref_count++] =
        (struct device_plan_ref){own ? DEVICE_PLAN_OWN_BUFFER : (u8)ref->block, (u8)ref->part};
}

/* A rank's plan measures every step by one of its own buffers. */
static void device_plan_add_step(struct device_plan *device_plan, const struct call *call,
                                 const struct plan *plan, const struct step *step)
{
    static const u8 actions[] = {[STEP_COPY] = DEVICE_PLAN_COPY,
                                 [STEP_REDUCE] = DEVICE_PLAN_REDUCE,
                                 [STEP_WAIT] = DEVICE_PLAN_WAIT,
                                 [STEP_SIGNAL] = DEVICE_PLAN_SIGNAL};
    const struct measure *measure = &step->measure;
    u8 first = device_plan->ref_count;
    for (uint32_t i = 0; i < (uint32_t)step->input_count + step->output_count; i++)
        device_plan_add_ref(device_plan, call, &plan->refs[step->first_ref + i]);
    if (step->kind == STEP_COPY && device_plan->bases[first] == device_plan->bases[first + 1]) {
        device_plan->ref_count = first; /* in place */
        return;
    }
    device_plan->steps[device_plan->step_count++] = (struct device_plan_step){
        .count = shape_count(&call->spec.shapes[measure->ref.buffer], measure->ref.block),
        .action = actions[step->kind],
        .lag = step->lag,
        .part = measure->part == PLAN_WHOLE ? DEVICE_PLAN_WHOLE : (u8)measure->part,
        .peer = (u8)step->peer,
        .tag = (u8)step->tag,
        .first_ref = first,
        .output_count = (u8)step->output_count};
}

static void device_plan_write(struct device_plan *device_plan, const struct call *call,
                              const struct plan *plan, const struct reduce_job *job)
{
    const struct coll_comm *comm = call->comm;
    const struct signature *signature = &call->spec.signature;
    uint64_t plain_chunk = p2p_chunk_bytes(call) / dtype_size(signature->dtype);
    *device_plan = (struct device_plan){
        .arrived = (u32 *)&call->proxy.sync_point->arrived,
        .go = (u64 *)&call->proxy.sync_point->go,
        .intact = (u64 *)comm->p2p->mapped_intact,
        .go_copy = p2p_buffer_go_copies(comm->p2p, comm->member) + call->proxy.request.sync_point,
        .id = call->proxy.request.id,
        .go_least = GO_DONE,
        .go_device_plan = GO_DEVICE_PLAN,
        .threads = DEVICE_PLAN_THREADS,
        .layouts = {{.channels = 1, .slots = RING_SLOTS, .chunk = (u32)plain_chunk},
                    device_plan_divide(call)},
        .recipe = job_recipe(job),
        .self = (u8)comm->member,
        .most_lag = plan->most_lag,
        .rings = (u8)signature_most_blocks(signature, comm->size),
        .parts = (u8)plan->parts,
        .part_alignment = PLAN_PART_ALIGNMENT,
        .count = shapes_longest(call->spec.shapes)};
    for (uint32_t member = 0; member < comm->size; member++) {
        device_plan->layouts[false].counters[member] = (void *)&comm->p2p->mapped_counters[member];
        device_plan->layouts[true].counters[member] = p2p_buffer_counters(comm->p2p, member);
    }
    for (uint32_t i = 0; i < plan->step_count; i++)
        device_plan_add_step(device_plan, call, plan, &plan->steps[i]);
}

/* Blocks that wait for a late rank could keep its computation off the GPU, so few do. */
static int device_plan_launch(struct device_plan *device_plan, const struct call *call,
                              enum format format, bool arrives)
{
    struct gpu_program *program = call->device->program;
    device_plan->duty = DEVICE_PLAN_AWAITS | (arrives ? DEVICE_PLAN_ARRIVES : 0);
    if (device_plan->layouts[true].channels > call->comm->p2p->waiting_channels) {
        int error = gpu_program_run_device_plan(program, device_plan, format, call->spec.stream);
        if (error)
            return error;
        device_plan->duty = 0;
    }
    device_plan->duty |= DEVICE_PLAN_RUNS;
    return gpu_program_run_device_plan(program, device_plan, format, call->spec.stream);
}

bool device_plan_enqueue(struct call *call, bool arrives)
{
    struct coll_comm *comm = call->comm;
    struct runner *runner = &call->op_queue->on_stream;
    const struct signature *signature = &call->spec.signature;
    /* The others cannot tell that this rank's kernel reaches its buffers. */
    struct direct_shape shape = {comm->size,
                                 comm->member,
                                 signature->root,
                                 signature->collective,
                                 (uint8_t)p2p_algorithm(call),
                                 ACCESS_RINGS,
                                 0};
    if (!runner_plan(runner, &shape)) {
        comm_fail(comm, &(struct error){COLL_ERR_NO_MEMORY, "out of memory"});
        return false;
    }
    if (runner->plan.step_count > DEVICE_PLAN_MAX_STEPS ||
        runner->plan.ref_count > DEVICE_PLAN_MAX_REFS) {
        comm_fail(comm,
                  &(struct error){COLL_ERR_LIMIT, "the call's plan is too long for one kernel"});
        return false;
    }
    struct reduce_job job = {.input_count = comm->size};
    job_set_arithmetic(
        &job, &(struct arithmetic){signature->dtype, signature->op, comm->size, false, NULL}, 0);
    struct device_plan device_plan;
    device_plan_write(&device_plan, call, &runner->plan, &job);
    return call_gpu_ok(call, call->device,
                       device_plan_launch(&device_plan, call, job_format(&job), arrives),
                       "enqueue on the stream");
}
