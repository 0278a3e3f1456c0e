/*
 * From expert ids to slots and rows. No thread of a kernel depends on another, and none takes a
 * place by an atomic count, so the order is always that of the sources, tokens and ids.
 * The includer defines fault_await().
 */
#pragma once

#include "kernels/arithmetic/vector.h"
#include "kernels/experts/job.h"

#define LOADS_AT_ONCE 8
#define AT(type, buffer) ((type *)job->at[buffer])

/* A kernel's n-th loop starts at its n-th block, so that short ones run side by side. */
INLINE u32 share_start(const struct experts_job *job, u32 thread, u32 n)
{
    return (thread + job->threads - n * EXPERTS_BLOCK_THREADS % job->threads) % job->threads;
}

// NOLINTBEGIN(bugprone-macro-parentheses): `index` is a name
#define FOR_EACH_SHARE(n, index, count)                                                            \
    for (u32 index = share_start(job, thread, n); index < (count); index += job->threads)
// NOLINTEND(bugprone-macro-parentheses)

INLINE u32 lesser(u32 a, u32 b)
{
    return a < b ? a : b;
}

/* Of every `stride`-th number before `end`. A GPU would otherwise wait for each load in turn. */
INLINE u32 numbers_sum(const u32 *numbers, u32 first, u32 end, u32 stride)
{
    u32 sum = 0;
    for (u32 at = first; at < end; at += LOADS_AT_ONCE * stride) {
        u32 held[LOADS_AT_ONCE];
        UNROLLED
        for (u32 i = 0; i < LOADS_AT_ONCE; i++)
            held[i] = numbers[lesser(at + i * stride, end - 1)];
        UNROLLED
        for (u32 i = 0; i < LOADS_AT_ONCE; i++)
            sum += at + i * stride < end ? held[i] : 0;
    }
    return sum;
}

INLINE struct experts_header *record_of(const struct experts_job *job, u32 rank)
{
    return (struct experts_header *)(job->at[AT_HANDLE] + (u64)rank * job->record_bytes);
}

INLINE struct experts_entry *record_entries(const struct experts_job *job, u32 rank)
{
    return (struct experts_entry *)(record_of(job, rank) + 1);
}

INLINE u32 *record_counts(const struct experts_job *job, u32 rank)
{
    return (u32 *)(record_entries(job, rank) + job_entries(job));
}

INLINE _Bool job_is_halted(const struct experts_job *job)
{
    return __atomic_load_n(AT(u32, AT_HALTED), __ATOMIC_RELAXED);
}

/* Only a call's first fault is reported. */
INLINE void fault_raise(const struct experts_job *job, enum fault_kind kind, u32 where,
                        __INT64_TYPE__ found, __INT64_TYPE__ allowed)
{
    struct experts_flags *flags = AT(struct experts_flags, AT_FLAGS);
    flags->spoiled = 1;
    if (__atomic_fetch_add(&flags->has_fault, 1, __ATOMIC_RELAXED) || job_is_halted(job))
        return;
    *AT(struct experts_fault, AT_FAULT) = (struct experts_fault){found, allowed, where, FAULT_NONE};
    fault_await(job, kind);
}

/* --- Before the allgather --- */

INLINE __INT64_TYPE__ id_load(const struct experts_job *job, u32 index)
{
    return job->wide_ids ? AT(const __INT64_TYPE__, AT_IDS)[index] : AT(const int, AT_IDS)[index];
}

/* Counts a segment's ids of one expert, from `count` on. With `entries`, it notes their places. */
INLINE u32 expert_walk(const struct experts_job *job, u32 first, u32 end, u32 expert, u32 count,
                       struct experts_entry *entries)
{
    for (u32 i = first * job->terms[TERM_TOP_K]; i < end * job->terms[TERM_TOP_K]; i++) {
        _Bool matches = id_load(job, i) == expert;
        if (entries && matches) {
            entries[i].expert = expert;
            entries[i].in_expert = count;
        }
        count += matches;
    }
    return count;
}

/* The same for a rank, or for node `key - size`. These count a token once. */
INLINE u32 destination_walk(const struct experts_job *job, u32 first, u32 end, u32 key, u32 count,
                            struct experts_entry *entries)
{
    const struct rank_place *places = AT(const struct rank_place, AT_PLACES);
    u32 top_k = job->terms[TERM_TOP_K], own = job->own_experts;
    for (u32 token = first; token < end; token++) {
        _Bool any = 0;
        for (u32 i = token * top_k; i < (token + 1) * top_k; i++) {
            u64 id = (u64)id_load(job, i);
            _Bool matches = key < job->size ? id - (u64)key * own < own
                                            : id < job->terms[TERM_EXPERTS] &&
                                                  places[(u32)id / own].node == key - job->size;
            if (entries && matches)
                *(key < job->size ? &entries[i].in_rank : &entries[i].in_node) = (u16)count;
            any |= matches;
        }
        count += any;
    }
    return count;
}

INLINE u32 segment_walk(const struct experts_job *job, u32 segment, u32 key, u32 count,
                        struct experts_entry *entries)
{
    u32 first = segment * job->segment_tokens,
        end = lesser(first + job->segment_tokens, job->token_count);
    u32 experts = job->terms[TERM_EXPERTS];
    return key < experts ? expert_walk(job, first, end, key, count, entries)
                         : destination_walk(job, first, end, key - experts, count, entries);
}

INLINE void header_write(const struct experts_job *job)
{
    struct experts_header *header = job_header(job, job->rank);
    UNROLLED
    for (u32 term = 0; term < TERM_COUNT; term++)
        header->terms[term] = job->terms[term];
    header->terms[TERM_ROUTING] = job->routes ? 0 : record_of(job, 0)->number;
    header->number = job->number;
    header->token_count = job->token_count;
    header->measures = job->measures;
    header->window = job->window;
    *AT(struct experts_flags, AT_FLAGS) = (struct experts_flags){0};
}

INLINE void segments_count(const struct experts_job *job, u32 thread)
{
    u32 keys = job_keys(job);
    FOR_EACH_SHARE(0, i, job_segments(job) * keys)
    AT(u32, AT_SEGMENTS)[i] = segment_walk(job, i / keys, i % keys, 0, 0);
    FOR_EACH_SHARE(1, first, 1)
    header_write(job);
}

INLINE void entry_check(const struct experts_job *job, u32 index, struct experts_entry *entry)
{
    u32 token = index / job->terms[TERM_TOP_K], experts = job->terms[TERM_EXPERTS];
    __INT64_TYPE__ id = token < job->token_count ? id_load(job, index) : -1;
    if ((u64)id >= experts)
        *entry = (struct experts_entry){.expert = NO_EXPERT};
    if ((u64)id >= experts && id != -1)
        fault_raise(job, FAULT_ID, token, id, experts);
}

INLINE void record_write(const struct experts_job *job, u32 thread)
{
    const u32 *counts = AT(const u32, AT_SEGMENTS);
    struct experts_entry *entries = record_entries(job, job->rank);
    u32 keys = job_keys(job), segments = job_segments(job);
    FOR_EACH_SHARE(0, i, segments * keys)
    {
        u32 segment = i / keys, key = i % keys;
        if (!counts[i] && segment + 1 < segments)
            continue;
        u32 before = numbers_sum(counts, key, i, keys);
        if (segment + 1 == segments)
            record_counts(job, job->rank)[key] = before + counts[i];
        segment_walk(job, segment, key, before, entries);
    }
    FOR_EACH_SHARE(1, i, job_entries(job))
    entry_check(job, i, &entries[i]);
}

INLINE float *note_weights(const struct experts_job *job, u32 rank)
{
    return (float *)(job_header(job, rank) + 1);
}

INLINE void note_write(const struct experts_job *job, u32 thread)
{
    FOR_EACH_SHARE(0, i, job->terms[TERM_COMBINES] ? job->token_count * job->terms[TERM_TOP_K] : 0)
    note_weights(job, job->rank)[i] = job->at[AT_WEIGHTS] ? AT(const float, AT_WEIGHTS)[i] : 1;
    FOR_EACH_SHARE(1, first, 1)
    header_write(job);
}

/* --- After it --- */

/* The first term in which the rank differs from rank 0, or TERM_COUNT. */
INLINE u32 header_difference(const struct experts_job *job, u32 rank)
{
    u32 first = TERM_COUNT;
    UNROLLED
    for (u32 term = TERM_COUNT; term--;)
        first =
            job_header(job, rank)->terms[term] != job_header(job, 0)->terms[term] ? term : first;
    return first;
}

INLINE _Bool handle_fits(const struct experts_job *job)
{
    const u32 *terms = record_of(job, job->rank)->terms;
    return (terms[TERM_EXPERTS] == job->terms[TERM_EXPERTS]) &
           (terms[TERM_TOP_K] == job->terms[TERM_TOP_K]) &
           (terms[TERM_MAX_TOKENS] == job->terms[TERM_MAX_TOKENS]);
}

/* Each rank reports only itself. The others then wait for it, as for any late rank. */
INLINE void header_check(const struct experts_job *job, u32 rank)
{
    u32 term = header_difference(job, rank), routed = record_of(job, rank)->token_count;
    if (term < TERM_COUNT || (rank == 0 && job_is_halted(job)))
        AT(struct experts_flags, AT_FLAGS)->spoiled = 1;
    if (rank == job->rank && term < TERM_COUNT)
        fault_raise(job, FAULT_TERM, term, job_header(job, rank)->terms[term],
                    job_header(job, 0)->terms[term]);
    else if (rank == job->rank && !handle_fits(job))
        fault_raise(job, FAULT_HANDLE, 0, 0, 0);
    else if (rank == job->rank && routed != job->token_count)
        fault_raise(job, FAULT_TOKEN_COUNT, 0, job->token_count, routed);
}

INLINE u32 rows_padded(const struct experts_job *job, u32 rows)
{
    return (rows + job->row_multiple - 1) / job->row_multiple * job->row_multiple;
}

INLINE void rows_check(const struct experts_job *job, u32 rows)
{
    if (rows <= job->row_capacity)
        return;
    for (u32 rank = 0; rank < job->size; rank++)
        if (header_difference(job, rank) < TERM_COUNT)
            return;
    fault_raise(job, FAULT_ROWS, 0, rows, job->row_capacity);
}

/* For this rank's n-th expert. */
INLINE void expert_lay_out(const struct experts_job *job, u32 n)
{
    u32 row = 0, *first_rows = AT(u32, AT_FIRST_ROWS) + n;
    for (u32 first = 0; first < job->size; first += LOADS_AT_ONCE) {
        u32 counts[LOADS_AT_ONCE];
        UNROLLED
        for (u32 i = 0; i < LOADS_AT_ONCE; i++)
            counts[i] = record_counts(
                job, lesser(first + i, job->size - 1))[job->rank * job->own_experts + n];
        UNROLLED
        for (u32 i = 0; i < LOADS_AT_ONCE; i++) {
            if (first + i < job->size) {
                *first_rows = row;
                first_rows += job->own_experts;
                row += counts[i];
            }
        }
    }
    *first_rows = row;
    AT(u32, AT_PADDED_ROWS)[n] = rows_padded(job, row);
    if (job->at[AT_COUNTS])
        AT(u32, AT_COUNTS)[n] = row;
}

/* Lays out a link within the node, and returns how many slots it fills. */
INLINE u32 members_link_lay_out(const struct experts_job *job, u32 holder, u32 member)
{
    u32 key = job->terms[TERM_EXPERTS] + AT(const struct experts_link, AT_LINKS)[member].rank;
    u32 slots = 0;
    for (u32 source = 0; source < job->size; source++) {
        if (AT(const struct rank_place, AT_PLACES)[source].holder != holder)
            continue;
        AT(u32, AT_FIRST_SLOTS)[source * job->members + member] = slots;
        slots += record_counts(job, source)[key];
    }
    return slots;
}

INLINE void link_lay_out(const struct experts_job *job, u32 number)
{
    struct experts_link link = AT(const struct experts_link, AT_LINKS)[number];
    struct rank_place other = AT(const struct rank_place, AT_PLACES)[link.rank];
    u32 node_keys = job->terms[TERM_EXPERTS] + job->size;
    u32 slots = number < job->first_link[LINK_FROM_MEMBER]
                    ? members_link_lay_out(job, job->member, other.member)
                : number < job->first_link[LINK_TO_RELAY]
                    ? members_link_lay_out(job, other.member, job->member)
                : number < job->first_link[LINK_FROM_SOURCE]
                    ? record_counts(job, job->rank)[node_keys + other.node]
                    : record_counts(job, link.rank)[node_keys + job->node];
    _Bool measured = job->measures && job_header(job, link.rank)->measures;
    AT(u64, AT_LENGTHS)
    [number] = (u64)(measured ? lesser(slots, link.slots) : link.slots) * job->slot_bytes;
}

INLINE void layout_find(const struct experts_job *job, u32 thread)
{
    FOR_EACH_SHARE(0, rank, job->size)
    header_check(job, rank);
    FOR_EACH_SHARE(1, n, job->own_experts)
    expert_lay_out(job, n);
    FOR_EACH_SHARE(2, link, job->first_link[LINK_KINDS])
    link_lay_out(job, link);
    FOR_EACH_SHARE(3, row, job->at[AT_ORIGINS] ? job->row_capacity : 0)
    AT(int, AT_ORIGINS)[row] = -1;
}

INLINE void starts_find(const struct experts_job *job, u32 thread)
{
    FOR_EACH_SHARE(0, n, job->own_experts)
    {
        u32 start = numbers_sum(AT(const u32, AT_PADDED_ROWS), 0, n, 1);
        AT(u32, AT_STARTS)[n] = start;
        if (n + 1 == job->own_experts)
            rows_check(job, start + AT(const u32, AT_PADDED_ROWS)[n]);
    }
}
