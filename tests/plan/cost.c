#include "tests/plan/cost.h"

#include "daemon/engine/engine_comm.h"
#include "proto/limits.h"

#include <stdio.h>

#define require(condition) ((condition) ? (void)0 : give_up(#condition))

/* A node's transfers with one peer that start (sends) or are due (receives) in one stage. */
struct batch {
    uint32_t node, peer, first_tag, last_tag;
    uint32_t next; /* the last batch of that node, peer and direction before this one, or 0 */
    uint8_t stage;
    bool sends;
};

struct tally {
    uint32_t nodes, self;
    struct batch *batches; /* from index 1 */
    uint32_t batch_count, batch_room;
    uint32_t *latest;               /* [node][peer][sends]: a batch, or 0 */
    uint64_t messages[2], bytes[2]; /* [sends], of this node */
};

_Noreturn static void give_up(const char *condition)
{
    fprintf(stderr, "cannot measure the plans: %s is false\n", condition);
    abort();
}

static uint32_t *tally_latest(const struct tally *tally, uint32_t node, uint32_t peer, bool sends)
{
    return &tally->latest[((size_t)node * tally->nodes + peer) * 2 + sends];
}

static struct batch *tally_batch(struct tally *tally, const struct step *step, bool sends)
{
    uint32_t *latest = tally_latest(tally, tally->self, step->peer, sends);
    uint8_t stage = sends ? step->stage : step->due;
    if (*latest && tally->batches[*latest].stage == stage)
        return &tally->batches[*latest];
    if (++tally->batch_count >= tally->batch_room) {
        tally->batch_room = 2 * tally->batch_count;
        struct batch *grown = realloc(tally->batches, tally->batch_room * sizeof(*grown));
        require(grown);
        tally->batches = grown;
    }
    tally->batches[tally->batch_count] =
        (struct batch){tally->self, step->peer, step->tag, step->tag, *latest, stage, sends};
    *latest = tally->batch_count;
    return &tally->batches[*latest];
}

static bool tally_work(void *context, const struct work *work)
{
    struct tally *tally = context;
    bool sends = work->step->kind == STEP_SEND;
    if (!sends && work->step->kind != STEP_RECEIVE)
        return true;
    struct batch *batch = tally_batch(tally, work->step, sends);
    batch->first_tag = min_u64(batch->first_tag, work->step->tag);
    batch->last_tag = max_u64(batch->last_tag, work->step->tag);
    tally->messages[sends]++;
    tally->bytes[sends] += work->bytes;
    return true;
}

/* hops[node][stage] is the longest chain that ends in a receive due before that stage. */
static bool send_extend_chains(const struct tally *tally, const struct batch *send,
                               uint32_t (*hops)[PLAN_MAX_STAGES + 1])
{
    bool longer = false;
    uint32_t length = hops[send->node][send->stage] + 1;
    for (uint32_t i = *tally_latest(tally, send->peer, send->node, false); i;
         i = tally->batches[i].next) {
        const struct batch *receive = &tally->batches[i];
        if (receive->first_tag > send->last_tag || receive->last_tag < send->first_tag)
            continue;
        for (uint32_t stage = receive->stage + 1U;
             stage <= PLAN_MAX_STAGES && hops[send->peer][stage] < length; stage++) {
            hops[send->peer][stage] = length;
            longer = true;
        }
    }
    require(length <= tally->batch_count); /* or they wait in a circle */
    return longer;
}

static uint32_t tally_steps(const struct tally *tally)
{
    uint32_t(*hops)[PLAN_MAX_STAGES + 1] = calloc(tally->nodes, sizeof(*hops));
    require(hops);
    for (bool longer = true; longer;) {
        longer = false;
        for (uint32_t i = 1; i <= tally->batch_count; i++)
            longer |=
                tally->batches[i].sends && send_extend_chains(tally, &tally->batches[i], hops);
    }
    uint32_t steps = 0;
    for (uint32_t node = 0; node < tally->nodes; node++)
        steps = max_u64(steps, hops[node][PLAN_MAX_STAGES]);
    free((void *)hops);
    return steps;
}

static void tally_round(struct tally *tally, const struct node_shape *shape, struct plan *plan,
                        const struct arithmetic *arithmetic, uint64_t chunk_bytes)
{
    char *nowhere = (char *)MIB; /* addresses are worked out, but never followed */
    struct signature signature = {.collective = shape->collective};
    struct views views[MAX_LOCAL_RANKS];
    const struct placement *placement = shape->placement;
    uint64_t count = chunk_bytes / dtype_size(arithmetic->dtype);
    for (uint32_t member = 0; member < placement_members(placement, shape->self); member++) {
        uint32_t rank = placement_ranks(placement, shape->self)[member];
        for (int side = 0; side < SIDE_COUNT; side++)
            views[member].of[BUFFER_SHOWN_INPUT + side] = (struct view){
                .base = nowhere,
                .shape = {signature_blocks(&signature, side, rank, placement->size), count, NULL},
                .device = PLAN_HOST};
    }
    require(plan_node(plan, shape));
    struct executor executor = {.execution = {.plan = plan,
                                              .views = views,
                                              .arithmetic = *arithmetic,
                                              .count = count,
                                              .chunk_bytes = chunk_bytes,
                                              .scratch = nowhere,
                                              .backend = tally_work,
                                              .context = tally}};
    executor_start(&executor);
    while (!executor_done(&executor))
        require(executor_advance(&executor));
}

static void cost_add_node(struct cost *cost, const struct tally *tally)
{
    uint32_t links = 0;
    for (uint32_t peer = 0; peer < tally->nodes; peer++)
        links += *tally_latest(tally, tally->self, peer, false) ||
                 *tally_latest(tally, tally->self, peer, true);
    cost->links = max_u64(cost->links, links);
    cost->messages =
        max_u64(cost->messages, cost->rounds * max_u64(tally->messages[0], tally->messages[1]));
    cost->received_bytes = max_u64(cost->received_bytes, cost->rounds * tally->bytes[false]);
    cost->sent_bytes = max_u64(cost->sent_bytes, cost->rounds * tally->bytes[true]);
    cost->total_bytes += cost->rounds * tally->bytes[true];
}

static void place_in_blocks(struct placement *placement, const struct cost_case *call)
{
    uint32_t size = call->nodes * call->ranks_per_node;
    CLEANUP(free_pointer) uint32_t *node_of = calloc(size, sizeof(*node_of));
    require(node_of);
    for (uint32_t rank = 0; rank < size; rank++)
        node_of[rank] = rank / call->ranks_per_node;
    require(placement_init(placement, node_of, size));
}

struct cost cost_measure(const struct cost_case *call)
{
    struct placement placement;
    struct plan plan = {0};
    int16_t devices[MAX_LOCAL_RANKS];
    for (size_t i = 0; i < ARRAY_SIZE(devices); i++)
        devices[i] = PLAN_HOST;
    place_in_blocks(&placement, call);
    uint64_t chunk_bytes = min_u64(
        call->block_bytes, plan_chunk_bytes(&(struct signature){.collective = call->collective},
                                            placement.size, round_bytes(&placement)));
    struct cost cost = {
        .algorithm = node_choose(&default_tuning, call->collective, &placement, call->block_bytes),
        .rounds = call->block_bytes / chunk_bytes};
    const struct arithmetic plain = {.dtype = COLL_FLOAT32, .op = COLL_SUM};
    const struct arithmetic *arithmetic = call->arithmetic ? call->arithmetic : &plain;
    struct node_shape shape = {.placement = &placement,
                               .collective = call->collective,
                               .algorithm = cost.algorithm,
                               .wide_partials = arithmetic_widens_partials(arithmetic),
                               .scaled_inputs = arithmetic_scales_inputs(arithmetic),
                               .devices = {devices, devices}};
    struct tally tally = {.nodes = call->nodes,
                          .latest =
                              calloc(2 * (size_t)call->nodes * call->nodes, sizeof(uint32_t))};
    require(tally.latest);
    for (uint32_t node = 0; node < call->nodes; node++) {
        tally.self = shape.self = node;
        tally.messages[0] = tally.messages[1] = tally.bytes[0] = tally.bytes[1] = 0;
        tally_round(&tally, &shape, &plan, arithmetic, chunk_bytes);
        cost_add_node(&cost, &tally);
    }
    cost.steps = tally_steps(&tally);
    free(tally.batches);
    free(tally.latest);
    plan_clear(&plan);
    placement_clear(&placement);
    return cost;
}
