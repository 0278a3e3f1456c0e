/* Joining and leaving. */
#include "base/text.h"
#include "base/variable.h"
#include "libclient/call/capture.h"

#include "libclient/call/sync_points.h"
#include "libclient/comm/mapping.h"
#include "libclient/comm/release.h"
#include "libclient/join/launcher.h"
#include "libclient/p2p/p2p_buffer.h"
#include "libclient/progress/progress.h"

#include <sched.h>
#include <stdio.h>

#define FIRST_OPTIONS_SIZE (offsetof(coll_comm_options, join_timeout_ms) + sizeof(uint64_t))
/* The daemon times a join, and then needs a moment to say who is missing. */
#define JOIN_GRACE (10 * SECOND)

static coll_status invitation_copy(char field[MAX_NAME_BYTES + 1], const char *text, size_t length,
                                   const char *what, struct fault *fault)
{
    if (length > MAX_NAME_BYTES)
        return fault_set(fault, COLL_ERR_INVALID, "%s must have at most %d bytes", what,
                         MAX_NAME_BYTES);
    memcpy(field, text, length);
    field[length] = '\0';
    return COLL_OK;
}

static coll_status options_default_timeout(coll_comm_options *options, struct fault *fault)
{
    if (!options->timeout_ms &&
        variable_milliseconds("COLL_TIMEOUT_MS", 1, &options->timeout_ms, fault))
        return fault->status;
    options->timeout_ms =
        options->timeout_ms ? min_u64(options->timeout_ms, MAX_TIMEOUT_MS) : DEFAULT_TIMEOUT_MS;
    options->join_timeout_ms = options->join_timeout_ms
                                   ? min_u64(options->join_timeout_ms, MAX_TIMEOUT_MS)
                                   : options->timeout_ms;
    return COLL_OK;
}

coll_status invitation_init(struct invitation *invitation, const coll_comm_options *given,
                            struct fault *fault)
{
    coll_comm_options *options = &invitation->options;
    *invitation = (struct invitation){0};
    bool any_order = false;
    if (options_read(options, sizeof *options, FIRST_OPTIONS_SIZE, given, "options", fault) ||
        options_default_timeout(options, fault) || variable_order_is_any(&any_order, fault))
        return fault->status;
    if (options->flags & ~(SHARED_COMM_FLAGS | COLL_ON_DEVICE | COLL_HOLD_STREAMS) ||
        options->reserved)
        return fault_set(fault, COLL_ERR_INVALID, "options->flags %#x or ->reserved is unknown",
                         options->flags);
    if (options->weight > MAX_WEIGHT)
        return fault_set(fault, COLL_ERR_INVALID, "weight %u is not from 1 to %d", options->weight,
                         MAX_WEIGHT);
    if (!(options->flags & COLL_ON_DEVICE) && !options->device) {
        const struct gpu_driver *driver = gpu_driver_in_use();
        options->device = driver ? driver->device_current() : COLL_HOST;
    }
    options->flags |= COLL_ON_DEVICE | (any_order ? COLL_ORDER_ANY : 0);
    if (options->tuning && table_parse(&invitation->wishes, options->tuning, fault))
        return fault->status;
    options->tuning = NULL;
    const char *token = options->token && *options->token ? options->token : getenv("COLL_TOKEN");
    options->token = NULL;
    invitation->token_is_given = token && *token;
    if (invitation->token_is_given)
        return invitation_copy(invitation->token, token, strlen(token), "token", fault);
    launcher_token(invitation->token, sizeof invitation->token);
    return COLL_OK;
}

coll_status invitation_address(struct invitation *invitation, const char *name, struct fault *fault)
{
    if (!name)
        return fault_set(fault, COLL_ERR_INVALID, "name is NULL");
    const char *at = strrchr(name, '@'), *host = getenv("COLL_COORDINATOR");
    size_t length = at ? (size_t)(at - name) : strlen(name);
    if (invitation_copy(invitation->name, name, length, "name", fault) || !at)
        return length > MAX_NAME_BYTES ? fault->status : COLL_OK;
    host = host && *host ? host : at + 1;
    if (!*host)
        return fault_set(fault, COLL_ERR_INVALID, "name has no host after its '@'");
    return invitation_copy(invitation->coordinator, host, strlen(host), "the coordinator", fault);
}

static struct coll_comm *comm_new(struct coll_client *client, const struct invitation *invitation)
{
    struct coll_comm *comm = malloc(sizeof *comm);
    if (!comm)
        return NULL;
    *comm = (struct coll_comm){.client = client,
                               .rank = (uint32_t)invitation->rank,
                               .size = (uint32_t)invitation->size,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .fault_lock = PTHREAD_MUTEX_INITIALIZER,
                               .doorbell = -1,
                               .invitation = *invitation};
    struct list *lists[] = {&comm->all_tracks,  &comm->active_tracks, &comm->calls,
                            &comm->spare_calls, &comm->mappings,      &comm->captures,
                            &comm->node};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    text_escape(comm->name, sizeof comm->name, invitation->name);
    return comm;
}

static void comm_free(struct coll_comm *comm)
{
    while (comm->visitors) /* such as the abort that sent this thread here */
        sched_yield();
    pthread_mutex_lock(&comm->client->comms_lock);
    list_remove(&comm->node);
    pthread_mutex_unlock(&comm->client->comms_lock);
    Colld__Leave leave = COLLD__LEAVE__INIT;
    leave.handle = comm->handle;
    if (comm->handle)
        client_tell(comm->client, ASK(LEAVE), &leave, NULL);
    calls_clear(comm);
    captures_clear(comm);
    gates_clear(comm);
    sides_clear(&comm->sides);
    window_clear(comm);
    tracks_clear(comm);
    mappings_clear(comm);
    board_unmap(&comm->board);
    close_fd(&comm->doorbell);
    free(comm->local_ranks);
    free(comm);
}

static coll_status comm_ask_to_join(struct coll_comm *comm, struct admission admission,
                                    struct answer *answer, struct fault *fault)
{
    struct invitation *invitation = &comm->invitation;
    Colld__GpuId gpu;
    Colld__Join join = COLLD__JOIN__INIT;
    if (comm->device) {
        gpu = device_id(comm->device);
        join.gpu = &gpu;
    }
    join.name = invitation->name;
    join.coordinator = invitation->coordinator;
    join.token = admission.token ? admission.token : invitation->token;
    join.rank = comm->rank;
    join.size = comm->size;
    join.flags = invitation->options.flags & SHARED_COMM_FLAGS;
    join.timeout_ms = invitation->options.join_timeout_ms;
    join.shrink = admission.shrink;
    join.spare = admission.spare;
    join.vacancies = admission.vacancies;
    join.parent = admission.parent;
    join.identity = admission.identity;
    join.launch = admission.launch;
    join.together = admission.together;
    join.weight = invitation->options.weight;
    join.n_table = SWITCH_COUNT;
    join.table = invitation->wishes.from;
    join.direct = !comm->client->daemon_lane_only;
    return client_ask(comm->client, ASK(JOIN), &join, join.timeout_ms * MILLISECOND + JOIN_GRACE,
                      REPLY(JOINED), answer, fault);
}

static coll_status comm_take_place(struct coll_comm *comm, struct answer *answer,
                                   struct fault *fault)
{
    const Colld__Joined *joined = answer->reply->joined;
    uint32_t members = (uint32_t)joined->n_local_ranks;
    comm->handle = joined->handle;
    comm->rank = joined->rank;
    comm->size = joined->size;
    comm->invitation.rank = (int)comm->rank;
    comm->invitation.size = (int)comm->size;
    snprintf(comm->invitation.coordinator, sizeof comm->invitation.coordinator, "%s",
             joined->coordinator);
    comm->id = joined->communicator;
    comm->last_id = COUNTER_START;
    comm->round_bytes = joined->round_bytes;
    comm->direct = joined->direct;
    comm->gpus_shared = joined->gpus_shared;
    comm->nodes = joined->nodes;
    table_complete(&comm->table, joined->table, joined->n_table);
    comm->doorbell = answer->fds[1];
    answer->fds[1] = -1;
    if (board_map(&comm->board, comm->doorbell < 0 ? -1 : answer->fds[0], members, comm->size,
                  fault))
        return fault->status;
    comm->local_ranks = calloc(members, sizeof *comm->local_ranks);
    comm->tracks = calloc(track_count(comm->size), sizeof(struct track *));
    if (!comm->local_ranks || !comm->tracks)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    memcpy(comm->local_ranks, joined->local_ranks, members * sizeof *comm->local_ranks);
    comm->member = comm_member_of(comm, comm->rank);
    comm->desk = &comm->board.desks[comm->member];
    if ((comm->holding = !comm_poisons(comm)))
        release_add_hold(comm);

    struct coll_client *client = comm->client;
    pthread_mutex_lock(&client->comms_lock);
    list_append(&client->comms, &comm->node);
    pthread_mutex_unlock(&client->comms_lock);
    if (client->lost)
        return dial_lost(&client->dial, fault);
    if (!joined->all_on_gpus || !window_set_up(comm, fault))
        return COLL_OK;
    /* Others may have their handle already. With one too, this rank can join them in a shrink. */
    window_clear(comm);
    return fault->status == COLL_ERR_PEER_LOST ? COLL_OK : fault->status;
}

/* The others have been told that all joined, so they must hear that this one could not. */
static void comm_report_failed_join(struct coll_comm *comm, const struct fault *fault)
{
    struct fault said;
    fault_format(&said, fault->status, "could not join: %s", fault->text);
    Colld__Report report = COLLD__REPORT__INIT;
    report.handle = comm->handle;
    report.status = said.status;
    report.text = said.text;
    client_tell(comm->client, ASK(REPORT), &report, NULL);
}

/* Loading kernels may wait for the GPU's streams, so it is not left to the first call on one. */
static coll_status comm_open_device(struct coll_comm *comm, struct fault *fault)
{
    int ordinal = comm->invitation.options.device;
    if (ordinal == COLL_HOST)
        return COLL_OK;
    if (device_get(comm->client, ordinal, &comm->device, fault))
        return fault->status;
    struct fault later;
    if (comm_poisons(comm))
        device_load_program(comm->client, comm->device, false, &later);
    return COLL_OK;
}

coll_status comm_join(struct coll_client *client, const struct invitation *invitation,
                      struct admission admission, struct coll_comm **result, struct fault *fault)
{
    struct coll_comm *comm = comm_new(client, invitation);
    if (!comm)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    CLEANUP(answer_clear) struct answer answer = ANSWER_INIT;
    if (comm_open_device(comm, fault) || comm_ask_to_join(comm, admission, &answer, fault) ||
        comm_take_place(comm, &answer, fault)) {
        if (comm->handle)
            comm_report_failed_join(comm, fault);
        comm_free(comm);
        return fault->status;
    }
    comm->invitation.options.join_timeout_ms = comm->invitation.options.timeout_ms; /* for heirs */
    *result = comm;
    return COLL_OK;
}

static coll_status join_by_name(coll_client *client, const char *name, int rank, int size,
                                bool spare, const coll_comm_options *options, coll_comm **comm)
{
    const char *function = spare ? "coll_comm_join_spare" : "coll_comm_join";
    if (!comm)
        return error_null(function, "comm");
    *comm = NULL;
    if (client_check(client, function))
        return COLL_ERR_INVALID;
    struct fault fault;
    struct invitation invitation;
    if (invitation_init(&invitation, options, &fault) ||
        invitation_address(&invitation, name, &fault))
        return error_publish(&fault);
    invitation.rank = rank;
    invitation.size = size;
    static _Atomic uint64_t together;
    struct admission admission = {.spare = spare};
    if (!spare && !invitation.token_is_given)
        admission.identity = launcher_identify(size, &admission.launch);
    if (admission.identity == IDENTITY_AMBIGUOUS)
        admission.together = together;
    if (comm_join(client, &invitation, admission, comm, &fault))
        return error_publish(&fault);
    if (admission.identity == IDENTITY_AMBIGUOUS)
        together = (*comm)->id;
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

static void comm_flush(struct coll_comm *comm)
{
    comm_lock(comm);
    comm_drive(comm, NULL);
    gates_await_streams(comm);
    comm_unlock(comm);
    release_await(comm);
}

coll_status coll_comm_flush(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_flush"))
        return COLL_ERR_INVALID;
    comm_flush(comm);
    return coll_comm_error(comm);
}

void comm_leave(struct coll_comm *comm)
{
    release_end_hold(comm);
    comm_flush(comm);
    window_await_readers(comm);
    comm_free(comm);
}

coll_status coll_comm_leave(coll_comm *comm)
{
    if (comm && comm_check(comm, "coll_comm_leave"))
        return COLL_ERR_INVALID;
    if (comm)
        comm_leave(comm);
    return COLL_OK;
}
