#include "daemon/engine/operation/transfer.h"

#include "daemon/engine/operation/nic_affinity.h"
#include "daemon/engine/state/failure.h"
#include "daemon/engine/state/thread.h"

#define SPARE_TRANSFERS 1024

struct transfer {
    struct net_transfer net;
    struct engine_runner *runner;
    uint32_t *pending;
    bool holds_streams; /* it uses memory that a rank's stream would overwrite once released */
    struct transfer *next_spare;
};

static struct transfer *spare_transfers;
static uint32_t spare_count;

static void transfer_done(struct net_transfer *net, bool delivered)
{
    struct transfer *transfer = CONTAINER_OF(net, struct transfer, net);
    struct engine_comm *comm = transfer->runner->queue->comm;
    --*transfer->pending;
    transfer->runner->outstanding--;
    if (transfer->holds_streams)
        engine_comm_end_use(comm, USE_GPU);
    /* The net says why in a moment, and no call may succeed meanwhile. */
    if (!delivered)
        transfer->runner->broken = true;
    engine_thread_wake(comm);
    if (spare_count == SPARE_TRANSFERS) {
        free(transfer);
        return;
    }
    transfer->next_spare = spare_transfers;
    spare_transfers = transfer;
    spare_count++;
}

static bool send_reads_stream_buffer(const struct engine_runner *runner, const struct work *work)
{
    const struct ref *ref = step_inputs(&runner->plan, work->step);
    return runner->purpose == PURPOSE_DATA && ref->buffer != BUFFER_SCRATCH &&
           runner->queue->member_queues[ref->member].current->request.flags & REQUEST_ON_STREAM;
}

bool transfer_start(struct engine_runner *runner, const struct work *work)
{
    const struct engine_queue *queue = runner->queue;
    struct transfer *transfer = spare_transfers;
    if (transfer) {
        spare_transfers = transfer->next_spare;
        spare_count--;
    } else if (!(transfer = malloc(sizeof *transfer))) {
        engine_comm_fail_with(queue->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return false;
    }
    bool sends = work->step->kind == STEP_SEND;
    uint32_t node = work->step->peer;
    uint64_t pair = (uint64_t)1 << 63 | (uint64_t)queue->pair[0] << 32 | queue->pair[1];
    size_t eager_bytes = runner->is_incast && !work->step->bundle ? queue->comm->incast_eager_bytes
                                                                  : NET_EAGER_BYTES;
    transfer->runner = runner;
    transfer->pending = work->pending;
    transfer->net = (struct net_transfer){
        .node = queue->is_pair ? queue->comm->rank_map->placement.node_of[queue->pair[node]] : node,
        .label = {.operation = queue->operations * PURPOSE_COUNT + runner->purpose,
                  .op_queue = queue->is_pair ? pair : 0,
                  .round = (uint32_t)work->round,
                  .tag = work->step->tag},
        .data = sends ? (void *)work->job.inputs[0] : work->job.outputs[0],
        .bytes = work->bytes,
        /* No node gets two operations ahead of another, so first rounds cannot pile up. */
        .eager = work->round == 0 && work->bytes <= eager_bytes,
        .done = transfer_done};
    if (!transfer->net.eager)
        nic_affinity_place(&transfer->net, runner, work->step);
    ++*work->pending;
    runner->outstanding++;
    transfer->holds_streams = transfer->net.memory != NET_MEMORY_HOST ||
                              (sends && send_reads_stream_buffer(runner, work));
    if (transfer->holds_streams && !engine_comm_begin_use(queue->comm, USE_GPU)) {
        transfer_done(&transfer->net, false);
        return false;
    }
    (sends ? net_send : net_receive)(queue->comm->net_comm, &transfer->net);
    return true;
}

void transfers_clear(void)
{
    while (spare_transfers) {
        struct transfer *transfer = spare_transfers;
        spare_transfers = transfer->next_spare;
        free(transfer);
    }
    spare_count = 0;
}
