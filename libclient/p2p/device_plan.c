#include "libclient/p2p/device_plan.h"

#include "kernels/describe.h"
#include "libclient/p2p/p2p_buffer.h"

/* A channel's chunk is a multiple of this, so that its parts stay aligned. */
#define CHUNK_UNIT_BYTES 512
/* With less, another channel costs more than it saves. */
#define LEAST_CHUNK_BYTES (8 * KIB)

_Static_assert(sizeof(struct counters) == offsetof(struct script_counters, calls),
               "a script finds the board's counters where it finds its own");

bool script_suits(const struct call *call)
{
    if (!window_suits(call) || !call->comm->window->channels || !list_empty(&call->pieces))
        return false;
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct operand *operand = &call->order.operands[side];
        if (operand->span &&
            (operand->device != call->comm->device || operand->where.memory != GPU_MEMORY_DEVICE))
            return false;
    }
    return true;
}

/* Depends only on what the ranks must agree on. The counters are left to the caller. */
static struct script_layout script_divide(const struct call *call)
{
    const struct window *window = call->comm->window;
    const struct signature *signature = &call->order.signature;
    /* Pushing uses both sides, and is through with a slot before it needs the next. */
    bool pushes = window_algorithm(call) == DIRECT_PUSH;
    uint64_t rings =
        (uint64_t)window->channels * signature_most_blocks(signature, call->comm->size);
    uint64_t element = dtype_size(signature->dtype);
    uint64_t chunk = WINDOW_SCRIPT_BYTES / rings / CHUNK_UNIT_BYTES * CHUNK_UNIT_BYTES;
    uint64_t channels = window->channels;
    if (signature_traits(signature)->counts != COUNTS_PRIVATE) {
        uint64_t bytes = signature->count * element;
        uint64_t share = divide_up(bytes, channels * divide_up(bytes, channels * chunk));
        chunk = min_u64(chunk, max_u64(round_up(share, CHUNK_UNIT_BYTES), LEAST_CHUNK_BYTES));
        channels = min_u64(channels, divide_up(bytes, chunk));
    }
    return (struct script_layout){.channels = (uint32_t)channels,
                                  .slots = pushes ? 1 : RING_SLOTS,
                                  .chunk = (uint32_t)(chunk / element),
                                  .first = WINDOW_STEP_BYTES,
                                  .one_gpu = window->one_gpu};
}

static void script_add_ref(struct gpu_script *script, const struct call *call,
                           const struct ref *ref)
{
    bool own = ref->buffer < BUFFER_SHOWN_INPUT;
    char *base;
    if (own)
        base = call->order.operands[ref->buffer].base +
               shape_offset(&call->order.shapes[ref->buffer], ref->block) *
                   dtype_size(call->order.signature.dtype);
    else
        base = window_side(call->comm->window, ref->member, ref->buffer - BUFFER_SHOWN_INPUT);
    script->bases[script->ref_count] = base;
    script->refs[script->ref_count++] =
        (struct script_ref){own ? SCRIPT_OWN_BUFFER : (u8)ref->block, (u8)ref->part};
}

/* A rank's plan measures every step by one of its own buffers. */
static void script_add_step(struct gpu_script *script, const struct call *call,
                            const struct plan *plan, const struct step *step)
{
    static const u8 actions[] = {[STEP_COPY] = SCRIPT_COPY,
                                 [STEP_REDUCE] = SCRIPT_REDUCE,
                                 [STEP_WAIT] = SCRIPT_WAIT,
                                 [STEP_SIGNAL] = SCRIPT_SIGNAL};
    const struct measure *measure = &step->measure;
    u8 first = script->ref_count;
    for (uint32_t i = 0; i < (uint32_t)step->input_count + step->output_count; i++)
        script_add_ref(script, call, &plan->refs[step->first_ref + i]);
    if (step->kind == STEP_COPY && script->bases[first] == script->bases[first + 1]) {
        script->ref_count = first; /* in place */
        return;
    }
    script->steps[script->step_count++] = (struct script_step){
        .count = shape_count(&call->order.shapes[measure->ref.buffer], measure->ref.block),
        .action = actions[step->kind],
        .lag = step->lag,
        .part = measure->part == PLAN_WHOLE ? SCRIPT_WHOLE : (u8)measure->part,
        .peer = (u8)step->peer,
        .tag = (u8)step->tag,
        .first_ref = first,
        .output_count = (u8)step->output_count};
}

static void script_write(struct gpu_script *script, const struct call *call,
                         const struct plan *plan, const struct reduce_job *job)
{
    const struct coll_comm *comm = call->comm;
    const struct signature *signature = &call->order.signature;
    uint64_t plain_chunk = window_chunk_bytes(call) / dtype_size(signature->dtype);
    *script = (struct gpu_script){
        .arrived = (u32 *)&call->gate->arrived,
        .go = (u64 *)&call->gate->go,
        .intact = (u64 *)comm->window->mapped_intact,
        .echo = window_echoes(comm->window, comm->member) + call->request.gate,
        .id = call->request.id,
        .go_least = GO_DONE,
        .go_scripted = GO_SCRIPTED,
        .threads = SCRIPT_THREADS,
        .layouts = {{.channels = 1, .slots = RING_SLOTS, .chunk = (u32)plain_chunk},
                    script_divide(call)},
        .recipe = job_recipe(job),
        .self = (u8)comm->member,
        .most_lag = plan->most_lag,
        .rings = (u8)signature_most_blocks(signature, comm->size),
        .parts = (u8)plan->parts,
        .part_alignment = PLAN_PART_ALIGNMENT,
        .count = shapes_longest(call->order.shapes)};
    for (uint32_t member = 0; member < comm->size; member++) {
        script->layouts[false].counters[member] = (void *)&comm->window->mapped_counters[member];
        script->layouts[true].counters[member] = window_counters(comm->window, member);
    }
    for (uint32_t i = 0; i < plan->step_count; i++)
        script_add_step(script, call, plan, &plan->steps[i]);
}

/* Blocks that wait for a late rank could keep its computation off the GPU, so few do. */
static int script_launch(struct gpu_script *script, const struct call *call, enum format format,
                         bool arrives)
{
    struct gpu_program *program = call->device->program;
    script->duty = SCRIPT_OPENS | (arrives ? SCRIPT_ARRIVES : 0);
    if (script->layouts[true].channels > call->comm->window->waiting_channels) {
        int error = gpu_program_run_script(program, script, format, call->order.stream);
        if (error)
            return error;
        script->duty = 0;
    }
    script->duty |= SCRIPT_RUNS;
    return gpu_program_run_script(program, script, format, call->order.stream);
}

bool script_enqueue(struct call *call, bool arrives)
{
    struct coll_comm *comm = call->comm;
    struct runner *runner = &call->track->on_stream;
    const struct signature *signature = &call->order.signature;
    /* The others cannot tell that this rank's kernel reaches its buffers. */
    struct direct_shape shape = {comm->size,
                                 comm->member,
                                 signature->root,
                                 signature->collective,
                                 (uint8_t)window_algorithm(call),
                                 ACCESS_RINGS,
                                 0};
    if (!runner_plan(runner, &shape)) {
        comm_fail(comm, &(struct fault){COLL_ERR_NO_MEMORY, "out of memory"});
        return false;
    }
    if (runner->plan.step_count > SCRIPT_MAX_STEPS || runner->plan.ref_count > SCRIPT_MAX_REFS) {
        comm_fail(comm,
                  &(struct fault){COLL_ERR_LIMIT, "the call's plan is too long for a script"});
        return false;
    }
    struct reduce_job job = {.input_count = comm->size};
    job_set_arithmetic(
        &job, &(struct arithmetic){signature->dtype, signature->op, comm->size, false, NULL}, 0);
    struct gpu_script script;
    script_write(&script, call, &runner->plan, &job);
    return call_gpu_ok(call, call->device, script_launch(&script, call, job_format(&job), arrives),
                       "enqueue on the stream");
}
