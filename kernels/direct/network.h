/*
 * Calls across nodes. A block takes every n-th round of the rank's plan (plan/node/node.h), and
 * runs its stages one after another; the blocks together keep the network busy. In each stage the
 * workers copy and reduce. Meanwhile the signallers hand chunks to the daemon through the net
 * queue (proto/net_queue.h), meet the node's other ranks, and wait for what is due.
 */
#pragma once

#include "kernels/direct/log.h"
#include "kernels/direct/steps.h"

/* A poll of host memory takes many times as long as one of the GPU's. */
#define LOOK_BETWEEN_HOST_POLLS (LOOK_OFTEN > 16 ? LOOK_OFTEN / 16 : LOOK_OFTEN)

INLINE u32 berth_counter(u32 stage)
{
    return state()->network.berth * BERTH_COUNTER_BYTES + stage * (u32)sizeof(u64);
}

INLINE struct net_queue *plan_queue(const struct device_plan *plan)
{
    return (struct net_queue *)HOST_ADDRESS(plan->queue);
}

/* Returns the first one's number, once their entries are free. */
INLINE u32 commands_reserve(const struct device_plan *plan, u32 count)
{
    struct device_comm *comm = state()->batch.comm;
    u32 accepted = RELAXED_LOAD(&comm->net_accepted),
        first = GLOBAL_ADD(&comm->net_commands, count);
    if (!SELDOM(first + count - accepted > NET_QUEUE_COMMANDS))
        return first;
    for (u32 polls = 0; first + count - (accepted = RELAXED_LOAD(&plan_queue(plan)->accepted)) >
                            NET_QUEUE_COMMANDS &&
                        wait_goes_on(&polls, LOOK_BETWEEN_HOST_POLLS);)
        continue;
    RELAXED_STORE(&comm->net_accepted, accepted);
    return first;
}

/* `count` is the first word of its signature. */
INLINE struct draft draft_of(const struct device_plan *plan, struct device_transfer transfer,
                             u32 index, u64 count)
{
    const struct block_state *s = state();
    u32 pair = s->batch.op_queue, peer = pair ? (pair - 1) / 2 : transfer.peer;
    u32 offset = (s->network.berth - plan->first_berth) * plan->berth_bytes + transfer.offset;
    return (struct draft){{count, header_word(1), header_word(2), call_seq(index),
                           transfer.round | (u64)transfer.tag << 32,
                           offset | (u64)transfer.bytes << 32,
                           berth_counter(transfer.due) | (u64)plan->data.index << 32 |
                               (u64)plan->counters.index << 40 | (u64)peer << 48},
                          transfer.flags | (pair ? NET_TRANSFER : 0),
                          transfer.due};
}

INLINE u64 *command_words(const struct device_plan *plan, u32 number)
{
    return (u64 *)&plan_queue(plan)->commands[number % NET_QUEUE_COMMANDS];
}

INLINE void command_write(const struct device_plan *plan, u32 number, const struct draft *draft)
{
    u64 *words = command_words(plan, number);
    UNROLLED
    for (int i = 0; i < 6; i += 2)
        log_write(&words[i], draft->words[i], draft->words[i + 1]);
    RELAXED_STORE(&words[6], draft->words[6]);
}

/* The fence also covers the chunk, which the workers wrote before a barrier. */
INLINE void command_commit(const struct device_plan *plan, u32 number, u32 flags)
{
    u64 *last = &command_words(plan, number)[7];
    fence(0);
    RELAXED_STORE(last, flags | (u64)(number + 1) << 32);
}

INLINE struct draft *own_draft(void)
{
    return &state()->network.drafts[TEAM_PLACE(DIRECT_WORKERS)];
}

OUT_OF_LINE void command_draft(const struct step *step, u32 index, u32 number, u32 chunk)
{
    const struct device_plan *plan = current_plan();
    const struct device_call *call = current_call();
    struct round round = round_find(chunk);
    u64 block_count = step_block_count(step);
    u32 count = (u32)measure_count(&step->measure, &round, block_count);
    *own_draft() = draft_of(plan, step_transfer(plan, call, step, &round, number, count), index,
                            call->flags & CALL_PRIVATE_COUNTS ? block_count : header_word(0));
    if (!count && !step_runs_empty(step, &round))
        own_draft()->due = NO_COMMAND;
}

OUT_OF_LINE void command_post(void)
{
    const struct draft *draft = own_draft();
    if (draft->due == NO_COMMAND)
        return;
    u32 number = commands_reserve(current_plan(), 1);
    if (block_has_failed())
        return;
    command_write(current_plan(), number, draft);
    RELAXED_ADD(&state()->network.expected[draft->due], 1);
    command_commit(current_plan(), number, draft->flags);
}

_Static_assert(__builtin_offsetof(struct net_command, seq) == 24 &&
                   __builtin_offsetof(struct net_command, round) == 32 &&
                   __builtin_offsetof(struct net_command, offset) == 40 &&
                   __builtin_offsetof(struct net_command, pool) == 52 &&
                   __builtin_offsetof(struct net_command, peer) == 54 &&
                   __builtin_offsetof(struct net_command, number) == 60,
               "a command is written in words");

/* The counter is zero again for the berth's next round. */
INLINE void transfers_await(const struct device_plan *plan, u32 stage, u32 expected)
{
    u64 *counter = (u64 *)(HOST_ADDRESS(plan->counters.address) + berth_counter(stage));
    for (u32 polls = 0; load_acquire(counter, 0) < expected;)
        if (!wait_goes_on(&polls, LOOK_BETWEEN_HOST_POLLS))
            return;
    RELAXED_STORE(counter, 0);
}

OUT_OF_LINE void stage_await(u32 stage)
{
    u32 *expected = &state()->network.expected[stage];
    if (*expected)
        transfers_await(current_plan(), stage, *expected);
    *expected = 0;
}

/* Past the round's end, it is an empty one. */
INLINE struct device_stage plan_stage(u32 at, u32 end)
{
    return at < end ? *device_stage(current_plan(), at) : (struct device_stage){0};
}

INLINE void stage_draft(struct device_stage stage, u32 index, u32 number, u32 chunk)
{
    FOR_EACH_SIGNALLER(i, min32(stage.transfers, LOGGERS))
        command_draft(plan_step(stage.first + i), index, number, chunk);
}

/*
 * `met` says that the ranks have just met, by their headers. Working out a stage takes longer than
 * a small call's copies, so each team does that for the next while it would be idle.
 */
INLINE _Bool round_run(u32 index, u32 number, _Bool met)
{
    struct block_state *s = state();
    const struct device_plan *plan = current_plan();
    u32 waves = plan->layout.waves, chunk = waves > 1 ? number / waves : number;
    const u32 *wave = &plan->waves[number - chunk * waves];
    u32 at = wave[0] + (met && s->table.layout.size > 1), end = wave[1];
    struct share share = {0};
    _Bool prepared = 0;
    stage_draft(plan_stage(at, end), index, number, chunk);
    NOT_UNROLLED
    for (; at < end; at++) {
        struct device_stage stage = plan_stage(at, end);
        if (THREAD_IS_WORKER && stage.moves)
            stage_move(stage.first + stage.transfers, stage.moves, chunk,
                       prepared ? share : stage_prepare(stage, chunk));
        prepared = plan_stage(at + 1, end).moves && stage.flags & (STAGE_MEETS | STAGE_AWAITS);
        if (THREAD_IS_WORKER && prepared)
            share = stage_prepare(plan_stage(at + 1, end), chunk);
        FOR_EACH_SIGNALLER(i, stage.transfers) {
            if (SELDOM(i >= LOGGERS))
                command_draft(plan_step(stage.first + i), index, number, chunk);
            command_post();
        }
        if (stage.flags & STAGE_MEETS && THREAD_IS_CONTROL)
            channel_meet(s->network.meetings + 1);
        stage_draft(plan_stage(at + 1, end), index, number, chunk);
        if (stage.flags & STAGE_AWAITS && THREAD_IS_CONTROL) {
            WARP_BARRIER();
            FOR_EACH_SIGNALLER(first, 1)
                stage_await(stage.number);
        }
        if (!(stage.flags & STAGE_BARRIER))
            continue;
        BLOCK_BARRIER();
        _Bool failed = block_has_failed();
        FOR_EACH_LOGGER(first, stage.flags & STAGE_MEETS)
            s->network.meetings++;
        BLOCK_BARRIER();
        if (failed)
            return 0;
    }
    return 1;
}

/* Before a barrier. */
INLINE void plan_load(void)
{
    struct network_state *network = &state()->network;
    const struct device_call *call = current_call();
    const char *plan = HOST_ADDRESS(call->plan);
    _Bool fits = call->plan_bytes <= sizeof network->plan_copy;
    FOR_EACH_WORKER(pack, fits ? call->plan_bytes / VECTOR_BYTES : 0)
        aligned_store(&network->plan_copy[pack * VECTOR_BYTES],
                      inbox_load(plan + (u64)pack * VECTOR_BYTES, 1));
    FOR_EACH_LOGGER(stage, PLAN_MAX_STAGES)
        network->expected[stage] = 0;
    FOR_EACH_LOGGER(first, 1) {
        network->plan = (const struct device_plan *)(fits ? network->plan_copy : plan);
        network->longest = call->header[HEADER_COUNT];
    }
}

/* By one thread, between barriers. */
INLINE void berth_enter(const struct device_plan *plan, u32 berth)
{
    struct network_state *network = &state()->network;
    network->berth = plan->first_berth + berth;
    network->scratch = HOST_ADDRESS(plan->data.address) + (u64)berth * plan->berth_bytes;
}

/* With private counts, the node has as many rounds as its ranks' longest block needs. */
INLINE u32 collective_rounds(void)
{
    const struct device_call *call = current_call();
    if (!(call->flags & CALL_PRIVATE_COUNTS))
        return call->rounds;
    u64 chunks = (state()->network.longest + call->chunk - 1) >> __builtin_ctz(call->chunk);
    return (chunks ? (u32)chunks : 1) * current_plan()->layout.waves;
}

/* By one thread, between barriers. */
INLINE void channel_enter(struct channel channel)
{
    struct block_state *s = state();
    berth_enter(current_plan(), channel.number);
    s->network.inbox_offset = inbox_scratch(&s->table.layout, channel.number);
    s->network.meetings = RELAXED_LOAD(&s->batch.comm->steps[channel.number]);
}

INLINE void channel_leave(struct channel channel)
{
    FOR_EACH_LOGGER(first, 1)
        state()->batch.comm->steps[channel.number] = state()->network.meetings;
}

/* In a narrow batch it runs only the channel's first round. */
OUT_OF_LINE _Bool channel_run_plan(u32 index, u32 half)
{
    struct block_state *s = state();
    struct channel channel = channel_of(index, half);
    if (THREAD_IS_CONTROL)
        bulk_headers_send(index, half);
    plan_load();
    if (THREAD_IS_CONTROL)
        bulk_headers_receive(index, half);
    BLOCK_BARRIER();
    _Bool failed = block_has_failed();
    FOR_EACH_LOGGER(first, 1) {
        channel_enter(channel);
        if (channel.call->flags & CALL_PRIVATE_COUNTS)
            s->network.longest = longest_heard() >> element_shift();
    }
    BLOCK_BARRIER();
    if (failed)
        return 0;
    batch_note_meeting(index);
    NOT_UNROLLED
    for (u32 number = channel.place; number < collective_rounds();
         number += channel.call->channels) {
        if (!round_run(index, number, number == channel.place))
            return 0;
        if (SELDOM(!s->batch.width))
            break;
    }
    channel_leave(channel);
    return 1;
}

/* A later round of a narrow batch. Its block takes them in order, as other nodes may expect. */
OUT_OF_LINE _Bool channel_run_round(u32 index, u32 number)
{
    FOR_EACH_LOGGER(first, 1)
        channel_enter(channel_of(index, 0));
    BLOCK_BARRIER();
    if (!round_run(index, number, 0))
        return 0;
    channel_leave(channel_of(index, 0));
    return 1;
}

/* Takes any free berth of the plan's kind, so that memory follows the transfers under way. */
INLINE u32 berth_take(const struct device_plan *plan)
{
    u32 *taken = &state()->batch.comm->berths_taken[plan->first_berth];
    u32 berth = BLOCK_INDEX % TRANSFER_BERTHS;
    for (u32 polls = 0; __atomic_exchange_n(&taken[berth], 1, __ATOMIC_RELAXED) &&
                        wait_goes_on(&polls, LOOK_OFTEN);)
        berth = (berth + 1) % TRANSFER_BERTHS;
    fence(1);
    return berth;
}

INLINE void berth_return(void)
{
    const struct block_state *s = state();
    FOR_EACH_SIGNALLER(one, 1) {
        fence(0);
        RELAXED_STORE(&s->batch.comm->berths_taken[s->network.berth], 0);
    }
}

/* Runs every n-th round of a send or a receive, from `first` on. */
OUT_OF_LINE _Bool transfer_run_plan(u32 index, u32 first, u32 blocks)
{
    plan_load();
    BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(one, 1)
        berth_enter(current_plan(), berth_take(current_plan()));
    if (!block_goes_on())
        return 0;
    NOT_UNROLLED
    for (u32 number = first; number < current_call()->rounds; number += blocks) {
        if (!round_run(index, number, 0))
            return 0;
        batch_note_meeting(index + number - first);
    }
    berth_return();
    return 1;
}

/* The blocks take the batch's rounds in turn. */
OUT_OF_LINE void batch_run_remote_transfers(void)
{
    const struct block_state *s = state();
    u32 blocks = s->batch.width, next = s->block;
    NOT_UNROLLED
    for (u32 index = 0; s->block < blocks && index < s->batch.call_count; index++) {
        u32 rounds = CALL_FIELD(index, rounds);
        if (next < rounds) {
            call_select(index);
            if (!transfer_run_plan(index, next, blocks))
                return;
        }
        next = (next + blocks - rounds % blocks) % blocks;
    }
}
