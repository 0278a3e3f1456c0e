/*
 * The collectives that can be measured: how large each rank's buffers are, whose input ends up in
 * them, and how to call colld. The peers' benchmark uses all of this but the calls.
 */
#pragma once

#include "cli/bench/method/pattern.h"

/* What a rank's buffer holds of a message, which may be cut into one block per rank. */
enum buffer_shape { SHAPE_NONE, SHAPE_WHOLE, SHAPE_OWN_BLOCK, SHAPE_ALL_BLOCKS };

/* Whose input a rank receives. */
enum origin { ORIGIN_REDUCTION, ORIGIN_ROOT, ORIGIN_EACH_RANK, ORIGIN_PREVIOUS_RANK };

enum {
    BENCH_TO_ROOT = 1 << 0,  /* only the root receives */
    BENCH_UNEVEN = 1 << 1,   /* its blocks differ in size */
    BENCH_IN_PLACE = 1 << 2, /* it has an in-place form */
};

struct bench_operation;

struct bench_collective {
    const char *name;
    enum buffer_shape send, recv;
    enum origin origin;
    unsigned flags;
    coll_status (*call)(const struct bench_operation *operation);
};

/* One rank's call of a collective. Counts and offsets are in elements. */
struct bench_operation {
    const struct bench_collective *collective;
    int rank, ranks, root;
    coll_dtype dtype;
    coll_op op;

    /* Set by bench_operation_resize(). */
    size_t total;                  /* in the message; nccl-tests' size */
    size_t count;                  /* the call's count; for uneven blocks, their mean */
    size_t send_count, recv_count; /* in this rank's buffers */
    size_t *send_blocks, *recv_blocks;

    coll_comm *comm;
    void *send, *recv;
    const coll_call *call;
};

extern const struct bench_collective bench_collectives[];
extern const size_t bench_collective_count;

bool bench_collective_reduces(const struct bench_collective *collective);
bool bench_collective_has_root(const struct bench_collective *collective);

/* Bus bandwidth over algorithm bandwidth, as nccl-tests defines them. */
double bench_collective_bus_factor(const struct bench_collective *collective, int ranks);

/* Rounds bytes down to whole elements and blocks, but not to zero unless they are zero. */
bool bench_operation_resize(struct bench_operation *operation, uint64_t bytes);
void bench_operation_release(struct bench_operation *operation);

/* Where a buffer of this shape starts within the one that an in-place call uses. */
size_t bench_operation_in_place_offset(const struct bench_operation *operation,
                                       enum buffer_shape shape);

/* The output is these spans of the ranks' inputs, one after another. */
int bench_operation_span_count(const struct bench_operation *operation);
struct pattern_span bench_operation_span(const struct bench_operation *operation, int index);
