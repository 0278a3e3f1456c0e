#include "libclient/p2p/p2p_buffer.h"

#include "libclient/p2p/channels.h"

#define ZEROING_TIME (1 * SECOND)
/* Past this a reader has been stopped, and its import has to keep the window alive. */
#define READING_TIME (5 * SECOND)

enum stage { STAGE_IDENTITY, STAGE_DAEMON, STAGE_EXPORT, STAGE_IMPORT };
enum answer_bit {
    ANSWERED = 1,
    ANSWER_YES = 2,
    ANSWER_CONCURRENT = 4,
    ANSWER_ZEROED = ANSWER_CONCURRENT, /* at STAGE_EXPORT */
};

struct poll {
    const struct board *board;
    enum stage stage;
    uint32_t all; /* the bits that every member has set */
};

static bool poll_is_complete(void *context)
{
    struct poll *poll = context;
    poll->all = UINT32_MAX;
    for (uint32_t member = 0; member < poll->board->members; member++)
        poll->all &= poll->board->desks[member].introduction.answers[poll->stage];
    return poll->all & ANSWERED;
}

static coll_status window_poll(struct coll_comm *comm, enum stage stage, bool yes, bool more,
                               uint32_t *all, struct fault *fault)
{
    struct poll poll = {&comm->board, stage, 0};
    comm->desk->introduction.answers[stage] =
        ANSWERED | (yes ? ANSWER_YES : 0) | (more ? ANSWER_CONCURRENT : 0);
    board_wake(&comm->board, EVERY_MEMBER);
    bool complete = comm_await(comm, poll_is_complete, &poll,
                               deadline_after(comm->invitation.options.join_timeout_ms), true);
    *all = poll.all;
    if (complete)
        return COLL_OK;
    if (board_halted(&comm->board))
        return comm_verdict(comm, fault);
    uint32_t late = 0;
    while (late + 1 < comm->size && comm->board.desks[late].introduction.answers[stage])
        late++;
    return fault_set(fault, COLL_ERR_TIMEOUT, "join \"%s\": rank %u did not set up its GPU in time",
                     comm->name, late);
}

/* Streams of one process may share a hardware queue, so they must not wait for each other. */
static bool members_can_pair(const struct board *board, bool *share_gpus)
{
    *share_gpus = false;
    for (uint32_t i = 0; i < board->members; i++) {
        for (uint32_t j = 0; j < i; j++) {
            const struct introduction *a = &board->desks[i].introduction;
            const struct introduction *b = &board->desks[j].introduction;
            bool same_gpu = members_share_gpu(a, b);
            if (a->vendor != b->vendor || (same_gpu && a->process == b->process))
                return false;
            *share_gpus |= same_gpu;
        }
    }
    return true;
}

/* Sets the terms of a window. Leaves most_bytes 0 if windows do not pay. */
static coll_status window_decide(struct coll_comm *comm, struct window *terms, struct fault *fault)
{
    struct device *device = comm->device;
    struct introduction *own = &comm->desk->introduction;
    own->process = process_identity();
    own->vendor = (uint16_t)device->driver->vendor;
    own->ordinal = (uint16_t)device->ordinal;
    own->processors = (uint16_t)device->info.processors;
    own->queues = (uint16_t)device->info.queues;
    memcpy(own->uuid, device->info.uuid, sizeof own->uuid);
    uint32_t ranks, daemon;
    bool share_gpus;
    if (window_poll(comm, STAGE_IDENTITY, true, device->info.concurrent, &ranks, fault))
        return fault->status;
    if (!members_can_pair(&comm->board, &share_gpus))
        return COLL_OK;
    terms->most_bytes = UINT64_MAX;
    if (comm->size <= SCRIPT_MAX_MEMBERS && (!share_gpus || ranks & ANSWER_CONCURRENT))
        channels_find(&comm->board, terms);
    if (!share_gpus)
        return COLL_OK;
    if (memory_probe(comm->client, device, fault) ||
        window_poll(comm, STAGE_DAEMON, !device->closed, device->daemon_concurrent, &daemon, fault))
        return fault->status;
    if (daemon & ANSWER_YES && !(ranks & ANSWER_CONCURRENT))
        terms->most_bytes = 0;
    else if (daemon & ANSWER_YES && daemon & ANSWER_CONCURRENT)
        terms->most_bytes = terms->channels ? comm->table.from[SWITCH_DAEMON_LANE_GPU] - 1 : 0;
    return COLL_OK;
}

/* Members in one process use each other's windows without a mapping that would keep them alive. */
struct window_memory {
    _Atomic uint32_t users;
    struct device device; /* a copy, since the owner's client may go first */
    void *base;
};

static bool member_is_sibling(const struct coll_comm *comm, uint32_t member)
{
    return comm->board.desks[member].introduction.process == comm->desk->introduction.process;
}

static struct window_memory *window_memory_new(const struct coll_comm *comm)
{
    struct window_memory *memory = calloc(1, sizeof *memory);
    if (!memory || comm->device->driver->memory_alloc(WINDOW_BYTES, &memory->base)) {
        free(memory);
        return NULL;
    }
    memory->device.driver = comm->device->driver;
    memory->device.ordinal = comm->device->ordinal;
    for (uint32_t member = 0; member < comm->size; member++)
        memory->users += member_is_sibling(comm, member);
    return memory;
}

static void window_memory_drop(struct window_memory *memory)
{
    if (!memory || --memory->users)
        return;
    VISIT(visit, &memory->device);
    if (!visit.error)
        visit.driver->memory_free(memory->base);
    free(memory);
}

static void window_find_siblings(const struct coll_comm *comm)
{
    for (uint32_t member = 0; comm->window && member < comm->size; member++)
        if (member_is_sibling(comm, member))
            comm->window->memories[member] =
                (void *)(uintptr_t)comm->board.desks[member].introduction.address;
}

static bool window_export(struct coll_comm *comm)
{
    struct window *window = comm->window;
    struct introduction *own = &comm->desk->introduction;
    struct fault ignored;
    void *mapped = NULL;
    VISIT(visit, comm->device);
    if (visit.error || !window ||
        device_load_program(comm->client, comm->device, window->channels, &ignored) ||
        !(window->memories[comm->member] = window_memory_new(comm)))
        return false;
    void *base = window->bases[comm->member] = window->memories[comm->member]->base;
    own->address = (uintptr_t)window->memories[comm->member];
    size_t bytes = (size_t)((char *)comm->board.gates - (char *)comm->board.gpu_counters);
    if (visit.driver->host_register(comm->board.gpu_counters, bytes, &mapped))
        return false;
    window->mapped_counters = mapped;
    window->mapped_intact = (struct flag *)&window->mapped_counters[comm->size] + comm->member;
    comm->board.intact[comm->member].value = 1;
    return comm->size == 1 || !visit.driver->ipc_export(base, own->handle);
}

static bool own_stream_has_drained(void *context)
{
    const struct device *device = context;
    return device->driver->stream_query(device->stream) != GPU_NOT_READY;
}

/* The fill may share a hardware queue with a stream that waits for a rank which is joining this. */
static bool window_zero_counters(struct coll_comm *comm)
{
    struct device *device = comm->device;
    VISIT(visit, device);
    return comm->window->channels && !visit.error &&
           !visit.driver->memory_fill(window_counters(comm->window, comm->member), 0,
                                      WINDOW_COUNTERS_BYTES, device->stream) &&
           comm_await(comm, own_stream_has_drained, device, clock_now() + ZEROING_TIME, false) &&
           !visit.driver->stream_query(device->stream);
}

/* This fails where the GPUs have no peer access. */
static bool window_import(struct coll_comm *comm)
{
    struct window *window = comm->window;
    VISIT(visit, comm->device);
    int error = visit.error;
    for (uint32_t member = 0; !error && member < comm->size; member++) {
        const struct introduction *other = &comm->board.desks[member].introduction;
        size_t bytes;
        if (member == comm->member)
            continue;
        if (window->memories[member]) {
            window->bases[member] = window->memories[member]->base;
            error = visit.driver->device_enable_peer((int)other->ordinal);
        } else if (!(error = visit.driver->ipc_open(other->handle, (void **)&window->bases[member],
                                                    &bytes))) {
            window->opened |= 1U << member;
        }
    }
    return !error;
}

coll_status window_set_up(struct coll_comm *comm, struct fault *fault)
{
    struct window terms = {0};
    uint32_t all;
    if (!comm->direct || comm->board.members != comm->size || comm->size > KERNEL_MAX_OPERANDS)
        return COLL_OK;
    coll_status status = window_decide(comm, &terms, fault);
    if (status || !terms.most_bytes)
        return status;
    if ((comm->window = malloc(sizeof terms)))
        *comm->window = terms;
    bool exported = window_export(comm);
    if (window_poll(comm, STAGE_EXPORT, exported, exported && window_zero_counters(comm), &all,
                    fault))
        return fault->status;
    if (comm->window && !(all & ANSWER_ZEROED))
        comm->window->channels = 0;
    window_find_siblings(comm);
    if (all & ANSWER_YES &&
        window_poll(comm, STAGE_IMPORT, window_import(comm), false, &all, fault))
        return fault->status;
    if (!(all & ANSWER_YES) || !comm->window) {
        window_clear(comm);
        return COLL_OK;
    }
    comm->desk->gpu_placement =
        terms.most_bytes == UINT64_MAX ? GPU_PLACEMENT_RANKS : GPU_PLACEMENT_RANKS_SMALL;
    return COLL_OK;
}

static bool members_have_finished(void *context)
{
    const struct coll_comm *comm = context;
    const struct board *board = &comm->board;
    uint64_t last = board_seat(board, comm->member, COLLECTIVE_TRACK)->turn;
    for (uint32_t member = 0; member < board->members; member++) {
        const struct seat *seat = board_seat(board, member, COLLECTIVE_TRACK);
        if (seat->taken && seat->turn == last && !board->desks[member].left)
            return false;
    }
    return true;
}

void window_await_readers(struct coll_comm *comm)
{
    if (comm->window && comm->window->channels)
        comm_await(comm, members_have_finished, comm, clock_now() + READING_TIME, false);
}

void window_clear(struct coll_comm *comm)
{
    CLEANUP(free_pointer) struct window *window = comm->window;
    if (!window)
        return;
    comm->window = NULL;
    VISIT(visit, comm->device);
    if (visit.error)
        return;
    if (window->mapped_counters)
        visit.driver->host_unregister(comm->board.gpu_counters);
    for (uint32_t member = 0; member < comm->size; member++)
        if (window->opened >> member & 1)
            visit.driver->ipc_close(window->bases[member]);
    for (uint32_t member = 0; member < comm->size; member++)
        window_memory_drop(window->memories[member]);
}

bool window_suits(const struct call *call)
{
    const struct window *window = call->comm->window;
    const struct signature *signature = &call->order.signature;
    if (!window || call->track->number != COLLECTIVE_TRACK || signature->op == COLL_PREMUL_SUM)
        return false;
    if (signature_traits(signature)->counts == COUNTS_PRIVATE)
        return window->most_bytes == UINT64_MAX;
    uint64_t blocks = signature_most_blocks(signature, call->track->size);
    return signature->count &&
           blocks * signature->count * dtype_size(signature->dtype) <= window->most_bytes;
}

enum direct_algorithm window_algorithm(const struct call *call)
{
    const struct signature *signature = &call->order.signature;
    return direct_choose(signature->collective, ACCESS_WINDOWS,
                         signature->count * dtype_size(signature->dtype) * (call->comm->size - 1));
}

uint64_t window_chunk_bytes(const struct call *call)
{
    return plan_chunk_bytes(&call->order.signature, call->comm->size, WINDOW_SLOT_BYTES);
}

bool window_plan(struct call *call, struct runner *runner)
{
    const struct coll_comm *comm = call->comm;
    const struct signature *signature = &call->order.signature;
    struct execution *run = &runner->executor.run;
    run->count = shapes_longest(call->order.shapes);
    run->chunk_bytes = window_chunk_bytes(call);
    for (int side = 0; side < SIDE_COUNT; side++) {
        runner->views[comm->member].of[side] = call_own_view(call, side);
        for (uint32_t member = 0; member < comm->size; member++)
            runner->views[member].of[BUFFER_SHOWN_INPUT + side] =
                (struct view){.base = window_side(comm->window, member, side),
                              .ring_bytes = RING_SLOTS * run->chunk_bytes};
    }
    return runner_plan(runner, &(struct direct_shape){
                                   comm->size, comm->member, signature->root, signature->collective,
                                   (uint8_t)window_algorithm(call), ACCESS_WINDOWS, 0});
}
