/*
 * How the daemon moves values between its members' devices. Only scratch is pinned, so whatever
 * moves between a GPU and the host passes through it.
 */
#include "kernels/reduce.h"
#include "plan/node/value.h"

static uint16_t copy_add(struct node_builder *b, struct value from, const struct value *to,
                         uint32_t count)
{
    int16_t device = (int16_t)(from.device != PLAN_HOST ? from.device : to[0].device);
    return source_add(b, &(struct source){&from, 1, STEP_COPY, 0, device}, to, count);
}

static struct value value_in_scratch(struct node_builder *b, struct value value)
{
    if (value.ref.buffer == BUFFER_SCRATCH)
        return value;
    struct value copy = value_scratch(b, false);
    copy.ready = copy_add(b, value, &copy, 1);
    return copy;
}

struct value devices_fetch(struct node_builder *b, struct value value)
{
    return value.device == PLAN_HOST ? value : value_in_scratch(b, value);
}

/*
 * Ranks that share a GPU get one fused kernel. A rank alone on its GPU would wait for the daemon's
 * kernel to get a time slice there, but not for a copy, so all other cases go to the CPU.
 */
int16_t devices_choose_reducer(const struct node_builder *b)
{
    const int16_t *devices = b->shape->devices->of[SIDE_INPUT];
    if (b->members >= KERNEL_MAX_OPERANDS || (b->members == 1 && b->nodes > 1))
        return PLAN_HOST;
    for (uint32_t member = 1; member < b->members; member++)
        if (devices[member] != devices[0])
            return PLAN_HOST;
    return devices[0];
}

static int vendor_of(const struct node_builder *b, int16_t device)
{
    return device == PLAN_HOST ? -1 : device < 64 && b->shape->devices->hip_gpus >> device & 1;
}

/* `bounced` is the value too, in scratch if it has a copy there. */
static void copy_to_sinks(struct node_builder *b, struct value value, struct value bounced,
                          const struct sinks *sinks)
{
    struct value beside[MAX_LOCAL_RANKS], hosts[MAX_LOCAL_RANKS];
    uint32_t beside_count = 0, host_count = 0;
    for (uint32_t i = 0; i < sinks->count; i++) {
        struct value sink = value_of(b, SIDE_OUTPUT, sinks->members[i], sinks->block);
        bool bounces = vendor_of(b, sink.device) != vendor_of(b, value.device) ||
                       (b->shape->devices->no_peer_access && sink.device != value.device);
        if (bounces)
            bounced = value_in_scratch(b, bounced);
        if (sink.device == PLAN_HOST)
            hosts[host_count++] = sink;
        else if (sink.device == value.device && beside_count < KERNEL_MAX_OPERANDS)
            beside[beside_count++] = sink;
        else
            copy_add(b, bounces ? bounced : value, &sink, 1);
    }
    if (beside_count)
        copy_add(b, value, beside, beside_count);
    if (host_count)
        copy_add(b, value.device == PLAN_HOST ? value : bounced, hosts, host_count);
}

/* Reduces straight into the sinks on the device, and through scratch into the others. */
static void reduce_to_sinks(struct node_builder *b, const struct source *source, struct value *room,
                            const struct sinks *sinks)
{
    struct value outputs[MAX_LOCAL_RANKS + 1];
    struct sinks others = {.block = sinks->block};
    uint32_t near = 0;
    for (uint32_t i = 0; i < sinks->count; i++) {
        struct value sink = value_of(b, SIDE_OUTPUT, sinks->members[i], sinks->block);
        if (sink.device == source->device)
            outputs[1 + near++] = sink;
        else
            others.members[others.count++] = sinks->members[i];
    }
    if (!room && !others.count) {
        source_add(b, source, outputs + 1, near);
        return;
    }
    outputs[0] = room ? *room : value_scratch(b, false);
    outputs[0].ready = source_add(b, source, outputs, near + 1);
    if (room)
        room->ready = outputs[0].ready;
    copy_to_sinks(b, outputs[0], outputs[0], &others);
}

void devices_write(struct node_builder *b, const struct source *source, struct value *room,
                   const struct sinks *sinks)
{
    if (source->kind == STEP_REDUCE) {
        reduce_to_sinks(b, source, room, sinks);
        return;
    }
    if (room)
        room->ready = copy_add(b, source->inputs[0], room, 1);
    copy_to_sinks(b, source->inputs[0], room ? *room : source->inputs[0], sinks);
}
