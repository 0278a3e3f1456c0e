#include "proto/request.h"

void request_encode(struct request_message *message, const struct request *request,
                    const struct shape shapes[SIDE_COUNT])
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        Colld__Buffer *buffer = &message->buffers[side];
        colld__buffer__init(buffer);
        buffer->region = request->buffers[side].region;
        buffer->offset = request->buffers[side].offset;
        buffer->slot_bytes = request->buffers[side].slot_bytes;
        buffer->count = request->buffers[side].count;
        buffer->n_extents = shapes[side].extents ? 2 * (size_t)shapes[side].blocks : 0;
        buffer->extents = (uint64_t *)shapes[side].extents;
    }
    Colld__Submit *submit = &message->submit;
    colld__submit__init(submit);
    submit->collective = request->signature.collective;
    submit->dtype = request->signature.dtype;
    submit->op = request->signature.op;
    submit->root = request->signature.root;
    submit->count = request->signature.count;
    submit->digest = request->signature.digest;
    submit->refused = request->signature.refused;
    submit->input = &message->buffers[SIDE_INPUT];
    submit->output = &message->buffers[SIDE_OUTPUT];
    submit->ticket = request->ticket;
    submit->timeout_ms = request->timeout_ms;
    submit->factor = request->factor;
    submit->op_queue = request->op_queue;
    submit->sync_point = request->sync_point;
    submit->id = request->id;
    submit->flags = request->flags;
}

static struct placed_buffer buffer_decode(const Colld__Buffer *buffer)
{
    if (!buffer)
        return (struct placed_buffer){0};
    return (struct placed_buffer){buffer->region, buffer->offset, buffer->slot_bytes,
                                  buffer->count};
}

void request_decode(struct request *request, const Colld__Submit *submit)
{
    *request = (struct request){
        .signature = {.count = submit->count,
                      .digest = submit->digest,
                      .refused = submit->refused,
                      .root = submit->root,
                      .collective = (uint8_t)min_u64(submit->collective, UINT8_MAX),
                      .dtype = (uint8_t)min_u64(submit->dtype, UINT8_MAX),
                      .op = (uint8_t)min_u64(submit->op, UINT8_MAX)},
        .buffers = {buffer_decode(submit->input), buffer_decode(submit->output)},
        .ticket = submit->ticket,
        .timeout_ms = submit->timeout_ms,
        .factor = submit->factor,
        .op_queue = submit->op_queue,
        .sync_point = submit->sync_point,
        .id = submit->id,
        .flags = submit->flags,
    };
}
