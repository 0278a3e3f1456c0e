/*
 * Copies a token to the branches of a fork, or sums the branches. Sums are in float32, in the order
 * of the token's ids. A branch with one expert below it carries that expert's row as it is, and one
 * with more a weighted partial sum.
 *
 * The includer defines PEER_ADDRESS(), PACK_ALIGNMENT, whole_load(), whole_store(), pack_load(),
 * pack_store(), and below this header branches_fill().
 */
#pragma once

#include "kernels/arithmetic/convert.h"
#include "kernels/experts/routing.h"

/* Packs that a thread has in flight. */
#define SUM_DEPTH 2

enum piece { PIECE_VALUES, PIECE_SCALES, PIECES };

/* One end of a copy or a sum. */
struct branch {
    char *at[PIECES];
    float weight;
    u16 link;
    u16 experts; /* below it */
};

struct token_fork {
    struct branch stem;
    u32 count;
    _Bool is_passed;
    struct branch branches[EXPERTS_MOST_TOP_K];
};

/* Members that read a dispatch in place all read one copy of each token. */
INLINE _Bool slots_are_shared(const struct experts_job *job)
{
    return job->exports && !job->terms[TERM_COMBINES];
}

/* NULL if the peer has withdrawn it, after a failure. */
INLINE char *window_of(const struct experts_job *job, u32 member, u32 rank)
{
    if (rank == job->rank)
        return job->at[AT_WINDOW];
    u64 export = job_header(job, rank)->window & (job->exports - 1);
    u64 base = AT(const u64, AT_PEERS)[(u64)member * job->exports + export];
    return base ? PEER_ADDRESS(base) : 0;
}

INLINE struct branch slot_branch(const struct experts_job *job, u32 link, u32 slot, _Bool writes)
{
    struct experts_link other = AT(const struct experts_link, AT_LINKS)[link];
    _Bool in_place = !writes && job->exports && link < job->first_link[LINK_TO_RELAY];
    char *start =
        in_place ? window_of(job, link % job->members, other.rank) : link_memory(job, link, writes);
    if (!start)
        return (struct branch){0};
    start += in_place && !slots_are_shared(job) ? job->member * job->member_bytes : 0;
    start += (u64)lesser(slot, other.slots - 1) * job->slot_bytes;
    u32 scales = (job->row_bytes + SLOT_ALIGNMENT - 1) & -SLOT_ALIGNMENT;
    return (struct branch){{start, start + scales}, 1, (u16)link, 1};
}

/* `values` is AT_TOKENS or AT_ROWS, which their scales follow. */
INLINE struct branch caller_branch(const struct experts_job *job, enum experts_buffer values, u32 n)
{
    u64 scales = (u64)n * job->terms[TERM_SCALE_COUNT] * sizeof(float);
    return (struct branch){
        {job->at[values] + (u64)n * job->row_bytes, (char *)((u64)job->at[values + 1] + scales)},
        1,
        0,
        1};
}

/* Where a fork's item comes from. */
struct token_name {
    u32 source, token;
    u32 link; /* from the source, at a relay */
};

INLINE struct token_name token_name(const struct experts_job *job, u32 item)
{
    u32 group = item / job->terms[TERM_MAX_TOKENS],
        link = job->first_link[LINK_FROM_SOURCE] + group;
    return (struct token_name){job->fork == FORK_SOURCE ? job->rank
                               : job->fork == FORK_RELAY
                                   ? AT(const struct experts_link, AT_LINKS)[link].rank
                                   : group,
                               item % job->terms[TERM_MAX_TOKENS], link};
}

INLINE u32 slot_within_node(const struct experts_job *job, struct token_name name, u32 member,
                            struct experts_entry entry)
{
    if (slots_are_shared(job))
        return AT(const struct rank_place, AT_PLACES)[name.source].held *
                   job->terms[TERM_MAX_TOKENS] +
               name.token;
    return AT(const u32, AT_FIRST_SLOTS)[name.source * job->members + member] + entry.in_rank;
}

INLINE struct branch stem_find(const struct experts_job *job, struct token_name name,
                               struct experts_entry entry)
{
    if (job->fork == FORK_SOURCE)
        return caller_branch(job, AT_TOKENS, name.token);
    _Bool relays = job->fork == FORK_RELAY;
    u32 holder = AT(const struct rank_place, AT_PLACES)[name.source].holder;
    return slot_branch(job, relays ? name.link : job->first_link[LINK_FROM_MEMBER] + holder,
                       relays ? entry.in_node : slot_within_node(job, name, job->member, entry),
                       job->terms[TERM_COMBINES]);
}

/* Returns the new branch, or NULL if the entry is below one that the fork has already. */
INLINE struct branch *link_branch_add(const struct experts_job *job, struct token_fork *fork,
                                      struct token_name name, struct experts_entry entry,
                                      struct rank_place to)
{
    _Bool within = to.node == job->node;
    u32 link = !within ? job->first_link[LINK_TO_RELAY] + to.node - (to.node > job->node)
               : slots_are_shared(job) ? 0
                                       : to.member;
    NOT_UNROLLED
    for (u32 i = 0; i < fork->count; i++) {
        if (fork->branches[i].link == link) {
            fork->branches[i].experts++;
            fork->branches[i].weight = 1;
            return 0;
        }
    }
    fork->branches[fork->count] =
        slot_branch(job, link, within ? slot_within_node(job, name, link, entry) : entry.in_node,
                    !job->terms[TERM_COMBINES]);
    return &fork->branches[fork->count];
}

INLINE struct branch *row_branch_add(const struct experts_job *job, struct token_fork *fork,
                                     u32 source, struct experts_entry entry, u32 origin)
{
    u32 n = entry.expert - job->rank * job->own_experts;
    u32 row = AT(const u32, AT_STARTS)[n] +
              AT(const u32, AT_FIRST_ROWS)[source * job->own_experts + n] + entry.in_expert;
    if (row >= job->row_capacity)
        return 0;
    if (job->at[AT_ORIGINS])
        AT(u32, AT_ORIGINS)[row] = source * job_entries(job) + origin;
    fork->branches[fork->count] = caller_branch(job, AT_ROWS, row);
    return &fork->branches[fork->count];
}

/* Returns whether the token passes this fork. A source's always does. */
INLINE _Bool fork_find(const struct experts_job *job, u32 item, struct token_fork *fork)
{
    struct token_name name = token_name(job, item);
    struct experts_entry last = {0};
    u32 top_k = job->terms[TERM_TOP_K], experts = 0;
    _Bool is_mapped = 1;
    fork->count = 0;
    NOT_UNROLLED
    for (u32 i = name.token * top_k; i < (name.token + 1) * top_k; i++) {
        struct experts_entry entry = record_entries(job, name.source)[i];
        u32 own = job->own_experts;
        if (job->fork == FORK_EXPERTS ? entry.expert - job->rank * own >= own
                                      : entry.expert >= job->terms[TERM_EXPERTS])
            continue;
        struct rank_place to = AT(const struct rank_place, AT_PLACES)[entry.expert / own];
        if (job->fork == FORK_RELAY && to.node != job->node)
            continue;
        struct branch *added = job->fork == FORK_EXPERTS
                                   ? row_branch_add(job, fork, name.source, entry, i)
                                   : link_branch_add(job, fork, name, entry, to);
        if (added && job->terms[TERM_COMBINES])
            added->weight = note_weights(job, name.source)[i];
        is_mapped &= !added || added->at[PIECE_VALUES];
        fork->count += added != 0;
        experts++;
        last = entry;
    }
    if (!experts && job->fork != FORK_SOURCE)
        return 0;
    fork->stem = stem_find(job, name, last);
    fork->stem.experts = job->fork == FORK_SOURCE ? 0 : (u16)experts;
    if (fork->stem.experts == 1)
        fork->branches[0].weight = 1; /* A fork above applies it. */
    return is_mapped && fork->stem.at[PIECE_VALUES];
}

/* --- Dispatch --- */

/* Copies a piece of the stem to all branches, or zeros if the stem has none. */
INLINE void branches_fill(const struct token_fork *fork, enum piece piece, u32 bytes, u32 lane,
                          u32 lanes);

/* The items after the tokens are the rows that may pad each expert's. */
INLINE _Bool padding_find(const struct experts_job *job, u32 n, struct token_fork *fork)
{
    u32 expert = n / job->row_multiple;
    u32 end = AT(const u32, AT_STARTS)[expert] +
              AT(const u32, AT_FIRST_ROWS)[job->size * job->own_experts + expert];
    u32 row = end + n % job->row_multiple;
    if (row >= lesser(rows_padded(job, end), job->row_capacity))
        return 0;
    fork->stem = (struct branch){0};
    fork->count = 1;
    fork->branches[0] = caller_branch(job, AT_ROWS, row);
    return 1;
}

INLINE u32 job_shares(const struct experts_job *job)
{
    return AT(const struct experts_flags, AT_FLAGS)->spoiled ? 0 : job->items * job->lanes;
}

INLINE void share_find(const struct experts_job *job, u32 share, struct token_fork *fork)
{
    u32 item = share / job->lanes, tokens = job->size * job->terms[TERM_MAX_TOKENS];
    fork->is_passed =
        item < tokens ? fork_find(job, item, fork) : padding_find(job, item - tokens, fork);
}

/*
 * Returns the share's fork, or NULL if nothing passes it. A warp's threads all have the same one,
 * and keep it in shared memory: the rows would push copies of their own out of the cache.
 */
INLINE const struct token_fork *share_fork(const struct experts_job *job, u32 share,
                                           struct token_fork *fork)
{
#ifdef WARP_BARRIER
    struct block_forks {
        struct token_fork of[EXPERTS_BLOCK_THREADS / EXPERTS_WARP];
    };
    fork = &BLOCK_SHARED(struct block_forks)->of[THREAD_INDEX / EXPERTS_WARP];
    WARP_BARRIER();
    if (THREAD_INDEX % EXPERTS_WARP == 0)
        share_find(job, share, fork);
    WARP_BARRIER();
#else
    share_find(job, share, fork);
#endif
    return fork->is_passed ? fork : 0;
}

INLINE void rows_spread(const struct experts_job *job, u32 thread)
{
    u32 shares = job_shares(job);
    for (u32 share = thread; share < shares; share += job->threads) {
        struct token_fork own;
        const struct token_fork *fork = share_fork(job, share, &own);
        u32 lane = share % job->lanes;
        if (!fork)
            continue;
        branches_fill(fork, PIECE_VALUES, job->row_bytes, lane, job->lanes);
        if (job->terms[TERM_SCALE_COUNT])
            branches_fill(fork, PIECE_SCALES, job->terms[TERM_SCALE_COUNT] * sizeof(float), lane,
                          job->lanes);
    }
}

/* --- Combine --- */

INLINE _Bool branch_is_wide(const struct experts_job *job, enum format format,
                            const struct branch *branch)
{
    return format_is_narrow(format) && job->wide_partials && branch->experts > 1;
}

/* A whole pack of elements from `at` on, or only that element. */
INLINE struct parts values_load(enum format format, _Bool wide, _Bool whole, const char *row,
                                u32 at)
{
    u32 size = wide ? sizeof(float) : format_size(format);
    row += (u64)at * size;
    vector first = whole ? whole_load(row) : pack_load(row, size);
    if (!wide)
        return pack_widen(format, first);
    return whole ? parts_from_memory_order(format,
                                           (struct parts){{first, whole_load(row + VECTOR_BYTES)}})
                 : (struct parts){{first}};
}

INLINE void values_store(enum format format, _Bool wide, _Bool whole, char *row, u32 at,
                         struct parts values)
{
    u32 size = wide ? sizeof(float) : format_size(format);
    row += (u64)at * size;
    if (wide && whole) {
        values = parts_to_memory_order(format, values);
        whole_store(row + VECTOR_BYTES, values.part[1]);
    }
    vector first = wide ? values.part[0] : pack_narrow(format, values, 0);
    if (whole)
        whole_store(row, first);
    else
        pack_store(row, size, first, 0);
}

/* Adds a branch's elements at each of the places. All loads come first, to be in flight at once. */
INLINE void branch_add(enum format format, _Bool wide, _Bool whole, const struct branch *branch,
                       const u32 places[SUM_DEPTH], struct parts sums[SUM_DEPTH])
{
    struct parts values[SUM_DEPTH];
    UNROLLED
    for (u32 d = 0; d < SUM_DEPTH; d++)
        values[d] = values_load(format, wide, whole, branch->at[PIECE_VALUES], places[d]);
    UNROLLED
    for (u32 d = 0; d < SUM_DEPTH; d++) {
        UNROLLED
        for (u32 k = 0; k < format_parts(format); k++)
            sums[d].part[k] =
                (vector)((f32s)sums[d].part[k] + (f32s)values[d].part[k] * branch->weight);
    }
}

/* Sums the elements from `first` to `end`. A thread that has too few does its last twice. */
INLINE void range_sum(const struct experts_job *job, enum format format, _Bool whole,
                      const struct token_fork *fork, u32 first, u32 end, u32 lane)
{
    u32 unit = whole ? VECTOR_BYTES / format_size(format) : 1, step = job->lanes * unit;
    NOT_UNROLLED
    for (u32 at = first + lane * unit; at < end; at += SUM_DEPTH * step) {
        struct parts sums[SUM_DEPTH] = {{{{0}}}};
        u32 places[SUM_DEPTH];
        UNROLLED
        for (u32 d = 0; d < SUM_DEPTH; d++)
            places[d] = at + d * step < end ? at + d * step : at;
        NOT_UNROLLED
        for (const struct branch *branch = fork->branches; branch < fork->branches + fork->count;
             branch++) {
            if (branch_is_wide(job, format, branch))
                branch_add(format, 1, whole, branch, places, sums);
            else
                branch_add(format, 0, whole, branch, places, sums);
        }
        UNROLLED
        for (u32 d = 0; d < SUM_DEPTH; d++) {
            if (branch_is_wide(job, format, &fork->stem))
                values_store(format, 1, whole, fork->stem.at[PIECE_VALUES], places[d], sums[d]);
            else
                values_store(format, 0, whole, fork->stem.at[PIECE_VALUES], places[d], sums[d]);
        }
    }
}

/* Whether whole packs can be used on that piece of all ends. */
INLINE _Bool fork_is_aligned(const struct token_fork *fork, enum piece piece)
{
    u64 all = (u64)fork->stem.at[piece];
    NOT_UNROLLED
    for (u32 i = 0; i < fork->count; i++)
        all |= (u64)fork->branches[i].at[piece];
    return all % PACK_ALIGNMENT == 0;
}

INLINE void fork_sum(const struct experts_job *job, enum format format,
                     const struct token_fork *fork, u32 lane)
{
    u32 hidden = job->terms[TERM_HIDDEN];
    u32 packed = fork_is_aligned(fork, PIECE_VALUES)
                     ? hidden - hidden % (VECTOR_BYTES / format_size(format))
                     : 0;
    range_sum(job, format, 1, fork, 0, packed, lane);
    range_sum(job, format, 0, fork, packed, hidden, lane);
}

INLINE void rows_sum(const struct experts_job *job, u32 thread)
{
    u32 shares = job_shares(job);
    for (u32 share = thread; share < shares; share += job->threads) {
        struct token_fork own;
        const struct token_fork *fork = share_fork(job, share, &own);
        if (!fork)
            continue;
        if (job->format == FORMAT_BFLOAT16)
            fork_sum(job, FORMAT_BFLOAT16, fork, share % job->lanes);
        else if (job->format == FORMAT_FLOAT16)
            fork_sum(job, FORMAT_FLOAT16, fork, share % job->lanes);
        else
            fork_sum(job, FORMAT_FLOAT32, fork, share % job->lanes);
    }
}
