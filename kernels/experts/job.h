/*
 * What the host and the kernels of dispatch and combine agree on. The kernels only work on memory;
 * libclient/experts runs them between the communicator's ordinary calls.
 *
 * A token travels down a tree. Its *source* hands it to the members of its own node that need it,
 * and to one *relay* on each other node that does. A relay hands it to its members, and each member
 * copies it to its experts' rows. Each edge of that tree is a slot in a *link*. Combine goes up the
 * same tree, and sums at each fork.
 *
 * A call starts with an allgather. For a new routing each rank gives a *record*: a header, how many
 * tokens it has for each *key* (an expert, a rank or a node), and an entry for each expert id. The
 * handle is all ranks' records, from which every rank works out the slots that concern it. Other
 * calls gather *notes*: a header, and in a combine the weights.
 */
#pragma once

#include "kernels/arithmetic/recipe.h"

#define EXPERTS_MOST 4096
#define EXPERTS_MOST_TOP_K 32
#define EXPERTS_MOST_TOKENS 65536
#define EXPERTS_MOST_ENTRIES (1U << 19)    /* of one rank */
#define EXPERTS_MOST_ALL_TOKENS (1U << 23) /* of all ranks */
#define EXPERTS_MOST_HIDDEN (1U << 20)
#define EXPERTS_MOST_MULTIPLE 1024
#define EXPERTS_BLOCK_THREADS 256
#define EXPERTS_WARP 32
#define SLOT_ALIGNMENT 16

/* X(name, function). The build reads the names from here. */
#define FOR_EACH_EXPERTS_KERNEL(X)                                                                 \
    X(colld_experts_count, segments_count)                                                         \
    X(colld_experts_record, record_write)                                                          \
    X(colld_experts_note, note_write)                                                              \
    X(colld_experts_layout, layout_find)                                                           \
    X(colld_experts_starts, starts_find)                                                           \
    X(colld_experts_spread, rows_spread)                                                           \
    X(colld_experts_sum, rows_sum)                                                                 \
    X(colld_experts_poison, results_poison)

#define EXPERTS_ENUMERATOR(name, function) KERNEL_##name,
enum experts_kernel { FOR_EACH_EXPERTS_KERNEL(EXPERTS_ENUMERATOR) EXPERTS_KERNELS };

/* The forks of a token's tree, from the top. */
enum fork { FORK_SOURCE, FORK_RELAY, FORK_EXPERTS };

/* What all ranks must agree on in a call. */
enum term {
    TERM_COMBINES,
    TERM_ON_GPU,
    TERM_EXPERTS,
    TERM_TOP_K,
    TERM_HIDDEN,
    TERM_MAX_TOKENS,
    TERM_DTYPE,
    TERM_SCALE_COUNT,
    TERM_ROUTING, /* the number in rank 0's record of the handle; 0 for a new one */
    TERM_COUNT
};

struct experts_header {
    u32 terms[TERM_COUNT];
    u32 number; /* of the rank's routings */
    u32 token_count;
    u32 measures; /* it can send a link's filled slots alone */
    u64 window;   /* its export or region, if peers read it in place */
    u64 unused;
};

_Static_assert(sizeof(struct experts_header) == 64, "records and notes are multiples of it");

/* Each place counts the source's earlier tokens that have the same key. */
struct experts_entry {
    u32 expert : 13, in_expert : 19;
    u16 in_rank, in_node;
};

#define NO_EXPERT 0x1fff

struct rank_place {
    u16 node, member;
    u16 holder; /* the member of this node that is the source or the relay of its tokens */
    u16 held;   /* its place among that member's sources */
};

struct experts_link {
    u32 rank, slots;
};

/* The kinds of link, by the way that a dispatch goes. */
enum link_kind { LINK_TO_MEMBER, LINK_FROM_MEMBER, LINK_TO_RELAY, LINK_FROM_SOURCE, LINK_KINDS };

enum fault_kind { FAULT_NONE, FAULT_ID, FAULT_ROWS, FAULT_TERM, FAULT_HANDLE, FAULT_TOKEN_COUNT };

/* Why a kernel wants the communicator failed. It is in host memory. */
struct experts_fault {
    __INT64_TYPE__ found, allowed;
    u32 where; /* the token, or the term */
    u32 kind;  /* written last */
};

struct experts_flags {
    u32 spoiled; /* the call cannot go on */
    u32 has_fault;
};

/* The caller's buffers come first. Those that a call lacks are NULL. */
enum experts_buffer {
    AT_IDS,
    AT_WEIGHTS,
    AT_TOKENS,
    AT_TOKEN_SCALES,
    AT_ROWS,
    AT_ROW_SCALES,
    AT_COUNTS,
    AT_ORIGINS,
    AT_HANDLE,

    AT_PLACES,  /* struct rank_place [rank] */
    AT_LINKS,   /* struct experts_link [link] */
    AT_LENGTHS, /* u64 [link]: the bytes that cross it in this call */
    AT_FLAGS,
    AT_SEGMENTS,    /* u32 [segment][key] */
    AT_FIRST_SLOTS, /* u32 [source][member]: in the link from the source's holder to that */
    AT_FIRST_ROWS,  /* u32 [source, and the end][own expert]: among that expert's */
    AT_PADDED_ROWS, /* u32 [own expert] */
    AT_STARTS,      /* u32 [own expert]: its first row */
    AT_NOTES,
    AT_LANDING, /* [member]: what it has sent, unless that is read in place */
    AT_NETWORK, /* [link across nodes] */
    AT_WINDOW,  /* [member]: what this rank has for it */
    AT_PEERS,   /* u64 [member][export]: where the others' windows are mapped, or 0 */
    AT_FAULT,
    AT_HALTED, /* of the shm segment */
    AT_FAILED, /* of the device comm */
    EXPERTS_BUFFERS
};

#define CALLER_BUFFERS AT_PLACES

/* The kernels' one parameter. */
struct experts_job {
    char *at[EXPERTS_BUFFERS];
    u64 result_bytes[CALLER_BUFFERS]; /* 0 for an input */
    u64 member_bytes, network_bytes;  /* of one link */
    u64 window;
    u32 terms[TERM_COUNT];
    u32 number, token_count, measures;
    u32 rank, size, node, nodes, member, members;
    u32 first_link[LINK_KINDS + 1];
    u32 exports; /* of each member in AT_PEERS; a power of two */
    u32 own_experts, row_multiple, row_capacity;
    u32 segment_tokens; /* that one thread counts for one key */
    u32 record_bytes, note_bytes;
    u32 row_bytes, slot_bytes;
    u32 fork, items, lanes; /* so many threads share a token */
    u32 threads;
    u8 format;
    _Bool routes, wide_ids, wide_partials;
};

/* Keys are the experts, then the ranks, then the nodes if there are several. */
INLINE u32 job_keys(const struct experts_job *job)
{
    return job->terms[TERM_EXPERTS] + job->size + (job->nodes > 1 ? job->nodes : 0);
}

INLINE u32 job_segments(const struct experts_job *job)
{
    return (job->terms[TERM_MAX_TOKENS] + job->segment_tokens - 1) / job->segment_tokens;
}

INLINE u32 job_entries(const struct experts_job *job)
{
    return job->terms[TERM_MAX_TOKENS] * job->terms[TERM_TOP_K];
}

/* What this call has gathered from the rank. */
INLINE struct experts_header *job_header(const struct experts_job *job, u32 rank)
{
    return (struct experts_header *)(job->routes
                                         ? job->at[AT_HANDLE] + (u64)rank * job->record_bytes
                                         : job->at[AT_NOTES] + (u64)rank * job->note_bytes);
}

/* The link's slots in this rank's own memory, to write them or to read them. */
INLINE char *link_memory(const struct experts_job *job, u32 link, _Bool writes)
{
    if (link >= job->first_link[LINK_TO_RELAY])
        return job->at[AT_NETWORK] + (link - job->first_link[LINK_TO_RELAY]) * job->network_bytes;
    u32 member = link < job->members ? link : link - job->members;
    return (writes || member == job->member ? job->at[AT_WINDOW] : job->at[AT_LANDING]) +
           member * job->member_bytes;
}
