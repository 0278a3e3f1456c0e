/* The kernels that run device plans, on fewer threads than the launch asks for. */
#include "tests/support/simulated_gpu/emulated_kernels.h"
#include "tests/support/simulated_gpu/simulator.h"

#include <string.h>

static _Atomic unsigned device_plans_run[2];

/* For tests: how many have run on channels of their own, or else beside a rank without one. */
__attribute__((visibility("default"))) unsigned simulated_device_plans_run(bool on_channels);
unsigned simulated_device_plans_run(bool on_channels)
{
    return device_plans_run[on_channels];
}

static void *device_plan_translate(const void *address, size_t bytes, int device)
{
    void *backing = region_translate(address, bytes, device);
    if (!backing)
        simulator_trap("a device plan on device %d cannot reach %zu bytes at %p", device, bytes,
                       address);
    return backing;
}

/* The bytes of one side of a p2p buffer that the device plan may use. */
static uint64_t device_plan_ring_span(const struct device_plan *device_plan, size_t size)
{
    uint64_t most = 0;
    for (const struct device_plan_layout *in = device_plan->layouts; in < device_plan->layouts + 2;
         in++)
        most = max_u64(most, in->first +
                                 size * in->channels * device_plan->rings * in->slots * in->chunk);
    return most;
}

static void device_plan_translate_step(struct device_plan *device_plan,
                                       const struct device_plan_step *step, size_t size, int device)
{
    uint32_t inputs = step->action == DEVICE_PLAN_COPY ? 1 : device_plan->recipe.input_count;
    for (uint32_t i = step->first_ref; i < step->first_ref + inputs + step->output_count; i++) {
        bool own = device_plan->refs[i].ring == DEVICE_PLAN_OWN_BUFFER;
        device_plan->bases[i] = device_plan_translate(
            device_plan->bases[i],
            own ? step->count * size : device_plan_ring_span(device_plan, size), device);
    }
}

void device_plan_run(struct work *work, enum format format, int device)
{
    struct device_plan device_plan;
    memcpy(&device_plan, work->launch.argument, sizeof device_plan);
    if (work->launch.threads != device_plan.threads || device_plan.threads > DEVICE_PLAN_THREADS)
        simulator_trap("a device plan has %u threads", work->launch.threads);
    device_plan.threads = machine.device_plan_threads;
    device_plan.arrived =
        device_plan_translate(device_plan.arrived, sizeof *device_plan.arrived, device);
    device_plan.go = device_plan_translate(device_plan.go, sizeof *device_plan.go, device);
    device_plan.intact =
        device_plan_translate(device_plan.intact, sizeof *device_plan.intact, device);
    device_plan.go_copy =
        device_plan_translate(device_plan.go_copy, sizeof *device_plan.go_copy, device);
    for (struct device_plan_layout *in = device_plan.layouts; in < device_plan.layouts + 2; in++)
        for (uint32_t member = 0; member < device_plan.recipe.input_count; member++)
            in->counters[member] = device_plan_translate(
                in->counters[member], in->channels * sizeof(struct device_plan_counters), device);
    for (const struct device_plan_step *step = device_plan.steps;
         step < device_plan.steps + device_plan.step_count; step++)
        if (step->count && (step->action == DEVICE_PLAN_COPY || step->action == DEVICE_PLAN_REDUCE))
            device_plan_translate_step(&device_plan, step, format_size(format), device);
    if (sticky_error)
        return;
    pthread_mutex_unlock(&simulator_lock);
    const u64 *calls = &device_plan.layouts[true].counters[device_plan.self]->calls;
    u64 before = __atomic_load_n(calls, __ATOMIC_RELAXED);
    device_plan_emulate(format, work->launch.blocks, &device_plan);
    if (device_plan.duty & DEVICE_PLAN_RUNS)
        device_plans_run[__atomic_load_n(calls, __ATOMIC_RELAXED) != before]++;
    pthread_mutex_lock(&simulator_lock);
}
