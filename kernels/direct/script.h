/*
 * Runs one round of a script (network_plan.h). It is network.h's protocol, so each rank may choose
 * by itself. Working out addresses and lengths would take a small call longer than the network.
 */
#pragma once

#include "kernels/direct/network.h"
#include "kernels/direct/small.h"

#define SCRIPT_ARRAY(type, field)                                                                  \
    ((const type *)&state()->network.plan_copy[current_script()->field])

INLINE const struct device_plan *current_script(void)
{
    return (const struct device_plan *)state()->network.plan_copy;
}

/* It never changes while kernels run, so it need not wait for the stream. */
INLINE void script_load(u64 script)
{
    const char *from = HOST_ADDRESS(script % ((u64)1 << SCRIPT_SHIFT));
    FOR_EACH_WORKER(pack, (u32)(script >> SCRIPT_SHIFT) / LINE_BYTES) {
        struct line line = line_load(from + (u64)pack * LINE_BYTES);
        aligned_store(&state()->network.plan_copy[pack * LINE_BYTES],
                      (vector)(u64s){line.words[0], line.words[1]});
    }
}

/* A peer that runs the plan waits for whole headers. This is the quickest way to send them. */
INLINE void script_meet(struct channel channel)
{
    FOR_EACH_SIGNALLER(i, state()->table.layout.size * HEADER_WORDS) {
        u32 word = i % HEADER_WORDS;
        channel_tell(channel, i / HEADER_WORDS, word,
                     word < HEADER_OFFERS ? channel_word(channel, word) : 0);
    }
    small_listen(channel);
}

/* Before a barrier. */
INLINE void script_begin(struct channel channel)
{
    struct block_state *s = state();
    char **bases = s->network.bases;
    FOR_EACH_SIGNALLER(first, 1) {
        berth_enter(current_script(),
                    s->batch.op_queue ? berth_take(current_script()) : channel.number);
        bases[BASE_SCRATCH] = s->network.scratch;
    }
    FOR_EACH_WORKER(member, s->table.layout.size) {
        bases[BASE_INBOXES + member] =
            s->table.inboxes[member] + inbox_scratch(&s->table.layout, channel.number);
        if (member == 0) {
            bases[BASE_INPUT] = channel.call->input;
            bases[BASE_OUTPUT] = channel.call->output;
        }
    }
    if (s->batch.op_queue ||
        (s->table.layout.size == 1 && !(channel.call->flags & CALL_HAS_FACTOR)))
        return;
    FOR_EACH_LOGGER(first, 1)
        s->network.meetings = RELAXED_LOAD(&s->batch.comm->steps[channel.number]);
    script_meet(channel);
}

INLINE void task_run(struct script_task task)
{
    const struct block_state *s = state();
    const u32 *refs = SCRIPT_ARRAY(u32, refs_at) + task.first_ref;
    WARP_BARRIER();
    NOT_UNROLLED
    for (u32 i = THREAD_INDEX % WARP; i < (u32)task.move.inputs + task.move.outputs; i += WARP)
        operand_set(i, task.move.inputs,
                    s->network.bases[refs[i] >> BASE_SHIFT] + refs[i] % (1U << BASE_SHIFT));
    WARP_BARRIER();
    move_run(task.move, (struct tiles){task.first_tile, task.tile_stride}, task.count,
             task.is_aligned &&
                 ((u32)(u64)s->call.input | (u32)(u64)s->call.output) % VECTOR_BYTES == 0);
}

/*
 * Writes all of the next stage's commands but their last words. The daemon cannot get past them
 * until they are posted, so no wait may come between.
 */
INLINE void script_draft(struct script_stage stage, u32 index)
{
    struct network_state *network = &state()->network;
    const struct device_plan *script = current_script();
    FOR_EACH_SIGNALLER(first, 1)
        network->first_command = commands_reserve(script, stage.drafts);
    WARP_BARRIER();
    FOR_EACH_SIGNALLER(i, block_has_failed() ? 0 : stage.drafts) {
        struct draft draft = draft_of(
            script, SCRIPT_ARRAY(struct device_transfer, transfers_at)[stage.first_draft + i],
            index, header_word(HEADER_COUNT));
        command_write(script, network->first_command + i, &draft);
        network->drafts[i].flags = draft.flags;
    }
}

INLINE void script_signal(struct script_stage stage, u32 index, u64 meeting)
{
    const struct network_state *network = &state()->network;
    FOR_EACH_SIGNALLER(i, stage.posts)
        command_commit(current_script(), network->first_command + i, network->drafts[i].flags);
    if (stage.flags & STAGE_MEETS)
        channel_meet(meeting);
    FOR_EACH_SIGNALLER(first, stage.awaited > 0)
        transfers_await(current_script(), stage.number, stage.awaited);
    WARP_BARRIER();
    if (stage.drafts)
        script_draft(stage, index);
}

INLINE _Bool script_run_stages(u32 index, u32 round)
{
    struct block_state *s = state();
    const struct script_stage *stages = SCRIPT_ARRAY(struct script_stage, stages_at);
    u32 meetings = 0;
    NOT_UNROLLED
    for (u32 at = current_script()->waves[round]; at < current_script()->waves[round + 1]; at++) {
        struct script_stage stage = stages[at];
        meetings += stage.flags & STAGE_MEETS;
        if (THREAD_IS_SIGNALLER)
            script_signal(stage, index, s->network.meetings + meetings);
        NOT_UNROLLED
        for (u32 i = THREAD_INDEX / WARP; THREAD_IS_WORKER && i < stage.tasks; i += WARPS)
            task_run(SCRIPT_ARRAY(struct script_task, steps_at)[stage.first_task + i]);
        if (stage.flags & STAGE_BARRIER && !block_goes_on())
            return 0;
    }
    FOR_EACH_LOGGER(first, meetings > 0)
        s->batch.comm->steps[channel_of(0, 0).number] = s->network.meetings + meetings;
    return 1;
}

_Static_assert(STAGE_MEETS == 1, "it is counted");

/* It ends with a barrier behind its last wait. */
INLINE void script_run(struct channel channel)
{
    const struct block_state *s = state();
    u32 index = channel.index;
    script_begin(channel);
    if (!block_goes_on())
        return;
    if (!s->batch.op_queue)
        batch_note_meeting(index);
    if (!script_run_stages(index, s->block - index) || !s->batch.op_queue)
        return;
    batch_note_meeting(s->block);
    berth_return();
}
