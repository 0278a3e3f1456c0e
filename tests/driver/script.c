/* The kernels that run scripts, on fewer threads than the launch asks for. */
#include "tests/driver/simulator.h"
#include "tests/unit/kernels/emulated.h"

#include <string.h>

static _Atomic unsigned scripts_run[2];

/* For tests: how many have run on channels of their own, or else beside a rank without one. */
__attribute__((visibility("default"))) unsigned simulated_scripts_run(bool on_channels);
unsigned simulated_scripts_run(bool on_channels)
{
    return scripts_run[on_channels];
}

static void *script_translate(const void *address, size_t bytes, int device)
{
    void *backing = region_translate(address, bytes, device);
    if (!backing)
        simulator_trap("a script on device %d cannot reach %zu bytes at %p", device, bytes,
                       address);
    return backing;
}

/* The bytes of one side of a window that the script may use. */
static uint64_t script_ring_span(const struct gpu_script *script, size_t size)
{
    uint64_t most = 0;
    for (const struct script_layout *in = script->layouts; in < script->layouts + 2; in++)
        most =
            max_u64(most, in->first + size * in->channels * script->rings * in->slots * in->chunk);
    return most;
}

static void script_translate_step(struct gpu_script *script, const struct script_step *step,
                                  size_t size, int device)
{
    uint32_t inputs = step->action == SCRIPT_COPY ? 1 : script->recipe.input_count;
    for (uint32_t i = step->first_ref; i < step->first_ref + inputs + step->output_count; i++) {
        bool own = script->refs[i].ring == SCRIPT_OWN_BUFFER;
        script->bases[i] = script_translate(
            script->bases[i], own ? step->count * size : script_ring_span(script, size), device);
    }
}

void script_run(struct work *work, enum format format, int device)
{
    struct gpu_script script;
    memcpy(&script, work->launch.argument, sizeof script);
    if (work->launch.threads != script.threads || script.threads > SCRIPT_THREADS)
        simulator_trap("a script has %u threads", work->launch.threads);
    script.threads = machine.script_threads;
    script.arrived = script_translate(script.arrived, sizeof *script.arrived, device);
    script.go = script_translate(script.go, sizeof *script.go, device);
    script.intact = script_translate(script.intact, sizeof *script.intact, device);
    script.echo = script_translate(script.echo, sizeof *script.echo, device);
    for (struct script_layout *in = script.layouts; in < script.layouts + 2; in++)
        for (uint32_t member = 0; member < script.recipe.input_count; member++)
            in->counters[member] = script_translate(
                in->counters[member], in->channels * sizeof(struct script_counters), device);
    for (const struct script_step *step = script.steps; step < script.steps + script.step_count;
         step++)
        if (step->count && (step->action == SCRIPT_COPY || step->action == SCRIPT_REDUCE))
            script_translate_step(&script, step, format_size(format), device);
    if (sticky_error)
        return;
    pthread_mutex_unlock(&simulator_lock);
    const u64 *calls = &script.layouts[true].counters[script.self]->calls;
    u64 before = __atomic_load_n(calls, __ATOMIC_RELAXED);
    script_emulate(format, work->launch.blocks, &script);
    if (script.duty & SCRIPT_RUNS)
        scripts_run[__atomic_load_n(calls, __ATOMIC_RELAXED) != before]++;
    pthread_mutex_lock(&simulator_lock);
}
