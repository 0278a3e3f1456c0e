/*
 * The module that runs device plans: the executor of plan/executor/executor.c, for one block of a
 * GPU. It is built only as PTX, since its ranks need memory that stays coherent while their kernels
 * run.
 *
 * Once the sync point has been released after a failure, a wait that is not met fails its block.
 * That block signals no more, so no rank takes its data for a result, and the output is poisoned.
 */
#include "kernels/gpu/block.h"
#include "kernels/gpu/device_plan.h"
#include "kernels/gpu/kernel.h"
#include "kernels/gpu/move.h"
#include "kernels/gpu/poison.h"

/* A counter holds the channel's calls, and below them the rounds of the last one. */
#define ROUND_BITS 22
/* Whether the call has failed lies in host memory, which is slow to read. */
#define SPINS_BETWEEN_LOOKS 4096
/* Threads may still be in the last round while others prepare the next. */
#define TABLES 3
/* blocks_done also counts the blocks that failed, in its high half. */
#define ONE_FAILED (1U << 16)

/* One round's operands, and the elements that each step covers in it. */
struct round_table {
    void *operands[DEVICE_PLAN_MAX_REFS];
    u32 counts[DEVICE_PLAN_MAX_STEPS];
};

struct block_state {
    struct device_plan device_plan; /* the parameter is slow to read at first, and to index */
    u64 go, base;
    u32 failed, poisons;
    struct round_table tables[TABLES];
};

struct channel {
    _Bool has_device_plan;
    u32 rounds;
    struct block_threads threads;
};

INLINE struct block_state *state(void)
{
    return BLOCK_SHARED(struct block_state);
}

INLINE const struct device_plan_layout *channel_layout(const struct channel *channel)
{
    return &state()->device_plan.layouts[channel->has_device_plan];
}

INLINE struct device_plan_counters *channel_counters(const struct channel *channel, u32 member)
{
    return channel_layout(channel)->counters[member] + BLOCK_INDEX;
}

INLINE u64 round_start(const struct channel *channel, u32 round)
{
    return ((u64)round * channel_layout(channel)->channels + BLOCK_INDEX) *
           channel_layout(channel)->chunk;
}

/* What is left of so many elements after the first few, up to a limit. */
INLINE u32 remainder_of(u64 count, u64 first, u32 limit)
{
    return count <= first ? 0 : count - first < limit ? (u32)(count - first) : limit;
}

/* Only reductions have parts, and all their blocks have one count. */
INLINE u32 round_part(const struct channel *channel, u32 round)
{
    const struct device_plan *device_plan = &state()->device_plan;
    u32 count = remainder_of(device_plan->count, round_start(channel, round),
                             channel_layout(channel)->chunk);
    u32 unit = (u32)device_plan->parts * device_plan->part_alignment;
    return (count + unit - 1) / unit * device_plan->part_alignment;
}

INLINE u32 step_count(const struct channel *channel, const struct device_plan_step *step, u32 round)
{
    if (round < step->lag)
        return 0;
    round -= step->lag;
    u32 count =
        remainder_of(step->count, round_start(channel, round), channel_layout(channel)->chunk);
    if (step->part == DEVICE_PLAN_WHOLE)
        return count;
    u32 part = round_part(channel, round);
    return remainder_of(count, (u64)step->part * part, part);
}

INLINE char *ref_address(const struct channel *channel, u32 index, u32 round, unsigned size)
{
    const struct device_plan_layout *layout = channel_layout(channel);
    struct device_plan_ref ref = state()->device_plan.refs[index];
    u64 ring = (u64)BLOCK_INDEX * state()->device_plan.rings + ref.ring;
    u64 first = ref.ring == DEVICE_PLAN_OWN_BUFFER
                    ? round_start(channel, round)
                    : (ring * layout->slots + (round & (layout->slots - 1))) * layout->chunk;
    return state()->device_plan.bases[index] +
           (ref.ring == DEVICE_PLAN_OWN_BUFFER ? 0 : layout->first) +
           (first + (u64)ref.part * round_part(channel, round)) * size;
}

/* The table can be read after the next barrier. */
INLINE void round_prepare(const struct channel *channel, u32 round, unsigned size)
{
    const struct device_plan *device_plan = &state()->device_plan;
    struct round_table *table = &state()->tables[round % TABLES];
    NOT_UNROLLED
    for (u32 i = THREAD_INDEX; i < DEVICE_PLAN_MAX_STEPS + (u32)device_plan->ref_count;
         i += device_plan->threads) {
        if (i >= DEVICE_PLAN_MAX_STEPS)
            table->operands[i - DEVICE_PLAN_MAX_STEPS] =
                ref_address(channel, i - DEVICE_PLAN_MAX_STEPS, round, size);
        else if (i < device_plan->step_count)
            table->counts[i] = step_count(channel, &device_plan->steps[i], round);
    }
}

INLINE void channel_wait(const struct channel *channel, const struct device_plan_step *step,
                         u32 round)
{
    const u64 *counter = &channel_counters(channel, step->peer)->of[step->tag].value;
    u64 wanted = state()->base + round - step->lag + 1;
    for (u32 spins = 1;; spins++) {
        if ((__INT64_TYPE__)(load_acquire(counter, channel_layout(channel)->one_gpu) - wanted) >= 0)
            return;
        if (FLAG_LOAD(&state()->failed))
            return;
        if (spins % SPINS_BETWEEN_LOOKS == 0) {
            if (FLAG_LOAD((global_u64 *)state()->device_plan.go) >> 32)
                FLAG_STORE(&state()->failed, 1);
            FLAG_PAUSE();
        }
    }
}

INLINE void channel_signal(const struct channel *channel, const struct device_plan_step *step,
                           u32 round)
{
    u64 *counter = &channel_counters(channel, state()->device_plan.self)->of[step->tag].value;
    fence(channel_layout(channel)->one_gpu);
    if (channel->has_device_plan)
        FLAG_STORE((global_u64 *)counter, state()->base + round + 1);
    else
        FLAG_STORE((global_u32 *)counter, round + 1);
}

INLINE void channel_move(struct channel *channel, enum format format,
                         const struct device_plan_step *step, void *const *operands, u32 count)
{
    if (step->action == DEVICE_PLAN_COPY) {
        threads_copy(&channel->threads, operands[1], operands[0], count * format_size(format));
        return;
    }
    struct fold fold = {state()->device_plan.recipe, (const void *const *)operands,
                        operands + state()->device_plan.recipe.input_count, 0};
    fold.recipe.output_count = step->output_count;
    fold.recipe.has_factors = fold.recipe.wide_inputs = fold.recipe.wide_outputs = 0;
    threads_reduce(&channel->threads, format, &fold, count);
}

/*
 * Device plans leave out the waits that only keep a ring from being overwritten too soon after the
 * last round: no sync point is released again before every rank has passed this one.
 */
INLINE void channel_run_round(struct channel *channel, enum format format, u32 round)
{
    const struct device_plan *device_plan = &state()->device_plan;
    const struct round_table *table = &state()->tables[round % TABLES];
    _Bool last = channel->has_device_plan && round + 1 == channel->rounds, waited = 0;
    NOT_UNROLLED
    for (u32 i = 0; i < device_plan->step_count; i++) {
        const struct device_plan_step *step = &device_plan->steps[i];
        if (step->action == DEVICE_PLAN_SIGNAL && round < channel->rounds) {
            BLOCK_BARRIER();
            waited = 0;
            if (THREAD_INDEX == device_plan->threads - 1 && !FLAG_LOAD(&state()->failed))
                channel_signal(channel, step, round);
        } else if (!table->counts[i] || (last && step->lag)) {
            continue;
        } else if (step->action == DEVICE_PLAN_WAIT) {
            waited = 1;
            if (THREAD_INDEX == (u32)step->peer * COLUMN_GROUP % device_plan->threads)
                channel_wait(channel, step, round);
        } else {
            if (waited)
                BLOCK_BARRIER();
            waited = 0;
            channel_move(channel, format, step, table->operands + step->first_ref,
                         table->counts[i]);
        }
    }
    if (waited)
        BLOCK_BARRIER();
}

INLINE void channel_choose(struct channel *channel, _Bool has_device_plan)
{
    const struct device_plan *device_plan = &state()->device_plan;
    channel->has_device_plan = has_device_plan;
    u64 first = round_start(channel, 0), stride = round_start(channel, 1) - first;
    channel->rounds = BLOCK_INDEX < channel_layout(channel)->channels && first < device_plan->count
                          ? (u32)((device_plan->count - first + stride - 1) / stride)
                          : 0;
}

/* Reads of host memory take over a microsecond and do not overlap, so one thread makes them all. */
INLINE u64 sync_point_await_release(const struct device_plan *device_plan)
{
    u64 go;
    while ((go = load_acquire(device_plan->go, 0)) < device_plan->go_least)
        FLAG_PAUSE();
    FLAG_STORE((global_u64 *)device_plan->go_copy, go);
    return go;
}

/* On one thread. The rest of the p2p buffer is this call's only once the sync point is released. */
INLINE void sync_point_await(const struct channel *channel)
{
    const struct device_plan *device_plan = &state()->device_plan;
    u64 go = 0;
    if (BLOCK_INDEX == 0 && device_plan->duty & DEVICE_PLAN_AWAITS)
        go = sync_point_await_release(device_plan);
    while (!go && !(go = load_acquire(device_plan->go_copy, 1)))
        FLAG_PAUSE();
    state()->go = go;
    state()->base = state()->failed = 0;
    if (go == device_plan->go_device_plan)
        state()->base =
            FLAG_LOAD((global_u64 *)&channel_counters(channel, device_plan->self)->calls)
            << ROUND_BITS;
}

/* On one thread. After a failure, ranks without a device plan signal data that is not valid. */
INLINE _Bool peers_were_intact(void)
{
    u64 intact;
    fence(0);
    while (!(intact = load_acquire(state()->device_plan.intact, 0)))
        FLAG_PAUSE();
    return (u32)intact;
}

/*
 * On one thread. Returns whether this block is the last of a call that failed. Else the last
 * resets the sync point, since all have seen its release.
 */
INLINE _Bool sync_point_pass(const struct channel *channel)
{
    const struct device_plan *device_plan = &state()->device_plan;
    struct device_plan_counters *own = device_plan->layouts[1].counters[device_plan->self];
    _Bool failed =
        state()->failed || (!channel->has_device_plan && channel->rounds && !peers_were_intact());
    if (channel->has_device_plan)
        FLAG_STORE((global_u64 *)&own[BLOCK_INDEX].calls, (state()->base >> ROUND_BITS) + 1);
    if (device_plan->layouts[1].channels > 1) {
        fence(channel_layout(channel)->one_gpu);
        u32 done = 1 + failed * ONE_FAILED;
        done += __atomic_fetch_add((global_u32 *)&own->blocks_done, done, __ATOMIC_RELAXED);
        if (done % ONE_FAILED != device_plan->layouts[1].channels)
            return 0;
        FLAG_STORE((global_u32 *)&own->blocks_done, 0);
        failed = done >= ONE_FAILED;
    }
    FLAG_STORE((global_u64 *)device_plan->go_copy, 0);
    fence(channel_layout(channel)->one_gpu);
    FLAG_STORE((global_u32 *)device_plan->go, 0);
    return failed;
}

/* Each block of the output is written by a reduction or by a copy of the whole. */
INLINE void device_plan_poison(enum format format)
{
    const struct device_plan *device_plan = &state()->device_plan;
    NOT_UNROLLED
    for (u32 i = 0; i < device_plan->step_count; i++) {
        const struct device_plan_step *step = &device_plan->steps[i];
        _Bool reduces = step->action == DEVICE_PLAN_REDUCE;
        u32 output = step->first_ref + (reduces ? device_plan->recipe.input_count : 1);
        if ((reduces || (step->action == DEVICE_PLAN_COPY && step->part == DEVICE_PLAN_WHOLE)) &&
            device_plan->refs[output].ring == DEVICE_PLAN_OWN_BUFFER)
            bytes_poison(device_plan->bases[output], step->count * format_size(format),
                         THREAD_INDEX, device_plan->threads);
    }
}

/* Returns whether this block is to poison the output. */
INLINE _Bool device_plan_run_block(enum format format)
{
    const struct device_plan *device_plan = &state()->device_plan;
    struct channel channel = {.threads = {.count = device_plan->threads, .place = THREAD_INDEX}};
    channel_choose(&channel, 1);
    round_prepare(&channel, 0, format_size(format));
    if (THREAD_INDEX == device_plan->threads - 1)
        sync_point_await(&channel);
    BLOCK_BARRIER();
    if (state()->go >> 32)
        return BLOCK_INDEX == 0;
    if (state()->go != device_plan->go_device_plan) {
        channel_choose(&channel, 0);
        round_prepare(&channel, 0, format_size(format));
        BLOCK_BARRIER();
    }

    u32 rounds =
        channel.rounds + (channel.rounds && !channel.has_device_plan ? device_plan->most_lag : 0);
    NOT_UNROLLED
    for (u32 round = 0; round < rounds; round++) {
        if (round + 1 < rounds)
            round_prepare(&channel, round + 1, format_size(format));
        channel_run_round(&channel, format, round);
    }
    BLOCK_BARRIER();
    if (THREAD_INDEX == 0)
        state()->poisons = sync_point_pass(&channel);
    BLOCK_BARRIER();
    return state()->poisons;
}

INLINE void device_plan_run(enum format format, const struct device_plan *parameter)
{
    typedef __attribute__((may_alias)) u64 word;
    if (parameter->duty & DEVICE_PLAN_ARRIVES && BLOCK_INDEX == 0 && THREAD_INDEX == 0)
        FLAG_STORE((global_u32 *)parameter->arrived, parameter->id);
    if (!(parameter->duty & DEVICE_PLAN_RUNS)) {
        if (THREAD_INDEX == 0)
            sync_point_await_release(parameter);
        return;
    }
    NOT_UNROLLED
    for (u32 i = THREAD_INDEX; i < sizeof *parameter / sizeof(word); i += parameter->threads)
        ((word *)&state()->device_plan)[i] = ((const word *)parameter)[i];
    BLOCK_BARRIER();
    if (device_plan_run_block(format))
        device_plan_poison(format);
}

#define DEFINE_DEVICE_PLAN_KERNEL(name, format)                                                    \
    KERNEL void name(struct device_plan device_plan)                                               \
    {                                                                                              \
        device_plan_run(format, &device_plan);                                                     \
    }
FOR_EACH_DEVICE_PLAN_KERNEL(DEFINE_DEVICE_PLAN_KERNEL)
