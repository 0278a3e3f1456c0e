#include "libclient/p2p/launch.h"

#include "libclient/p2p/staging.h"

#define EXTENT_WORDS (sizeof(struct device_extent) / sizeof(uint64_t))

static uint32_t call_words(const struct call *call)
{
    uint32_t words = CALL_WORDS;
    for (int side = 0; side < SIDE_COUNT; side++)
        words +=
            call->spec.shapes[side].extents ? call->spec.shapes[side].blocks * EXTENT_WORDS : 0;
    return words;
}

/* The first of the calls that is on the same op queue as calls[index]. */
static size_t batch_leader(struct call *const *calls, size_t index)
{
    size_t first = 0;
    while (calls[first]->op_queue != calls[index]->op_queue)
        first++;
    return first;
}

size_t launch_capacity(struct call *const *calls, size_t count)
{
    uint32_t words = 0;
    for (size_t index = 0; index < count; index++) {
        const struct call *call = calls[index], *leader = calls[batch_leader(calls, index)];
        words += call_words(call) + (call == leader ? BATCH_WORDS : 0);
        if (words > WORK_WORDS || (call != leader && call->spec.after >= leader->spec.place))
            return index;
    }
    return count;
}

static void call_describe(const struct call *call, struct device_call *described)
{
    const struct call_spec *spec = &call->spec;
    const struct coll_comm *comm = call->comm;
    uint32_t number = call->op_queue->number;
    uint64_t *header = described->header;
    plan_device_call(described, &comm->p2p->layout, &spec->signature);
    described->input = call->kernel.buffers[SIDE_INPUT];
    described->output = call->kernel.buffers[SIDE_OUTPUT];
    described->logged_bytes = shapes_bytes(spec->shapes, spec->signature.dtype);
    described->timeout_ms = (uint32_t)min_u64(spec->timeout_ms, UINT32_MAX);
    described->kept = (uint8_t)min_u64(spec->kept, NO_RANK);
    if (number != COLLECTIVE_OP_QUEUE) {
        *(op_queue_receives(number) ? &described->receivers : &described->senders) = 1U
                                                                                     << comm->rank;
        described->totals = (uint8_t)(KERNEL_COLLECTIVES + number - 1);
    }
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
        header[HEADER_EXTRA] = described->senders ? header[HEADER_OFFERS] : 0;
}

static uint32_t extents_add(uint64_t *words, const struct call *call, enum side side)
{
    const struct shape *shape = &call->spec.shapes[side];
    size_t element = dtype_size(call->spec.signature.dtype);
    for (uint32_t block = 0; block < shape->blocks; block++) {
        *words++ = shape->extents[block].offset * element;
        *words++ = shape->extents[block].count * element;
    }
    return shape->blocks * EXTENT_WORDS;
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
                                 .blocks = 1,
                                 .op_queue = (uint8_t)call->op_queue->number,
                                 .flags = flags};
}

/* Adds the calls that are on the first one's op queue. */
static void batch_fill(struct device_batch *batch, uint64_t *words, struct call *const *calls,
                       size_t count, uint32_t batches)
{
    const struct inbox_layout *layout = &calls[0]->comm->p2p->layout;
    uint64_t blocks = 0;
    bool staged = false, lines = true, narrow = batch->op_queue == COLLECTIVE_OP_QUEUE;
    for (size_t i = 0; i < count; i++)
        batch->word_count += calls[i]->op_queue == calls[0]->op_queue ? CALL_WORDS : 0;
    for (size_t i = 0; i < count; i++) {
        const struct call *call = calls[i];
        struct device_call described;
        if (call->op_queue != calls[0]->op_queue)
            continue;
        call_describe(call, &described);
        for (int side = 0; side < SIDE_COUNT; side++) {
            if (!call->spec.shapes[side].extents || !call->spec.shapes[side].blocks)
                continue;
            described.extents[side] = batch->word_count;
            batch->word_count += extents_add(&words[batch->word_count], call, side);
        }
        if (batch->op_queue == COLLECTIVE_OP_QUEUE)
            blocks = max_u64(blocks, batch->call_count + described.channels);
        else
            blocks += described.rounds;
        memcpy(&words[batch->call_count++ * CALL_WORDS], &described, sizeof described);
        narrow &= described.channels == 1;
        lines &= described.flags & CALL_LINES;
        staged |= call_is_staged(call);
        batch->serial = staged ? 0 : call->kernel.serial;
    }
    batch->blocks = (uint32_t)(batch->op_queue == COLLECTIVE_OP_QUEUE
                                   ? min_u64(blocks, layout->channels)
                                   : plan_transfer_blocks(layout, blocks, batches));
    if ((batch->call_count == 1 || narrow) && lines && batch->blocks == blocks &&
        !(batch->flags & (BATCH_FOLLOWS_HOST | BATCH_OF_HOST)))
        batch->flags |= BATCH_IS_SIMPLE;
}

int launch_calls(struct call *const *calls, size_t count, enum launch_kind kind, void *stream)
{
    struct direct_work work;
    size_t leaders[WORK_BATCHES] = {0};
    work.batch_count = 0;
    for (size_t index = 0; index < count; index++)
        if (batch_leader(calls, index) == index)
            leaders[work.batch_count++] = index;
    uint32_t words = work.batch_count * BATCH_WORDS;
    for (uint32_t i = 0; i < work.batch_count; i++) {
        struct device_batch *batch = &work.batches[i];
        *batch = batch_begin(calls[leaders[i]]);
        if (kind != LAUNCH_ONLY_WAITS)
            batch_fill(batch, &work.words[words], calls + leaders[i], count - leaders[i],
                       (kind == LAUNCH_ONE_DIRECTION ? 2 : 1) * work.batch_count);
        batch->first_word = (uint16_t)words;
        words += batch->word_count;
    }
    return gpu_program_run_direct(calls[0]->comm->device->program, &work, words, stream);
}
