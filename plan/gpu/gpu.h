/*
 * Plans for the gpu-direct lane: how to divide the inboxes, and each call's algorithm and chunks.
 * These are pure functions of what all ranks agree on. kernels/direct says what a step does.
 */
#pragma once

#include "kernels/direct/work.h"
#include "proto/collective/collective.h"

/* The least favourable over all ranks. */
struct gpu_machine {
    uint32_t size;
    uint32_t sharers;    /* ranks on one GPU */
    uint32_t processors; /* of a GPU */
    uint32_t most_channels;
    bool pinned; /* the inboxes are in host memory */
};

/* A rank's share of the blocks that its GPU holds. */
uint32_t plan_room(const struct gpu_machine *machine);

struct inbox_layout plan_inbox(const struct gpu_machine *machine);

/* The same for a communicator of so many ranks across nodes. See node_most_bytes(). */
struct inbox_layout plan_inbox_across(const struct gpu_machine *machine, uint32_t ranks,
                                      uint64_t scratch_bytes);

/* Whether every rank can run a send and a receive for each peer, all at the same time. */
bool plan_allows_transfers(const struct gpu_machine *machine);

/* Fills in what follows from the signature. */
void plan_device_call(struct device_call *call, const struct inbox_layout *layout,
                      const struct signature *signature);

/* The same for a rank's send to itself, or its receive; and whether it may offer in a group. */
void plan_own_transfer(struct device_call *call, const struct inbox_layout *layout,
                       const struct signature *signature);
bool plan_offers_own(const struct signature *signature);

/* What a call across nodes has been planned as. */
struct call_across {
    uint64_t plan;
    uint64_t script; /* as in HEADER_SCRIPT, or 0 */
    uint32_t plan_bytes, chunk_bytes, waves, arithmetic;
};

/* The same for such a call. `local_ranks` are those of the members. */
void plan_device_call_across(struct device_call *call, const struct inbox_layout *layout,
                             const struct signature *signature, const uint32_t *local_ranks,
                             const struct call_across *across);

/* Whether a call is zero-copy if all ranks offer their buffers, and which of those peers use. */
bool plan_offers(const struct inbox_layout *layout, const struct signature *signature,
                 bool used[SIDE_COUNT]);
