/*
 * Reads how far a member has come, and its last calls. Hosts write the queue heads and the rank
 * block's recorder, and kernels the kernel log. Each counts only its own calls, and these functions
 * put the two together. They trust nothing that they read, and any thread may call them.
 */
#pragma once

#include "proto/shm.h"

/* The op queue's calls in the gpu-direct lane. */
uint64_t shm_kernels_started(const struct shm *shm, uint32_t member, uint32_t op_queue);
uint64_t shm_kernels_finished(const struct shm *shm, uint32_t member, uint32_t op_queue);

/* The sequence number of the last call that the member has started, in any lane. */
uint64_t shm_seq_started(const struct shm *shm, uint32_t member, uint32_t op_queue);

/* How many calls it has finished, in all lanes. */
uint64_t shm_calls_finished(const struct shm *shm, uint32_t member, uint32_t op_queue);

/* The sequence number of the first call that it has started and not finished, or 0. */
uint64_t shm_seq_under_way(const struct shm *shm, uint32_t member, uint32_t op_queue);

/*
 * A launch's calls start and finish together. Of those under way, this is the first that a peer has
 * not started, or else the first of all; 0 if there is none.
 */
uint64_t shm_seq_awaited(const struct shm *shm, uint32_t member, uint32_t op_queue);

/* On all op queues. */
uint64_t shm_calls_started(const struct shm *shm, uint32_t member);
uint64_t shm_kernel_records(const struct shm *shm, uint32_t member);

/* The record of a call whose queue head has given it that number. */
struct call_record shm_record_of(const struct shm *shm, uint32_t member, uint32_t op_queue,
                                 const struct signature *signature, uint64_t host_seq,
                                 enum lane lane);

/* Copies the kernel log's record of that number. Returns false if it has none, or an invalid one.
 */
bool shm_kernel_record(const struct shm *shm, uint32_t member, uint64_t number,
                       struct call_record *record, struct kernel_record *whole);

/* Copies the member's last calls, the latest first. Returns how many. */
uint32_t shm_last_calls(const struct shm *shm, uint32_t member,
                        struct call_record records[SHM_RECORDER_CALLS]);

#define ANY_OP_QUEUE UINT32_MAX
#define ANY_SEQ 0

/* Finds the latest of those calls that fits. */
bool shm_find_call(const struct shm *shm, uint32_t member, uint32_t op_queue, uint64_t seq,
                   struct call_record *record);
