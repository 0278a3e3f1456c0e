#include "daemon/comm/membership.h"

#include "base/text.h"
#include "daemon/cluster/egress.h"
#include "daemon/comm/communicator.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/core/log.h"
#include "daemon/session/drain.h"
#include "daemon/telemetry/metrics.h"

/* How long the coordinator has to say who is missing, once a join has timed out. */
#define VERDICT_MS 3000
/* A rank that is through with a split may end the parent while the others' parts still form. */
#define ORPHAN_MS 500

static void on_closed(uv_handle_t *handle)
{
    struct membership *membership = CONTAINER_OF(handle, struct membership, timer);
    free(membership->exclude);
    free(membership->unreached);
    free(membership->parent_error);
    free(membership);
}

static struct membership *membership_origin(const struct membership *membership)
{
    return membership->origin ? membership_find(membership->session, membership->origin) : NULL;
}

static void membership_note_move(const struct membership *membership)
{
    shrink_client_note_move(membership->communicator->shrink_client, membership->member);
}

/* Tells the old communicator's shrink agreement how a shrink or a grow has ended for this rank. */
static void membership_conclude(struct membership *membership)
{
    if (membership->predecessor)
        membership->predecessor->successor = NULL;
    membership->predecessor = NULL;
    const struct membership *origin = membership_origin(membership);
    if (!origin)
        return;
    const struct communicator *old = origin->communicator, *fresh = membership->communicator;
    if (membership->joined)
        membership_note_move(origin);
    /* A program may shrink a healthy communicator again, to get another subset of its ranks. */
    if (membership->joined ? old->err.status : fresh && !fresh->cancelled)
        shrink_client_note_rival(old->shrink_client, fresh->shrink_client);
    shrink_client_send(old->shrink_client);
}

void membership_place(struct membership *membership, struct communicator *communicator,
                      uint32_t member)
{
    membership_attach(membership, NULL);
    membership->communicator = communicator;
    membership->member = member;
    const struct membership *origin = membership_origin(membership);
    if (!origin)
        return;
    shrink_client_note_proposal(origin->communicator->shrink_client);
    list_for_each(struct membership, earlier, &membership->session->memberships, of_session)
        if (earlier->origin == membership->origin && earlier->joined)
            membership_note_move(earlier);
}

static void membership_withdraw(struct membership *membership, uint64_t timeout_ms)
{
    Colld__Peer__Withdraw withdraw = COLLD__PEER__WITHDRAW__INIT;
    withdraw.join_id = membership->handle;
    withdraw.timeout_ms = timeout_ms;
    if (membership->coord_conn && membership->join_sent && !membership->withdrawn)
        control_conn_send(&membership->coord_conn->conn, 0, PEER_BODY(WITHDRAW), &withdraw);
    membership->withdrawn = true;
}

static void membership_close(struct membership *membership, bool died)
{
    if (!membership->joined)
        membership_conclude(membership);
    else if (!died && membership->communicator && membership_origin(membership))
        membership_note_move(membership); /* It may go on from the old one. */
    membership_withdraw(membership, 0);
    membership_attach(membership, NULL);
    list_remove(&membership->of_session);
    membership->session->membership_count--;
    charge_refund(&membership->charge);
    uv_close((uv_handle_t *)&membership->timer, on_closed);
    if (membership->communicator)
        communicator_remove(membership->communicator, membership->member, died);
}

void membership_end(struct membership *membership, bool died)
{
    if (membership->successor)
        membership_refuse(membership->successor,
                          &(struct error){COLL_ERR_INVALID, "the rank left while it shrank"});
    membership_close(membership, died);
}

/* One that has not joined has no successor. */
void membership_refuse(struct membership *membership, const struct error *err)
{
    metrics_count_error(membership->session->user, ERROR_IN_JOIN, err->status);
    session_refuse(membership->session, membership->rpc_id, err);
    membership->withdrawn = true;
    membership_close(membership, false);
}

void membership_cancel(struct membership *membership, const struct error *err)
{
    Colld__Peer__Failure failure = COLLD__PEER__FAILURE__INIT;
    failure.status = err->status;
    failure.text = (char *)err->text;
    Colld__Peer__Withdraw withdraw = COLLD__PEER__WITHDRAW__INIT;
    withdraw.join_id = membership->handle;
    withdraw.failure = &failure;
    if (membership->coord_conn && membership->join_sent && !membership->withdrawn)
        control_conn_send(&membership->coord_conn->conn, 0, PEER_BODY(WITHDRAW), &withdraw);
    membership_refuse(membership, err);
}

void membership_accept(struct membership *membership, Colld__Joined *joined, const int fds[2])
{
    uv_timer_stop(&membership->timer);
    membership->joined = true;
    membership_conclude(membership);
    joined->handle = membership->handle;
    joined->rank = membership->rank;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_JOINED;
    reply.joined = joined;
    session_reply(membership->session, membership->rpc_id, &reply, fds, 2);
}

void membership_send_join(struct membership *membership)
{
    struct coord_conn *coord_conn = membership->coord_conn;
    if (membership->join_sent || !coord_conn_is_ready(coord_conn))
        return;
    membership->join_sent = true;
    Colld__Peer__JoinRequest join_request = COLLD__PEER__JOIN_REQUEST__INIT;
    join_request.join_id = membership->handle;
    join_request.user = membership->session->user;
    join_request.name = membership->name;
    join_request.token = membership->token;
    join_request.identity = membership->identity;
    join_request.launch = membership->launch;
    join_request.together = membership->together;
    join_request.rank = membership->rank;
    join_request.size = membership->size;
    join_request.flags = membership->flags;
    join_request.pid = (uint32_t)membership->session->pid;
    join_request.spare = membership->spare;
    join_request.vacancies = membership->vacancies;
    join_request.tuning = membership->wishes.from;
    join_request.n_tuning = membership->rank == 0 ? SWITCH_COUNT : 0;
    char address[HOST_PORT_TEXT_SIZE];
    join_request.address = (char *)coordinator_address(address);
    if (coord_conn->conn.remote)
        join_request.net_address = net_address_to_wire(network_net_address());
    control_conn_send(&coord_conn->conn, 0, PEER_BODY(JOIN_REQUEST), &join_request);
}

void membership_attach(struct membership *membership, struct coord_conn *coord_conn)
{
    list_remove(&membership->of_coord_conn);
    membership->coord_conn = coord_conn;
    if (!coord_conn)
        return;
    list_append(&coord_conn->memberships, &membership->of_coord_conn);
    membership_send_join(membership);
}

void membership_miss_coordinator(struct membership *membership, const struct error *err)
{
    if (membership->unreached)
        membership_attach(membership, NULL);
    else
        membership_refuse(membership, err);
}

bool membership_is_unanswered(const struct membership *membership)
{
    return membership->unreached && !membership->communicator &&
           !(membership->coord_conn && membership->coord_conn->conn.is_daemon);
}

void membership_explain(const struct membership *membership, char *text, size_t size)
{
    if (membership_is_unanswered(membership))
        text_append(text, size, "cannot reach the coordinator at %s: " NO_DAEMON_ANSWERS,
                    membership->unreached);
    else if (membership->coord_conn)
        coord_conn_explain(membership->coord_conn, text, size);
}

static void on_timeout(uv_timer_t *timer)
{
    struct membership *membership = CONTAINER_OF(timer, struct membership, timer);
    if (membership->parent_error && !membership->communicator) {
        membership_cancel(membership, membership->parent_error);
        return;
    }
    if (membership->predecessor && !membership->impatient) {
        membership->impatient = true;
        shrink_client_send(membership->predecessor->communicator->shrink_client);
        return;
    }
    if (membership->join_sent && !membership->withdrawn) {
        membership_withdraw(membership, membership->timeout_ms);
        return;
    }
    char name[SHOWN_NAME_SIZE];
    struct error err;
    error_format(&err, COLL_ERR_TIMEOUT, "join \"%s\" timed out after %llu ms: %s",
                 text_escape(name, sizeof name, membership->name),
                 (unsigned long long)membership->timeout_ms,
                 membership->communicator ? "a node did not get ready" : "");
    if (membership->communicator) {
        communicator_fail(membership->communicator, &err, true);
        return;
    }
    membership_explain(membership, err.text, sizeof err.text);
    membership_refuse(membership, &err);
}

static void on_connect_timeout(uv_timer_t *timer)
{
    struct membership *membership = CONTAINER_OF(timer, struct membership, timer);
    if (membership_is_unanswered(membership)) {
        struct error err = {COLL_ERR_NETWORK, ""};
        if (membership->coord_conn) { /* One that has failed has logged why. */
            char cause[ERROR_TEXT_SIZE] = "";
            coord_conn_explain(membership->coord_conn, cause, sizeof cause);
            log_line(LOG_NOTICE, "%s", cause);
        }
        membership_explain(membership, err.text, sizeof err.text);
        membership_refuse(membership, &err);
        return;
    }
    free(membership->unreached);
    membership->unreached = NULL;
    uint64_t now = uv_now(&service.loop);
    uv_timer_start(timer, on_timeout, max_u64(membership->deadline, now) - now, VERDICT_MS);
}

static bool join_is_restricted(const struct session *session, const Colld__Join *join)
{
    return !join->shrink && *join->coordinator && egress_is_restricted(session);
}

static void membership_start_timer(struct membership *membership)
{
    uv_timer_init(&service.loop, &membership->timer);
    membership->deadline = uv_now(&service.loop) + membership->timeout_ms;
    if (membership->unreached && service.config.connect_timeout < membership->timeout_ms)
        uv_timer_start(&membership->timer, on_connect_timeout, service.config.connect_timeout, 0);
    else
        uv_timer_start(&membership->timer, on_timeout, membership->timeout_ms, VERDICT_MS);
}

void membership_orphan_joins(const struct membership *parent)
{
    list_for_each(struct membership, child, &parent->session->memberships, of_session) {
        if (child->parent != parent->handle || child->communicator || child->parent_error ||
            !(child->parent_error = malloc(sizeof *child->parent_error)))
            continue;
        *child->parent_error = parent->communicator->err;
        uv_timer_start(&child->timer, on_timeout,
                       min_u64(uv_timer_get_due_in(&child->timer), ORPHAN_MS), VERDICT_MS);
    }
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
    if (join->vacancies > join->size - 1 - join->rank || (join->spare && join->size != 1))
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
    return drain_admit(session, err);
}

static coll_status shrink_check(const struct membership *predecessor, const Colld__Shrink *shrink,
                                struct error *err)
{
    if (!predecessor || predecessor->successor)
        return error_set(err, COLL_ERR_INVALID, "the client has no such communicator to shrink");
    if (shrink->n_exclude > MAX_RANKS)
        return error_set(err, COLL_ERR_INVALID, "exclude has more than %d ranks", MAX_RANKS);
    for (size_t i = 0; i < shrink->n_exclude; i++)
        if (shrink->exclude[i] >= predecessor->size || shrink->exclude[i] == predecessor->rank)
            return error_set(err, COLL_ERR_INVALID,
                             "exclude has %d, which is not another rank from 0 to %u",
                             (int)shrink->exclude[i], predecessor->size - 1);
    return COLL_OK;
}

/* Its wish travels in the old communicator's shrink client, so it neither enrols nor withdraws. */
static void membership_shrink(struct membership *membership, const Colld__Shrink *shrink)
{
    struct membership *predecessor = membership_find(membership->session, shrink->handle);
    struct error err = out_of_memory;
    membership->join_sent = membership->withdrawn = membership->takes_any_rank = true;
    if (shrink_check(predecessor, shrink, &err) ||
        !(membership->exclude = calloc(shrink->n_exclude + 1, sizeof *shrink->exclude))) {
        membership_refuse(membership, &err);
        return;
    }
    for (; membership->exclude_count < shrink->n_exclude; membership->exclude_count++)
        membership->exclude[membership->exclude_count] = shrink->exclude[membership->exclude_count];
    membership->allow_minority = shrink->allow_minority;
    membership->flags = predecessor->flags;
    membership->origin = predecessor->handle;
    membership->predecessor = predecessor;
    predecessor->successor = membership;
    struct shrink_client *shrink_client = predecessor->communicator->shrink_client;
    membership_attach(membership, shrink_client->coord_conn);
    shrink_client_send(shrink_client);
}

void membership_join(struct session *session, uint64_t rpc_id, const Colld__Join *join)
{
    static uint64_t last_handle;
    struct error err = out_of_memory;
    struct coord_conn *coord_conn = NULL;
    struct charge charge = {0};
    bool restricted = join_is_restricted(session, join);
    char *unreached = NULL;
    /* A split follows its parent's coordinator, which a shrink may have moved to any daemon. */
    bool valid = !join_check(session, join, &err) &&
                 (!restricted || coord_conn_is_known(join->coordinator) ||
                  !egress_check(join->coordinator, &err)) &&
                 (!restricted || (unreached = strdup(join->coordinator))) &&
                 !charge_take(&charge, session->account, QUOTA_COMMUNICATORS, 1, &err) &&
                 (join->shrink || (coord_conn = coord_conn_get(join->coordinator, &err)));
    struct membership *membership = valid ? malloc(sizeof *membership) : NULL;
    if (!membership) {
        metrics_count_error(session->user, ERROR_IN_JOIN, err.status);
        charge_refund(&charge);
        free(unreached);
        session_refuse(session, rpc_id, &err);
        return;
    }
    *membership = (struct membership){.handle = ++last_handle,
                                      .session = session,
                                      .charge = charge,
                                      .rpc_id = rpc_id,
                                      .unreached = unreached,
                                      .rank = join->rank,
                                      .size = join->size,
                                      .flags = join->flags,
                                      .identity = join->identity,
                                      .launch = join->launch,
                                      .together = join->together,
                                      .weight = join->weight,
                                      .spare = join->spare,
                                      .takes_any_rank = join->spare,
                                      .vacancies = join->vacancies,
                                      .parent = join->shrink ? 0 : join->parent,
                                      .origin = join->vacancies ? join->parent : 0,
                                      .direct = join->direct,
                                      .timeout_ms = join->timeout_ms
                                                        ? min_u64(join->timeout_ms, MAX_TIMEOUT_MS)
                                                        : DEFAULT_TIMEOUT_MS};
    memcpy(membership->name, join->name, strlen(join->name) + 1);
    memcpy(membership->token, join->token, strlen(join->token) + 1);
    tuning_complete(&membership->wishes, join->tuning, join->n_tuning);
    if (join->gpu && join->gpu->uuid.len == GPU_UUID_BYTES) {
        membership->has_gpu = true;
        memcpy(membership->gpu, join->gpu->uuid.data, GPU_UUID_BYTES);
    }
    list_append(&session->memberships, &membership->of_session);
    session->membership_count++;
    membership_start_timer(membership);
    list_init(&membership->of_coord_conn);
    const struct membership *parent = membership_find(session, membership->parent);
    if (parent && parent->communicator->err.status)
        membership_orphan_joins(parent);
    if (join->shrink)
        membership_shrink(membership, join->shrink);
    else
        membership_attach(membership, coord_conn);
}

struct membership *membership_find(const struct session *session, uint64_t handle)
{
    list_for_each(struct membership, membership, &session->memberships, of_session)
        if (membership->handle == handle && membership->joined)
            return membership;
    return NULL;
}

struct membership *membership_find_join(const struct coord_conn *coord_conn, uint64_t join_id)
{
    list_for_each(struct membership, membership, &coord_conn->memberships, of_coord_conn)
        if (membership->handle == join_id && membership->join_sent)
            return membership;
    return NULL;
}
