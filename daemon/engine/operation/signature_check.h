/*
 * Checks that all ranks made the same call. Each node compares its own ranks. The nodes then
 * allreduce a summary, by an algorithm that depends on nothing that the ranks passed, so that it
 * completes even if they differ. On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

struct rank_signature {
    struct signature signature;
    uint32_t rank; /* in the communicator */
    uint32_t present;
};

struct signature_summary {
    struct rank_signature first, other; /* `other` is the first that differs */
    uint64_t longest;                   /* elements in a block */
    uint64_t balance;                   /* zero if all private counts sent are those expected */
};

/* Compares this node's calls, and sums them up. Fails the engine comm if they differ. */
bool signature_check_begin(struct signature_summary *summary, const struct engine_queue *queue);

/* The allreduce's operator. */
void signature_check_merge(struct signature_summary *merged, const struct signature_summary *left,
                           const struct signature_summary *right);

/* Fails the engine comm if the nodes' signatures differ. */
bool signature_check_conclude(const struct signature_summary *summary,
                              const struct engine_queue *queue);

/* The elements that a member queue's call sends to, or expects from, another rank of the queue. */
uint64_t member_queue_count_with(const struct engine_queue *queue, uint32_t index, enum side side,
                                 uint32_t other);

/* Fails the engine comm unless the member queue expects as many elements as the sender gives. */
bool member_queue_expects(const struct engine_queue *queue, uint32_t index, uint32_t sender,
                          uint64_t count);
