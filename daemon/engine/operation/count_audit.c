#include "daemon/engine/operation/count_audit.h"

#include "daemon/engine/operation/engine_runner.h"
#include "daemon/engine/operation/planning.h"

static uint64_t *audit_counts(const struct engine_operation *operation, uint32_t index,
                              enum side side)
{
    return operation->audit + (size_t)(2 * index + side) * operation->queue->placement->size;
}

void count_audit_start(struct engine_operation *operation)
{
    struct engine_queue *queue = operation->queue;
    uint32_t size = queue->placement->size;
    operation->audit =
        calloc((size_t)queue->member_queue_count * SIDE_COUNT * size, sizeof(uint64_t));
    for (uint32_t index = 0; operation->audit && index < queue->member_queue_count; index++) {
        for (uint32_t rank = 0; rank < size; rank++)
            audit_counts(operation, index, SIDE_INPUT)[rank] =
                member_queue_count_with(queue, index, SIDE_INPUT, rank);
        for (int side = 0; side < SIDE_COUNT; side++)
            operation_bind(operation, index, side,
                           host_view(audit_counts(operation, index, side), size, 1));
    }
    struct signature signature = {.collective = COLLECTIVE_ALLTOALL, .dtype = COLL_UINT64};
    struct execution execution = {.views = operation->views,
                                  .arithmetic = {.dtype = COLL_UINT64},
                                  .count = 1,
                                  .chunk_bytes = round_bytes(&queue->comm->rank_map->placement)};
    bool planned =
        operation->audit && operation_plan(operation, PURPOSE_AUDIT, &signature, &execution);
    operation_start_runner(operation, PURPOSE_AUDIT, planned, &execution);
}

void count_audit_finish(struct engine_operation *operation)
{
    const struct engine_queue *queue = operation->queue;
    for (uint32_t index = 0; index < queue->member_queue_count; index++)
        for (uint32_t rank = 0; rank < queue->placement->size; rank++)
            if (!member_queue_expects(queue, index, rank,
                                      audit_counts(operation, index, SIDE_OUTPUT)[rank]))
                return;
    engine_runner_stop(&operation->runners[PURPOSE_AUDIT]);
}
