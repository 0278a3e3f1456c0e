/*
 * What driver.c needs of a library. Each program links one back end. A back end that fails says why
 * and ends the process, and its launcher then ends the other ranks.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum backend_call_kind {
    CALL_ALLREDUCE,
    CALL_ALLGATHER,
    CALL_REDUCE_SCATTER,
    CALL_BROADCAST, /* from rank 0, in place: send is recv */
    CALL_ALLTOALL,
    CALL_SENDRECV, /* to the next rank, and from the one before */
};

/* Reductions are sums. Where a buffer has a block for each rank, count is that of one block. */
struct backend_call {
    enum backend_call_kind kind;
    float *send, *recv;
    size_t count;
    int next, previous;
};

/* The ranks may meet in folder, which is empty. */
void backend_start(const char *folder, int *rank, int *ranks);
void backend_stop(void);

/* Untimed: whatever the library lets an application set up once for many calls. */
void backend_prepare(const struct backend_call *call);

/* Makes the prepared call so many times, each after the last has ended. */
void backend_run(uint64_t calls);

void backend_barrier(void);

/* Replaces the values with all ranks' maximum, or else their sum. */
void backend_combine(double *values, size_t count, bool maximum);

#ifdef __cplusplus
}
#endif
