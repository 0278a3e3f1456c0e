/* One case, as data, and what it means. Nothing here is shared with colld's own tables. */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/rank.h"

enum operation {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTERV,
    BROADCAST,
    ALLGATHER,
    ALLGATHERV,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLTOALL,
    ALLTOALLV,
    SHIFT, /* each rank sends to the one `root` places on, in a group with its own receive */
    BARRIER,
    OPERATION_COUNT
};

enum role { SEND, RECV, ROLE_COUNT };

struct operation_traits {
    const char *name;
    bool reduces;
    bool root_only[ROLE_COUNT]; /* other ranks ignore this buffer */
    bool per_rank[ROLE_COUNT];  /* it has a block for each rank */
    bool varies[ROLE_COUNT];    /* a block's count depends on its sender, or its receiver */
    bool has_in_place_form;
};

extern const struct operation_traits operations[OPERATION_COUNT];

struct mode;

struct recipe {
    /* The same on all ranks. */
    enum operation operation;
    coll_dtype dtype;
    coll_op op;
    size_t count; /* of a block; where blocks vary, the most */
    int root;
    unsigned silent; /* ALLTOALLV: a bit for each rank that sends nothing */
    uint64_t seed;   /* 0 takes the next of the ranks' common sequence */

    /* Each rank's own choice. */
    const struct memory *memory[ROLE_COUNT]; /* NULL means malloc */
    unsigned misalignment[ROLE_COUNT];       /* bytes */
    const struct memory *factor_memory;
    const struct mode *mode; /* NULL blocks */
    bool in_place;           /* where the operation has such a form */
    bool scattered;          /* blocks that vary lie in reverse order, with gaps */
    bool null_if_unused;     /* pass NULL, not guarded memory, for a buffer that is ignored */
};

/* The blocks of one rank's buffer, in elements. */
struct blocks {
    int count;
    size_t counts[MAX_COMM_SIZE], offsets[MAX_COMM_SIZE];
    size_t span;
};

void recipe_blocks(const struct recipe *recipe, const struct test_rank *self, enum role role,
                   struct blocks *blocks);

/* Whose data a block of recv gets, unless the operation reduces. */
int recipe_sender(const struct recipe *recipe, const struct test_rank *self, int block);

/* Makes the call. The second of the calls is for the receive of a shift. */
coll_status recipe_call(const struct recipe *recipe, const struct test_rank *self, const void *send,
                        void *recv, const coll_call *const calls[ROLE_COUNT]);
