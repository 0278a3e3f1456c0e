/* A rank's buffers, and what it shows of them. */
#include "tests/plan/memory.h"

static struct shape shape_for(struct world *world, const struct scenario *scenario, uint32_t rank,
                              enum side side)
{
    const struct collective_traits *traits = &collective_traits[scenario->collective];
    uint32_t size = scenario->size;
    if (!party_includes(traits->party[side], rank, scenario->root))
        return (struct shape){0};
    if (!traits->per_rank[side])
        return (struct shape){1, scenario_count(scenario, rank, rank), NULL};
    if (traits->counts == COUNTS_UNIFORM)
        return (struct shape){size, scenario->count, NULL};

    /* Out of rank order, and with gaps that nobody may write. */
    struct extent *extents = world_allocate(world, size, sizeof *extents);
    struct shape shape = {size, 0, extents};
    for (uint64_t i = 0, end = 0; i < size; i++) {
        uint32_t other = (uint32_t)(rank + 1 + i) % size;
        uint64_t count = side == SIDE_INPUT ? scenario_count(scenario, rank, other)
                                            : scenario_count(scenario, other, rank);
        extents[other] = (struct extent){end + (other % 3 == 1), count};
        end = extents[other].offset + count;
        shape.count = max_u64(shape.count, count);
    }
    return shape;
}

static char *block_address(const struct world *world, const struct view *view, uint32_t block)
{
    return view->base + shape_offset(&view->shape, block) * dtype_size(world->scenario->dtype);
}

static uint64_t block_bytes(const struct world *world, const struct view *view, uint32_t block)
{
    return shape_count(&view->shape, block) * dtype_size(world->scenario->dtype);
}

static struct region region_for(const struct world *world, const struct rank *rank,
                                const struct view *view, const char *name)
{
    return (struct region){.name = name,
                           .owner = rank->number,
                           .node = rank->node,
                           .device = view->device,
                           .bytes = shape_span(&view->shape, world->scenario->dtype)};
}

static void add_buffer(struct world *world, struct rank *rank, enum side side)
{
    const struct scenario *scenario = world->scenario;
    bool hidden = scenario->subject != SUBJECT_DIRECT && !rank->node->daemon;
    struct view *view = &rank->views->of[side];
    struct region region =
        region_for(world, rank, view, side == SIDE_INPUT ? "input of rank" : "output of rank");
    region.only_reader = region.only_writer = rank->staged[side] || hidden ? rank->keeper : NULL;
    view->base = memory_add(world, &region, rank->keeper);
}

static void add_buffers(struct world *world, struct rank *rank)
{
    struct view *views = rank->views->of;
    if (!scenario_in_place(rank->node->call, &world->placement, rank->number)) {
        add_buffer(world, rank, SIDE_INPUT);
        add_buffer(world, rank, SIDE_OUTPUT);
        return;
    }
    enum side whole = views[SIDE_INPUT].shape.blocks > 1 ? SIDE_INPUT : SIDE_OUTPUT;
    add_buffer(world, rank, whole);
    bool within = views[whole].shape.blocks > views[!whole].shape.blocks;
    views[!whole].base = block_address(world, &views[whole], within ? rank->number : 0);
}

static void fill_input(struct world *world, const struct rank *rank, const struct view *view)
{
    for (uint32_t block = 0; block < view->shape.blocks; block++)
        if (block_bytes(world, view, block))
            memory_fill(world, block_address(world, view, block), block_bytes(world, view, block),
                        term_of_input(rank->number, block, world->scenario->dtype));
}

uint32_t rank_kept_block(const struct world *world, const struct rank *rank)
{
    const struct scenario *call = rank->node->call;
    bool kept = call->subject == SUBJECT_NODE && call->collective == COLLECTIVE_BROADCAST &&
                scenario_in_place(call, &world->placement, rank->number);
    return kept ? 0 : NO_BLOCK;
}

static void open_output(struct world *world, const struct rank *rank, const struct view *view)
{
    for (uint32_t block = 0; block < view->shape.blocks; block++)
        if (block_bytes(world, view, block) && block != rank_kept_block(world, rank))
            memory_allow_writes(world, block_address(world, view, block),
                                block_bytes(world, view, block));
}

static void show_rings(struct world *world, struct rank *rank, enum side side, uint64_t slot_bytes)
{
    struct view *view = &rank->views->of[BUFFER_SHOWN_INPUT + side];
    struct region region = region_for(
        world, rank, view, side == SIDE_INPUT ? "input rings of rank" : "output rings of rank");
    uint64_t ring_bytes = RING_SLOTS * slot_bytes;
    region.bytes = view->shape.blocks * ring_bytes;
    view->base = memory_add(world, &region, rank->keeper);
    memory_allow_writes(world, view->base, region.bytes);
    view->ring_bytes = memory_region(world, view->base)->ring_bytes = ring_bytes;
}

void rank_make_buffers(struct world *world, struct rank *rank, uint64_t slot_bytes)
{
    const struct scenario *scenario = rank->node->call;
    bool direct = scenario->subject == SUBJECT_DIRECT;
    struct view *views = rank->views->of;
    for (int side = 0; side < SIDE_COUNT; side++)
        views[side].shape = shape_for(world, scenario, rank->number, side);
    add_buffers(world, rank);
    fill_input(world, rank, &views[SIDE_INPUT]);
    open_output(world, rank, &views[SIDE_OUTPUT]);

    views[BUFFER_SHOWN_INPUT] = views[BUFFER_INPUT];
    views[BUFFER_SHOWN_OUTPUT] = views[BUFFER_OUTPUT];
    if (rank->staged[SIDE_INPUT])
        show_rings(world, rank, SIDE_INPUT, slot_bytes);
    /* Nobody looks at the output of a rank that pulls. */
    if (rank->staged[SIDE_OUTPUT] && !(direct && scenario->algorithm == DIRECT_PULL))
        show_rings(world, rank, SIDE_OUTPUT, slot_bytes);
}

uint64_t rank_longest_block(const struct rank *rank)
{
    return max_u64(rank->views->of[SIDE_INPUT].shape.count,
                   rank->views->of[SIDE_OUTPUT].shape.count);
}
