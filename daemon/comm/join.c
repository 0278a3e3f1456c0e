#include "daemon/comm/join.h"

#include "daemon/comm/observer.h"
#include "daemon/comm/reattach.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/core/sibling.h"
#include "daemon/session/drain.h"

#include <string.h>

#define MOST_KEPT_BYTES (64 * KIB)

static bool join_is_restricted(const struct session *session, const Colld__Join *join)
{
    return !join->shrink && *join->coordinator && session_is_restricted(session);
}

static coll_status exclude_check(const uint32_t *exclude, size_t count, uint32_t rank,
                                 uint32_t size, struct error *err)
{
    if (count > MAX_RANKS)
        return error_set(err, COLL_ERR_INVALID, "exclude has more than %d ranks", MAX_RANKS);
    for (size_t i = 0; i < count; i++)
        if (exclude[i] >= size || exclude[i] == rank)
            return error_set(err, COLL_ERR_INVALID,
                             "exclude has %d, which is not another rank from 0 to %u",
                             (int)exclude[i], size - 1);
    return COLL_OK;
}

static bool repair_is_valid(const Colld__Join *join)
{
    const Colld__Repair *repair = join->repair;
    for (size_t rank = 0; rank < repair->n_node_of; rank++)
        if (repair->node_of[rank] >= join->size)
            return false;
    return !join->spare && !join->shrink && join->vacancies < join->size && !join->identity &&
           !join->together && !join->part_of &&
           (!repair->n_node_of || repair->n_node_of == join->size);
}

/* NULL if memory runs out. */
static Colld__Repair *repair_copy(const Colld__Repair *repair)
{
    CLEANUP(free_pointer) uint8_t *packed = malloc(colld__repair__get_packed_size(repair) + 1);
    return packed ? colld__repair__unpack(NULL, colld__repair__pack(repair, packed), packed) : NULL;
}

static coll_status join_check(const struct session *session, const Colld__Join *join,
                              struct error *err)
{
    if (!*join->name || strlen(join->name) > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID, "name must have 1 to %d bytes", MAX_NAME_BYTES);
    if (strlen(join->token) > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID, "token must have at most %d bytes", MAX_NAME_BYTES);
    uint32_t most = *join->coordinator ? MAX_RANKS : MAX_LOCAL_RANKS;
    if (!join->size || join->size > most)
        return error_set(err, COLL_ERR_INVALID, "size %d is not from 1 to %u%s", (int)join->size,
                         most, *join->coordinator ? "" : ", the limit for one node");
    if (join->rank >= join->size)
        return error_set(err, COLL_ERR_INVALID, "rank %d is out of range for size %u",
                         (int)join->rank, join->size);
    if (join->repair && !repair_is_valid(join))
        return error_set(err, COLL_ERR_INVALID, "the request for a repair is invalid");
    if ((!join->repair && join->vacancies > join->size - 1 - join->rank) ||
        (join->spare && join->size != 1))
        return error_set(err, COLL_ERR_INVALID, "rank %u of %u leaves no %u vacancies", join->rank,
                         join->size, join->vacancies);
    if (join->flags & ~SHARED_COMM_FLAGS)
        return error_set(err, COLL_ERR_UNSUPPORTED, "colld does not know the flags %#x",
                         join->flags & ~SHARED_COMM_FLAGS);
    if (join->identity > IDENTITY_AMBIGUOUS)
        return error_set(err, COLL_ERR_INVALID, "identity %u is unknown", join->identity);
    if (join->weight > MAX_WEIGHT)
        return error_set(err, COLL_ERR_INVALID, "weight %u is not from 1 to %d", join->weight,
                         MAX_WEIGHT);
    if (session->membership_count >= MAX_COMMUNICATORS)
        return error_set(err, COLL_ERR_LIMIT, "a client may be in at most %d communicators",
                         MAX_COMMUNICATORS);
    if (labels_check(join, err) ||
        (join->repair && exclude_check(join->repair->exclude, join->repair->n_exclude, join->rank,
                                       join->size, err)))
        return err->status;
    return join->reattach ? reattach_check(session, join, err) : drain_admit(session, err);
}

static coll_status shrink_check(const struct membership *old, const Colld__Shrink *shrink,
                                struct error *err)
{
    if (!old || old->shrinking_to)
        return error_set(err, COLL_ERR_INVALID, "the client has no such communicator to shrink");
    return exclude_check(shrink->exclude, shrink->n_exclude, old->rank, old->size, err);
}

/* The old communicator's shrink client carries the request, so no JoinRequest is ever sent. */
static void shrink_start(struct membership *membership, const Colld__Shrink *shrink)
{
    struct membership *old = membership_find(membership->session, shrink->handle);
    struct error err = out_of_memory;
    membership->join.sent = membership->join.withdrawn = membership->join.takes_any_rank = true;
    if (shrink_check(old, shrink, &err) ||
        !(membership->shrink.exclude = calloc(shrink->n_exclude + 1, sizeof *shrink->exclude))) {
        membership_refuse(membership, &err);
        return;
    }
    for (size_t i = 0; i < shrink->n_exclude; i++)
        membership->shrink.exclude[i] = shrink->exclude[i];
    membership->shrink.exclude_count = shrink->n_exclude;
    membership->shrink.allow_minority = shrink->allow_minority;
    membership->flags = old->flags;
    membership->origin = old->handle;
    membership->shrink.from = old;
    old->shrinking_to = membership;
    struct shrink_client *shrink_client = old->communicator->shrink_client;
    membership_attach(membership, shrink_client->coord_conn);
    shrink_client_send(shrink_client);
}

/* Fills in what the request says, and zeroes the rest. */
static void membership_init(struct membership *membership, const Colld__Join *join)
{
    *membership = (struct membership){
        .rank = join->rank,
        .size = join->size,
        .flags = join->flags,
        .weight = join->weight,
        .timeout_ms =
            join->timeout_ms ? min_u64(join->timeout_ms, MAX_TIMEOUT_MS) : DEFAULT_TIMEOUT_MS,
        .direct = join->direct,
        .no_peer_access = join->no_peer_access,
        .origin = join->vacancies || join->repair ? join->parent : 0,
        .join = {.identity = join->identity,
                 .launch = join->launch,
                 .together = join->together,
                 .part_of = join->part_of,
                 .spare = join->spare,
                 .takes_any_rank = join->spare,
                 .vacancies = join->vacancies,
                 .parent = join->shrink ? 0 : join->parent},
    };
    memcpy(membership->name, join->name, strlen(join->name) + 1);
    memcpy(membership->join.token, join->token, strlen(join->token) + 1);
    labels_init(&membership->labels, join->labels);
    tuning_complete(&membership->join.tuning, join->tuning, join->n_tuning);
    if (join->gpu && join->gpu->uuid.len == GPU_UUID_BYTES) {
        membership->has_gpu = true;
        membership->gpu_vendor = join->gpu->vendor;
        strncpy(membership->gpu_pci_address, join->gpu->pci_address, NET_PCI_BYTES - 1);
        memcpy(membership->gpu, join->gpu->uuid.data, GPU_UUID_BYTES);
    }
}

/* An upgrade may come while it waits, and move it to another process. */
static void membership_keep_request(struct membership *membership, const Colld__Join *join)
{
    size_t size = colld__join__get_packed_size(join);
    uint8_t *bytes = size <= MOST_KEPT_BYTES ? malloc(size) : NULL;
    if (bytes)
        membership->join.request = (ProtobufCBinaryData){colld__join__pack(join, bytes), bytes};
    membership->join.hold.is_on = siblings_exist();
}

void join_start(struct session *session, uint64_t rpc_id, const Colld__Join *join)
{
    join_start_within(session, rpc_id, join, UINT64_MAX);
}

void join_start_within(struct session *session, uint64_t rpc_id, const Colld__Join *join,
                       uint64_t left_ms)
{
    static uint64_t last_handle;
    struct error err = out_of_memory;
    struct membership *parent = join->shrink ? NULL : membership_find(session, join->parent);
    struct coord_conn *coord_conn = join->vacancies ? NULL : membership_split_coord_conn(parent);
    struct charge charge = {0};
    bool restricted = !coord_conn && join_is_restricted(session, join);
    char *unreached = NULL;
    /* A split follows its parent's coordinator, which a shrink may have moved to any daemon. */
    bool valid =
        !join_check(session, join, &err) &&
        (!restricted || coord_conn_is_known(join->coordinator) ||
         !egress_check(join->coordinator, &err)) &&
        (!restricted || (unreached = strdup(join->coordinator))) &&
        !charge_take(&charge, session->account, QUOTA_COMMUNICATORS, 1, &err) &&
        (join->shrink || coord_conn || (coord_conn = coord_conn_get(join->coordinator, &err))) &&
        (!coord_conn || !coord_conn_charge(coord_conn, session->account, &err));
    struct membership *membership = valid ? malloc(sizeof *membership) : NULL;
    if (!membership) {
        comm_observer->join_failed(session->user, err.status);
        charge_refund(&charge);
        free(unreached);
        session_refuse(session, rpc_id, &err);
        return;
    }
    membership_init(membership, join);
    last_handle = max_u64(last_handle + 1, join->reattach); /* A client's handles stay unique. */
    membership->handle = join->reattach ? join->reattach : last_handle;
    membership->session = session;
    membership->charge = charge;
    membership->join.rpc_id = rpc_id;
    membership->join.unreached = unreached;
    list_append(&session->memberships, &membership->of_session);
    session->membership_count++;
    membership_start_timer(membership, min_u64(left_ms, membership->timeout_ms));
    if (!join->shrink && !join->reattach && !membership_is_split(membership))
        membership_keep_request(membership, join);
    list_init(&membership->join.of_coord_conn);
    if (parent)
        parent->is_parent = true;
    if (parent && join->vacancies && !join->repair)
        labels_extend(&membership->labels, parent->communicator->rank_map.global_ranks,
                      parent->size, join->size);
    if (parent && parent->communicator->err.status)
        membership_orphan_joins(parent);
    if (join->reattach)
        reattach_start(membership, coord_conn);
    else if (join->shrink)
        shrink_start(membership, join->shrink);
    else if (join->repair && !(membership->join.repair = repair_copy(join->repair)))
        membership_refuse(membership, &out_of_memory);
    else
        membership_attach(membership, coord_conn);
}
