/*
 * What a range of bytes stands for: consecutive elements of one expression over the ranks' input
 * blocks. The expression is kept as three hashes, from coarse to fine, so that a wrong result can
 * be told to have the wrong operands, the wrong order or the wrong arithmetic.
 */
#pragma once

#include "base/util.h"
#include "kernels/reduce.h"

struct term {
    uint64_t operands;   /* the multiset of input blocks */
    uint64_t order;      /* the tree that combines them */
    uint64_t arithmetic; /* that tree with its ops, factors, divisors and roundings */
    uint64_t position;   /* bytes from the start of the block */
    uint32_t width;      /* of an element; 0 for memory that was never written */
};

/* One n-input reduction, apart from its inputs. */
struct formula {
    coll_dtype dtype;
    coll_op op;
    const uint64_t *factors;
    uint32_t divisor;
    uint32_t width; /* of the result */
    bool saturate;
};

struct term term_of_input(uint32_t rank, uint32_t block, coll_dtype dtype);

/* The inputs have one width and position. */
struct term term_reduce(const struct term *inputs, uint32_t count, const struct formula *formula);
