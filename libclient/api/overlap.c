#include "libclient/api/overlap.h"

#include <stdio.h>

#define FEW_CALLS 8

struct use {
    uintptr_t start, end;
    struct call *call;
    bool writes;
};

struct uses {
    struct use *items;
    size_t count;
};

static void uses_add(struct uses *uses, struct use use)
{
    struct use *last = uses->count ? &uses->items[uses->count - 1] : NULL;
    if (last && last->call == use.call && last->writes == use.writes && last->end == use.start)
        last->end = use.end;
    else if (use.start != use.end)
        uses->items[uses->count++] = use;
}

/* Blocks of one size lie end to end, and only a kept one divides them. */
static size_t call_most_uses(const struct call *call)
{
    size_t count = 1;
    for (int side = 0; side < SIDE_COUNT; side++)
        count += call->spec.shapes[side].extents ? call->spec.shapes[side].blocks : 2;
    return count;
}

static void uses_add_call(struct uses *uses, struct call *call)
{
    const struct call_spec *spec = &call->spec;
    size_t element = dtype_size(spec->signature.dtype);
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct shape *shape = &spec->shapes[side];
        bool writes = side == SIDE_OUTPUT;
        for (uint32_t block = 0; block < shape->blocks; block++) {
            uintptr_t start =
                (uintptr_t)spec->operands[side].base + shape_offset(shape, block) * element;
            uintptr_t end = start + shape_count(shape, block) * element;
            if (!writes || block != spec->kept)
                uses_add(uses, (struct use){start, end, call, writes});
        }
    }
    uintptr_t factor = (uintptr_t)spec->device_factor;
    if (factor)
        uses_add(uses, (struct use){factor, factor + element, call, false});
}

static int compare_addresses(const void *left, const void *right)
{
    const struct use *a = left, *b = right;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return b->writes - a->writes;
}

static int compare_places(const void *left, const void *right)
{
    const struct use *a = left, *b = right;
    uint32_t first = a->call->spec.place, second = b->call->spec.place;
    return (first > second) - (first < second);
}

/* A call keeps its queue head until its output is in place, whoever drives it. */
static bool calls_are_ordered(const struct call *a, const struct call *b)
{
    return a->op_queue == b->op_queue;
}

/* The use that ends last, and the one that does among those which are not in order with it. */
struct reach {
    const struct use *first, *second;
};

static void reach_extend(struct reach *reach, const struct use *use)
{
    bool alike = reach->first && calls_are_ordered(reach->first->call, use->call);
    if (!reach->first || use->end > reach->first->end) {
        reach->second = alike ? reach->second : reach->first;
        reach->first = use;
    } else if (!alike && (!reach->second || use->end > reach->second->end)) {
        reach->second = use;
    }
}

static const struct use *reach_find_conflict(const struct reach *reach, const struct use *use)
{
    const struct use *conflict = reach->first;
    if (conflict && calls_are_ordered(conflict->call, use->call))
        conflict = reach->second;
    return conflict && conflict->end > use->start ? conflict : NULL;
}

static bool uses_swap(const struct use *send, const struct use *receive)
{
    return send->call->spec.may_swap && !send->writes &&
           receive->call->op_queue->number != COLLECTIVE_OP_QUEUE &&
           send->start == receive->start && send->end == receive->end;
}

static void call_describe(const struct call *call, char *text, size_t size)
{
    uint32_t number = call->op_queue->number, place = call->spec.place;
    if (number == COLLECTIVE_OP_QUEUE)
        snprintf(text, size, "call %u (%s on \"%.60s\")", place,
                 signature_traits(&call->spec.signature)->name, call->comm->name);
    else
        snprintf(text, size, "call %u (%s %s on \"%.60s\")", place,
                 op_queue_receives(number) ? "recv from" : "send to",
                 RANK_NAME(call->comm->global_ranks, op_queue_peer(number)), call->comm->name);
}

static coll_status race_report(const struct use *writer, const struct use *other, struct error *err)
{
    char names[2][128];
    call_describe(writer->call, names[0], sizeof names[0]);
    call_describe(other->call, names[1], sizeof names[1]);
    return error_set(err, COLL_ERR_INVALID,
                     "the group was refused: the output of %s overlaps the %s of %s, and they "
                     "would run at once; put them in separate groups",
                     names[0], other->writes ? "output" : "input", names[1]);
}

static coll_status uses_find_race(const struct uses *uses, struct error *err)
{
    struct reach writes = {0}, reads = {0};
    for (const struct use *use = uses->items; use < uses->items + uses->count; use++) {
        const struct use *conflict = reach_find_conflict(&writes, use);
        if (conflict && !uses_swap(use, conflict))
            return race_report(conflict, use, err);
        if (use->writes && (conflict = reach_find_conflict(&reads, use)))
            return race_report(use, conflict, err);
        reach_extend(use->writes ? &writes : &reads, use);
    }
    return COLL_OK;
}

/* Treats a chain of overlapping uses as one buffer, which at worst orders calls without need. */
static void chain_order(struct use *uses, size_t count)
{
    qsort(uses, count, sizeof *uses, compare_places);
    uint32_t last_use = 0, last_write = 0;
    for (size_t first = 0, end; first < count; first = end) {
        struct call_spec *spec = &uses[first].call->spec;
        bool writes = false;
        for (end = first; end < count && uses[end].call == uses[first].call; end++)
            writes |= uses[end].writes;
        spec->after = (uint32_t)max_u64(spec->after, writes ? last_use : last_write);
        last_use = spec->place;
        last_write = writes ? spec->place : last_write;
    }
}

static void uses_order(struct uses *uses)
{
    for (size_t first = 0, end; first < uses->count; first = end) {
        uintptr_t reach = uses->items[first].end;
        for (end = first + 1; end < uses->count && uses->items[end].start < reach; end++)
            reach = max_u64(reach, uses->items[end].end);
        if (end - first > 1)
            chain_order(uses->items + first, end - first);
    }
}

static bool output_meets(const struct call *writer, const struct call *other)
{
    struct address_range output = operand_addresses(&writer->spec.operands[SIDE_OUTPUT]);
    for (int side = 0; side < SIDE_COUNT; side++)
        if (ranges_overlap(output, operand_addresses(&other->spec.operands[side])))
            return true;
    return other->spec.device_factor;
}

/* For a few calls, comparing each with each is quicker than sorting. */
static bool few_calls_are_apart(struct list *calls)
{
    list_for_each(struct call, writer, calls, in_queue) {
        list_for_each(struct call, other, calls, in_queue)
            if (other->spec.place > FEW_CALLS || (other != writer && output_meets(writer, other)))
                return false;
    }
    return true;
}

static void hull_extend(struct address_range *hull, struct address_range range)
{
    if (range.start != range.end)
        *hull = (struct address_range){min_u64(hull->start, range.start),
                                       max_u64(hull->end, range.end)};
}

/* Whether outputs ascend, all apart from the inputs, as in an alltoall between two buffers. */
static bool outputs_ascend_apart(struct list *calls)
{
    struct address_range inputs = {UINTPTR_MAX, 0}, outputs = inputs;
    list_for_each(struct call, call, calls, in_queue) {
        struct address_range output = operand_addresses(&call->spec.operands[SIDE_OUTPUT]);
        if (call->spec.device_factor || (output.start != output.end && output.start < outputs.end))
            return false;
        hull_extend(&inputs, operand_addresses(&call->spec.operands[SIDE_INPUT]));
        hull_extend(&outputs, output);
    }
    return !ranges_overlap(inputs, outputs);
}

coll_status overlaps_check(struct list *calls, struct error *err)
{
    if (outputs_ascend_apart(calls) || few_calls_are_apart(calls))
        return COLL_OK;
    size_t most = 0;
    list_for_each(struct call, call, calls, in_queue)
        most += call_most_uses(call);
    struct use few[160];
    CLEANUP(free_pointer) struct use *many = NULL;
    if (most > ARRAY_SIZE(few) && !(many = malloc(most * sizeof *many)))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    struct uses uses = {many ? many : few, 0};
    list_for_each(struct call, call, calls, in_queue)
        uses_add_call(&uses, call);
    qsort(uses.items, uses.count, sizeof *uses.items, compare_addresses);
    if (uses_find_race(&uses, err))
        return err->status;
    uses_order(&uses);
    return COLL_OK;
}
