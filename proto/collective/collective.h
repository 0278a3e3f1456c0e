/*
 * What each collective means, as data, so that one planner and one set of checks serve them all.
 *
 * A rank has an input and an output buffer. Each is one *block*, or one block for each rank. Sender
 * s gives receiver r its input block r, or its only one. That is copied or reduced into r's output
 * block s, or its only one.
 */
#pragma once

#include "base/dtype.h"
#include "base/error.h"
#include "proto/collective/limits.h"

#include <string.h>

/* These numbers are part of the protocols. */
enum collective {
    COLLECTIVE_BARRIER,
    COLLECTIVE_ALLREDUCE,
    COLLECTIVE_REDUCE,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_GATHER,
    COLLECTIVE_SCATTER,
    COLLECTIVE_ALLTOALL,
    COLLECTIVE_REDUCE_SCATTERV,
    COLLECTIVE_ALLGATHERV,
    COLLECTIVE_GATHERV,
    COLLECTIVE_SCATTERV,
    COLLECTIVE_ALLTOALLV,
    COLLECTIVE_TRANSFER, /* send and receive: a collective of two, whose root is the sender */
    COLLECTIVE_COUNT
};

/* Which ranks have a buffer. */
enum party { PARTY_NONE, PARTY_ALL, PARTY_ROOT, PARTY_OTHERS };

enum counts {
    COUNTS_UNIFORM,
    COUNTS_PUBLIC,  /* they vary, and every rank knows them all */
    COUNTS_PRIVATE, /* they vary, and only the two ends of a block know its count */
};

/* A rank's two buffers. Used as an index. */
enum side { SIDE_INPUT, SIDE_OUTPUT, SIDE_COUNT };

struct collective_traits {
    const char *name;
    enum party party[SIDE_COUNT]; /* who has this buffer */
    bool per_rank[SIDE_COUNT];    /* it has a block per rank */
    bool reduces;
    enum counts counts;
};

extern const struct collective_traits collective_traits[COLLECTIVE_COUNT];

/* What all ranks must agree on. Unused fields are zero. */
struct signature {
    uint64_t count;   /* elements per block; for public counts the largest, for private ones 0 */
    uint32_t digest;  /* of the public counts, or of those of fused calls */
    uint32_t refused; /* how many of the rank's earlier calls on the op queue were refused */
    uint32_t root;
    uint8_t collective, dtype, op, reserved;
};

#define NO_BLOCK UINT32_MAX

/* Where a block of a variable-count buffer lies, in elements. */
struct extent {
    uint64_t offset, count;
};

/* How one buffer divides into blocks. */
struct shape {
    uint32_t blocks;              /* 0 if this rank has no such buffer */
    uint64_t count;               /* of every block, or with extents of the largest */
    const struct extent *extents; /* or NULL: the blocks follow each other */
};

static inline bool signature_equal(const struct signature *a, const struct signature *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

static inline const struct collective_traits *signature_traits(const struct signature *signature)
{
    return &collective_traits[signature->collective];
}

static inline bool party_includes(enum party party, uint32_t rank, uint32_t root)
{
    return party == PARTY_ALL || party == (rank == root ? PARTY_ROOT : PARTY_OTHERS);
}

static inline bool collective_is_rooted(const struct collective_traits *traits)
{
    return traits->party[SIDE_INPUT] == PARTY_ROOT || traits->party[SIDE_OUTPUT] == PARTY_ROOT;
}

/* The block of a rank's buffer that concerns the rank at the other end. */
static inline uint32_t collective_block(const struct collective_traits *traits, enum side side,
                                        uint32_t other)
{
    return traits->per_rank[side] ? other : 0;
}

static inline uint32_t signature_blocks(const struct signature *signature, enum side side,
                                        uint32_t rank, uint32_t size)
{
    const struct collective_traits *traits = signature_traits(signature);
    if (!party_includes(traits->party[side], rank, signature->root))
        return 0;
    return traits->per_rank[side] ? size : 1;
}

/* The most blocks that any rank's buffer has. */
static inline uint32_t signature_most_blocks(const struct signature *signature, uint32_t size)
{
    const struct collective_traits *traits = signature_traits(signature);
    return traits->per_rank[SIDE_INPUT] || traits->per_rank[SIDE_OUTPUT] ? size : 1;
}

static inline uint64_t shape_count(const struct shape *shape, uint32_t block)
{
    return shape->extents ? shape->extents[block].count : shape->count;
}

static inline uint64_t shape_offset(const struct shape *shape, uint32_t block)
{
    return shape->extents ? shape->extents[block].offset : block * shape->count;
}

static inline uint64_t shapes_longest(const struct shape shapes[SIDE_COUNT])
{
    return max_u64(shapes[SIDE_INPUT].count, shapes[SIDE_OUTPUT].count);
}

/* The size of a call, for statistics: the data in its larger buffer. */
uint64_t shapes_bytes(const struct shape shapes[SIDE_COUNT], coll_dtype dtype);

/* The bytes from a buffer's start to the end of its last block, or UINT64_MAX if far too many. */
uint64_t shape_span(const struct shape *shape, coll_dtype dtype);

/* Checks the type, the op and the root, for a communicator of size ranks. */
coll_status signature_validate(const struct signature *signature, uint32_t size, struct error *err);

/* "called allreduce with 512 float32, op sum". `global_root` is the root's number in its job. */
void signature_describe(const struct signature *signature, uint32_t global_root, char *text,
                        size_t size);

const char *dtype_name(unsigned dtype);
const char *op_name(unsigned op);
