/* Casts the actors of a scenario, and binds their plans to buffers as the lanes do. */
#include "tests/plan/memory.h"

/* Each rank has two buffers, and shows two or has scratch and an inbox. A daemon has scratch. */
#define REGIONS_PER_RANK 5

static void node_init(struct world *world, uint32_t index)
{
    const struct placement *placement = &world->placement;
    const struct scenario *scenario = world->scenario;
    struct node *node = &world->nodes[index];
    node->call = index < 64 && scenario->dissenters >> index & 1 ? scenario->dissent : scenario;
    node->kind = scenario_actor(node->call, placement, index);
    node->members = placement_members(placement, index);
    node->ranks = world_allocate(world, node->members, sizeof *node->ranks);
    node->views = world_allocate(world, node->members, sizeof *node->views);
    node->factors = world_allocate(world, node->members, sizeof *node->factors);
    for (uint32_t member = 0; member < node->members; member++) {
        uint32_t number = placement_ranks(placement, index)[member];
        struct rank *rank = &node->ranks[member];
        *rank = (struct rank){.number = number, .node = node, .views = &node->views[member]};
        node->factors[member] = contract_factor(number);
        for (int side = 0; side < SIDE_COUNT; side++) {
            rank->staged[side] = scenario_stages(node->call, placement, number, side);
            rank->views->of[side].device = scenario_device(node->call, placement, number, side);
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
    if (world->scenario->subject != SUBJECT_DIRECT && node->kind == NODE_DAEMON)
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
    scenario_place(world->scenario, &world->placement);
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

struct actor *world_actor_of(const struct world *world, uint32_t rank)
{
    const struct node *node = &world->nodes[world->placement.node_of[rank]];
    return node->daemon ? node->daemon : &node->actors[world->placement.member_of[rank]];
}

static bool actor_follows_node_plan(const struct actor *actor)
{
    return actor->role != ROLE_STAGER && actor->world->scenario->subject == SUBJECT_NODE;
}

static struct arithmetic actor_arithmetic(const struct actor *actor)
{
    const struct scenario *call = actor->node->call;
    return (struct arithmetic){call->dtype, call->op, call->size, call->narrow_partials,
                               actor->node->factors};
}

static bool actor_plan_node(struct actor *actor)
{
    const struct placement *placement = &actor->world->placement;
    const struct node *node = actor->node;
    uint32_t self = (uint32_t)(node - actor->world->nodes);
    struct arithmetic arithmetic = actor_arithmetic(actor);
    struct node_method method = scenario_method(node->call, placement);
    struct node_devices devices = {.hip_gpus = scenario_hip_gpus(node->call),
                                   .no_peer_access = scenario_lacks_peer_access(node->call, self)};
    for (uint32_t member = 0; member < node->members; member++)
        for (int side = 0; side < SIDE_COUNT; side++)
            devices.of[side][member] = node->views[member].of[side].device;
    struct node_shape shape = {.placement = placement,
                               .devices = node->daemon ? &devices : NULL,
                               .self = self,
                               .member = node->daemon ? 0 : placement->member_of[actor->index],
                               .root = node->call->root,
                               .shards = method.shards,
                               .wave_nodes = method.wave_nodes,
                               .collective = node->call->collective,
                               .algorithm = method.algorithm,
                               .actor = node->kind,
                               .widening = arithmetic_widening(&arithmetic),
                               .scaled_inputs = arithmetic_scales_inputs(&arithmetic)};
    return plan_node(&actor->plan, &shape);
}

static bool actor_plan_direct(struct actor *actor)
{
    const struct scenario *call = actor->node->call;
    struct direct_shape shape = {.members = call->size,
                                 .self = actor->index,
                                 .root = call->root,
                                 .collective = (uint8_t)call->collective,
                                 .algorithm = (uint8_t)call->algorithm,
                                 .access = (uint8_t)call->access};
    return plan_direct(&actor->plan, &shape);
}

static bool actor_plan_staging(struct actor *actor)
{
    const struct rank *rank = actor_rank(actor);
    uint32_t blocks[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++)
        blocks[side] = rank->staged[side] ? rank->views->of[side].shape.blocks : 0;
    return plan_staging(&actor->plan, blocks, rank_kept_block(actor->world, rank));
}

void actor_make_plan(struct actor *actor)
{
    if (!(actor_follows_node_plan(actor) ? actor_plan_node
          : actor->role == ROLE_STAGER   ? actor_plan_staging
                                         : actor_plan_direct)(actor))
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
    const struct scenario *scenario = actor->node->call;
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

/* Host ranks may read each other's scratch, and GPU ranks write each other's inboxes. */
static void actor_add_room(struct actor *actor, enum plan_buffer buffer)
{
    struct world *world = actor->world;
    bool shown = actor->node->kind == NODE_HOST_RANK, inbox = buffer == BUFFER_INBOX;
    struct region region = {.name = actor->role == ROLE_DAEMON ? "scratch of node"
                                    : inbox                    ? "inbox of rank"
                                                               : "scratch of rank",
                            .owner = actor->index,
                            .node = actor->node,
                            .only_reader = shown ? NULL : actor,
                            .only_writer = inbox ? NULL : actor,
                            .device = PLAN_HOST,
                            .pinned = true,
                            .inherited = (shown || inbox) && actor->node->members > 1,
                            .bytes = executor_bytes(&actor->executor, buffer)};
    struct views *views =
        actor->role == ROLE_DAEMON ? actor->node->views : actor_rank(actor)->views;
    views->of[buffer].base = memory_add(world, &region, shown ? NULL : actor);
    memory_allow_writes(world, views->of[buffer].base, region.bytes);
}

static void actor_equip(struct actor *actor)
{
    struct world *world = actor->world;
    struct executor *executor = &actor->executor;
    executor->execution.pending =
        world_allocate(world, executor_counters(executor), sizeof(uint32_t));
    actor_add_room(actor, BUFFER_SCRATCH);
    if (actor->node->kind == NODE_GPU_RANK)
        actor_add_room(actor, BUFFER_INBOX);
    uint64_t steps = actor->plan.step_count * executor->rounds / actor->plan.layout.waves;
    actor->label_mask = power_of_two_floor(steps / 4 + 1) - 1;
    actor->labels = world_allocate(world, actor->label_mask + 1, sizeof(void *));
    arrival_start(actor);
}

static void actor_bind(struct actor *actor)
{
    bool pipelined = actor_follows_node_plan(actor);
    uint32_t node = (uint32_t)(actor->node - actor->world->nodes);
    actor->executor.execution = (struct execution){
        .plan = &actor->plan,
        .views = actor->role == ROLE_STAGER ? actor_rank(actor)->views : actor->node->views,
        .arithmetic = actor_arithmetic(actor),
        .count = actor_count_of(actor),
        .chunk_bytes = actor_chunk_bytes(actor),
        .depth = pipelined ? scenario_depth(actor->node->call, node) : 0,
        .backend = backend_start,
        .context = actor};
    executor_start(&actor->executor);
    if (pipelined)
        actor_equip(actor);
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
