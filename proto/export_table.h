/*
 * How ranks in the gpu-direct lane show each other the GPU allocations that kernels use in place.
 * Each member writes its own table, which follows its kernel log. The daemon never reads it.
 */
#pragma once

#include "proto/shm.h"

#define EXPORT_HANDLE_WORDS 8

struct export_entry {
    /* Odd while it is exported. It changes before and after the rest does, as in a seqlock. */
    _Atomic uint32_t generation;
    _Atomic uint64_t address; /* for members in the same process */
    /* Virtual memory is fetched from the daemon, where it is a deposit. The rest has a handle. */
    _Atomic uint64_t region, bytes;
    _Atomic uint64_t handle[EXPORT_HANDLE_WORDS];
};

struct export_table {
    _Atomic uint32_t bell; /* a futex, which peers raise when their entries change */
    struct export_entry entries[KERNEL_EXPORTS];
    /* The generation of each rank's entries that this member has acted on, times 2, plus 1 if
     * mapped. */
    _Atomic uint32_t followed[KERNEL_MAX_RANKS][KERNEL_EXPORTS];
};

_Static_assert(sizeof(struct kernel_log) + sizeof(struct export_table) <= KERNEL_LOG_BYTES,
               "the two share a section");

static inline struct export_table *shm_export_table(const struct shm *shm, uint32_t member)
{
    return (struct export_table *)((char *)shm_kernel_log(shm, member) +
                                   shm_kernel_log_bytes(shm->size)) -
           1;
}
