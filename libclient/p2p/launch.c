#include "libclient/p2p/launch.h"

#include "gpu/api.h"
#include "libclient/p2p/staging.h"
#include "plan/gpu/work_list.h"
#include "proto/export_table.h"

/* How many of the first calls are on one op queue. */
static size_t queue_length(struct call *const *calls, size_t count)
{
    size_t length = 1;
    while (length < count && calls[length]->op_queue == calls[0]->op_queue)
        length++;
    return length;
}

size_t launch_capacity(struct call *const *calls, size_t count)
{
    const struct call *first_staged = NULL;
    uint32_t remote_peers[STRAND_COUNT] = {0};
    for (size_t index = 0; index < count; index++) {
        const struct call *call = calls[index];
        if (!call->op_queue->peers && (!index || call->op_queue != calls[index - 1]->op_queue) &&
            ++remote_peers[call_strand(call)] > MOST_REMOTE_PEERS)
            return index;
        if (first_staged && first_staged->op_queue != call->op_queue)
            first_staged = NULL;
        if (first_staged && call->spec.after >= first_staged->spec.place)
            return index;
        if (!first_staged && call->kernel.is_staged)
            first_staged = call;
    }
    return count;
}

static void call_describe(const struct call *call, struct device_call *described)
{
    const struct call_spec *spec = &call->spec;
    const struct coll_comm *comm = call->comm;
    uint32_t number = call->op_queue->number;
    uint64_t *header = described->header;
    if (op_queue_crosses_nodes(call->op_queue))
        plan_device_call_across(described, &comm->p2p->layout, &spec->signature, comm->local_ranks,
                                &call->kernel.across);
    else if (number != COLLECTIVE_OP_QUEUE && op_queue_peer(number) == comm->rank)
        plan_own_transfer(described, &comm->p2p->layout, &spec->signature);
    else
        plan_device_call(described, &comm->p2p->layout, &spec->signature);
    described->input = call->kernel.buffers[SIDE_INPUT];
    described->output = call->kernel.buffers[SIDE_OUTPUT];
    described->timeout_ms = (uint32_t)min_u64(spec->timeout_ms, UINT32_MAX);
    described->kept = (uint16_t)min_u64(spec->kept, NO_RANK);
    for (int side = 0; side < SIDE_COUNT; side++)
        if (signature_traits(&spec->signature)->counts != COUNTS_UNIFORM)
            described->bytes[side] = spec->shapes[side].count * dtype_size(spec->signature.dtype);
    header[HEADER_EXTRA] = call->kernel.factor ? (uintptr_t)call->kernel.factor : spec->factor;
    memcpy(&header[HEADER_OFFERS], call->kernel.offers, sizeof call->kernel.offers);
    described->flags |= (call->kernel.factor ? CALL_FACTOR_IS_ADDRESS : 0) |
                        (header[HEADER_OFFERS] ? CALL_OFFERS : 0);
    if (described->flags & CALL_PRIVATE_COUNTS)
        header[HEADER_EXTRA] = max_u64(described->bytes[SIDE_INPUT], described->bytes[SIDE_OUTPUT]);
    if (number != COLLECTIVE_OP_QUEUE)
        header[HEADER_EXTRA] = op_queue_receives(number) ? 0 : header[HEADER_OFFERS];
    if (described->algorithm == ALGORITHM_PLAN && call->kernel.across.script) {
        described->flags = (described->flags & ~CALL_OFFERS) | CALL_HAS_SCRIPT;
        header[HEADER_SCRIPT] = call->kernel.across.script;
    }
    if (!spec->length)
        return;
    described->flags |= CALL_MEASURED;
    header[HEADER_LENGTH] = (uintptr_t)spec->length;
    if (described->algorithm != ALGORITHM_PLAN)
        described->offered_chunk = 0;
}

uint32_t launch_rounds(const struct call *call)
{
    struct device_call described;
    call_describe(call, &described);
    return described.rounds;
}

static uint32_t call_peer_member(const struct call *call)
{
    const struct op_queue *op_queue = call->op_queue;
    if (op_queue->number == COLLECTIVE_OP_QUEUE)
        return call->comm->member;
    return op_queue->peers ? op_queue->peers[!op_queue->self].member : REMOTE_PEER;
}

static struct device_batch batch_begin(const struct call *call)
{
    uint8_t flags = BATCH_OF_HOST;
    if (call->stream.in_kernel)
        flags = (call->stream.capture ? BATCH_CAPTURED : 0) |
                (call->kernel.follows_host ? BATCH_FOLLOWS_HOST : 0) |
                (comm_poisons(call->comm) ? BATCH_POISONS : 0);
    return (struct device_batch){.comm = call->comm->device_comm,
                                 .ticket = (uint32_t)call->kernel.ticket,
                                 .op_queue = (uint16_t)call->op_queue->number,
                                 .peer = (uint8_t)call_peer_member(call),
                                 .flags = flags};
}

static void queue_add(struct work_list *list, struct call *const *calls, size_t count)
{
    bool staged = calls_are_staged(calls, count);
    uint32_t waited = calls[0]->spec.place; /* The calls before this place are done by now. */
    for (size_t i = 0; i < count; i++) {
        const struct call_spec *spec = &calls[i]->spec;
        struct device_call described;
        struct listed_call listed = {.call = &described,
                                     .signature = &spec->signature,
                                     .shapes = spec->shapes,
                                     .serial = staged ? 0 : calls[i]->kernel.serial,
                                     .waits = i && spec->after >= waited};
        waited = listed.waits ? spec->place : waited;
        call_describe(calls[i], &described);
        work_list_add(list, &listed);
    }
}

struct launch_census {
    uint32_t queues;
    uint32_t offering; /* op queues with nothing but offered sends, which need one block */
    uint32_t remote[STRAND_COUNT]; /* op queues whose peer is on another node */
    size_t extents;
};

static struct launch_census launch_count(struct call *const *calls, size_t count)
{
    struct launch_census census = {0};
    for (size_t first = 0, end; first < count; first = end) {
        bool offers = call_strand(calls[first]) == STRAND_SENDS;
        end = first + queue_length(calls + first, count - first);
        for (size_t i = first; i < end; i++) {
            const struct shape *shapes = calls[i]->spec.shapes;
            offers &= calls[i]->kernel.offers[SIDE_INPUT] != 0;
            for (int side = 0; side < SIDE_COUNT; side++)
                census.extents += shapes[side].extents ? shapes[side].blocks : 0;
        }
        census.queues++;
        census.offering += offers;
        census.remote[call_strand(calls[first])] += !calls[first]->op_queue->peers;
    }
    return census;
}

static uint32_t transfer_share(const struct call *call, struct launch_census census,
                               enum launch_kind kind)
{
    uint32_t blocks = call->comm->p2p->transfer_blocks / (kind == LAUNCH_ONE_DIRECTION ? 2 : 1);
    if (blocks <= census.queues || census.offering == census.queues)
        return 1;
    uint32_t share = (blocks - census.offering) / (census.queues - census.offering);
    uint32_t remote = call->op_queue->peers ? 0 : census.remote[call_strand(call)];
    return remote ? (uint32_t)min_u64(share, max_u64(REMOTE_BLOCKS / remote, 1)) : share;
}

int launch_calls(struct call *const *calls, size_t count, enum launch_kind kind, void *stream)
{
    struct launch_census census = launch_count(calls, count);
    CLEANUP(work_list_clear) struct work_list list;
    if (!work_list_init(&list, census.queues, count, census.extents))
        return API_OUT_OF_MEMORY;
    for (size_t first = 0, length; first < count; first += length) {
        const struct coll_comm *comm = calls[first]->comm;
        length = queue_length(calls + first, count - first);
        work_list_open(&list, batch_begin(calls[first]));
        if (kind != LAUNCH_ONLY_WAITS)
            queue_add(&list, calls + first, length);
        work_list_close(&list, &comm->p2p->layout, transfer_share(calls[first], census, kind),
                        shm_export_table(&comm->shm, comm->member)->bell ||
                            calls[first]->op_queue->number == op_queue_with(comm->rank, true));
    }
    u64 *uploaded = NULL;
    int error = work_list_needs_upload(&list)
                    ? staging_reserve_list(calls[0], list.count * sizeof *uploaded, &uploaded)
                    : 0;
    return error ? error
                 : gpu_program_run_direct(calls[0]->comm->device->program, list.words, list.count,
                                          census.queues, uploaded, stream);
}
