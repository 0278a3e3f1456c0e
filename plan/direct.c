#include "plan/direct.h"

struct builder {
    struct plan *plan;
    const struct direct_shape *shape;
    const struct collective_traits *traits;
    uint32_t self;
};

static void add_copy(struct plan *plan, struct ref from, struct ref to, struct measure measure,
                     uint8_t lag)
{
    struct step step = {
        .kind = STEP_COPY, .input_count = 1, .output_count = 1, .lag = lag, .measure = measure};
    plan_add(plan, &step, &from, &to);
}

static void add_signal(struct plan *plan, enum counter counter)
{
    struct step step = {.kind = STEP_SIGNAL, .flags = STEP_EVERY_ROUND, .tag = counter};
    plan_add(plan, &step, NULL, NULL);
}

static void add_wait(struct plan *plan, uint32_t member, enum counter counter, struct ref measure)
{
    /* A reader's round must be done only when its slot comes round again, or the call ends. */
    struct step step = {.kind = STEP_WAIT,
                        .lag = counter == COUNTER_DONE ? RING_SLOTS - 1 : 0,
                        .peer = member,
                        .tag = counter,
                        .measure = measure_whole(measure)};
    plan_add(plan, &step, NULL, NULL);
}

static bool has(const struct builder *b, enum side side, uint32_t member)
{
    return party_includes(b->traits->party[side], member, b->shape->root);
}

/* Counts from self, so that ranks do not all turn to the same peer at once. */
static uint32_t other(const struct builder *b, uint32_t distance)
{
    return (b->self + distance) % b->shape->members;
}

static struct ref own(const struct builder *b, enum plan_buffer buffer, uint32_t block)
{
    return ref_to(buffer, b->self, block);
}

static void wait_for_all(const struct builder *b, enum counter counter, struct ref measure)
{
    for (uint32_t i = 1; i < b->shape->members; i++)
        add_wait(b->plan, other(b, i), counter, measure);
}

static void add_reduce(const struct builder *b, uint32_t block, struct measure measure,
                       const struct ref *outputs, uint32_t output_count)
{
    struct ref inputs[MAX_LOCAL_RANKS];
    for (uint32_t member = 0; member < b->shape->members; member++) {
        bool mine = member == b->self;
        inputs[member] = ref_to(mine ? BUFFER_INPUT : BUFFER_SHOWN_INPUT, member, block);
        inputs[member].part = measure.part == PLAN_WHOLE ? 0 : measure.part;
    }
    struct step step = {.kind = STEP_REDUCE,
                        .input_count = (uint16_t)b->shape->members,
                        .output_count = (uint16_t)output_count,
                        .measure = measure};
    plan_add(b->plan, &step, inputs, outputs);
}

static void fill_block(const struct builder *b, uint32_t block)
{
    struct ref input = own(b, BUFFER_INPUT, block);
    add_copy(b->plan, input, own(b, BUFFER_SHOWN_INPUT, block), measure_whole(input), 0);
}

static void pull_fill(const struct builder *b)
{
    for (uint32_t i = 1; i < b->shape->members; i++) {
        if (!has(b, SIDE_OUTPUT, other(b, i)))
            continue;
        fill_block(b, collective_block(b->traits, SIDE_INPUT, other(b, i)));
        if (!b->traits->per_rank[SIDE_INPUT])
            break;
    }
    add_signal(b->plan, COUNTER_FILLED);
}

static void pull_reduce(const struct builder *b, bool rings)
{
    struct ref output = own(b, BUFFER_OUTPUT, 0);
    if (rings)
        wait_for_all(b, COUNTER_FILLED, output);
    add_reduce(b, collective_block(b->traits, SIDE_INPUT, b->self), measure_whole(output), &output,
               1);
}

static void pull_copy(const struct builder *b, bool rings)
{
    uint32_t block = collective_block(b->traits, SIDE_INPUT, b->self);
    for (uint32_t i = 0; i < b->shape->members; i++) {
        uint32_t sender = other(b, i);
        if (!has(b, SIDE_INPUT, sender))
            continue;
        struct ref output = own(b, BUFFER_OUTPUT, collective_block(b->traits, SIDE_OUTPUT, sender));
        if (i && rings)
            add_wait(b->plan, sender, COUNTER_FILLED, output);
        add_copy(b->plan, ref_to(i ? BUFFER_SHOWN_INPUT : BUFFER_INPUT, sender, block), output,
                 measure_whole(output), 0);
    }
}

static void plan_pull(const struct builder *b)
{
    bool rings = b->shape->access != ACCESS_SHARED;
    bool sends = has(b, SIDE_INPUT, b->self), receives = has(b, SIDE_OUTPUT, b->self);
    if (sends && rings)
        pull_fill(b);
    if (receives && b->traits->reduces)
        pull_reduce(b, rings);
    else if (receives)
        pull_copy(b, rings);
    if (receives)
        add_signal(b->plan, COUNTER_DONE);
    for (uint32_t i = 1; sends && i < b->shape->members; i++) {
        uint32_t block = collective_block(b->traits, SIDE_INPUT, other(b, i));
        if (has(b, SIDE_OUTPUT, other(b, i)))
            add_wait(b->plan, other(b, i), COUNTER_DONE, own(b, BUFFER_INPUT, block));
    }
}

/* Copies the parts that others reduce. */
static void copy_parts(const struct builder *b, enum plan_buffer from, enum plan_buffer to)
{
    struct ref input = own(b, BUFFER_INPUT, 0);
    for (uint32_t i = 1; i < b->shape->members; i++) {
        uint32_t part = other(b, i);
        add_copy(b->plan, ref_part(own(b, from, 0), part), ref_part(own(b, to, 0), part),
                 measure_parts(input, part, 1), 0);
    }
}

static void fill_parts(const struct builder *b)
{
    copy_parts(b, BUFFER_INPUT, BUFFER_SHOWN_INPUT);
    add_signal(b->plan, COUNTER_FILLED);
    wait_for_all(b, COUNTER_FILLED, own(b, BUFFER_INPUT, 0));
}

static void plan_push(const struct builder *b)
{
    struct ref input = own(b, BUFFER_INPUT, 0), outputs[MAX_LOCAL_RANKS];
    bool rings = b->shape->access != ACCESS_SHARED;
    if (rings)
        fill_parts(b);
    uint32_t count = 0;
    for (uint32_t i = 0; i < b->shape->members; i++) {
        enum plan_buffer to = i ? BUFFER_SHOWN_OUTPUT : BUFFER_OUTPUT;
        if (has(b, SIDE_OUTPUT, other(b, i)))
            outputs[count++] = ref_part(ref_to(to, other(b, i), 0), b->self);
    }
    if (count)
        add_reduce(b, 0, measure_parts(input, b->self, 1), outputs, count);
    enum counter counter = rings ? COUNTER_REDUCED : COUNTER_DONE;
    add_signal(b->plan, counter);
    wait_for_all(b, counter, input);
    if (rings && has(b, SIDE_OUTPUT, b->self))
        copy_parts(b, BUFFER_SHOWN_OUTPUT, BUFFER_OUTPUT);
}

static void plan_push_broadcast(const struct builder *b)
{
    uint32_t root = b->shape->root, count = 0;
    struct ref output = own(b, BUFFER_OUTPUT, 0), outputs[MAX_LOCAL_RANKS];
    struct ref input = ref_to(b->self == root ? BUFFER_INPUT : BUFFER_SHOWN_INPUT, root, 0);
    for (uint32_t i = 0; i < b->shape->members; i++)
        if (other(b, i) != root)
            outputs[count++] =
                ref_part(ref_to(i ? BUFFER_SHOWN_OUTPUT : BUFFER_OUTPUT, other(b, i), 0), b->self);
    struct step step = {.kind = STEP_COPY,
                        .input_count = 1,
                        .output_count = (uint16_t)count,
                        .measure = measure_parts(output, b->self, 1)};
    if (count)
        plan_add(b->plan, &step, (struct ref[]){ref_part(input, b->self)}, outputs);
    if (b->self == root)
        add_copy(b->plan, input, output, measure_whole(output), 0);
    add_signal(b->plan, COUNTER_DONE);
    wait_for_all(b, COUNTER_DONE, output);
}

/*
 * Where a rank leaves its part for the others. Overwriting what it has just read is several times
 * faster than writing lines that other cores still cache, but only a ring may be overwritten.
 */
static struct ref split_result(const struct builder *b, uint32_t part)
{
    if (b->shape->access == ACCESS_RINGS)
        return ref_part(ref_to(BUFFER_SHOWN_INPUT, (part + 1) % b->shape->members, 0), part);
    return ref_part(ref_to(BUFFER_SHOWN_OUTPUT, part, 0), part);
}

static void plan_split(const struct builder *b)
{
    struct ref input = own(b, BUFFER_INPUT, 0), output = own(b, BUFFER_OUTPUT, 0);
    fill_parts(b);

    struct ref results[] = {split_result(b, b->self), ref_part(output, b->self)};
    add_reduce(b, 0, measure_parts(input, b->self, 1), results, ARRAY_SIZE(results));
    add_signal(b->plan, COUNTER_REDUCED);

    for (uint32_t i = 1; i < b->shape->members; i++) {
        uint32_t part = other(b, i);
        add_wait(b->plan, part, COUNTER_REDUCED, input);
        add_copy(b->plan, split_result(b, part), ref_part(output, part),
                 measure_parts(input, part, 1), 0);
    }
    add_signal(b->plan, COUNTER_DONE);
    wait_for_all(b, COUNTER_DONE, input);
}

bool plan_direct(struct plan *plan, const struct direct_shape *shape)
{
    struct builder b = {plan, shape, &collective_traits[shape->collective], shape->self};
    plan_reset(plan);
    plan->layout.parts = shape->members;
    if (shape->algorithm == DIRECT_PULL)
        plan_pull(&b);
    else if (shape->collective == COLLECTIVE_BROADCAST)
        plan_push_broadcast(&b);
    else if (shape->algorithm == DIRECT_PUSH)
        plan_push(&b);
    else
        plan_split(&b);
    return plan_finish(plan);
}

enum direct_algorithm direct_choose(enum collective collective, enum direct_access access)
{
    bool divides = collective == COLLECTIVE_ALLREDUCE || collective == COLLECTIVE_REDUCE;
    if (!divides)
        return DIRECT_PULL;
    bool staged = access == ACCESS_STAGED || access == ACCESS_RINGS;
    return staged && collective == COLLECTIVE_ALLREDUCE ? DIRECT_SPLIT : DIRECT_PUSH;
}

bool plan_staging(struct plan *plan, const uint32_t blocks[SIDE_COUNT], uint32_t kept)
{
    const uint8_t lag = RING_SLOTS - 1;
    plan_reset(plan);
    for (uint32_t block = 0; block < blocks[SIDE_INPUT]; block++) {
        struct ref input = ref_to(BUFFER_INPUT, 0, block);
        add_copy(plan, input, ref_to(BUFFER_SHOWN_INPUT, 0, block), measure_whole(input), 0);
    }
    add_signal(plan, COUNTER_FILLED);
    struct step wait = {
        .kind = STEP_WAIT, .flags = STEP_EVERY_ROUND, .lag = lag, .tag = COUNTER_DONE};
    plan_add(plan, &wait, NULL, NULL);
    for (uint32_t block = 0; block < blocks[SIDE_OUTPUT]; block++) {
        struct ref output = ref_to(BUFFER_OUTPUT, 0, block);
        if (block != kept)
            add_copy(plan, ref_to(BUFFER_SHOWN_OUTPUT, 0, block), output, measure_whole(output),
                     lag);
    }
    return plan_finish(plan);
}
