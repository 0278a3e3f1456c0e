/*
 * One call of all of a track's members. Across nodes the agreement runs beside the data, which
 * costs no latency, and the operation succeeds only when both are through. Private counts need the
 * agreement first, because it tells how many rounds there are.
 */
#include "daemon/device/device.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/engine/run.h"
#include "daemon/engine/signature_check.h"
#include "plan/node/node.h"

/* A round that stays on GPUs. Each costs a turn on the GPU, yet none should hog it. */
#define GPU_ROUND_BYTES (1024 * MIB)
#define SPARE_OPERATIONS 8
/* How long a weight counts on the links after its team last had a long call there. */
#define WEIGHT_LINGERS (100 * MILLISECOND)
/* For this long after a short call on the links, other teams keep the queues there short. */
#define COURTESY_LINGERS (2 * MILLISECOND)
#define COURTEOUS_ROUNDS 1

struct operation {
    struct track *track;
    struct operation *next_spare;
    struct agreement own, all;
    bool agreed;
    struct charge charge;
    struct run runs[PURPOSE_COUNT];
    struct views agreement_views;
    uint64_t *audit; /* [chair][side][rank] */
    int16_t devices[SIDE_COUNT][MAX_LOCAL_RANKS];
    uint64_t factors[MAX_LOCAL_RANKS];
    struct views views[MAX_LOCAL_RANKS];
};

static struct operation *spare_operations;
static uint32_t spare_count;

static const struct request *first_request(const struct operation *operation)
{
    return &operation->track->chairs[0].current->request;
}

static void operation_bind(struct operation *operation, uint32_t chair, enum side side,
                           struct view view)
{
    operation->views[chair].of[BUFFER_SHOWN_INPUT + side] = view;
    operation->devices[side][chair] = view.device;
}

static struct view call_view(const struct call *call, enum side side)
{
    const struct placed_buffer *buffer = &call->request.buffers[side];
    const struct region *region = call->regions[side];
    /* A buffer without data counts as lying with the other, so that it changes no plan. */
    const struct region *place = region ? region : call->regions[!side];
    return (struct view){.base = region ? region->base + buffer->offset : NULL,
                         .shape = call->shapes[side],
                         .ring_bytes = buffer->slot_bytes * RING_SLOTS,
                         .device = (int16_t)(place ? place->device->number : PLAN_HOST)};
}

static bool operation_plan(struct operation *operation, enum purpose purpose,
                           const struct signature *signature, const struct execution *execution)
{
    const struct track *track = operation->track;
    struct node_shape shape = {
        .placement = track->placement,
        .self = track->self,
        .root = signature->root,
        .collective = signature->collective,
        .algorithm = node_choose(&track->team->roster->table, signature->collective,
                                 track->placement, execution->count * dtype_size(signature->dtype)),
        .hip_gpus = gpus_of_vendor(GPU_HIP),
        .wide_partials = arithmetic_widens_partials(&execution->arithmetic),
        .scaled_inputs = arithmetic_scales_inputs(&execution->arithmetic),
        .devices = {operation->devices[SIDE_INPUT], operation->devices[SIDE_OUTPUT]}};
    shape.reached_gpus = run_reached_gpus(&shape, signature, execution);
    return plan_node(&operation->runs[purpose].plan, &shape);
}

/* Rounds may be as long as the members' slots allow if the plan involves only GPUs. */
static uint64_t operation_chunk_bytes(const struct operation *operation)
{
    const struct track *track = operation->track;
    const struct signature *signature = &first_request(operation)->signature;
    uint64_t usual = plan_chunk_bytes(signature, track->placement->size,
                                      round_bytes(&track->team->roster->placement));
    uint64_t longest = plan_chunk_bytes(signature, track->placement->size, GPU_ROUND_BYTES);
    if (track->placement->node_count > 1 || operation->runs[PURPOSE_DATA].plan.scratch_blocks)
        return usual;
    for (uint32_t chair = 0; chair < track->chair_count; chair++) {
        for (int side = 0; side < SIDE_COUNT; side++) {
            const struct view *view = &operation->views[chair].of[BUFFER_SHOWN_INPUT + side];
            if (view->base && view->device == PLAN_HOST)
                return usual;
            if (view->ring_bytes)
                longest = min_u64(longest, view->ring_bytes / RING_SLOTS);
        }
    }
    return longest;
}

static uint64_t operation_cost(const struct operation *operation)
{
    uint64_t bytes = sizeof *operation;
    for (const struct run *run = operation->runs; run < operation->runs + PURPOSE_COUNT; run++)
        if (run->started)
            bytes += (run->user.scratch ? run->user.scratch->bytes : 0) +
                     run->plan.step_count * sizeof(struct step) +
                     run->plan.ref_count * sizeof(struct ref);
    return bytes;
}

/* Fresh scratch costs nothing until the run's first step, which a failed team never starts. */
static void operation_run(struct operation *operation, enum purpose purpose, bool planned,
                          const struct execution *execution)
{
    struct team *team = operation->track->team;
    struct run *run = &operation->runs[purpose];
    run_start(run, operation->track, purpose, planned, execution);
    run->user.allowance = &team->allowance;
    struct fault fault;
    if (charge_take(&operation->charge, team->roster->account, QUOTA_HOST_MEMORY,
                    operation_cost(operation), &fault))
        team_fail_with(team, fault.status, "\"%s\": no working memory for a call: %s",
                       team->roster->name, fault.text);
}

static void operation_start_data(struct operation *operation, uint64_t longest)
{
    struct track *track = operation->track;
    const struct request *request = first_request(operation);
    const struct signature *signature = &request->signature;
    for (uint32_t chair = 0; chair < track->chair_count; chair++) {
        const struct call *call = track->chairs[chair].current;
        operation->factors[chair] = call->factor;
        for (int side = 0; side < SIDE_COUNT; side++)
            operation_bind(operation, chair, side, call_view(call, side));
    }
    struct call_size size = {signature->collective, track->placement->size,
                             track->placement->node_count, longest * dtype_size(signature->dtype)};
    struct execution execution = {
        .views = operation->views,
        .arithmetic = {.dtype = signature->dtype,
                       .op = signature->op,
                       .ranks = track->placement->size,
                       .narrow_partials = flags_allow_narrow_partials(track->team->roster->flags),
                       .factors = operation->factors},
        .count = request->flags & REQUEST_GPU_DIRECT ? 0 : longest,
        .streaming = size.nodes == 1 &&
                     table_switches(&track->team->roster->table, SWITCH_LARGE_OUTPUT, &size)};
    operation->runs[PURPOSE_DATA].crowds =
        track->is_pair || signature_traits(signature)->per_rank[SIDE_INPUT];
    plan_reset(&operation->runs[PURPOSE_DATA].plan);
    bool planned =
        !execution.count || operation_plan(operation, PURPOSE_DATA, signature, &execution);
    execution.chunk_bytes = operation_chunk_bytes(operation);
    operation_run(operation, PURPOSE_DATA, planned, &execution);
}

static struct view view_of(void *base, uint32_t blocks, uint64_t count)
{
    return (struct view){.base = base, .shape = {blocks, count, NULL}, .device = PLAN_HOST};
}

static void operation_start_agreement(struct operation *operation)
{
    struct track *track = operation->track;
    struct run *run = &operation->runs[PURPOSE_AGREEMENT];
    struct view *views = operation->agreement_views.of;
    views[BUFFER_SHOWN_INPUT] = view_of(&operation->own, 1, sizeof operation->own);
    views[BUFFER_SHOWN_OUTPUT] = view_of(&operation->all, 1, sizeof operation->all);
    struct execution execution = {.views = &operation->agreement_views,
                                  .arithmetic = {.dtype = COLL_UINT8},
                                  .count = sizeof operation->own,
                                  .chunk_bytes = round_bytes(&track->team->roster->placement)};
    operation_run(operation, PURPOSE_AGREEMENT,
                  plan_agreement(&run->plan, track->placement->node_count, track->self),
                  &execution);
}

static uint64_t *audit_counts(const struct operation *operation, uint32_t chair, enum side side)
{
    return operation->audit + (size_t)(2 * chair + side) * operation->track->placement->size;
}

/* Some private count is not the one expected. An alltoall of the counts finds out whose. */
static void operation_start_audit(struct operation *operation)
{
    struct track *track = operation->track;
    uint32_t size = track->placement->size;
    operation->audit = calloc((size_t)track->chair_count * SIDE_COUNT * size, sizeof(uint64_t));
    for (uint32_t chair = 0; operation->audit && chair < track->chair_count; chair++) {
        for (uint32_t rank = 0; rank < size; rank++)
            audit_counts(operation, chair, SIDE_INPUT)[rank] =
                chair_count_with(track, chair, SIDE_INPUT, rank);
        for (int side = 0; side < SIDE_COUNT; side++)
            operation_bind(operation, chair, side,
                           view_of(audit_counts(operation, chair, side), size, 1));
    }
    struct signature signature = {.collective = COLLECTIVE_ALLTOALL, .dtype = COLL_UINT64};
    struct execution execution = {.views = operation->views,
                                  .arithmetic = {.dtype = COLL_UINT64},
                                  .count = 1,
                                  .chunk_bytes = round_bytes(&track->team->roster->placement)};
    bool planned =
        operation->audit && operation_plan(operation, PURPOSE_AUDIT, &signature, &execution);
    operation_run(operation, PURPOSE_AUDIT, planned, &execution);
}

/* The node that finds the fault tells the others, which just wait. */
static void operation_finish_audit(struct operation *operation)
{
    const struct track *track = operation->track;
    for (uint32_t chair = 0; chair < track->chair_count; chair++)
        for (uint32_t rank = 0; rank < track->placement->size; rank++)
            if (!chair_expects(track, chair, rank,
                               audit_counts(operation, chair, SIDE_OUTPUT)[rank]))
                return;
    run_stop(&operation->runs[PURPOSE_AUDIT]);
}

static void operation_conclude(struct operation *operation)
{
    run_stop(&operation->runs[PURPOSE_AGREEMENT]);
    if (!agreement_conclude(&operation->all, operation->track))
        return;
    track_note_meeting(operation->track);
    operation->agreed = !operation->all.balance;
    /* Scratch is sized by this, and another node may have sent anything. */
    uint64_t longest = max_u64(operation->all.longest, operation->own.longest);
    if (!operation->agreed)
        operation_start_audit(operation);
    else if (!operation->runs[PURPOSE_DATA].started)
        operation_start_data(operation, min_u64(longest, MAX_BUFFER_BYTES));
}

/* No member is in a call, so their counters can start again from zero. */
static bool track_prepare_gpu_direct(struct track *track)
{
    uint32_t direct = 0;
    for (uint32_t i = 0; i < track->chair_count; i++)
        direct += !!(track->chairs[i].current->request.flags & REQUEST_GPU_DIRECT);
    if (direct && direct != track->chair_count) {
        team_fail_with(track->team, COLL_ERR_INVALID, "\"%s\": ranks chose different lanes",
                       track->team->roster->name);
        return false;
    }
    for (uint32_t i = 0; i < direct; i++)
        counters_reset(&track->team->board->gpu_counters[track->chairs[i].member->index]);
    return true;
}

struct operation *operation_start(struct track *track)
{
    struct agreement own;
    if (!agreement_begin(&own, track) || !track_prepare_gpu_direct(track))
        return NULL;
    struct operation *operation = spare_operations;
    if (operation) {
        spare_operations = operation->next_spare;
        spare_count--;
    } else if (!(operation = calloc(1, sizeof *operation))) {
        team_fail_with(track->team, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return NULL;
    }
    operation->track = track;
    team_begin_use(track->team, USE_HOST); /* Each step looks whether the board has halted. */
    operation->own = own;
    operation->agreed = track->placement->node_count == 1;
    track->operations++;
    if (operation->agreed)
        track_note_meeting(track);
    else
        operation_start_agreement(operation);
    if (operation->agreed || signature_traits(&own.first.signature)->counts != COUNTS_PRIVATE)
        operation_start_data(operation, own.longest);
    return operation;
}

/*
 * A link serves what it is given in order, so teams share it by the rounds that they have in
 * flight. The heaviest has a full pipeline, and the others their part of one, on average over the
 * rounds.
 */
static void run_share_links(struct run *run)
{
    static uint64_t heaviest, seen, short_team, short_seen;
    struct executor *executor = &run->executor;
    const struct roster *roster = run->track->team->roster;
    uint64_t weight = roster->weight, now = clock_now();
    if (executor->rounds == 1) {
        short_team = roster->id;
        short_seen = now;
        return;
    }
    if (weight >= heaviest || now - seen > WEIGHT_LINGERS) {
        heaviest = weight;
        seen = now;
    }
    bool courteous = short_team != roster->id && now - short_seen < COURTESY_LINGERS;
    uint64_t part = (courteous ? COURTEOUS_ROUNDS : executor->depth) * weight;
    executor->window = (uint32_t)max_u64((executor->oldest * part % heaviest + part) / heaviest, 1);
}

bool operation_advance(struct operation *operation)
{
    bool moved = run_advance(&operation->runs[PURPOSE_AGREEMENT]);
    if (run_done(&operation->runs[PURPOSE_AGREEMENT]))
        operation_conclude(operation);
    moved |= run_advance(&operation->runs[PURPOSE_AUDIT]);
    if (run_done(&operation->runs[PURPOSE_AUDIT]))
        operation_finish_audit(operation);
    struct run *data = &operation->runs[PURPOSE_DATA];
    if (!run_advance(data))
        return moved;
    if (operation->track->placement->node_count > 1)
        run_share_links(data);
    return true;
}

bool operation_succeeded(const struct operation *operation)
{
    return operation->agreed && run_done(&operation->runs[PURPOSE_DATA]) &&
           !operation->track->team->failed;
}

bool operation_is_quiet(const struct operation *operation)
{
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        if (operation->runs[purpose].outstanding)
            return false;
    return true;
}

static void operation_destroy(struct operation *operation)
{
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        plan_clear(&operation->runs[purpose].plan);
    free(operation);
}

void operation_free(struct operation *operation)
{
    if (!operation)
        return;
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        run_stop(&operation->runs[purpose]);
    team_end_use(operation->track->team, USE_HOST);
    charge_refund(&operation->charge);
    free(operation->audit);
    operation->audit = NULL;
    if (spare_count == SPARE_OPERATIONS) {
        operation_destroy(operation);
        return;
    }
    operation->next_spare = spare_operations;
    spare_operations = operation;
    spare_count++;
}

void operations_clear(void)
{
    while (spare_operations) {
        struct operation *operation = spare_operations;
        spare_operations = operation->next_spare;
        operation_destroy(operation);
    }
    spare_count = 0;
    runs_clear();
}
