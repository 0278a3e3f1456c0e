#include "daemon/comm/membership.h"

#include "base/process.h"
#include "base/text.h"
#include "daemon/cluster/advertise.h"
#include "daemon/comm/observer.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/core/log.h"
#include "daemon/core/sibling.h"

/* How long the coordinator has to say who is missing, once a join has timed out. */
#define EXPLAIN_MS 3000
/* A rank that has finished a split may end the parent while the others' parts are still forming. */
#define ORPHAN_MS 500

static void on_closed(uv_handle_t *handle)
{
    struct membership *membership = CONTAINER_OF(handle, struct membership, join.timer);
    labels_clear(&membership->labels);
    free(membership->shrink.exclude);
    free(membership->join.unreached);
    free(membership->join.request.data);
    if (membership->join.repair)
        colld__repair__free_unpacked(membership->join.repair, NULL);
    free(membership->join.parent_error);
    free(membership);
}

static struct membership *membership_origin(const struct membership *membership)
{
    return membership->origin ? membership_find(membership->session, membership->origin) : NULL;
}

static struct membership *membership_fallback(const struct membership *membership)
{
    return membership->fallback ? membership_find(membership->session, membership->fallback) : NULL;
}

static bool membership_descends_from(const struct membership *membership, uint64_t handle)
{
    while (membership && membership->origin != handle && membership->fallback != handle)
        membership = membership_fallback(membership);
    return membership;
}

static void membership_note_move(const struct membership *membership)
{
    shrink_client_note_move(membership->communicator->shrink_client, membership->member);
}

/* Tells the old communicator's shrink agreement how a shrink or a grow has ended for this rank. */
static void membership_conclude(struct membership *membership)
{
    if (membership->shrink.from)
        membership->shrink.from->shrinking_to = NULL;
    membership->shrink.from = NULL;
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
    if (!fresh || fresh->cancelled)
        return;
    /* Their agreements hear of it with the rank's request, if it ever goes back. */
    for (const struct membership *older = origin; (older = membership_fallback(older));)
        shrink_client_note_descendant(older->communicator->shrink_client, older->member, fresh);
}

void membership_bind(struct membership *membership, struct communicator *communicator,
                     uint32_t member)
{
    membership_attach(membership, NULL);
    membership->communicator = communicator;
    membership->member = member;
    struct membership *origin = membership_origin(membership);
    if (!origin)
        return;
    origin->is_fallback = true;
    membership->fallback = origin->communicator->err.status ? origin->handle : origin->fallback;
    shrink_client_note_proposal(origin->communicator->shrink_client);
    list_for_each(struct membership, earlier, &membership->session->memberships, of_session)
        if (earlier->joined && membership_descends_from(earlier, origin->handle))
            membership_note_move(earlier);
}

static void membership_withdraw(struct membership *membership, uint64_t timeout_ms)
{
    Colld__Peer__Withdraw withdraw = COLLD__PEER__WITHDRAW__INIT;
    withdraw.join_id = membership->handle;
    withdraw.timeout_ms = timeout_ms;
    if (membership->join.coord_conn && membership->join.sent && !membership->join.withdrawn)
        control_conn_send(&membership->join.coord_conn->conn, 0, PEER_BODY(WITHDRAW), &withdraw);
    membership->join.withdrawn = true;
}

static void membership_close(struct membership *membership, bool died)
{
    if (!membership->joined)
        membership_conclude(membership);
    else if (!died && membership->communicator &&
             (membership_origin(membership) || membership->fallback || membership->is_derived))
        membership_note_move(membership); /* It may go on from an old one. */
    if (membership->is_fallback)
        list_for_each(struct membership, later, &membership->session->memberships, of_session)
            if (later->fallback == membership->handle)
                later->fallback = membership->fallback;
    membership_withdraw(membership, 0);
    membership_attach(membership, NULL);
    list_remove(&membership->of_session);
    membership->session->membership_count--;
    network_release(&membership->network_hold);
    charge_refund(&membership->charge);
    uv_close((uv_handle_t *)&membership->join.timer, on_closed);
    if (membership->communicator)
        communicator_remove(membership->communicator, membership->member, died);
}

void membership_end(struct membership *membership, bool died)
{
    if (membership->shrinking_to)
        membership_refuse(membership->shrinking_to,
                          &(struct error){COLL_ERR_INVALID, "the rank left while it shrank"});
    membership_close(membership, died);
}

/*
 * Ending one membership may refuse, and so end, others. The newest goes first, because the one that
 * it grows from must tell its shrink agreement what has become of it.
 */
bool memberships_end_newest(struct session *session)
{
    if (list_empty(&session->memberships))
        return false;
    membership_end(CONTAINER_OF(session->memberships.previous, struct membership, of_session),
                   true);
    return true;
}

/* It has not joined, so it cannot be shrinking to another. */
void membership_refuse(struct membership *membership, const struct error *err)
{
    comm_observer->join_failed(membership->session->user, err->status);
    session_refuse(membership->session, membership->join.rpc_id, err);
    membership->join.withdrawn = true;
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
    if (membership->join.coord_conn && membership->join.sent && !membership->join.withdrawn)
        control_conn_send(&membership->join.coord_conn->conn, 0, PEER_BODY(WITHDRAW), &withdraw);
    membership_refuse(membership, err);
}

void memberships_give_up(struct session *session, uint64_t rpc_id)
{
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        if (membership->join.rpc_id != rpc_id || membership->communicator)
            continue;
        membership_withdraw(membership, 0);
        membership_refuse(membership, &(struct error){COLL_ERR_ABORTED, "the join was cancelled"});
        return;
    }
}

void membership_accept(struct membership *membership, Colld__Joined *joined, const int fds[3])
{
    uv_timer_stop(&membership->join.timer);
    membership->joined = true;
    free(membership->join.request.data);
    membership->join.request.data = NULL;
    membership_conclude(membership);
    joined->handle = membership->handle;
    joined->rank = membership->rank;
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_JOINED;
    reply.joined = joined;
    session_reply(membership->session, membership->join.rpc_id, &reply, fds,
                  1U + (fds[1] >= 0) + (fds[2] >= 0));
}

void membership_recall(struct membership *membership)
{
    Colld__Peer__Withdraw withdraw = COLLD__PEER__WITHDRAW__INIT;
    withdraw.join_id = membership->handle;
    withdraw.again = true;
    if (membership->join.sent && !membership->join.hold.is_on)
        control_conn_send(&membership->join.coord_conn->conn, 0, PEER_BODY(WITHDRAW), &withdraw);
    membership->join.hold.is_on = true;
}

static bool session_has_communicator(const struct session *session)
{
    list_for_each(struct membership, membership, &session->memberships, of_session)
        if (membership->joined)
            return true;
    return false;
}

static bool process_has_communicator(const struct session *session)
{
    if (session_has_communicator(session))
        return true;
    list_for_each(struct session, other, sessions_all(), node)
        if (session->pid && other->pid == session->pid && session_has_communicator(other))
            return true;
    return false;
}

static void request_add_repair(Colld__Peer__JoinRequest *request, Colld__Peer__Repair *message,
                               const struct membership *membership)
{
    const Colld__Repair *repair = membership->join.repair;
    message->survivors = repair->survivors;
    message->orphans = repair->orphans;
    message->daemon_exited = repair->daemon_exited;
    message->n_node_of = repair->n_node_of;
    message->node_of = repair->node_of;
    message->keeps_placement = repair->keeps_placement;
    message->in_doubt = repair->in_doubt;
    message->n_exclude = repair->n_exclude;
    message->exclude = repair->exclude;
    request->repair = message;
    request->n_tuning = SWITCH_COUNT; /* Rank 0 may be a spare. */
}

void membership_send_join(struct membership *membership, const struct error *network_err)
{
    struct coord_conn *coord_conn = membership->join.coord_conn;
    if (membership->join.sent || membership->join.hold.is_on)
        return;
    membership->join.sent = true;
    Colld__Peer__JoinRequest request = COLLD__PEER__JOIN_REQUEST__INIT;
    request.join_id = membership->handle;
    request.user = membership->session->user;
    request.name = membership->name;
    request.description = membership->labels.description;
    request.numbered = membership->labels.numbered;
    request.global_ranks = membership->labels.global_ranks;
    request.n_global_ranks = request.global_ranks ? membership->size : 0;
    request.token = membership->join.token;
    request.identity = membership->join.identity;
    request.launch = membership->join.launch;
    request.together = membership->join.together;
    request.part_of = membership->join.part_of;
    request.timeout_ms = membership->timeout_ms;
    request.rank = membership->rank;
    request.size = membership->size;
    request.flags = membership->flags;
    request.pid = (uint32_t)membership->session->pid;
    request.parent_pid = request.identity == IDENTITY_UNIQUE ? 0 : process_parent(request.pid);
    request.is_split = membership_is_split(membership);
    request.is_running = coord_conn->conn.remote &&
                         (service.retired || process_has_communicator(membership->session));
    request.spare = membership->join.spare;
    request.vacancies = membership->join.vacancies;
    request.tuning = membership->join.tuning.from;
    request.n_tuning = membership->rank == 0 ? SWITCH_COUNT : 0;
    Colld__Peer__Repair repair = COLLD__PEER__REPAIR__INIT;
    if (membership->join.repair)
        request_add_repair(&request, &repair, membership);
    char address[HOST_PORT_TEXT_SIZE];
    request.address = (char *)advertised_address(address);
    Colld__Peer__Failure failure = COLLD__PEER__FAILURE__INIT;
    if (network_err) {
        failure.status = network_err->status;
        failure.text = (char *)network_err->text;
        request.failure = &failure;
    } else if (coord_conn->conn.remote) {
        request.net_address = net_address_to_wire(network_address());
        network_hold(&membership->network_hold);
    }
    control_conn_send(&coord_conn->conn, 0, PEER_BODY(JOIN_REQUEST), &request);
}

void membership_attach(struct membership *membership, struct coord_conn *coord_conn)
{
    list_remove(&membership->join.of_coord_conn);
    membership->join.coord_conn = coord_conn;
    siblings_touch();
    if (!coord_conn)
        return;
    list_append(&coord_conn->memberships, &membership->join.of_coord_conn);
    coord_conn_send_joins(coord_conn);
}

void membership_take_refusal(struct membership *membership, const Colld__Peer__Refuse *refuse)
{
    struct coord_conn *coord_conn = membership->join.coord_conn;
    struct error err;
    if (refuse->status || membership->shrink.from) {
        error_from_peer(&err, refuse->status, refuse->text);
        membership_refuse(membership, &err);
        return;
    }
    if (refuse->superseded && !membership_is_split(membership) &&
        !(coord_conn = coord_conn_get(coord_conn->coordinator, &err))) {
        membership_refuse(membership, &err);
        return;
    }
    bool timed_out = membership->join.withdrawn;
    membership->join.sent = membership->join.withdrawn = false;
    if (coord_conn == membership->join.coord_conn)
        membership_send_join(membership, NULL);
    else
        membership_attach(membership, coord_conn);
    if (timed_out && membership->join.sent)
        membership_withdraw(membership, membership->timeout_ms);
    siblings_touch();
}

struct coord_conn *membership_split_coord_conn(const struct membership *parent)
{
    const struct communicator *communicator = parent ? parent->communicator : NULL;
    return communicator && !communicator->err.status && takeover_is_possible(communicator)
               ? communicator->shrink_client->coord_conn
               : NULL;
}

void membership_lose_coord_conn(struct membership *membership, const struct error *err)
{
    struct coord_conn *next =
        membership_split_coord_conn(membership_find(membership->session, membership->join.parent));
    if (!next || membership->join.vacancies || membership->join.withdrawn) {
        membership_refuse(membership, err);
        return;
    }
    membership->join.sent = false;
    membership_attach(membership, next);
}

void membership_miss_coordinator(struct membership *membership, const struct error *err)
{
    if (membership->join.unreached)
        membership_attach(membership, NULL);
    else
        membership_refuse(membership, err);
}

bool membership_is_unanswered(const struct membership *membership)
{
    return membership->join.unreached && !membership->communicator &&
           !(membership->join.coord_conn && membership->join.coord_conn->conn.is_daemon);
}

void membership_explain(const struct membership *membership, char *text, size_t size)
{
    if (membership_is_unanswered(membership))
        text_append(text, size, "cannot reach the coordinator at %s: " NO_DAEMON_ANSWERS,
                    membership->join.unreached);
    else if (membership->join.coord_conn)
        coord_conn_explain(membership->join.coord_conn, text, size);
}

static void on_timeout(uv_timer_t *timer)
{
    struct membership *membership = CONTAINER_OF(timer, struct membership, join.timer);
    if (membership->join.parent_error && !membership->communicator) {
        membership_cancel(membership, membership->join.parent_error);
        return;
    }
    if (membership->shrink.from && !membership->shrink.impatient) {
        membership->shrink.impatient = true;
        shrink_client_send(membership->shrink.from->communicator->shrink_client);
        return;
    }
    if (membership->join.sent && !membership->join.withdrawn) {
        membership_withdraw(membership, membership->timeout_ms);
        return;
    }
    char name[SHOWN_NAME_SIZE];
    struct error err;
    error_format(&err, COLL_ERR_TIMEOUT, "join \"%s\" timed out after %llu ms: %s",
                 text_escape(name, sizeof name, membership_title(membership)),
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
    struct membership *membership = CONTAINER_OF(timer, struct membership, join.timer);
    if (membership_is_unanswered(membership)) {
        struct error err = {COLL_ERR_NETWORK, ""};
        if (membership->join.coord_conn) { /* One that has failed has logged why. */
            char cause[ERROR_TEXT_SIZE] = "";
            coord_conn_explain(membership->join.coord_conn, cause, sizeof cause);
            log_for(membership->session->user, LOG_NOTICE, "%s", cause);
        }
        membership_explain(membership, err.text, sizeof err.text);
        membership_refuse(membership, &err);
        return;
    }
    free(membership->join.unreached);
    membership->join.unreached = NULL;
    uint64_t now = uv_now(&service.loop);
    uv_timer_start(timer, on_timeout, max_u64(membership->join.deadline, now) - now, EXPLAIN_MS);
}

void membership_start_timer(struct membership *membership, uint64_t left_ms)
{
    uv_timer_init(&service.loop, &membership->join.timer);
    membership->join.deadline = uv_now(&service.loop) + left_ms;
    if (membership->join.unreached && service.config.connect_timeout < left_ms)
        uv_timer_start(&membership->join.timer, on_connect_timeout, service.config.connect_timeout,
                       0);
    else
        uv_timer_start(&membership->join.timer, on_timeout, left_ms, EXPLAIN_MS);
}

void membership_orphan_joins(const struct membership *parent)
{
    if (!parent->is_parent)
        return;
    list_for_each(struct membership, child, &parent->session->memberships, of_session) {
        if (child->join.parent != parent->handle || child->communicator ||
            child->join.parent_error ||
            !(child->join.parent_error = malloc(sizeof *child->join.parent_error)))
            continue;
        *child->join.parent_error = parent->communicator->err;
        uint64_t grace_ms = child->join.repair ? 0 : ORPHAN_MS; /* A repair has only one part. */
        uv_timer_start(&child->join.timer, on_timeout,
                       min_u64(uv_timer_get_due_in(&child->join.timer), grace_ms), EXPLAIN_MS);
    }
}

struct membership *membership_find(const struct session *session, uint64_t handle)
{
    if (!handle)
        return NULL;
    list_for_each(struct membership, membership, &session->memberships, of_session)
        if (membership->handle == handle && membership->joined)
            return membership;
    return NULL;
}

struct membership *membership_find_join(const struct coord_conn *coord_conn, uint64_t join_id)
{
    list_for_each(struct membership, membership, &coord_conn->memberships, join.of_coord_conn)
        if (membership->handle == join_id && membership->join.sent)
            return membership;
    return NULL;
}
