#include "libclient/p2p/setup.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/wait.h"
#include "libclient/memory/memory.h"
#include "libclient/p2p/enqueue.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/imports.h"
#include "libclient/p2p/inbox.h"
#include "libclient/p2p/network.h"
#include "libclient/p2p/staging.h"

#include <collclient_private.h>

enum vote_stage {
    STAGE_IDENTITY,
    STAGE_DAEMON,
    STAGE_EXPORT,
    STAGE_IMPORT,
    STAGE_EXPORT_PINNED,
    STAGE_IMPORT_PINNED
};
enum answer_bit {
    ANSWERED = 1,
    ANSWER_YES = 2,
    ANSWER_CONCURRENT = 4,
    ANSWER_HAS_QUEUES = 8, /* more than one */
};

struct p2p_vote {
    const struct shm *shm;
    enum vote_stage stage;
    uint32_t all; /* the bits that every member has set */
};

static bool vote_is_complete(void *context)
{
    struct p2p_vote *vote = context;
    vote->all = UINT32_MAX;
    for (uint32_t member = 0; member < vote->shm->members; member++)
        vote->all &= vote->shm->rank_blocks[member].peer_info.answers[vote->stage];
    return vote->all & ANSWERED;
}

static coll_status p2p_vote(struct coll_comm *comm, enum vote_stage stage, bool yes, bool more,
                            uint32_t *all, struct error *err)
{
    struct p2p_vote vote = {&comm->shm, stage, 0};
    comm->rank_block->peer_info.answers[stage] =
        ANSWERED | (yes ? ANSWER_YES : 0) | (more ? ANSWER_CONCURRENT : 0) |
        (comm->device->info.queues != 1 ? ANSWER_HAS_QUEUES : 0);
    shm_wake(&comm->shm, EVERY_MEMBER);
    bool complete = comm_await(comm, vote_is_complete, &vote,
                               deadline_after(comm->params.options.join_timeout_ms), true);
    *all = vote.all;
    if (complete)
        return COLL_OK;
    if (shm_halted(&comm->shm))
        return comm_verdict(comm, err);
    uint32_t late = 0;
    while (late + 1 < comm->shm.members && comm->shm.rank_blocks[late].peer_info.answers[stage])
        late++;
    return error_set(err, COLL_ERR_TIMEOUT, "join \"%s\": %s did not set up its GPU in time",
                     comm->name, RANK_NAME(comm->global_ranks, comm->local_ranks[late]));
}

static void peer_info_fill(const struct coll_comm *comm)
{
    const struct client_device *device = comm->device;
    struct peer_info *own = &comm->rank_block->peer_info;
    own->process = process_identity();
    own->vendor = (uint16_t)device->driver->vendor;
    own->ordinal = (uint16_t)device->ordinal;
    own->processors = (uint16_t)device->info.processors;
    own->most_channels =
        (uint16_t)((comm->params.options.flags & COMM_CHANNELS) >> COMM_CHANNELS_SHIFT);
    memcpy(own->uuid, device->info.uuid, sizeof own->uuid);
}

/* Returns false if two members have one process and one GPU: their streams may share a hardware
 * queue. */
static bool machine_find(const struct shm *shm, struct gpu_machine *machine)
{
    *machine = (struct gpu_machine){
        .size = shm->members, .processors = UINT32_MAX, .most_channels = MAX_CHANNELS};
    for (uint32_t i = 0; i < shm->members; i++) {
        const struct peer_info *a = &shm->rank_blocks[i].peer_info;
        uint32_t sharers = 1;
        for (uint32_t j = 0; j < i; j++) {
            const struct peer_info *b = &shm->rank_blocks[j].peer_info;
            bool same_gpu = !memcmp(a->uuid, b->uuid, sizeof a->uuid);
            if (same_gpu && a->process == b->process)
                return false;
            sharers += same_gpu;
            machine->pinned |= a->vendor != b->vendor;
        }
        machine->sharers = (uint32_t)max_u64(machine->sharers, sharers);
        machine->processors = (uint32_t)min_u64(machine->processors, max_u64(a->processors, 1));
        if (a->most_channels)
            machine->most_channels = (uint32_t)min_u64(machine->most_channels, a->most_channels);
    }
    return true;
}

static bool any_is_concurrent(const struct shm *shm)
{
    for (uint32_t member = 0; member < shm->members; member++)
        if (shm->rank_blocks[member].peer_info.answers[STAGE_IDENTITY] & ANSWER_CONCURRENT)
            return true;
    return false;
}

/*
 * Leaves *most_bytes 0 if the lane does not pay. Kernels that wait for each other in time slices
 * take milliseconds. On a shared GPU, the daemon's one kernel moves half the bytes. But a stream
 * that waits for the daemon holds a hardware queue, which a rank with only one cannot spare.
 */
static coll_status p2p_decide(struct coll_comm *comm, struct gpu_machine *machine,
                              uint64_t *most_bytes, struct error *err)
{
    struct client_device *device = comm->device;
    uint32_t ranks, daemon;
    peer_info_fill(comm);
    if (p2p_vote(comm, STAGE_IDENTITY, !(comm->params.options.flags & COMM_NO_PEER_ACCESS),
                 device->info.concurrent, &ranks, err))
        return err->status;
    if (!machine_find(&comm->shm, machine) ||
        (machine->sharers > 1 && !(ranks & ANSWER_CONCURRENT) && ranks & ANSWER_HAS_QUEUES))
        return COLL_OK;
    if (!any_is_concurrent(&comm->shm)) /* Each has the whole GPU in its turn. */
        machine->sharers = 1;
    machine->pinned |= !(ranks & ANSWER_YES);
    *most_bytes = UINT64_MAX;
    if (machine->sharers == 1 || comm->nodes > 1 || !(ranks & ANSWER_HAS_QUEUES))
        return COLL_OK;
    if (memory_probe(comm->client, device, err) ||
        p2p_vote(comm, STAGE_DAEMON, !device->closed, device->daemon_concurrent, &daemon, err))
        return err->status;
    uint64_t from = comm->tuning.from[SWITCH_DAEMON_LANE_GPU];
    if (daemon & ANSWER_YES && daemon & ANSWER_CONCURRENT && from < SWITCH_NEVER)
        *most_bytes = from - 1;
    return COLL_OK;
}

/*
 * Sets *connected on all members, or on none. What a failed attempt has made stays until the leave:
 * freeing it would wait for other communicators' kernels, which may wait for a rank in this join.
 */
static coll_status p2p_connect(struct coll_comm *comm, const struct gpu_machine *machine,
                               bool *connected, struct error *err)
{
    enum vote_stage stage = machine->pinned ? STAGE_EXPORT_PINNED : STAGE_EXPORT;
    uint32_t all;
    comm->p2p->layout =
        comm->nodes == 1
            ? plan_inbox(machine)
            : plan_inbox_across(machine, comm->size,
                                node_most_bytes(&comm->placement,
                                                comm->placement.node_of[comm->rank], BUFFER_INBOX));
    comm->p2p->transfer_blocks = plan_inbox(machine).channels;
    comm->p2p->pinned = machine->pinned;
    if (p2p_vote(comm, stage, inbox_export(comm), false, &all, err))
        return err->status;
    if (all & ANSWER_YES &&
        p2p_vote(comm, stage + 1, inbox_import(comm) && device_comm_create(comm), false, &all, err))
        return err->status;
    *connected = all & ANSWER_YES;
    return COLL_OK;
}

/* Sets *connected, on all members or on none, if they are to use the lane. */
static coll_status p2p_open(struct coll_comm *comm, bool *connected, struct error *err)
{
    struct gpu_machine machine;
    uint64_t most_bytes = 0;
    if (!comm->all_on_gpus || !comm->direct || !shm_has_kernel_logs(&comm->shm))
        return COLL_OK;
    coll_status status = p2p_decide(comm, &machine, &most_bytes, err);
    if (status || !most_bytes)
        return status;
    if (!comm->p2p) {
        if (!(comm->p2p = calloc(1, sizeof *comm->p2p)))
            return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
        list_init(&comm->p2p->marks);
    }
    comm->p2p->most_bytes = most_bytes;
    if (!machine.pinned && p2p_connect(comm, &machine, connected, err))
        return err->status;
    machine.pinned = true;
    if (!*connected && p2p_connect(comm, &machine, connected, err))
        return err->status;
    if (!*connected)
        return COLL_OK;
    /* AMD's ordinary memory is not coherent between GPUs while kernels run. */
    comm->p2p->uses_exports =
        !comm->p2p->pinned && comm->shm.members > 1 && comm->device->driver->vendor == GPU_CUDA;
    if (machine.sharers > 1)
        gpu_program_share(comm->device->program, plan_room(&machine));
    comm->has_kernel_transfers = plan_allows_transfers(&machine);
    comm->rank_block->gpu_placement =
        most_bytes == UINT64_MAX ? GPU_PLACEMENT_RANKS : GPU_PLACEMENT_RANKS_SMALL;
    imports_follow(comm);
    return COLL_OK;
}

coll_status p2p_set_up(struct coll_comm *comm, struct error *err)
{
    bool connected = false;
    coll_status status = p2p_open(comm, &connected, err);
    if (!connected)
        p2p_clear(comm);
    return status;
}

void p2p_disconnect(struct coll_comm *comm)
{
    if (!comm->p2p)
        return;
    imports_clear(comm);
    inboxes_clear(comm);
    DEVICE_GUARD(guard, comm->device);
    network_pools_clear(comm);
}

/* What a captured launch takes for granted. */
struct p2p_terms {
    struct inbox_layout layout;
    uint64_t most_bytes;
    bool uses_exports, has_transfers;
};

static bool terms_hold(const struct coll_comm *comm, const struct p2p_terms *terms)
{
    return !memcmp(&terms->layout, &comm->p2p->layout, sizeof terms->layout) &&
           terms->most_bytes == comm->p2p->most_bytes &&
           terms->uses_exports == comm->p2p->uses_exports &&
           terms->has_transfers == comm->has_kernel_transfers;
}

static coll_status gpus_differ(struct error *err)
{
    return error_set(
        err, COLL_ERR_UNSUPPORTED,
        "its graphs were captured for other GPUs: a spare needs a GPU of the lost rank's kind, "
        "shared in the same way");
}

coll_status p2p_reconnect(struct coll_comm *comm, struct error *err)
{
    struct p2p *p2p = comm->p2p;
    if (!p2p)
        return p2p_set_up(comm, err) ? err->status : comm->p2p ? gpus_differ(err) : COLL_OK;
    struct p2p_terms terms = {p2p->layout, p2p->most_bytes, p2p->uses_exports,
                              comm->has_kernel_transfers};
    bool connected = false;
    p2p->importer = (struct importer){0};
    exports_announce_all(comm);
    coll_status status = p2p_open(comm, &connected, err);
    if (!status && !(connected && terms_hold(comm, &terms)))
        status = gpus_differ(err);
    if (!status && !network_renew_plans(comm, err) && !exports_await_captured(comm, err)) {
        imports_await(comm);
        return COLL_OK;
    }
    p2p->layout = terms.layout;
    p2p->most_bytes = terms.most_bytes;
    p2p->uses_exports = terms.uses_exports;
    comm->has_kernel_transfers = terms.has_transfers;
    return err->status;
}

void p2p_fail_graphs(struct coll_comm *comm)
{
    if (!comm->p2p)
        return;
    comm->p2p->table.failed = 1;
    device_comm_create(comm);
}

void p2p_clear(struct coll_comm *comm)
{
    if (!comm->p2p)
        return;
    exports_sweep(comm, true);
    imports_clear(comm);
    DEVICE_GUARD(guard, comm->device);
    if (!guard.error && comm->device_comm)
        guard.driver->memory_free(comm->device_comm);
    comm->device_comm = NULL;
    p2p_disconnect(comm);
    p2p_marks_clear(comm);
    staging_clear(comm);
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        if (op_queue->kernels.stream)
            guard.driver->stream_destroy(op_queue->kernels.stream);
    free(comm->p2p);
    comm->p2p = NULL;
}
