#include "libclient/p2p/setup.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/wait.h"
#include "libclient/memory/memory.h"
#include "libclient/p2p/channels.h"
#include "libclient/p2p/p2p_buffer.h"

enum vote_stage { STAGE_IDENTITY, STAGE_DAEMON, STAGE_EXPORT, STAGE_IMPORT };
enum answer_bit {
    ANSWERED = 1,
    ANSWER_YES = 2,
    ANSWER_CONCURRENT = 4,
    ANSWER_ZEROED = ANSWER_CONCURRENT, /* at STAGE_EXPORT */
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
        ANSWERED | (yes ? ANSWER_YES : 0) | (more ? ANSWER_CONCURRENT : 0);
    shm_wake(&comm->shm, EVERY_MEMBER);
    bool complete = comm_await(comm, vote_is_complete, &vote,
                               deadline_after(comm->params.options.join_timeout_ms), true);
    *all = vote.all;
    if (complete)
        return COLL_OK;
    if (shm_halted(&comm->shm))
        return comm_verdict(comm, err);
    uint32_t late = 0;
    while (late + 1 < comm->size && comm->shm.rank_blocks[late].peer_info.answers[stage])
        late++;
    return error_set(err, COLL_ERR_TIMEOUT, "join \"%s\": rank %u did not set up its GPU in time",
                     comm->name, late);
}

/* Streams of one process may share a hardware queue, so they must not wait for each other. */
static bool members_can_pair(const struct shm *shm, bool *share_gpus)
{
    *share_gpus = false;
    for (uint32_t i = 0; i < shm->members; i++) {
        for (uint32_t j = 0; j < i; j++) {
            const struct peer_info *a = &shm->rank_blocks[i].peer_info;
            const struct peer_info *b = &shm->rank_blocks[j].peer_info;
            bool same_gpu = members_share_gpu(a, b);
            if (a->vendor != b->vendor || (same_gpu && a->process == b->process))
                return false;
            *share_gpus |= same_gpu;
        }
    }
    return true;
}

/* Sets the limits and the channels in *terms. Leaves most_bytes 0 if p2p buffers do not pay. */
static coll_status p2p_decide(struct coll_comm *comm, struct p2p_buffer *terms, struct error *err)
{
    struct client_device *device = comm->device;
    struct peer_info *own = &comm->rank_block->peer_info;
    own->process = process_identity();
    own->vendor = (uint16_t)device->driver->vendor;
    own->ordinal = (uint16_t)device->ordinal;
    own->processors = (uint16_t)device->info.processors;
    own->queues = (uint16_t)device->info.queues;
    memcpy(own->uuid, device->info.uuid, sizeof own->uuid);
    uint32_t ranks, daemon;
    bool share_gpus;
    if (p2p_vote(comm, STAGE_IDENTITY, true, device->info.concurrent, &ranks, err))
        return err->status;
    if (!members_can_pair(&comm->shm, &share_gpus))
        return COLL_OK;
    terms->most_bytes = UINT64_MAX;
    if (comm->size <= DEVICE_PLAN_MAX_MEMBERS && (!share_gpus || ranks & ANSWER_CONCURRENT))
        channels_find(&comm->shm, terms);
    if (!share_gpus)
        return COLL_OK;
    if (memory_probe(comm->client, device, err) ||
        p2p_vote(comm, STAGE_DAEMON, !device->closed, device->daemon_concurrent, &daemon, err))
        return err->status;
    if (daemon & ANSWER_YES && !(ranks & ANSWER_CONCURRENT))
        terms->most_bytes = 0;
    else if (daemon & ANSWER_YES && daemon & ANSWER_CONCURRENT)
        terms->most_bytes = terms->channels ? comm->tuning.from[SWITCH_DAEMON_LANE_GPU] - 1 : 0;
    return COLL_OK;
}

coll_status p2p_set_up(struct coll_comm *comm, struct error *err)
{
    struct p2p_buffer terms = {0};
    uint32_t all;
    if (!comm->direct || comm->shm.members != comm->size || comm->size > KERNEL_MAX_OPERANDS)
        return COLL_OK;
    coll_status status = p2p_decide(comm, &terms, err);
    if (status || !terms.most_bytes)
        return status;
    if ((comm->p2p = malloc(sizeof terms)))
        *comm->p2p = terms;
    bool exported = p2p_buffer_export(comm);
    if (p2p_vote(comm, STAGE_EXPORT, exported, exported && p2p_buffer_zero_counters(comm), &all,
                 err))
        return err->status;
    if (comm->p2p && !(all & ANSWER_ZEROED))
        comm->p2p->channels = 0;
    p2p_buffer_find_in_process(comm);
    if (all & ANSWER_YES && p2p_vote(comm, STAGE_IMPORT, p2p_buffer_import(comm), false, &all, err))
        return err->status;
    if (!(all & ANSWER_YES) || !comm->p2p) {
        p2p_buffer_clear(comm);
        return COLL_OK;
    }
    comm->rank_block->gpu_placement =
        terms.most_bytes == UINT64_MAX ? GPU_PLACEMENT_RANKS : GPU_PLACEMENT_RANKS_SMALL;
    return COLL_OK;
}
