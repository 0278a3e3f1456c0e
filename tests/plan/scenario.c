#include "tests/plan/scenario.h"

#include "base/text.h"
#include "plan/executor/executor.h"

uint64_t scenario_pick(const struct scenario *scenario, const char *topic, uint64_t index,
                       uint64_t limit)
{
    uint64_t name = 0;
    while (*topic)
        name = name * 131 + (unsigned char)*topic++;
    return hash_mix(hash_mix(scenario->seed, name), index) % limit;
}

static void draw_arithmetic(struct scenario *scenario)
{
    static const coll_dtype dtypes[] = {COLL_INT8,     COLL_INT64,   COLL_FLOAT16,    COLL_FLOAT16,
                                        COLL_BFLOAT16, COLL_FLOAT32, COLL_FLOAT8_E4M3};
    static const coll_op ops[] = {COLL_SUM, COLL_MAX, COLL_AVG, COLL_AVG, COLL_PREMUL_SUM};
    scenario->dtype = dtypes[scenario_pick(scenario, "dtype", 0, ARRAY_SIZE(dtypes))];
    scenario->narrow_partials = scenario_pick(scenario, "narrow", 0, 3) == 0;
    if (collective_traits[scenario->collective].reduces)
        scenario->op = ops[scenario_pick(scenario, "op", 0, ARRAY_SIZE(ops))];
}

void scenario_draw_call(struct scenario *scenario)
{
    /* In chunks: enough to lap the rings, and at times the pipeline. */
    static const uint64_t lengths[] = {1, 1, 2, 3, 4, 6, 11};
    draw_arithmetic(scenario);
    if (collective_is_rooted(&collective_traits[scenario->collective]))
        scenario->root = (uint32_t)scenario_pick(scenario, "root", 0, scenario->size);
    /* From a single part that has elements to all of them. */
    scenario->chunk = PLAN_PART_ALIGNMENT << scenario_pick(scenario, "chunk", 0, 8);
    uint64_t chunks = lengths[scenario_pick(scenario, "length", 0, ARRAY_SIZE(lengths))];
    /* Many blocks on many ranks are costly, so only one such call in eight is long. */
    struct signature signature = {.collective = (uint8_t)scenario->collective};
    if (signature_most_blocks(&signature, scenario->size) > 12 &&
        scenario_pick(scenario, "long", 0, 8))
        chunks = 1 + (chunks > 4);
    uint64_t tails[] = {1, scenario->chunk,
                        1 + scenario_pick(scenario, "rest", 0, scenario->chunk)};
    scenario->count = (chunks - 1) * scenario->chunk + tails[scenario_pick(scenario, "tail", 0, 3)];
    if (scenario->collective == COLLECTIVE_BARRIER || !scenario_pick(scenario, "empty", 0, 16))
        scenario->count = 0;
}

static uint32_t node_for(const struct scenario *scenario, uint32_t rank, uint32_t previous,
                         uint32_t opened)
{
    uint32_t nodes = (uint32_t)divide_up(scenario->size, max_u64(scenario->per_node, 1));
    switch (scenario->layout) {
    case LAYOUT_ONE_EACH:
        return rank;
    case LAYOUT_BLOCKS:
        return rank / scenario->per_node;
    case LAYOUT_UNEVEN:
        return previous + (rank && !scenario_pick(scenario, "run", rank, scenario->per_node));
    case LAYOUT_INTERLEAVED:
        return rank % nodes;
    case LAYOUT_ONE_CROWD:
        return previous + (rank >= scenario->per_node);
    case LAYOUT_SHUFFLED:
        return (uint32_t)min_u64(scenario_pick(scenario, "node", rank, nodes), opened);
    default:
        return 0;
    }
}

void scenario_place(const struct scenario *scenario, struct placement *placement)
{
    static uint32_t node_of[MAX_RANKS];
    uint32_t opened = 0;
    for (uint32_t rank = 0; rank < scenario->size; rank++) {
        node_of[rank] = node_for(scenario, rank, rank ? node_of[rank - 1] : 0, opened);
        opened += node_of[rank] == opened;
    }
    if (!placement_init(placement, node_of, scenario->size))
        abort();
}

enum node_actor scenario_actor(const struct scenario *scenario, const struct placement *placement,
                               uint32_t node)
{
    if (placement->node_count == 1)
        return NODE_DAEMON;
    return scenario->actors == ACTORS_MIXED ? scenario_pick(scenario, "actor", node, ACTORS_MIXED)
                                            : scenario->actors;
}

uint32_t scenario_depth(const struct scenario *scenario, uint32_t node)
{
    return scenario->depth
               ? scenario->depth
               : (uint32_t)EXECUTOR_MAX_DEPTH >> scenario_pick(scenario, "depth", node, 4);
}

struct node_method scenario_method(const struct scenario *scenario,
                                   const struct placement *placement)
{
    bool uniform = collective_traits[scenario->collective].counts == COUNTS_UNIFORM &&
                   scenario->collective != COLLECTIVE_TRANSFER;
    return (struct node_method){
        .algorithm = uniform ? scenario->algorithm : NODE_DIRECT,
        .shards = (uint32_t)min_u64(max_u64(scenario->shards, 1), placement->fewest_members),
        .wave_nodes = scenario->wave_nodes ? scenario->wave_nodes : placement->node_count,
        .chunk_bytes = scenario->chunk * dtype_size(scenario->dtype)};
}

void scenario_choose(struct scenario *scenario, const struct placement *placement,
                     const struct tuning *tuning)
{
    bool private = collective_traits[scenario->collective].counts == COUNTS_PRIVATE;
    struct signature signature = {.count = private ? 0 : scenario->count,
                                  .root = scenario->root,
                                  .collective = scenario->collective,
                                  .dtype = scenario->dtype,
                                  .op = scenario->op};
    struct arithmetic arithmetic = {scenario->dtype, scenario->op, scenario->size,
                                    scenario->narrow_partials, NULL};
    struct node_method method =
        node_choose(tuning, &signature, placement, arithmetic_widening(&arithmetic));
    scenario->algorithm = method.algorithm;
    scenario->shards = method.shards;
    scenario->wave_nodes = method.wave_nodes;
    scenario->chunk = method.chunk_bytes / dtype_size(scenario->dtype);
}

static bool share_includes(const struct scenario *scenario, enum share share, const char *topic,
                           uint64_t index)
{
    return share == SHARE_ALL || (share == SHARE_SOME && scenario_pick(scenario, topic, index, 2));
}

static bool ranks_act(const struct scenario *scenario, const struct placement *placement,
                      uint32_t rank)
{
    return scenario_actor(scenario, placement, placement->node_of[rank]) != NODE_DAEMON;
}

/* The other lanes stage the input of an alltoall in place, so to their plans it lies apart. */
bool scenario_in_place(const struct scenario *scenario, const struct placement *placement,
                       uint32_t rank)
{
    const struct collective_traits *traits = &collective_traits[scenario->collective];
    if (traits->per_rank[SIDE_INPUT] && traits->per_rank[SIDE_OUTPUT] &&
        (traits->counts != COUNTS_UNIFORM || !ranks_act(scenario, placement, rank)))
        return false;
    return party_includes(traits->party[SIDE_INPUT], rank, scenario->root) &&
           party_includes(traits->party[SIDE_OUTPUT], rank, scenario->root) &&
           share_includes(scenario, scenario->in_place, "in place", rank);
}

/* In place there is one buffer, so its two sides are alike. */
static enum side deciding_side(const struct scenario *scenario, const struct placement *placement,
                               uint32_t rank, enum side side)
{
    return scenario_in_place(scenario, placement, rank) ? SIDE_INPUT : side;
}

bool scenario_stages(const struct scenario *scenario, const struct placement *placement,
                     uint32_t rank, enum side side)
{
    if (scenario->subject == SUBJECT_DIRECT && scenario->access != ACCESS_STAGED)
        return scenario->access == ACCESS_RINGS;
    return !ranks_act(scenario, placement, rank) &&
           share_includes(scenario, scenario->staged, "staged",
                          2 * rank + deciding_side(scenario, placement, rank, side));
}

int16_t scenario_device(const struct scenario *scenario, const struct placement *placement,
                        uint32_t rank, enum side side)
{
    static const int16_t places[] = {PLAN_HOST, 0, 1};
    side = deciding_side(scenario, placement, rank, side);
    switch (scenario->devices) {
    case DEVICES_ONE_GPU:
        return 1;
    case DEVICES_GPU_EACH:
        return (int16_t)placement->member_of[rank];
    case DEVICES_BY_SIDE:
        return places[scenario_pick(scenario, "device", 2 * placement->node_of[rank] + side, 3)];
    case DEVICES_MIXED:
        return places[scenario_pick(scenario, "device", 2 * rank + side, 3)];
    default:
        return PLAN_HOST;
    }
}

uint64_t scenario_hip_gpus(const struct scenario *scenario)
{
    return scenario_pick(scenario, "vendors", 0, 2) ? scenario_pick(scenario, "hip", 0, 256) : 0;
}

bool scenario_lacks_peer_access(const struct scenario *scenario, uint32_t node)
{
    return !scenario->mutation && !scenario_pick(scenario, "peer access", node, 4);
}

static uint64_t uneven_count(const struct scenario *scenario, uint64_t index)
{
    uint64_t kind = scenario_pick(scenario, "kind", index, 5);
    if (kind < 2)
        return kind * scenario->count;
    return scenario_pick(scenario, "count", index, scenario->count + 1);
}

uint64_t scenario_count(const struct scenario *scenario, uint32_t sender, uint32_t receiver)
{
    const struct collective_traits *traits = &collective_traits[scenario->collective];
    if (traits->counts == COUNTS_UNIFORM)
        return scenario->count;
    if (!traits->per_rank[SIDE_INPUT] || !traits->per_rank[SIDE_OUTPUT])
        return uneven_count(scenario, traits->per_rank[SIDE_INPUT] ? receiver : sender);
    /* Each end has its own cap, so that ranks differ in how many rounds they need. */
    uint64_t cap = min_u64(uneven_count(scenario, sender), uneven_count(scenario, receiver));
    return min_u64(cap, uneven_count(scenario, ((uint64_t)sender + 1) * MAX_RANKS + receiver));
}

void scenario_describe(const struct scenario *scenario, char *text, size_t size)
{
    static const char *const subjects[] = {"node", "direct"};
    text_append(text, size,
                "%s %s, algorithm %u, access %d, actors %u, shards %u, wave nodes %u, "
                "size %u, root %u, layout %d, per node %u, "
                "devices %d, in place %d, staged %d, %s %s, narrow %d, count %llu, chunk %llu, "
                "seed %llu",
                subjects[scenario->subject], collective_traits[scenario->collective].name,
                scenario->algorithm, scenario->access, scenario->actors, scenario->shards,
                scenario->wave_nodes, scenario->size, scenario->root, scenario->layout,
                scenario->per_node, scenario->devices, scenario->in_place, scenario->staged,
                dtype_name(scenario->dtype), op_name(scenario->op), scenario->narrow_partials,
                (unsigned long long)scenario->count, (unsigned long long)scenario->chunk,
                (unsigned long long)scenario->seed);
}
