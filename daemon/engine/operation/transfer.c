#include "daemon/engine/operation/transfer.h"

#include "daemon/device/scratch.h"
#include "daemon/engine/state/failure.h"
#include "daemon/engine/state/thread.h"

#define SPARE_TRANSFERS 1024
/* A tag's highest bits tell the runners of an operation apart, and the directions in a pair. */
#define TAG_PURPOSE_SHIFT 29
#define TAG_BACKWARDS (1U << 31)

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
    if (!delivered && net->pool)
        transfer->runner->user.scratch->spoiled = true;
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

/* A node is named by its first rank. */
static struct net_chunk work_chunk(const struct engine_runner *runner, const struct work *work)
{
    const struct engine_queue *queue = runner->queue;
    const struct engine_call *call = queue->member_queues[0].current;
    bool sends = work->step->kind == STEP_SEND;
    uint32_t own = engine_queue_comm_rank(queue, engine_queue_rank(queue, 0));
    uint32_t other =
        engine_queue_comm_rank(queue, placement_ranks(queue->placement, work->step->peer)[0]);
    uint32_t sender = sends ? own : other, receiver = sends ? other : own;
    uint32_t tag = work->step->tag | (uint32_t)runner->purpose << TAG_PURPOSE_SHIFT |
                   (queue->is_pair && sender != queue->pair[0] ? TAG_BACKWARDS : 0);
    return (struct net_chunk){
        .label = {call->seq, (uint32_t)work->round, tag, (uint16_t)sender, (uint16_t)receiver,
                  queue->is_pair},
        /* The signature check compares the calls, and has to get through when they differ. */
        .signature =
            runner->purpose == PURPOSE_DATA ? call->request.signature : (struct signature){0},
        .bytes = (uint32_t)work->bytes,
        .eager = work->round == 0};
}

/* Scratch is registered when a write first needs it. Other memory is only copied. */
static bool transfer_find_pool(struct net_transfer *transfer, const struct engine_runner *runner,
                               const struct step *step)
{
    struct scratch *scratch = runner->user.scratch;
    struct error err;
    if (step_inputs(&runner->plan, step)->buffer != BUFFER_SCRATCH ||
        (transfer->chunk.eager && transfer->chunk.bytes <= NET_EAGER_BYTES))
        return true;
    struct net_buffer buffer = {.data = (uint8_t *)scratch->base, .bytes = scratch->bytes};
    if (!scratch->pool && net_pool_create(engine_thread.net, &buffer, &scratch->pool, &err)) {
        const struct rank_map *rank_map = runner->queue->comm->rank_map;
        engine_comm_fail_with(runner->queue->comm, err.status, "\"%s\": node %s %s", rank_map->name,
                              rank_map->nodes[rank_map->self].name, err.text);
        return false;
    }
    transfer->pool = scratch->pool;
    return true;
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
    transfer->runner = runner;
    transfer->pending = work->pending;
    transfer->net =
        (struct net_transfer){.chunk = work_chunk(runner, work),
                              .data = sends ? (void *)work->job.inputs[0] : work->job.outputs[0],
                              .done = transfer_done};
    ++*work->pending;
    runner->outstanding++;
    transfer->holds_streams = sends && send_reads_stream_buffer(runner, work);
    if ((transfer->holds_streams && !engine_comm_begin_use(queue->comm, USE_GPU)) ||
        !transfer_find_pool(&transfer->net, runner, work->step)) {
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
