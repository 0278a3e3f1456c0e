/* The operations that can be measured: the shape of their buffers, and how to call them. */
#pragma once

#include "cli/bench/pattern.h"

/* What a rank's buffer holds of a message, which may be cut into one block per rank. */
enum shape { SHAPE_NONE, SHAPE_WHOLE, SHAPE_OWN_BLOCK, SHAPE_ALL_BLOCKS };

/* Whose input a rank receives. */
enum origin { ORIGIN_REDUCTION, ORIGIN_ROOT, ORIGIN_EACH_RANK, ORIGIN_PREVIOUS_RANK };

enum {
    COLLECTIVE_TO_ROOT = 1 << 0, /* only the root receives */
    COLLECTIVE_UNEVEN = 1 << 1,
    COLLECTIVE_IN_PLACE = 1 << 2, /* there is such a form */
};

struct operation;

struct collective {
    const char *name;
    enum shape send, recv;
    enum origin origin;
    unsigned flags;
    coll_status (*call)(const struct operation *operation);
};

/* One rank's call of a collective. Counts and offsets are in elements. */
struct operation {
    const struct collective *collective;
    int rank, ranks, root;
    coll_dtype dtype;
    coll_op op;

    /* Set by operation_resize(). */
    size_t total;                  /* in the message; nccl-tests' size */
    size_t count;                  /* the call's count; for uneven blocks, their mean */
    size_t send_count, recv_count; /* in this rank's buffers */
    size_t *send_blocks, *recv_blocks;

    coll_comm *comm;
    void *send, *recv;
    const coll_call *call;
};

extern const struct collective collectives[];
extern const size_t collective_count;

bool collective_reduces(const struct collective *collective);
bool collective_has_root(const struct collective *collective);

/* Bus bandwidth over algorithm bandwidth, as nccl-tests defines them. */
double collective_bus_factor(const struct collective *collective, int ranks);

/* Rounds bytes down to whole elements and blocks, but a message that has bytes keeps some. */
bool operation_resize(struct operation *operation, uint64_t bytes);
void operation_release(struct operation *operation);

/* Where a buffer of this shape starts within the one that an in-place call uses. */
size_t operation_in_place_offset(const struct operation *operation, enum shape shape);

/* The output is these spans of the ranks' inputs, one after another. */
int operation_span_count(const struct operation *operation);
struct pattern_span operation_span(const struct operation *operation, int index);
