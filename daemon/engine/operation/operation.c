#include "daemon/engine/operation/operation.h"

#include "daemon/engine/operation/count_audit.h"
#include "daemon/engine/operation/engine_runner.h"
#include "daemon/engine/operation/link_share.h"
#include "daemon/engine/operation/planning.h"
#include "daemon/engine/operation/transfer.h"
#include "daemon/engine/state/failure.h"

#define SPARE_OPERATIONS 8

static struct engine_operation *spare_operations;
static uint32_t spare_count;

static void queue_note_all_arrived(struct engine_queue *queue)
{
    uint64_t now = clock_now();
    for (uint32_t i = 0; i < queue->member_queue_count; i++)
        queue->member_queues[i].timing.met = now;
}

static void operation_conclude_check(struct engine_operation *operation)
{
    engine_runner_stop(&operation->runners[PURPOSE_SIGNATURE_CHECK]);
    if (!signature_check_conclude(&operation->all, operation->queue))
        return;
    queue_note_all_arrived(operation->queue);
    operation->agreed = !operation->all.balance;
    /* Scratch is sized by this, and another node may have sent anything. */
    uint64_t longest = max_u64(operation->all.longest, operation->own.longest);
    if (!operation->agreed)
        count_audit_start(operation);
    else if (!operation->runners[PURPOSE_DATA].started)
        operation_start_data(operation, min_u64(longest, MAX_BUFFER_BYTES));
}

struct engine_operation *operation_start(struct engine_queue *queue)
{
    struct signature_summary own;
    if (!signature_check_begin(&own, queue))
        return NULL;
    struct engine_operation *operation = spare_operations;
    if (operation) {
        spare_operations = operation->next_spare;
        spare_count--;
    } else if (!(operation = calloc(1, sizeof *operation))) {
        engine_comm_fail_with(queue->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return NULL;
    }
    operation->queue = queue;
    /* The result can be ignored, since each step looks whether the shm segment has halted. */
    engine_comm_begin_use(queue->comm, USE_HOST);
    operation->own = own;
    operation->agreed = queue->placement->node_count == 1;
    queue->operations++;
    if (operation->agreed)
        queue_note_all_arrived(queue);
    else
        operation_start_signature_check(operation);
    if (operation->agreed || signature_traits(&own.first.signature)->counts != COUNTS_PRIVATE)
        operation_start_data(operation, own.longest);
    return operation;
}

bool operation_advance(struct engine_operation *operation)
{
    bool moved = engine_runner_advance(&operation->runners[PURPOSE_SIGNATURE_CHECK]);
    if (engine_runner_done(&operation->runners[PURPOSE_SIGNATURE_CHECK]))
        operation_conclude_check(operation);
    moved |= engine_runner_advance(&operation->runners[PURPOSE_AUDIT]);
    if (engine_runner_done(&operation->runners[PURPOSE_AUDIT]))
        count_audit_finish(operation);
    struct engine_runner *data = &operation->runners[PURPOSE_DATA];
    if (!engine_runner_advance(data))
        return moved;
    if (operation->queue->placement->node_count > 1)
        link_share_adjust(data);
    return true;
}

bool operation_succeeded(const struct engine_operation *operation)
{
    return operation->agreed && engine_runner_done(&operation->runners[PURPOSE_DATA]) &&
           !operation->queue->comm->failed;
}

bool operation_is_quiet(const struct engine_operation *operation)
{
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        if (operation->runners[purpose].outstanding)
            return false;
    return true;
}

static void operation_destroy(struct engine_operation *operation)
{
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        plan_clear(&operation->runners[purpose].plan);
    free(operation);
}

void operation_free(struct engine_operation *operation)
{
    if (!operation)
        return;
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        engine_runner_stop(&operation->runners[purpose]);
    engine_comm_end_use(operation->queue->comm, USE_HOST);
    charge_refund(&operation->charge);
    free(operation->audit);
    operation->audit = NULL;
    if (spare_count == SPARE_OPERATIONS) {
        operation_destroy(operation);
        return;
    }
    operation->next_spare = spare_operations;
    spare_operations = operation;
    spare_count++;
}

void operations_clear(void)
{
    while (spare_operations) {
        struct engine_operation *operation = spare_operations;
        spare_operations = operation->next_spare;
        operation_destroy(operation);
    }
    spare_count = 0;
    transfers_clear();
}
