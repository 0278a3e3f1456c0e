/* Casts the actors of a scenario, and binds their plans to buffers as the lanes do. */
#include "tests/plan/memory.h"

/* Each rank has two buffers and shows two; each node has scratch. */
#define REGIONS_PER_RANK 5

static void node_init(struct world *world, uint32_t index)
{
    const struct placement *placement = &world->placement;
    struct node *node = &world->nodes[index];
    node->members = placement_members(placement, index);
    node->ranks = world_allocate(world, node->members, sizeof *node->ranks);
    node->views = world_allocate(world, node->members, sizeof *node->views);
    node->factors = world_allocate(world, node->members, sizeof *node->factors);
    for (int side = 0; side < SIDE_COUNT; side++)
        node->devices[side] = world_allocate(world, node->members, sizeof(int16_t));
    for (uint32_t member = 0; member < node->members; member++) {
        uint32_t number = placement_ranks(placement, index)[member];
        node->ranks[member] = (struct rank){.number = number, .views = &node->views[member]};
        node->factors[member] = contract_factor(number);
        for (int side = 0; side < SIDE_COUNT; side++) {
            node->ranks[member].staged[side] = scenario_stages(world->scenario, number, side);
            node->devices[side][member] = scenario_device(world->scenario, placement, number, side);
        }
    }
}

static struct actor *node_add_actor(struct world *world, struct node *node, enum role role,
                                    uint32_t index)
{
    struct actor *actor = &world->actors[world->actor_count++];
    *actor = (struct actor){.world = world, .node = node, .role = role, .index = index};
    if (!node->actor_count++)
        node->actors = actor;
    return actor;
}

static void node_cast(struct world *world, uint32_t index)
{
    struct node *node = &world->nodes[index];
    if (world->scenario->subject != SUBJECT_DIRECT)
        node->daemon = node_add_actor(world, node, ROLE_DAEMON, index);
    for (struct rank *rank = node->ranks; rank < node->ranks + node->members; rank++) {
        if (!node->daemon)
            rank->keeper = node_add_actor(world, node, ROLE_RANK, rank->number);
        else if (rank->staged[SIDE_INPUT] || rank->staged[SIDE_OUTPUT])
            rank->keeper = node_add_actor(world, node, ROLE_STAGER, rank->number);
        else
            rank->keeper = node->daemon;
    }
}

void world_place(struct world *world)
{
    uint32_t size = world->scenario->size;
    uint32_t *node_of = world_allocate(world, size, sizeof *node_of);
    scenario_place(world->scenario, node_of);
    if (!placement_init(&world->placement, node_of, size))
        world_fail(world, VERDICT_MALFORMED, "the placement was refused");
    uint32_t nodes = world->placement.node_count;
    world->nodes = world_allocate(world, nodes, sizeof *world->nodes);
    world->actors = world_allocate(world, nodes + size, sizeof *world->actors);
    for (uint32_t index = 0; index < nodes; index++) {
        node_init(world, index);
        node_cast(world, index);
    }
}

static struct rank *actor_rank(const struct actor *actor)
{
    return &actor->node->ranks[actor->world->placement.member_of[actor->index]];
}

static struct arithmetic actor_arithmetic(const struct actor *actor)
{
    const struct scenario *scenario = actor->world->scenario;
    return (struct arithmetic){scenario->dtype, scenario->op, scenario->size,
                               scenario->narrow_partials, actor->node->factors};
}

static bool daemon_make_plan(struct actor *actor)
{
    const struct world *world = actor->world;
    if (world->scenario->subject == SUBJECT_SIGNATURE_CHECK)
        return plan_signature_check(&actor->plan, world->placement.node_count, actor->index);
    struct arithmetic arithmetic = actor_arithmetic(actor);
    struct node_shape shape = {
        .placement = &world->placement,
        .self = actor->index,
        .root = world->scenario->root,
        .collective = world->scenario->collective,
        .algorithm = world->scenario->algorithm,
        .wide_partials = arithmetic_widens_partials(&arithmetic),
        .scaled_inputs = arithmetic_scales_inputs(&arithmetic),
        .devices = {actor->node->devices[SIDE_INPUT], actor->node->devices[SIDE_OUTPUT]},
        .hip_gpus = scenario_hip_gpus(world->scenario),
        .reached_gpus = scenario_reached_gpus(world->scenario, actor->index)};
    return plan_node(&actor->plan, &shape);
}

static bool rank_make_plan(struct actor *actor)
{
    const struct scenario *scenario = actor->world->scenario;
    if (actor->role == ROLE_RANK) {
        struct direct_shape shape = {.members = scenario->size,
                                     .self = actor->index,
                                     .root = scenario->root,
                                     .collective = (uint8_t)scenario->collective,
                                     .algorithm = (uint8_t)scenario->algorithm,
                                     .access = (uint8_t)scenario->access};
        return plan_direct(&actor->plan, &shape);
    }
    const struct rank *rank = actor_rank(actor);
    uint32_t blocks[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++)
        blocks[side] = rank->staged[side] ? rank->views->of[side].shape.blocks : 0;
    return plan_staging(&actor->plan, blocks, NO_BLOCK);
}

void actor_make_plan(struct actor *actor)
{
    if (!(actor->role == ROLE_DAEMON ? daemon_make_plan : rank_make_plan)(actor))
        abort();
    const struct mutation *mutation = actor->world->scenario->mutation;
    if (mutation && mutation->role == actor->role &&
        (mutation->index == actor->index || mutation->index == EVERY_ACTOR))
        actor->world->outcome->tallies[TALLY_MUTATIONS] += mutation_apply(mutation, &actor->plan);
    rules_check_plan(actor);
}

/* A stager's slots hold one or more of the daemon's chunks. */
static uint64_t actor_chunk_bytes(const struct actor *actor)
{
    const struct scenario *scenario = actor->world->scenario;
    uint64_t bytes = scenario->chunk * dtype_size(scenario->dtype);
    return actor->role == ROLE_STAGER ? bytes << scenario_pick(scenario, "slot", actor->index, 3)
                                      : bytes;
}

static uint64_t actor_count_of(const struct actor *actor)
{
    if (actor->role == ROLE_STAGER)
        return rank_longest_block(actor_rank(actor));
    uint64_t count = 0;
    for (uint32_t member = 0; member < actor->node->members; member++)
        count = max_u64(count, rank_longest_block(&actor->node->ranks[member]));
    return count;
}

static void daemon_equip(struct actor *actor)
{
    struct world *world = actor->world;
    struct region region = {.name = "scratch of node",
                            .owner = actor->index,
                            .node = actor->node,
                            .private_to = actor,
                            .device = PLAN_HOST,
                            .pinned = true,
                            .bytes = executor_scratch_bytes(&actor->executor)};
    actor->executor.execution.scratch = memory_add(world, &region, actor);
    memory_allow_writes(world, actor->executor.execution.scratch, region.bytes);
    actor->label_mask = power_of_two_floor(actor->plan.step_count * actor->executor.rounds + 1) - 1;
    actor->labels = world_allocate(world, actor->label_mask + 1, sizeof(void *));
}

static void actor_bind(struct actor *actor)
{
    actor->executor.execution = (struct execution){
        .plan = &actor->plan,
        .views = actor->role == ROLE_STAGER ? actor_rank(actor)->views : actor->node->views,
        .arithmetic = actor_arithmetic(actor),
        .count = actor_count_of(actor),
        .chunk_bytes = actor_chunk_bytes(actor),
        .pipeline = actor->role == ROLE_DAEMON ? &actor->pipeline : NULL,
        .backend = backend_start,
        .context = actor};
    executor_start(&actor->executor);
    if (actor->role == ROLE_DAEMON)
        daemon_equip(actor);
    order_add_actor(actor);
}

void world_populate(struct world *world)
{
    const struct placement *placement = &world->placement;
    world->regions = world_allocate(world, REGIONS_PER_RANK * placement->size, sizeof(void *));
    for (uint32_t number = 0; number < placement->size; number++) {
        struct node *node = &world->nodes[placement->node_of[number]];
        struct rank *rank = &node->ranks[placement->member_of[number]];
        rank_make_buffers(world, rank, actor_chunk_bytes(rank->keeper));
    }
    for (uint32_t i = 0; i < world->actor_count; i++) {
        actor_make_plan(&world->actors[i]);
        actor_bind(&world->actors[i]);
    }
    for (uint32_t i = 0; i < world->actor_count; i++)
        order_start_actor(&world->actors[i]);
}
