#include "daemon/comm/membership.h"

#include "base/text.h"
#include "daemon/comm/communicator.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/core/log.h"
#include "daemon/session/drain.h"
#include "daemon/session/egress.h"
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
    free(membership->parent_fault);
    free(membership);
}

static struct membership *membership_origin(const struct membership *membership)
{
    return membership->origin ? membership_find(membership->session, membership->origin) : NULL;
}

static void membership_note_move(const struct membership *membership)
{
    petition_note_move(membership->communicator->petition, membership->member);
}

/* Tells the old communicator's council how a shrink or a grow has ended for this rank. */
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
    if (membership->joined ? old->fault.status : fresh && !fresh->cancelled)
        petition_note_rival(old->petition, fresh->petition);
    petition_send(old->petition);
}

void membership_seat(struct membership *membership, struct communicator *communicator,
                     uint32_t member)
{
    membership_attach(membership, NULL);
    membership->communicator = communicator;
    membership->member = member;
    const struct membership *origin = membership_origin(membership);
    if (!origin)
        return;
    petition_note_proposal(origin->communicator->petition);
    list_for_each(struct membership, earlier, &membership->session->memberships, of_session)
        if (earlier->origin == membership->origin && earlier->joined)
            membership_note_move(earlier);
}

static void membership_withdraw(struct membership *membership, uint64_t timeout_ms)
{
    Colld__Peer__Withdraw withdraw = COLLD__PEER__WITHDRAW__INIT;
    withdraw.ticket = membership->handle;
    withdraw.timeout_ms = timeout_ms;
    if (membership->uplink && membership->enrolled && !membership->withdrawn)
        peer_send(&membership->uplink->peer, 0, PEER_BODY(WITHDRAW), &withdraw);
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
                          &(struct fault){COLL_ERR_INVALID, "the rank left while it shrank"});
    membership_close(membership, died);
}

/* One that has not joined has no successor. */
void membership_refuse(struct membership *membership, const struct fault *fault)
{
    metrics_count_error(membership->session->user, ERROR_IN_JOIN, fault->status);
    session_refuse(membership->session, membership->ask, fault);
    membership->withdrawn = true;
    membership_close(membership, false);
}

void membership_cancel(struct membership *membership, const struct fault *fault)
{
    Colld__Peer__Failure failure = COLLD__PEER__FAILURE__INIT;
    failure.status = fault->status;
    failure.text = (char *)fault->text;
    Colld__Peer__Withdraw withdraw = COLLD__PEER__WITHDRAW__INIT;
    withdraw.ticket = membership->handle;
    withdraw.failure = &failure;
    if (membership->uplink && membership->enrolled && !membership->withdrawn)
        peer_send(&membership->uplink->peer, 0, PEER_BODY(WITHDRAW), &withdraw);
    membership_refuse(membership, fault);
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
    session_reply(membership->session, membership->ask, &reply, fds, 2);
}

void membership_enrol(struct membership *membership)
{
    struct uplink *uplink = membership->uplink;
    if (membership->enrolled || !uplink_is_ready(uplink))
        return;
    membership->enrolled = true;
    Colld__Peer__Enrol enrol = COLLD__PEER__ENROL__INIT;
    enrol.ticket = membership->handle;
    enrol.user = membership->session->user;
    enrol.name = membership->name;
    enrol.token = membership->token;
    enrol.identity = membership->identity;
    enrol.launch = membership->launch;
    enrol.together = membership->together;
    enrol.rank = membership->rank;
    enrol.size = membership->size;
    enrol.flags = membership->flags;
    enrol.pid = (uint32_t)membership->session->pid;
    enrol.spare = membership->spare;
    enrol.vacancies = membership->vacancies;
    enrol.table = membership->wishes.from;
    enrol.n_table = membership->rank == 0 ? SWITCH_COUNT : 0;
    char address[ENDPOINT_TEXT_SIZE];
    enrol.address = (char *)coordinator_address(address);
    if (uplink->peer.remote)
        enrol.card = card_to_wire(network_card());
    peer_send(&uplink->peer, 0, PEER_BODY(ENROL), &enrol);
}

void membership_attach(struct membership *membership, struct uplink *uplink)
{
    list_remove(&membership->of_uplink);
    membership->uplink = uplink;
    if (!uplink)
        return;
    list_append(&uplink->memberships, &membership->of_uplink);
    membership_enrol(membership);
}

void membership_miss_coordinator(struct membership *membership, const struct fault *fault)
{
    if (membership->unreached)
        membership_attach(membership, NULL);
    else
        membership_refuse(membership, fault);
}

bool membership_is_unanswered(const struct membership *membership)
{
    return membership->unreached && !membership->communicator &&
           !(membership->uplink && membership->uplink->peer.is_daemon);
}

void membership_explain(const struct membership *membership, char *text, size_t size)
{
    if (membership_is_unanswered(membership))
        text_append(text, size, "cannot reach the coordinator at %s: " NO_DAEMON_ANSWERS,
                    membership->unreached);
    else if (membership->uplink)
        uplink_explain(membership->uplink, text, size);
}

static void on_timeout(uv_timer_t *timer)
{
    struct membership *membership = CONTAINER_OF(timer, struct membership, timer);
    if (membership->parent_fault && !membership->communicator) {
        membership_cancel(membership, membership->parent_fault);
        return;
    }
    if (membership->predecessor && !membership->impatient) {
        membership->impatient = true;
        petition_send(membership->predecessor->communicator->petition);
        return;
    }
    if (membership->enrolled && !membership->withdrawn) {
        membership_withdraw(membership, membership->timeout_ms);
        return;
    }
    char name[SHOWN_NAME_SIZE];
    struct fault fault;
    fault_format(&fault, COLL_ERR_TIMEOUT, "join \"%s\" timed out after %llu ms: %s",
                 text_escape(name, sizeof name, membership->name),
                 (unsigned long long)membership->timeout_ms,
                 membership->communicator ? "a node did not get ready" : "");
    if (membership->communicator) {
        communicator_fail(membership->communicator, &fault, true);
        return;
    }
    membership_explain(membership, fault.text, sizeof fault.text);
    membership_refuse(membership, &fault);
}

static void on_connect_timeout(uv_timer_t *timer)
{
    struct membership *membership = CONTAINER_OF(timer, struct membership, timer);
    if (membership_is_unanswered(membership)) {
        struct fault fault = {COLL_ERR_NETWORK, ""};
        if (membership->uplink) { /* One that has failed has logged why. */
            char cause[FAULT_TEXT_SIZE] = "";
            uplink_explain(membership->uplink, cause, sizeof cause);
            log_line(LOG_NOTICE, "%s", cause);
        }
        membership_explain(membership, fault.text, sizeof fault.text);
        membership_refuse(membership, &fault);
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
        if (child->parent != parent->handle || child->communicator || child->parent_fault ||
            !(child->parent_fault = malloc(sizeof *child->parent_fault)))
            continue;
        *child->parent_fault = parent->communicator->fault;
        uv_timer_start(&child->timer, on_timeout,
                       min_u64(uv_timer_get_due_in(&child->timer), ORPHAN_MS), VERDICT_MS);
    }
}

static coll_status join_check(const struct session *session, const Colld__Join *join,
                              struct fault *fault)
{
    if (!*join->name || strlen(join->name) > MAX_NAME_BYTES)
        return fault_set(fault, COLL_ERR_INVALID, "name must have 1 to %d bytes", MAX_NAME_BYTES);
    if (strlen(join->token) > MAX_NAME_BYTES)
        return fault_set(fault, COLL_ERR_INVALID, "token must have at most %d bytes",
                         MAX_NAME_BYTES);
    uint32_t most = *join->coordinator ? MAX_RANKS : MAX_LOCAL_RANKS;
    if (!join->size || join->size > most)
        return fault_set(fault, COLL_ERR_INVALID, "size %d is not from 1 to %u%s", (int)join->size,
                         most, *join->coordinator ? "" : ", the limit for one node");
    if (join->rank >= join->size)
        return fault_set(fault, COLL_ERR_INVALID, "rank %d is out of range for size %u",
                         (int)join->rank, join->size);
    if (join->vacancies > join->size - 1 - join->rank || (join->spare && join->size != 1))
        return fault_set(fault, COLL_ERR_INVALID, "rank %u of %u leaves no %u vacancies",
                         join->rank, join->size, join->vacancies);
    if (join->flags & ~SHARED_COMM_FLAGS)
        return fault_set(fault, COLL_ERR_UNSUPPORTED, "colld does not know the flags %#x",
                         join->flags & ~SHARED_COMM_FLAGS);
    if (join->identity > IDENTITY_AMBIGUOUS)
        return fault_set(fault, COLL_ERR_INVALID, "identity %u is unknown", join->identity);
    if (join->weight > MAX_WEIGHT)
        return fault_set(fault, COLL_ERR_INVALID, "weight %u is not from 1 to %d", join->weight,
                         MAX_WEIGHT);
    if (session->membership_count >= MAX_COMMUNICATORS)
        return fault_set(fault, COLL_ERR_LIMIT, "a client may be in at most %d communicators",
                         MAX_COMMUNICATORS);
    return drain_admit(session, fault);
}

static coll_status shrink_check(const struct membership *predecessor, const Colld__Shrink *shrink,
                                struct fault *fault)
{
    if (!predecessor || predecessor->successor)
        return fault_set(fault, COLL_ERR_INVALID, "the client has no such communicator to shrink");
    if (shrink->n_exclude > MAX_RANKS)
        return fault_set(fault, COLL_ERR_INVALID, "exclude has more than %d ranks", MAX_RANKS);
    for (size_t i = 0; i < shrink->n_exclude; i++)
        if (shrink->exclude[i] >= predecessor->size || shrink->exclude[i] == predecessor->rank)
            return fault_set(fault, COLL_ERR_INVALID,
                             "exclude has %d, which is not another rank from 0 to %u",
                             (int)shrink->exclude[i], predecessor->size - 1);
    return COLL_OK;
}

/* Its wish travels in the old communicator's petition, so it neither enrols nor withdraws. */
static void membership_shrink(struct membership *membership, const Colld__Shrink *shrink)
{
    struct membership *predecessor = membership_find(membership->session, shrink->handle);
    struct fault fault = out_of_memory;
    membership->enrolled = membership->withdrawn = membership->takes_any_rank = true;
    if (shrink_check(predecessor, shrink, &fault) ||
        !(membership->exclude = calloc(shrink->n_exclude + 1, sizeof *shrink->exclude))) {
        membership_refuse(membership, &fault);
        return;
    }
    for (; membership->exclude_count < shrink->n_exclude; membership->exclude_count++)
        membership->exclude[membership->exclude_count] = shrink->exclude[membership->exclude_count];
    membership->allow_minority = shrink->allow_minority;
    membership->flags = predecessor->flags;
    membership->origin = predecessor->handle;
    membership->predecessor = predecessor;
    predecessor->successor = membership;
    struct petition *petition = predecessor->communicator->petition;
    membership_attach(membership, petition->uplink);
    petition_send(petition);
}

void membership_join(struct session *session, uint64_t ask, const Colld__Join *join)
{
    static uint64_t last_handle;
    struct fault fault = out_of_memory;
    struct uplink *uplink = NULL;
    struct charge charge = {0};
    bool restricted = join_is_restricted(session, join);
    char *unreached = NULL;
    /* A split follows its parent's coordinator, which a shrink may have moved to any daemon. */
    bool valid = !join_check(session, join, &fault) &&
                 (!restricted || uplink_is_known(join->coordinator) ||
                  !egress_check(join->coordinator, &fault)) &&
                 (!restricted || (unreached = strdup(join->coordinator))) &&
                 !charge_take(&charge, session->account, QUOTA_COMMUNICATORS, 1, &fault) &&
                 (join->shrink || (uplink = uplink_get(join->coordinator, &fault)));
    struct membership *membership = valid ? malloc(sizeof *membership) : NULL;
    if (!membership) {
        metrics_count_error(session->user, ERROR_IN_JOIN, fault.status);
        charge_refund(&charge);
        free(unreached);
        session_refuse(session, ask, &fault);
        return;
    }
    *membership = (struct membership){.handle = ++last_handle,
                                      .session = session,
                                      .charge = charge,
                                      .ask = ask,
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
    table_complete(&membership->wishes, join->table, join->n_table);
    if (join->gpu && join->gpu->uuid.len == GPU_UUID_BYTES) {
        membership->has_gpu = true;
        memcpy(membership->gpu, join->gpu->uuid.data, GPU_UUID_BYTES);
    }
    list_append(&session->memberships, &membership->of_session);
    session->membership_count++;
    membership_start_timer(membership);
    list_init(&membership->of_uplink);
    const struct membership *parent = membership_find(session, membership->parent);
    if (parent && parent->communicator->fault.status)
        membership_orphan_joins(parent);
    if (join->shrink)
        membership_shrink(membership, join->shrink);
    else
        membership_attach(membership, uplink);
}

struct membership *membership_find(const struct session *session, uint64_t handle)
{
    list_for_each(struct membership, membership, &session->memberships, of_session)
        if (membership->handle == handle && membership->joined)
            return membership;
    return NULL;
}

struct membership *membership_find_ticket(const struct uplink *uplink, uint64_t ticket)
{
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
        if (membership->handle == ticket && membership->enrolled)
            return membership;
    return NULL;
}
