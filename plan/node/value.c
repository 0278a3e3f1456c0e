#include "plan/node/value.h"

#include "kernels/reduce.h"

static struct value value_of(struct node_builder *b, enum side side, uint32_t member,
                             uint32_t block)
{
    struct ref ref =
        ref_to(side == SIDE_INPUT ? BUFFER_SHOWN_INPUT : BUFFER_SHOWN_OUTPUT, member, block);
    b->measure = measure_whole(ref);
    return (struct value){ref, b->shape->devices[side][member], FIRST_STAGE, false};
}

struct value value_input(struct node_builder *b, uint32_t member, uint32_t block)
{
    return value_of(b, SIDE_INPUT, member, block);
}

struct value value_output(struct node_builder *b, uint32_t member, uint32_t block)
{
    return value_of(b, SIDE_OUTPUT, member, block);
}

void sinks_of_all(struct node_builder *b, struct sinks *sinks, uint32_t block)
{
    sinks->count = 0;
    for (uint32_t member = 0; member < b->members; member++)
        if (party_includes(b->traits->party[SIDE_OUTPUT], b->ranks[member], b->shape->root))
            sinks->values[sinks->count++] = value_output(b, member, block);
}

void sinks_of_one(struct node_builder *b, struct sinks *sinks, uint32_t member, uint32_t block)
{
    sinks->count = 1;
    sinks->values[0] = value_output(b, member, block);
}

static struct value scratch_take(struct node_builder *b, bool wide)
{
    struct value value = {.device = PLAN_HOST, .ready = FIRST_STAGE, .wide = wide};
    b->plan->wide_scratch |= wide;
    if (b->measure.part == PLAN_WHOLE) {
        value.ref = ref_to(BUFFER_SCRATCH, 0, b->plan->scratch_blocks++);
        return value;
    }
    struct ref *next = &b->next_parts[wide];
    if (next->part == 0)
        *next = ref_to(BUFFER_SCRATCH, 0, b->plan->scratch_blocks++);
    value.ref = *next;
    next->part = (next->part + 1) % b->plan->parts;
    return value;
}

struct value value_scratch(struct node_builder *b)
{
    return scratch_take(b, false);
}

struct value value_scratch_for_partial(struct node_builder *b)
{
    return scratch_take(b, b->shape->wide_partials);
}

bool value_is_reached(const struct node_builder *b, struct value value)
{
    return value.device == PLAN_HOST ||
           (value.device < 64 && (b->shape->reached_gpus >> value.device & 1));
}

static struct value sinks_take(struct sinks *sinks, uint32_t index)
{
    struct value sink = sinks->values[index];
    sinks->values[index] = sinks->values[--sinks->count];
    return sink;
}

/* Returns their count if none is on the host. */
static uint32_t sinks_find_host(const struct sinks *sinks)
{
    uint32_t index = 0;
    while (index < sinks->count && sinks->values[index].device != PLAN_HOST)
        index++;
    return index;
}

struct value value_host_sink(struct node_builder *b, struct sinks *sinks)
{
    uint32_t index = sinks_find_host(sinks);
    return index < sinks->count ? sinks_take(sinks, index) : value_scratch(b);
}

/* Blocks take turns among the GPUs, and so among the NICs beside them. */
struct value value_network_sink(struct node_builder *b, struct sinks *sinks)
{
    bool any_gpu = b->shape->reached_gpus && sinks_find_host(sinks) == sinks->count;
    for (uint32_t i = 0; any_gpu && i < sinks->count; i++) {
        uint32_t index = (sinks->values[0].ref.block + i) % sinks->count;
        if (value_is_reached(b, sinks->values[index]))
            return sinks_take(sinks, index);
    }
    return value_host_sink(b, sinks);
}

/* Adds the step at the first stage that its inputs allow. Returns the stage after it is due. */
static uint8_t add(struct node_builder *b, struct step step, const struct value *inputs,
                   const struct value *outputs)
{
    struct ref from[MAX_LOCAL_RANKS], to[MAX_LOCAL_RANKS + 1];
    step.stage = FIRST_STAGE;
    for (uint32_t i = 0; i < step.input_count; i++) {
        from[i] = inputs[i].ref;
        step.stage = (uint8_t)max_u64(step.stage, inputs[i].ready);
    }
    for (uint32_t i = 0; i < step.output_count; i++)
        to[i] = outputs[i].ref;
    step.due = (uint8_t)max_u64(step.due, step.stage);
    step.measure = b->measure;
    step.bundle = step.kind == STEP_SEND || step.kind == STEP_RECEIVE ? b->bundle : 0;
    b->last_stage = (uint8_t)max_u64(b->last_stage, step.due);
    plan_add(b->plan, &step, from, to);
    return step.due + 1;
}

static struct value add_copy(struct node_builder *b, struct value from, const struct value *to,
                             uint32_t count)
{
    struct step step = {.kind = STEP_COPY, .input_count = 1, .output_count = (uint16_t)count};
    step.device = (int16_t)(from.device != PLAN_HOST ? from.device : to[0].device);
    return (struct value){to[0].ref, to[0].device, add(b, step, &from, to), false};
}

struct value value_copy(struct node_builder *b, struct value from, struct value to)
{
    return add_copy(b, from, &to, 1);
}

/* Only scratch is pinned, so whatever moves between a GPU and the host passes through it. */
static struct value value_in_scratch(struct node_builder *b, struct value value)
{
    if (value.ref.buffer == BUFFER_SCRATCH)
        return value;
    return value_copy(b, value, value_scratch(b));
}

struct value value_on_host(struct node_builder *b, struct value value)
{
    return value.device == PLAN_HOST ? value : value_in_scratch(b, value);
}

struct value value_in_reach(struct node_builder *b, struct value value)
{
    return value_is_reached(b, value) ? value : value_in_scratch(b, value);
}

static int vendor_of(const struct node_builder *b, int16_t device)
{
    return device == PLAN_HOST ? -1 : device < 64 && b->shape->hip_gpus >> device & 1;
}

void value_deliver(struct node_builder *b, struct value value, const struct sinks *sinks)
{
    struct value beside[MAX_LOCAL_RANKS], hosts[MAX_LOCAL_RANKS], bounced = value;
    uint32_t beside_count = 0, host_count = 0;
    for (uint32_t i = 0; i < sinks->count; i++) {
        struct value sink = sinks->values[i];
        bool bounces = vendor_of(b, sink.device) != vendor_of(b, value.device) ||
                       (b->shape->no_peer_access && sink.device != value.device);
        if (bounces)
            bounced = value_in_scratch(b, bounced);
        if (sink.device == PLAN_HOST)
            hosts[host_count++] = sink;
        else if (sink.device == value.device && beside_count < KERNEL_MAX_OPERANDS)
            beside[beside_count++] = sink;
        else
            add_copy(b, bounces ? bounced : value, &sink, 1);
    }
    if (beside_count)
        add_copy(b, value, beside, beside_count);
    if (host_count)
        add_copy(b, value.device == PLAN_HOST ? value : bounced, hosts, host_count);
}

struct value value_reduce(struct node_builder *b, int16_t device, const struct value *inputs,
                          uint32_t input_count, const struct value *outputs, uint32_t output_count,
                          uint8_t flags)
{
    struct step step = {.kind = STEP_REDUCE,
                        .flags = flags,
                        .device = device,
                        .input_count = (uint16_t)input_count,
                        .output_count = (uint16_t)output_count};
    struct value result = outputs[0];
    result.ready = add(b, step, inputs, outputs);
    return result;
}

void value_send(struct node_builder *b, struct value value, uint32_t node, uint32_t tag)
{
    struct step step = {.kind = STEP_SEND,
                        .flags = value.wide ? STEP_TO_PARTIAL : 0,
                        .input_count = 1,
                        .peer = node,
                        .tag = tag};
    b->last_send_stage = (uint8_t)max_u64(b->last_send_stage, add(b, step, &value, NULL) - 1U);
}

struct value value_receive(struct node_builder *b, struct value into, uint32_t node, uint32_t tag)
{
    struct step step = {.kind = STEP_RECEIVE,
                        .flags = into.wide ? STEP_TO_PARTIAL : 0,
                        .due = b->last_send_stage,
                        .output_count = 1,
                        .peer = node,
                        .tag = tag};
    into.ready = add(b, step, NULL, &into);
    return into;
}

struct value value_receive_for(struct node_builder *b, struct sinks *sinks, uint32_t node,
                               uint32_t tag)
{
    struct value value = value_receive(b, value_network_sink(b, sinks), node, tag);
    value_deliver(b, value, sinks);
    return value;
}
