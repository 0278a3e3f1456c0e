/*
 * The arithmetic that every device must get right, to the bit. The caller supplies the function
 * that runs a reduction on the device under test.
 */
#pragma once

#include "base/error.h"
#include "kernels/reduce.h"

#define SELFTEST_ARENA_BYTES (4 * MIB)

/* Runs a job whose operands all lie in the first bytes of the arena. */
typedef coll_status selftest_runner(void *context, const struct reduce_job *job, char *arena,
                                    size_t bytes, struct error *err);

/* Compares every type and op, in several shapes, with the CPU's portable code. */
coll_status selftest_arithmetic(selftest_runner *run, void *context, struct error *err);
