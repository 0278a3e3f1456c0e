/*
 * Large collectives. A channel's chunks go through up to three stages, which all run in each step:
 *
 *   send     a chunk of the input, to the inboxes of the ranks that combine it;
 *   combine  what has arrived, into the output and, if the call is split, the receivers' inboxes;
 *   collect  the other workers' parts, if it is split.
 *
 * Each stage is BULK_LAG steps behind the one before. While the workers move one step's data, the
 * signallers tell the peers that the step before is done, and wait for theirs. That one counter
 * says both which slots are full and which are free, and its round trip is hidden.
 */
#pragma once

#include "kernels/direct/zero_copy.h"

enum stage { STAGE_SEND, STAGE_COMBINE, STAGE_COLLECT, STAGE_COUNT };

/* --- Routes --- */

INLINE u32 stage_lag(enum stage stage)
{
    return stage * BULK_LAG;
}

/* The ranks for which a stage has a route. One with several targets counts as this rank's. */
INLINE u32 stage_peers(const struct device_call *call, enum stage stage)
{
    u32 own = 1U << state()->table.rank, workers = call_workers(call);
    _Bool reduces = call->flags & CALL_REDUCES, sends = call->senders & own;
    if (stage == STAGE_SEND)
        return !sends                ? 0
               : call_fans_out(call) ? own
                                     : (workers ? workers : call->receivers) & ~(reduces ? own : 0);
    if (stage == STAGE_COMBINE)
        return reduces ? 0 : workers ? workers & own : call_receives_from(call) & ~own;
    return call->receivers & own && (reduces || !sends) ? workers & ~own : 0;
}

/* The first slot for the inputs (side 0) or for the results. */
INLINE char *bulk_slot(struct channel channel, u32 side, u32 sender, u32 receiver)
{
    const struct inbox_layout *layout = &state()->table.layout;
    return channel_mailbox(channel, sender, receiver) + mailbox_half(layout, 2) +
           (u64)(side * layout->chunk);
}

/* A sender that needs what it sends, such as a broadcast's root, writes its own output too. */
INLINE struct route route_find(struct channel channel, enum stage stage, u32 peer)
{
    const struct device_call *call = channel.call;
    u32 rank = state()->table.rank, own = 1U << rank, workers = call_workers(call);
    struct segment output = channel_segment(channel, call->chunk, 1, peer);
    if (stage == STAGE_SEND) {
        struct segment input = channel_segment(channel, call->chunk, 0, peer);
        _Bool keeps =
            !(call->flags & CALL_REDUCES) && call->receivers & own && (workers || peer == rank);
        return route_make(input.start, keeps ? output.start : 0,
                          (call_fans_out(call) ? call->receivers : 1U << peer) & ~own, input.bytes,
                          1);
    }
    _Bool forwards = stage == STAGE_COMBINE && workers;
    u32 sender = forwards ? (u32)__builtin_ctz(call->senders) : peer;
    struct route route = route_make(bulk_slot(channel, stage == STAGE_COLLECT, sender, rank),
                                    output.start, forwards ? workers & ~own : 0, output.bytes, 0);
    route.lag = (u8)stage_lag(stage);
    return route;
}

INLINE void stage_plan(struct channel channel, enum stage stage, u32 peer)
{
    struct block_state *s = state();
    u32 peers = stage_peers(channel.call, stage), first = 0, rank = s->table.rank;
    UNROLLED
    for (enum stage earlier = STAGE_SEND; earlier < stage; earlier++)
        first += bits_count(stage_peers(channel.call, earlier));
    if (peers >> peer & 1) // NOLINT(clang-analyzer-core.BitwiseShift): a node has at most 32
        s->routes[first + bits_place(peers, rank, peer)] = route_find(channel, stage, peer);
    if (peer == 0)
        s->schedule.stage_ends[stage] = (u8)(first + bits_count(peers));
}

/* The first step only sends. Whoever finds a route sets it out too, which saves a barrier. */
INLINE void first_step_plan(struct channel channel, u32 peer)
{
    struct block_state *s = state();
    struct bulk_step *step = &s->steps[0];
    u32 slot = slot_offset(RELAXED_LOAD(&s->batch.comm->steps[channel.number]));
    u32 peers = stage_peers(channel.call, STAGE_SEND);
    if (peers >> peer & 1) {
        u32 place = bits_place(peers, s->table.rank, peer);
        struct route route = s->routes[place] = route_find(channel, STAGE_SEND, peer);
        step->legs[place] = leg_of(route, 0, slot, channel.call->chunk);
    }
}

INLINE void first_step_count(const struct device_call *call)
{
    struct block_state *s = state();
    u32 routes = bits_count(stage_peers(call, STAGE_SEND));
    s->schedule.stage_ends[STAGE_SEND] = (u8)routes;
    s->steps[0].reduced_bytes = s->steps[0].summed_bytes = 0;
    step_count_tiles(&s->steps[0], routes, call->chunk);
}

/* A rank's routes lead either to the peers' inputs, or in a broadcast's worker to their results. */
INLINE void bulk_plan_peer(struct channel channel, u32 peer)
{
    const struct device_call *call = channel.call;
    u32 rank = state()->table.rank, own = 1U << rank, workers = call_workers(call);
    u32 outputs = !(call->flags & CALL_REDUCES) ? 0
                  : !workers                    ? call->receivers & own
                  : workers & own               ? call->receivers
                                                : 0;
    struct segment input = channel_segment(channel, call->chunk, 0, rank);
    if (peer != rank)
        state()->targets[peer] = bulk_slot(channel, !(call->senders & own), rank, peer);
    reduction_plan(peer, peer == rank ? input.start : bulk_slot(channel, 0, peer, rank),
                   peer == rank ? channel_segment(channel, call->chunk, 1, rank).start
                                : bulk_slot(channel, 1, rank, peer),
                   outputs, input.bytes);
}

OUT_OF_LINE void bulk_plan(u32 index, u32 half)
{
    struct block_state *s = state();
    struct channel channel = channel_of(index, half);
    const struct device_call *call = channel.call;
    u32 size = s->table.layout.size;
    FOR_EACH_IN(0, 32, peer, size)
        first_step_plan(channel, peer);
    FOR_EACH_IN(32, 32, peer, size)
        stage_plan(channel, STAGE_COMBINE, peer);
    FOR_EACH_IN(64, 32, peer, size)
        stage_plan(channel, STAGE_COLLECT, peer);
    FOR_EACH_IN(96, 32, peer, size)
        bulk_plan_peer(channel, peer);
    FOR_EACH_IN(128, 32, first, 1)
        first_step_count(call);
    FOR_EACH_LOGGER(first, 1) {
        struct schedule *schedule = &s->schedule;
        schedule->first = RELAXED_LOAD(&s->batch.comm->steps[channel.number]);
        schedule->sums = 0;
        schedule->index = index;
        schedule->half = half;
        schedule->is_zero_copy = 0;
        schedule->chunk = call->chunk;
        schedule->stride = call->channels * call->chunk;
        schedule->lag = stage_lag(call_workers(call) ? STAGE_COLLECT : STAGE_COMBINE);
        schedule->rounds =
            call->flags & CALL_PRIVATE_COUNTS ? private_rounds(schedule->stride) : call->rounds;
    }
}

/* --- Steps --- */

INLINE _Bool stage_has_chunk(enum stage stage, u32 step)
{
    return step - stage_lag(stage) < state()->schedule.rounds;
}

/* The stages that have a chunk in a step are next to each other. */
OUT_OF_LINE void bulk_advance(u32 step)
{
    const struct schedule *schedule = &state()->schedule;
    const u8 *ends = schedule->stage_ends;
    _Bool sends = stage_has_chunk(STAGE_SEND, step),
          combines = stage_has_chunk(STAGE_COMBINE, step);
    u32 first = sends ? 0 : ends[combines ? STAGE_SEND : STAGE_COMBINE];
    u32 end = stage_has_chunk(STAGE_COLLECT, step) ? ends[STAGE_COLLECT]
              : combines                           ? ends[STAGE_COMBINE]
              : sends                              ? ends[STAGE_SEND]
                                                   : first;
    copies_advance(step, first, end - first);
    reduction_advance(step, step - stage_lag(STAGE_COMBINE));
}

/*
 * A call's last steps do not wait for the peers, who may then be two rounds behind. The next call's
 * slots follow on, so its first steps need not wait either.
 */
OUT_OF_LINE void step_prepare_next(u32 step)
{
    const struct schedule *schedule = &state()->schedule;
    u32 working = schedule->rounds + schedule->lag;
    _Bool next_has_work = step + 1 < working && (schedule->rounds > 1 || step % BULK_LAG);
    FOR_EACH_LOGGER(each, step + 1 < working ? LOGGERS : 0)
        bulk_advance(step + 1);
    if (step && next_has_work)
        channel_meet(schedule->first + step);
}

INLINE _Bool call_needs_headers(const struct device_call *call)
{
    return call->flags & (CALL_OFFERS | CALL_PRIVATE_COUNTS);
}

INLINE _Bool bulk_run_steps(void)
{
    struct block_state *s = state();
    const struct schedule *schedule = &s->schedule;
    NOT_UNROLLED
    for (u32 step = 0; step < schedule->rounds + schedule->lag; step++) {
        if (THREAD_IS_CONTROL)
            step_prepare_next(step);
        if (THREAD_IS_WORKER)
            bulk_step_run(step);
        if (step == 0 && !call_needs_headers(current_call()) && THREAD_IS_CONTROL)
            bulk_headers_receive(schedule->index, schedule->half);
        if (!block_goes_on())
            return 0;
        if (step == 0)
            batch_note_meeting(schedule->index);
    }
    FOR_EACH_LOGGER(first, 1)
        s->batch.comm->steps[channel_of(0, 0).number] =
            schedule->first + schedule->rounds + BULK_SLOTS;
    return 1;
}

INLINE _Bool bulk_run(u32 index, u32 half)
{
    const struct device_call *call = current_call();
    if (THREAD_IS_CONTROL)
        bulk_headers_send(index, half);
    if (call_needs_headers(call)) {
        bulk_headers_receive(index, half);
        if (!block_goes_on())
            return 0;
    }
    if (call->flags & CALL_OFFERS && all_ranks_offer())
        return channel_run_zero_copy(index, half);
    bulk_plan(index, half);
    BLOCK_BARRIER();
    FOR_EACH_LOGGER(first, state()->schedule.reduced_bytes > 0)
        reduction_choose_loop();
    WARP_BARRIER();
    return bulk_run_steps();
}

OUT_OF_LINE _Bool channel_run_bulk(u32 index, u32 half)
{
    return bulk_run(index, half);
}
