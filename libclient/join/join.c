#include "libclient/join/join.h"

#include "base/text.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/release.h"
#include "libclient/join/labels.h"
#include "libclient/join/launcher.h"
#include "libclient/join/leave.h"
#include "libclient/join/params.h"
#include "libclient/p2p/setup.h"

#include <collclient_private.h>
#include <fcntl.h>
#include <stdio.h>

/* The daemon times a join, and then needs a moment to say who is missing. */
#define JOIN_GRACE (10 * SECOND)

static struct coll_comm *comm_new(struct coll_client *client, const struct join_params *params)
{
    struct coll_comm *comm = malloc(sizeof *comm);
    if (!comm)
        return NULL;
    *comm = (struct coll_comm){.client = client,
                               .generation = client->rpc.generation,
                               .rank = (uint32_t)params->rank,
                               .size = (uint32_t)params->size,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .failure.lock = PTHREAD_MUTEX_INITIALIZER,
                               .doorbell = -1,
                               .net_doorbell = -1,
                               .params = *params};
    struct list *lists[] = {
        &comm->op_queues.all,    &comm->op_queues.active,        &comm->calls.live,
        &comm->calls.spare,      &comm->mappings.list,           &comm->scratch_pools.list,
        &comm->streams.captures, &comm->streams.untied_captures, &comm->node,
        &comm->attachments,      &comm->op_queues.deferring};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    text_escape(comm->name, sizeof comm->name,
                *params->description ? params->description : params->name);
    return comm;
}

/* A Join with what it says of the rank itself. The caller fills in the labels. */
static Colld__Join comm_describe(struct coll_comm *comm, Colld__GpuId *gpu, Colld__Labels *labels)
{
    struct join_params *params = &comm->params;
    Colld__Join join = COLLD__JOIN__INIT;
    if (comm->device) {
        *gpu = device_id(comm->device);
        join.gpu = gpu;
    }
    join.labels = labels;
    join.name = params->name;
    join.rank = comm->rank;
    join.size = comm->size;
    join.flags = params->options.flags & SHARED_COMM_FLAGS;
    join.no_peer_access = (params->options.flags & COMM_NO_PEER_ACCESS) != 0;
    join.weight = params->options.weight;
    join.n_tuning = SWITCH_COUNT;
    join.direct = !comm->client->daemon_lane_only;
    return join;
}

static coll_status join_send(struct coll_client *client, Colld__Join *join,
                             struct join_mode join_mode, struct rpc_reply *reply, struct error *err)
{
    uint64_t timeout = join->timeout_ms * MILLISECOND + JOIN_GRACE;
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = RPC(JOIN);
    message.join = join;
    if (join_mode.cancelled)
        return rpc_call_cancellable(&client->rpc, &message, timeout, join_mode.cancelled,
                                    REPLY(JOINED), reply, err);
    coll_status status = client->reattach.comms ? client_await_daemon(client, err) : COLL_OK;
    if (status)
        return status;
    return (join_mode.persists ? client_call : client_call_once)(client, RPC(JOIN), join, timeout,
                                                                 REPLY(JOINED), reply, err);
}

static coll_status comm_request_join(struct coll_comm *comm, struct join_mode join_mode,
                                     struct rpc_reply *reply, struct error *err)
{
    struct join_params *params = &comm->params;
    Colld__GpuId gpu;
    Colld__Labels labels;
    Colld__Join join = comm_describe(comm, &gpu, &labels);
    coll_status status = labels_describe(params, &labels, err);
    if (status)
        return status;
    join.coordinator = params->coordinator;
    join.token = join_mode.token ? join_mode.token : params->token;
    join.timeout_ms = params->options.join_timeout_ms;
    join.shrink = join_mode.shrink;
    join.repair = join_mode.repair;
    join.spare = join_mode.spare;
    join.vacancies = join_mode.vacancies;
    join.parent = join_mode.parent;
    join.identity = join_mode.identity;
    join.launch = join_mode.launch;
    join.together = join_mode.together;
    join.part_of = join_mode.part_of;
    join.tuning = params->tuning.from;
    return join_send(comm->client, &join, join_mode, reply, err);
}

coll_status comm_reattach(struct coll_comm *comm, struct rpc_client *fresh, struct error *err)
{
    Colld__GpuId gpu;
    Colld__Labels labels = COLLD__LABELS__INIT;
    labels.description = comm->params.description;
    labels.job = comm->params.job;
    labels.global_ranks = comm->global_ranks;
    labels.n_global_ranks = comm->global_ranks ? comm->size : 0;
    Colld__Join join = comm_describe(comm, &gpu, &labels);
    join.reattach = comm->handle;
    join.timeout_ms = comm->params.options.timeout_ms;
    join.tuning = comm->tuning.from;
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = RPC(JOIN);
    message.join = &join;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (rpc_call_with_fd(fresh, &message, comm->presence->fd, RPC_TIMEOUT, REPLY(JOINED), &reply,
                         err))
        return err->status;
    /* Other threads ring it without a lock, so its number stays. */
    if (dup3(reply.fds[0], comm->doorbell, O_CLOEXEC) < 0)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of file descriptors");
    return COLL_OK;
}

static coll_status comm_attach(struct coll_comm *comm, struct rpc_reply *reply, struct error *err)
{
    const Colld__Joined *joined = reply->reply->joined;
    uint32_t members = (uint32_t)joined->n_local_ranks;
    comm->handle = joined->handle;
    comm->generation = reply->generation;
    comm->rank = joined->rank;
    comm->size = joined->size;
    comm->params.rank = (int)comm->rank;
    comm->params.size = (int)comm->size;
    snprintf(comm->params.coordinator, sizeof comm->params.coordinator, "%s", joined->coordinator);
    snprintf(comm->home, sizeof comm->home, "%s", joined->home);
    comm->orphans = joined->orphans;
    comm->all_on_gpus = joined->all_on_gpus;
    comm->id = joined->communicator;
    comm->streams.last_request_id = COUNTER_START;
    comm->round_bytes = joined->round_bytes;
    comm->direct = joined->direct;
    comm->has_gpus = joined->has_gpus;
    comm->gpus_shared = joined->gpus_shared;
    comm->nodes = joined->nodes;
    tuning_complete(&comm->tuning, joined->tuning, joined->n_tuning);
    comm->doorbell = reply->fds[1];
    comm->net_doorbell = reply->fds[2];
    reply->fds[1] = reply->fds[2] = -1;
    bool complete = comm->doorbell >= 0 && (comm->nodes == 1 || comm->net_doorbell >= 0);
    if (shm_map(&comm->shm, complete ? reply->fds[0] : -1, members, comm->size, err) ||
        labels_accept(comm, joined, err))
        return err->status;
    comm->local_ranks = calloc(members, sizeof *comm->local_ranks);
    comm->op_queues.by_number = calloc(op_queue_count(comm->size), sizeof(struct op_queue *));
    if (!comm->local_ranks || !comm->op_queues.by_number ||
        (comm->nodes > 1 &&
         !placement_init(&comm->placement, joined->node_of, (uint32_t)joined->n_node_of)))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    memcpy(comm->local_ranks, joined->local_ranks, members * sizeof *comm->local_ranks);
    comm->member = comm_member_of(comm, comm->rank);
    comm->rank_block = &comm->shm.rank_blocks[comm->member];
    if (!comm->direct || (comm->nodes > 1 && !comm->all_on_gpus))
        return COLL_OK;
    return presence_begin(&comm->presence, &reply->fds[0], comm->id, comm->member, err);
}

coll_status comm_enlist(struct coll_comm *comm, struct error *err)
{
    struct coll_client *client = comm->client;
    comm->failure.holding = !comm_poisons(comm);
    if (comm->failure.holding)
        release_add_hold(comm);
    pthread_mutex_lock(&client->comms_lock);
    pthread_mutex_lock(&client->reattach.lock);
    list_append(&client->comms, &comm->node);
    bool lost = client->lost || comm_is_orphaned(comm);
    comm_set_reattaches(comm, comm_can_reattach(comm) && !lost);
    if (lost) /* The next daemon must not await it. */
        comm->rank_block->departed = true;
    else
        comm->rank_block->standing |= STANDING_ARRIVED;
    pthread_mutex_unlock(&client->reattach.lock);
    pthread_mutex_unlock(&client->comms_lock);
    return lost ? rpc_lost(&client->rpc, err) : COLL_OK;
}

static coll_status comm_set_up_gpu(struct coll_comm *comm, struct error *err)
{
    comm_lock(comm); /* Other threads find it in the list. */
    coll_status status = p2p_set_up(comm, err);
    comm_unlock(comm);
    /* Others may have joined already. If a peer died, this rank needs a handle too, to shrink. */
    return status == COLL_ERR_PEER_LOST ? COLL_OK : status;
}

/* The others have been told that all joined, so they must hear that this one could not. */
static coll_status comm_abandon(struct coll_comm *comm, const struct error *err)
{
    struct error said;
    error_format(&said, err->status, "could not join: %s", err->text);
    if (comm->handle)
        comm_send_report(comm, &said);
    comm_free(comm);
    return err->status;
}

/* Loading kernels may wait for the GPU's streams, so it is not left to the first call on one. */
static coll_status comm_open_device(struct coll_comm *comm, struct error *err)
{
    int ordinal = comm->params.options.device;
    if (ordinal == COLL_HOST)
        return COLL_OK;
    if (device_get(comm->client, ordinal, &comm->device, err))
        return err->status;
    struct error later;
    device_load_program(comm->client, comm->device, false, &later);
    return COLL_OK;
}

coll_status comm_form(struct coll_client *client, const struct join_params *params,
                      struct join_mode join_mode, struct coll_comm **result, struct error *err)
{
    struct coll_comm *comm = comm_new(client, params);
    if (!comm)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (comm_open_device(comm, err) || comm_request_join(comm, join_mode, &reply, err) ||
        comm_attach(comm, &reply, err))
        return comm_abandon(comm, err);
    *result = comm;
    return COLL_OK;
}

coll_status comm_join(struct coll_client *client, const struct join_params *params,
                      struct join_mode join_mode, struct coll_comm **result, struct error *err)
{
    struct coll_comm *comm;
    coll_status status = comm_form(client, params, join_mode, &comm, err);
    if (status)
        return status;
    if (comm_enlist(comm, err) || comm_set_up_gpu(comm, err))
        return comm_abandon(comm, err);
    comm->params.options.join_timeout_ms =
        comm->params.options.timeout_ms; /* for a later split or shrink */
    *result = comm;
    return COLL_OK;
}

static _Atomic uint64_t last_ambiguous_comm;

/* In a communicator of another size than the job's, ranks of several jobs may meet on purpose. */
static void join_mode_identify(struct join_mode *join_mode, int size)
{
    struct launcher_identity job = launcher_identify();
    uint64_t together = job.identity == IDENTITY_AMBIGUOUS ? last_ambiguous_comm : 0;
    if (size == job.size) {
        join_mode->identity = job.identity;
        join_mode->launch = job.launch;
        join_mode->together = together;
        return;
    }
    join_mode->identity = job.has_id ? IDENTITY_UNIQUE : IDENTITY_NAMED;
    if (size < job.size)
        join_mode->part_of = job.identity == IDENTITY_UNIQUE ? job.launch : together;
}

static coll_status join_by_name(coll_client *client, const char *name, int rank, int size,
                                bool spare, const coll_comm_options *options, coll_comm **comm)
{
    const char *function = spare ? "coll_comm_join_spare" : "coll_comm_join";
    if (!comm)
        return last_error_null(function, "comm");
    *comm = NULL;
    if (client_check(client, function))
        return COLL_ERR_INVALID;
    struct error err;
    struct join_params params;
    if (join_params_init(&params, options, &err) || join_params_address(&params, name, &err))
        return last_error_publish(&err);
    params.rank = rank;
    params.size = size;
    bool claims = params.options.flags & COLL_CLAIM_GLOBAL_RANK;
    if (claims && !(spare && params.options.global_ranks))
        return last_error_set(COLL_ERR_INVALID,
                              "COLL_CLAIM_GLOBAL_RANK is for a spare with options->global_ranks");
    if (spare && !claims)
        params.options.global_ranks = NULL;
    params.options.flags &= ~COLL_CLAIM_GLOBAL_RANK;
    struct join_mode join_mode = {.spare = spare};
    if (!spare && !params.token_is_given)
        join_mode_identify(&join_mode, size);
    if (comm_join(client, &params, join_mode, comm, &err))
        return last_error_publish(&err);
    if (join_mode.identity == IDENTITY_AMBIGUOUS)
        last_ambiguous_comm = (*comm)->id;
    return COLL_OK;
}

coll_status coll_comm_join(coll_client *client, const char *name, int rank, int size,
                           const coll_comm_options *options, coll_comm **comm)
{
    return join_by_name(client, name, rank, size, false, options, comm);
}

coll_status coll_comm_join_spare(coll_client *client, const char *name,
                                 const coll_comm_options *options, coll_comm **comm)
{
    return join_by_name(client, name, 0, 1, true, options, comm);
}

coll_status coll_comm_join_env(coll_client *client, const char *name,
                               const coll_comm_options *options, coll_comm **comm)
{
    if (comm)
        *comm = NULL;
    struct error err;
    struct launcher_job job;
    if (launcher_read_job(name, &job, &err))
        return last_error_publish(&err);
    return coll_comm_join(client, job.name, job.rank, job.size, options, comm);
}
