/* The arithmetic contract, spelled out one element at a time. Shares no code with the kernels. */
#pragma once

#include "kernels/reduce.h"

/* Means the same as reduce_on_cpu(). */
void reference_reduce(const struct reduce_job *job);

/* Seeded random elements. Floats are finite and vary in size, so the order of a sum shows. */
void reference_fill(void *data, size_t count, coll_dtype dtype, uint64_t seed);

/* The first element whose bits differ, NaN payloads aside, or count if there is none. */
size_t reference_first_difference(const void *a, const void *b, size_t count, coll_dtype dtype);

/* The value of a floating-point element, and the element that a result rounds to. */
double reference_decode(uint64_t bits, coll_dtype dtype);
uint64_t reference_encode(double value, coll_dtype dtype);
