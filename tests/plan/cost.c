#include "tests/plan/cost.h"

#include <stdio.h>

#define require(condition) ((condition) ? (void)0 : give_up(#condition))
#define raise_to(most, value) ((most) = max_u64(most, value))

/* Up to so many, all nodes are counted. */
#define FEW_NODES 17

_Noreturn static void give_up(const char *condition)
{
    fprintf(stderr, "cannot measure the plans: %s is false\n", condition);
    abort();
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(max_u64(count, 1), size);
    require(memory);
    return memory;
}

/* A call, ready to be planned for any node and member. */
struct subject {
    struct placement placement;
    struct arithmetic arithmetic;
    struct node_shape shape;
    struct plan plan;
    uint64_t count, chunk_bytes, chunks; /* count is of one chunk */
};

static void subject_place(struct subject *subject, uint32_t nodes, uint32_t ranks_per_node)
{
    CLEANUP(free_pointer) uint32_t *node_of = allocate(nodes, ranks_per_node * sizeof *node_of);
    for (uint32_t rank = 0; rank < nodes * ranks_per_node; rank++)
        node_of[rank] = rank / ranks_per_node;
    placement_clear(&subject->placement);
    require(placement_init(&subject->placement, node_of, nodes * ranks_per_node));
}

static void subject_init(struct subject *subject, const struct cost_case *call,
                         enum node_actor actor)
{
    const struct arithmetic plain = {.dtype = COLL_FLOAT32, .op = COLL_SUM};
    *subject = (struct subject){.arithmetic = call->arithmetic ? *call->arithmetic : plain};
    subject_place(subject, call->nodes, call->ranks_per_node);
    size_t element = dtype_size(subject->arithmetic.dtype);
    bool private = collective_traits[call->collective].counts == COUNTS_PRIVATE;
    struct signature signature = {.count = private ? 0 : call->block_bytes / element,
                                  .collective = call->collective,
                                  .dtype = subject->arithmetic.dtype};
    uint32_t widening = arithmetic_widening(&subject->arithmetic);
    struct node_method method =
        node_choose(&default_tuning, &signature, &subject->placement, widening);
    subject->chunk_bytes = method.chunk_bytes;
    subject->chunks = divide_up(call->block_bytes, method.chunk_bytes);
    subject->count = call->block_bytes / subject->chunks / element;
    subject->shape =
        (struct node_shape){.placement = &subject->placement,
                            .shards = method.shards,
                            .wave_nodes = method.wave_nodes,
                            .collective = call->collective,
                            .algorithm = method.algorithm,
                            .actor = actor,
                            .widening = widening,
                            .scaled_inputs = arithmetic_scales_inputs(&subject->arithmetic)};
}

static void subject_clear(struct subject *subject)
{
    plan_clear(&subject->plan);
    placement_clear(&subject->placement);
}

static void subject_plan(struct subject *subject, uint32_t node, uint32_t member)
{
    subject->shape.self = node;
    subject->shape.member = member;
    require(plan_node(&subject->plan, &subject->shape));
}

/* The root, pairs and trees' inner nodes come first, and nodes without a mate or children last. */
static bool node_is_counted(uint32_t node, uint32_t nodes)
{
    return nodes <= FEW_NODES || node < 3 || node == nodes / 2 || node + 2 >= nodes;
}

/* --- bytes and messages --- */

struct rank_tally {
    uint64_t messages, sent, received, moved, moves, meetings;
    uint64_t to_gpu[MAX_LOCAL_RANKS];
};

struct tally {
    struct subject *subject;
    struct rank_tally rank;
    uint64_t gpu_input[MAX_LOCAL_RANKS]; /* these two are of the node */
    bool *linked;
    double sends, bytes, squares; /* of all nodes */
};

static void tally_transfer(struct tally *tally, const struct work *work)
{
    uint64_t chunks = tally->subject->chunks;
    tally->linked[tally->subject->placement.node_of[work->step->peer]] = true;
    tally->rank.messages += work->bytes ? chunks : 1;
    if (work->step->kind == STEP_RECEIVE) {
        tally->rank.received += chunks * work->bytes;
        return;
    }
    tally->rank.sent += chunks * work->bytes;
    tally->sends += work->bytes > 0;
    tally->bytes += (double)work->bytes;
    tally->squares += (double)work->bytes * (double)work->bytes;
}

static void tally_move(struct tally *tally, const struct work *work)
{
    const struct reduce_job *job = &work->job;
    const struct ref *outputs = step_outputs(&tally->subject->plan, work->step);
    uint64_t chunks = tally->subject->chunks, written = chunks * work->bytes;
    uint64_t read = chunks * job->count * dtype_size(job->wide_inputs ? COLL_FLOAT32 : job->dtype);
    tally->rank.moves += chunks;
    tally->rank.moved += (job->input_count * read + job->output_count * written) / 2;
    for (uint32_t i = 0; i < work->step->output_count; i++) {
        if (outputs[i].member != work->step->member) {
            tally->rank.to_gpu[outputs[i].member] += written;
            tally->gpu_input[outputs[i].member] += written;
        }
    }
}

static bool tally_work(void *context, const struct work *work)
{
    struct tally *tally = context;
    if (work->step->kind == STEP_SEND || work->step->kind == STEP_RECEIVE)
        tally_transfer(tally, work);
    else if (work->step->kind == STEP_COPY || work->step->kind == STEP_REDUCE)
        tally_move(tally, work);
    else if (work->step->kind == STEP_WAIT)
        tally->rank.meetings += tally->subject->chunks;
    return true;
}

/* Addresses are worked out but never followed, so the buffers only have to lie apart. */
static void tally_rank(struct tally *tally, uint32_t node, uint32_t member)
{
    static struct views views[MAX_LOCAL_RANKS];
    struct subject *subject = tally->subject;
    for (uintptr_t i = 0; i < (uintptr_t)subject->placement.most_members * BUFFER_COUNT; i++)
        views[i / BUFFER_COUNT].of[i % BUFFER_COUNT] =
            (struct view){.base = (char *)((i + 1) << 36), .shape = {.count = subject->count}};
    subject_plan(subject, node, member);
    tally->rank = (struct rank_tally){0};
    struct executor executor = {.execution = {.plan = &subject->plan,
                                              .views = views,
                                              .arithmetic = subject->arithmetic,
                                              .count = subject->count,
                                              .chunk_bytes = subject->chunk_bytes,
                                              .backend = tally_work,
                                              .context = tally}};
    executor_start(&executor);
    while (!executor_done(&executor))
        require(executor_advance(&executor));
}

static void cost_add_rank(struct cost *cost, const struct rank_tally *rank)
{
    uint64_t to_gpus = 0;
    for (uint32_t member = 0; member < MAX_LOCAL_RANKS; member++) {
        raise_to(cost->link_bytes, rank->to_gpu[member]);
        to_gpus += rank->to_gpu[member];
    }
    raise_to(cost->port_bytes, to_gpus);
    raise_to(cost->messages, rank->messages);
    raise_to(cost->sent_bytes, rank->sent);
    raise_to(cost->received_bytes, rank->received);
    raise_to(cost->moved_bytes, rank->moved);
    raise_to(cost->moves, rank->moves);
    raise_to(cost->meetings, rank->meetings);
}

static void cost_add_node(struct cost *cost, struct tally *tally, uint32_t node)
{
    const struct placement *placement = &tally->subject->placement;
    CLEANUP(free_pointer) bool *linked = allocate(placement->node_count, sizeof *linked);
    tally->linked = linked;
    memset(tally->gpu_input, 0, sizeof tally->gpu_input);
    for (uint32_t member = 0; member < placement->most_members; member++) {
        tally_rank(tally, node, member);
        cost_add_rank(cost, &tally->rank);
    }
    for (uint32_t member = 0; member < placement->most_members; member++)
        raise_to(cost->port_bytes, tally->gpu_input[member]);
    uint32_t links = 0;
    for (uint32_t peer = 0; peer < placement->node_count; peer++)
        links += linked[peer];
    cost->links = (uint32_t)max_u64(cost->links, links);
}

struct cost cost_measure(const struct cost_case *call)
{
    CLEANUP(subject_clear) struct subject subject;
    subject_init(&subject, call, NODE_GPU_RANK);
    struct tally tally = {.subject = &subject};
    struct cost cost = {0};
    for (uint32_t node = 0; node < call->nodes; node++)
        if (node_is_counted(node, call->nodes))
            cost_add_node(&cost, &tally, node);
    cost.rounds = subject.chunks * subject.plan.layout.waves;
    if (tally.sends) {
        cost.mean_transfer = (uint64_t)(tally.bytes / tally.sends);
        cost.weighted_transfer = (uint64_t)(tally.squares / tally.bytes);
    }
    return cost;
}

/* --- hops --- */

/* One end of a transfer. The stage is that in which a send starts, or a receive is due. */
struct end {
    uint32_t from, to, tag;
    uint16_t receives, stage;
};

struct ends {
    struct end *items;
    size_t count;
};

static int end_compare(const void *a, const void *b)
{
    return memcmp(a, b, offsetof(struct end, stage));
}

static void ends_add(struct ends *ends, const struct plan *plan, uint32_t node, bool first_round)
{
    uint32_t steps = wave_start(plan->steps, plan->step_count, 1);
    struct end *items = reallocarray(ends->items, ends->count + steps + 1, sizeof *items);
    require(items);
    ends->items = items;
    for (const struct step *step = plan->steps; step < plan->steps + steps; step++) {
        if (step->measure.ref.buffer == BUFFER_NONE && !first_round)
            continue;
        if (step->kind == STEP_SEND)
            items[ends->count++] = (struct end){node, step->peer, step->tag, false, step->stage};
        else if (step->kind == STEP_RECEIVE)
            items[ends->count++] = (struct end){step->peer, node, step->tag, true, step->due};
    }
}

/* Each send lies before its receive. hops[node][stage] is the longest chain known by that stage. */
static bool ends_extend_chains(const struct ends *ends, uint8_t (*hops)[PLAN_MAX_STAGES + 1])
{
    bool longer = false;
    for (const struct end *send = ends->items; send < ends->items + ends->count; send += 2) {
        require(!memcmp(send, send + 1, offsetof(struct end, receives)));
        uint8_t length = hops[send->from][send->stage] + 1, *known = hops[send->to];
        require(length < UINT8_MAX); /* or they wait in a circle */
        for (uint32_t stage = send[1].stage + 1U; stage <= PLAN_MAX_STAGES && known[stage] < length;
             stage++) {
            known[stage] = length;
            longer = true;
        }
    }
    return longer;
}

/* The chains are the same in every shard, so one rank on each node is enough. */
uint32_t cost_hops(const struct cost_case *call, bool first_round)
{
    CLEANUP(subject_clear) struct subject subject;
    subject_init(&subject, call, NODE_GPU_RANK);
    subject_place(&subject, call->nodes, 1);
    subject.shape.shards = 1;
    struct ends ends = {0};
    for (uint32_t node = 0; node < call->nodes; node++) {
        subject_plan(&subject, node, 0);
        ends_add(&ends, &subject.plan, node, first_round);
    }
    require(ends.items && ends.count % 2 == 0);
    qsort(ends.items, ends.count, sizeof *ends.items, end_compare);
    uint8_t(*hops)[PLAN_MAX_STAGES + 1] = allocate(call->nodes, sizeof *hops);
    while (ends_extend_chains(&ends, hops))
        continue;
    uint64_t most = 0;
    for (uint32_t node = 0; node < call->nodes; node++)
        raise_to(most, hops[node][PLAN_MAX_STAGES]);
    free((void *)hops);
    free(ends.items);
    return (uint32_t)most;
}

/* --- memory --- */

uint64_t cost_node_bytes(const struct cost_case *call, enum node_actor actor,
                         enum plan_buffer buffer)
{
    CLEANUP(subject_clear) struct subject subject;
    subject_init(&subject, call, actor);
    if (actor == NODE_GPU_RANK)
        return node_most_bytes(&subject.placement, 0, buffer) * GPU_ROUNDS_IN_FLIGHT *
               call->ranks_per_node;
    struct node_devices devices = {.no_peer_access = true};
    for (uint32_t member = 0; member < call->ranks_per_node; member++)
        devices.of[SIDE_INPUT][member] = devices.of[SIDE_OUTPUT][member] = (int16_t)member;
    subject.shape.devices = &devices;
    uint64_t most = 0;
    for (uint32_t node = 0; node < call->nodes; node++) {
        if (!node_is_counted(node, call->nodes))
            continue;
        subject_plan(&subject, node, 0);
        raise_to(most, plan_round_bytes(&subject.plan, buffer, subject.arithmetic.dtype,
                                        subject.count, subject.chunk_bytes));
    }
    return most * min_u64(subject.chunks * subject.plan.layout.waves, HOST_ROUNDS_IN_FLIGHT) *
           (actor == NODE_DAEMON ? 1 : call->ranks_per_node);
}
