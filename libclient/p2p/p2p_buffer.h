/*
 * The memory of the gpu-direct lane. Each rank has a p2p buffer on its GPU that the others map, and
 * runs its part of a plan on its own stream. The daemon only checks that the calls agree, and lets
 * them start. That pays wherever the ranks' kernels can run at the same time, and is the only
 * choice where the daemon cannot use the GPU. The communicator owns the struct, which is constant
 * after the join.
 */
#pragma once

#include "libclient/comm/comm.h"

/*
 * A p2p buffer has a side for the inputs' rings, one for the outputs', and then the device plans'
 * counters. Calls that go step by step have a part of each side to themselves: a failure releases
 * their waits, and another rank's device plan may still be reading.
 */
#define P2P_BUFFER_BYTES (22 * MIB)
#define P2P_BUFFER_SLOT_BYTES (2 * MIB)
#define P2P_BUFFER_STEP_BYTES (RING_SLOTS * P2P_BUFFER_SLOT_BYTES)
#define P2P_BUFFER_DEVICE_PLAN_BYTES (P2P_BUFFER_SIDE_BYTES - P2P_BUFFER_STEP_BYTES)
#define P2P_BUFFER_MOST_CHANNELS 256
#define P2P_BUFFER_COUNTERS_BYTES                                                                  \
    (P2P_BUFFER_MOST_CHANNELS * sizeof(struct device_plan_counters) +                              \
     SHM_SYNC_POINTS * sizeof(uint64_t))
#define P2P_BUFFER_SIDE_BYTES ((P2P_BUFFER_BYTES - P2P_BUFFER_COUNTERS_BYTES) / SIDE_COUNT)

struct p2p_buffer {
    char *bases[KERNEL_MAX_OPERANDS];                        /* [member] */
    struct p2p_buffer_memory *memories[KERNEL_MAX_OPERANDS]; /* of the members in this process */
    uint32_t opened; /* a bit for each that came through IPC */
    struct counters *mapped_counters;
    struct flag *mapped_intact; /* this member's */
    uint64_t most_bytes;        /* larger calls are faster in the daemon's one kernel */
    uint32_t channels;         /* the most that a device plan has; 0 if there are no device plans */
    uint32_t waiting_channels; /* the most that may wait at a sync point */
    bool one_gpu;
};

static inline char *p2p_buffer_side(const struct p2p_buffer *p2p, uint32_t member, enum side side)
{
    return p2p->bases[member] + side * P2P_BUFFER_SIDE_BYTES;
}

static inline struct device_plan_counters *p2p_buffer_counters(const struct p2p_buffer *p2p,
                                                               uint32_t member)
{
    return (void *)p2p_buffer_side(p2p, member, SIDE_COUNT);
}

/* [sync point] */
static inline uint64_t *p2p_buffer_go_copies(const struct p2p_buffer *p2p, uint32_t member)
{
    return (void *)(p2p_buffer_counters(p2p, member) + P2P_BUFFER_MOST_CHANNELS);
}

/* The steps of p2p_set_up(), in order. Those that return a bool return whether they succeeded. */
bool p2p_buffer_export(struct coll_comm *comm);
bool p2p_buffer_zero_counters(struct coll_comm *comm);
void p2p_buffer_find_in_process(const struct coll_comm *comm);
bool p2p_buffer_import(struct coll_comm *comm);

/* Frees comm->p2p, and leaves it NULL. */
void p2p_buffer_clear(struct coll_comm *comm);

/* A device plan ends while peers may still read this rank's buffer, so leaving waits for them. */
void p2p_buffer_await_readers(struct coll_comm *comm);
