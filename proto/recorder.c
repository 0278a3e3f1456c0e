#include "proto/recorder.h"

_Static_assert(KERNEL_COLLECTIVES == COLLECTIVE_TRANSFER, "the kernel log has totals for each");

static const struct kernel_progress *progress_of(const struct shm *shm, uint32_t member,
                                                 uint32_t op_queue)
{
    static const struct kernel_progress none;
    return shm_has_kernel_logs(shm) ? log_progress(shm_kernel_log(shm, member), op_queue) : &none;
}

uint64_t shm_kernels_finished(const struct shm *shm, uint32_t member, uint32_t op_queue)
{
    return shm_read(&progress_of(shm, member, op_queue)->finished);
}

/* Different blocks write the two counts, so they may arrive in either order. */
uint64_t shm_kernels_started(const struct shm *shm, uint32_t member, uint32_t op_queue)
{
    return max_u64(shm_read(&progress_of(shm, member, op_queue)->started),
                   shm_kernels_finished(shm, member, op_queue));
}

uint64_t shm_seq_started(const struct shm *shm, uint32_t member, uint32_t op_queue)
{
    /* In this order, since a call that moves to a kernel gives up its place in the queue head. */
    uint64_t in_kernels = shm_kernels_started(shm, member, op_queue);
    return in_kernels + atomic_load(&shm_queue_head(shm, member, op_queue)->seq);
}

uint64_t shm_calls_finished(const struct shm *shm, uint32_t member, uint32_t op_queue)
{
    const struct queue_head *head = shm_queue_head(shm, member, op_queue);
    uint64_t seq = atomic_load(&head->seq);
    return seq - (seq && atomic_load(&head->taken)) + shm_kernels_finished(shm, member, op_queue);
}

uint64_t shm_seq_under_way(const struct shm *shm, uint32_t member, uint32_t op_queue)
{
    const struct queue_head *head = shm_queue_head(shm, member, op_queue);
    uint64_t finished = shm_kernels_finished(shm, member, op_queue);
    if (shm_kernels_started(shm, member, op_queue) > finished)
        return atomic_load(&head->seq) + finished + 1;
    return atomic_load(&head->taken) ? atomic_load(&head->seq) + finished : 0;
}

/* Only on one node does the shm segment show how far a kernel's peers are. */
uint64_t shm_seq_awaited(const struct shm *shm, uint32_t member, uint32_t op_queue)
{
    uint64_t first = shm_seq_under_way(shm, member, op_queue);
    uint64_t last = shm_seq_started(shm, member, op_queue), met = last;
    if (!first || first >= last || shm->members < shm->size)
        return first;
    if (op_queue != COLLECTIVE_OP_QUEUE)
        met = shm_seq_started(shm, op_queue_peer(op_queue), op_queue_opposite(op_queue, member));
    for (uint32_t peer = 0; op_queue == COLLECTIVE_OP_QUEUE && peer < shm->members; peer++)
        met = min_u64(met, shm_seq_started(shm, peer, op_queue));
    return met < last ? max_u64(first, met + 1) : first;
}

uint64_t shm_kernel_records(const struct shm *shm, uint32_t member)
{
    uint64_t records = 0;
    for (uint32_t op_queue = 0; shm_has_kernel_logs(shm) && op_queue < op_queue_count(shm->size);
         op_queue++)
        records = max_u64(records, shm_read(&progress_of(shm, member, op_queue)->records));
    return records;
}

uint64_t shm_calls_started(const struct shm *shm, uint32_t member)
{
    const struct rank_block *rank_block = &shm->rank_blocks[member];
    return atomic_load(&rank_block->calls) - atomic_load(&rank_block->withdrawn) +
           shm_kernel_records(shm, member);
}

struct call_record shm_record_of(const struct shm *shm, uint32_t member, uint32_t op_queue,
                                 const struct signature *signature, uint64_t host_seq,
                                 enum lane lane)
{
    struct call_record record = {*signature, host_seq, op_queue, lane, 0};
    uint32_t placement =
        atomic_load_explicit(&shm->rank_blocks[member].gpu_placement, memory_order_relaxed);
    if (placement == GPU_PLACEMENT_RANKS || placement == GPU_PLACEMENT_RANKS_SMALL) {
        record.seq += shm_kernels_finished(shm, member, op_queue);
        record.kernel_records = shm_kernel_records(shm, member);
    }
    return record;
}

static bool record_is_valid(const struct shm *shm, const struct call_record *record)
{
    return record->seq && record->signature.collective < COLLECTIVE_COUNT &&
           record->op_queue < op_queue_count(shm->size);
}

bool shm_kernel_record(const struct shm *shm, uint32_t member, uint64_t number,
                       struct call_record *record, struct kernel_record *whole)
{
    *whole = *(const volatile struct kernel_record *)&shm_kernel_log(shm, member)
                  ->records[(number - 1) % KERNEL_RECORDS];
    *record = (struct call_record){
        .seq = whole->seq, .op_queue = whole->op_queue, .lane = LANE_GPU_DIRECT};
    memcpy(&record->signature, whole->signature, sizeof record->signature);
    return whole->number == number && record_is_valid(shm, record);
}

uint32_t shm_last_calls(const struct shm *shm, uint32_t member,
                        struct call_record records[SHM_RECORDER_CALLS])
{
    const struct rank_block *rank_block = &shm->rank_blocks[member];
    uint64_t calls = atomic_load(&rank_block->calls), kernels = shm_kernel_records(shm, member);
    uint32_t count = 0;
    for (uint32_t tried = 0; tried < SHM_RECORDER_CALLS && (calls || kernels); tried++) {
        struct call_record *record = &records[count];
        struct kernel_record whole;
        *record = *(const volatile struct call_record *)&rank_block
                       ->recorder[(calls - 1) % SHM_RECORDER_CALLS];
        if (kernels && (!calls || kernels > record->kernel_records)) {
            count += shm_kernel_record(shm, member, kernels--, record, &whole);
        } else {
            calls--;
            count += record_is_valid(shm, record);
        }
    }
    return count;
}

bool shm_find_call(const struct shm *shm, uint32_t member, uint32_t op_queue, uint64_t seq,
                   struct call_record *record)
{
    struct call_record records[SHM_RECORDER_CALLS];
    for (uint32_t i = 0, count = shm_last_calls(shm, member, records); i < count; i++) {
        if ((op_queue == ANY_OP_QUEUE || records[i].op_queue == op_queue) &&
            (seq == ANY_SEQ || records[i].seq == seq)) {
            *record = records[i];
            return true;
        }
    }
    return false;
}
