#include "daemon/coordinator/rendezvous.h"

#include "base/text.h"
#include "daemon/coordinator/coord_comm.h"
#include "daemon/coordinator/latecomers.h"
#include "daemon/coordinator/name_guard.h"
#include "daemon/coordinator/proposal.h"
#include "daemon/coordinator/shrink_agreement.h"
#include "daemon/coordinator/spares.h"
#include "daemon/core/sibling.h"
#include "proto/release.h"

#define MAX_JOINERS_PER_NODE 65536

/* How long a complete rendezvous of ambiguous ranks waits for a second job to show itself. */
#define GRACE_MS 2000
#define RIVAL_CHECK_MS 200

#define TWO_JOBS_ADVICE                                                                            \
    "if two jobs use this name, or an earlier run still does, give each its own COLL_TOKEN"

static const struct error ask_again = {COLL_OK, ""};

static bool join_is_first(const Colld__Peer__JoinRequest *request)
{
    return request->identity == IDENTITY_AMBIGUOUS && !request->together;
}

static bool rendezvous_is_for(const struct rendezvous *rendezvous, struct job_identity job,
                              const Colld__Peer__JoinRequest *request)
{
    if (job.id && rendezvous->job.id)
        return !jobs_differ(rendezvous->job, job);
    return join_is_first(request) ? !rendezvous->exclusive
                                  : !(rendezvous->has_first_joins && job_roster(job));
}

static struct rendezvous *rendezvous_for(const struct rendezvous_key *key, struct job_identity job,
                                         const Colld__Peer__JoinRequest *request)
{
    list_for_each(struct rendezvous, rendezvous, rendezvous_all(), node)
        if (!request->spare && !rendezvous->spare && !request->repair == !rendezvous->repair &&
            rendezvous_key_equal(&rendezvous->key, key) &&
            rendezvous_is_for(rendezvous, job, request))
            return rendezvous;
    return rendezvous_new(key, request);
}

/* Fails it for good, and returns true, unless it has failed or lost a rank already. */
static bool communicator_contest(uint64_t id, const struct error *err)
{
    struct coord_comm *coord_comm = coord_comm_find(id);
    if (!coord_comm || coord_comm->verdict.status || !shrink_agreement_contest(id))
        return false;
    coord_comm_fail(coord_comm, err);
    return true;
}

static struct rank_name request_rank_name(const Colld__Peer__JoinRequest *request)
{
    uint32_t rank = request->rank;
    return rank_name(rank, rank < request->n_global_ranks ? request->global_ranks[rank] : rank);
}

static coll_status rendezvous_check_guards(const struct rendezvous *rendezvous,
                                           const struct node_conn *node_conn,
                                           const Colld__Peer__JoinRequest *request,
                                           struct error *err)
{
    coll_status status = COLL_OK;
    if (request->spare || (rendezvous->exclusive && request->together))
        return COLL_OK;
    for (uint64_t id; (id = name_guard_contested(&rendezvous->key, node_conn, request));) {
        error_format(err, COLL_ERR_INVALID,
                     "join \"%s\": duplicate %s, wanted by pid %u on node %s after other "
                     "processes had joined, whose results may mix two jobs; " TWO_JOBS_ADVICE,
                     rendezvous->shown, request_rank_name(request).text, request->pid,
                     node_conn->conn.name);
        status = communicator_contest(id, err) ? err->status : status;
    }
    return status;
}

static coll_status rendezvous_check(const struct rendezvous *rendezvous,
                                    const struct node_conn *node_conn,
                                    const Colld__Peer__JoinRequest *request, struct error *err)
{
    if (request->size != rendezvous->size ||
        (!request->repair && request->vacancies != rendezvous->vacancies))
        return error_set(err, COLL_ERR_MISMATCH,
                         "join \"%s\": %s passed size %u, but %s passed size %u; " TWO_JOBS_ADVICE,
                         rendezvous->shown, request_rank_name(request).text, request->size,
                         RANK_NAME(rendezvous->global_ranks, rendezvous->first_rank),
                         rendezvous->size);
    if (request->flags != rendezvous->flags)
        return error_set(err, COLL_ERR_MISMATCH,
                         "join \"%s\": %s passed flags %#x, but %s passed flags %#x; " FLAGS_ADVICE,
                         rendezvous->shown, request_rank_name(request).text, request->flags,
                         RANK_NAME(rendezvous->global_ranks, rendezvous->first_rank),
                         rendezvous->flags);
    const struct joiner *holder = &rendezvous->joiners[request->rank];
    if (holder->node_conn)
        return error_set(err, COLL_ERR_INVALID,
                         "join \"%s\": duplicate %s, wanted by pid %u on node %s and by pid %u "
                         "on node %s; " TWO_JOBS_ADVICE,
                         rendezvous->shown, request_rank_name(request).text, holder->pid,
                         holder->node_conn->conn.name, request->pid, node_conn->conn.name);
    if (request->repair && !repair_admit(rendezvous->repair, request))
        return error_set(err, COLL_ERR_PEER_LOST, "repair of \"%s\": a rank was lost meanwhile",
                         rendezvous->shown);
    return COLL_OK;
}

static void on_conflict_over(uv_timer_t *timer)
{
    rendezvous_free(CONTAINER_OF(timer, struct rendezvous, timer), NULL);
}

/* Nobody can tell which of its ranks are right, so all are refused; with a second job, those on
 * their way too. */
static void rendezvous_fail(struct rendezvous *rendezvous, bool second_job, const struct error *err)
{
    if (!second_job && rendezvous->identity != IDENTITY_AMBIGUOUS && !rendezvous->spans_jobs) {
        rendezvous_free(rendezvous, err);
        return;
    }
    rendezvous_empty(rendezvous, err);
    rendezvous->conflict = *err;
    uv_timer_start(&rendezvous->timer, on_conflict_over, GRACE_MS, 0);
    uv_unref((uv_handle_t *)&rendezvous->timer);
}

/* Whether its ranks are so likely to be of two jobs that it waits for more to show up. */
static bool rendezvous_needs_grace(const struct rendezvous *rendezvous)
{
    return rendezvous->spans_jobs || (rendezvous->identity == IDENTITY_AMBIGUOUS &&
                                      rendezvous->has_newcomers && rendezvous->size > 1);
}

static void rendezvous_form(struct rendezvous *rendezvous)
{
    struct error err;
    bool sure = (!rendezvous_needs_grace(rendezvous) &&
                 (rendezvous->identity != IDENTITY_NAMED || !rendezvous->has_newcomers ||
                  rendezvous->part_of || rendezvous->size == 1)) ||
                name_guard_is_needless(rendezvous->joiners, rendezvous->size);
    struct proposal proposal = {.id = random_id(),
                                .name = rendezvous->shown,
                                .joiners = rendezvous->joiners,
                                .global_ranks = rendezvous->global_ranks,
                                .size = rendezvous->size,
                                .tuning = rendezvous->tuning,
                                .guarded = sure ? NULL : &rendezvous->key};
    if (rendezvous->identity == IDENTITY_AMBIGUOUS)
        job_note(rendezvous->job, proposal.id, rendezvous->joiners, rendezvous->size);
    rendezvous_free(rendezvous, proposal_form(&proposal, &err) ? &err : NULL);
}

static void on_grace_over(uv_timer_t *timer)
{
    rendezvous_form(CONTAINER_OF(timer, struct rendezvous, timer));
}

static void on_orphans_late(uv_timer_t *timer);

static void rendezvous_await_orphans(struct rendezvous *rendezvous)
{
    if (rendezvous->repair && repair_has_quorum(rendezvous->repair) &&
        repair_awaits_orphans(rendezvous->repair) &&
        !uv_is_active((uv_handle_t *)&rendezvous->timer))
        uv_timer_start(&rendezvous->timer, on_orphans_late, service.config.peer_timeout, 0);
}

static void rendezvous_drop_excluded(struct rendezvous *rendezvous)
{
    struct repair *repair = rendezvous->repair;
    for (uint32_t rank = 0; repair && rank < repair->size && rendezvous->arrived > 1; rank++) {
        if (!repair_excludes(repair, rank) || !repair_dismiss_orphan(repair, rank))
            continue;
        struct error err;
        error_format(&err, COLL_ERR_NO_QUORUM, "repair of \"%s\": another rank excluded %s",
                     rendezvous->shown, RANK_NAME(rendezvous->global_ranks, rank));
        joiner_remove(&rendezvous->joiners[rank], &err);
    }
}

/* Returns whether it is complete, and so may be gone. */
static bool rendezvous_complete(struct rendezvous *rendezvous)
{
    rendezvous_drop_excluded(rendezvous);
    if (rendezvous_wants_spares(rendezvous))
        rendezvous_take_spares(rendezvous);
    if (rendezvous->arrived < rendezvous->size) {
        rendezvous_await_orphans(rendezvous);
        return false;
    }
    if (rendezvous_needs_grace(rendezvous))
        uv_timer_start(&rendezvous->timer, on_grace_over, GRACE_MS, 0);
    else
        rendezvous_form(rendezvous);
    return true;
}

static void on_orphans_late(uv_timer_t *timer)
{
    struct rendezvous *rendezvous = CONTAINER_OF(timer, struct rendezvous, timer);
    rendezvous->repair->impatient = true;
    rendezvous_complete(rendezvous);
}

/* Takes a copy of the key, since the spare may go. The oldest rendezvous has the first choice. */
static void spare_offer(struct rendezvous_key key)
{
    for (struct list *node = rendezvous_all()->next; node != rendezvous_all(); node = node->next) {
        struct rendezvous *other = CONTAINER_OF(node, struct rendezvous, node);
        if (rendezvous_wants_spares(other) &&
            rendezvous_key_equal_but_for_launch(&other->key, &key) && rendezvous_complete(other))
            return;
    }
}

static void rendezvous_number(struct rendezvous *rendezvous,
                              const Colld__Peer__JoinRequest *request)
{
    if (!request->numbered || rendezvous->global_ranks ||
        !(rendezvous->global_ranks = calloc(request->size, sizeof(uint32_t))))
        return;
    for (uint32_t rank = 0; rank < request->size; rank++)
        rendezvous->global_ranks[rank] =
            rank < request->n_global_ranks ? request->global_ranks[rank] : rank;
}

static const struct rendezvous *rendezvous_rival(const struct rendezvous *rendezvous)
{
    list_for_each(struct rendezvous, other, rendezvous_all(), node)
        if (other->has_first_joins && !other->exclusive &&
            rendezvous_key_equal(&other->key, &rendezvous->key))
            return other;
    return NULL;
}

/* Once the job is not whole, first joins may be its own. Its ranks then ask again, to meet them. */
static void on_rival_check(uv_timer_t *timer)
{
    struct rendezvous *rendezvous = CONTAINER_OF(timer, struct rendezvous, timer);
    const struct rendezvous *rival = rendezvous_rival(rendezvous);
    if (!rival && !name_is_guarded(&rendezvous->key))
        return;
    /* One of the job's processes makes a first join if it has several threads, or has exec'd. */
    const struct roster *roster = job_roster(rendezvous->job);
    if (roster && rival && rival->arrived &&
        roster_includes(roster, joiner_holder(&rival->joiners[rival->first_rank]),
                        rival->first_rank))
        job_open(rendezvous->job);
    job_call_roll(rendezvous->job);
    if (!job_roster(rendezvous->job))
        rendezvous_free(rendezvous, &ask_again);
}

static void rendezvous_note_job(struct rendezvous *rendezvous, struct job_identity job,
                                const Colld__Peer__JoinRequest *request)
{
    rendezvous->identity = (uint32_t)max_u64(rendezvous->identity, request->identity);
    rendezvous->has_first_joins |= join_is_first(request);
    rendezvous->spans_jobs |= request->part_of != rendezvous->part_of;
    if (job.id)
        rendezvous->job = job;
    else
        rendezvous->has_newcomers = true;
    if (!rendezvous->exclusive && !rendezvous->has_first_joins && job_roster(job)) {
        rendezvous->exclusive = true;
        uv_timer_start(&rendezvous->timer, on_rival_check, RIVAL_CHECK_MS, RIVAL_CHECK_MS);
    }
}

static void rendezvous_admit(struct rendezvous *rendezvous, struct node_conn *node_conn,
                             struct job_identity job, const Colld__Peer__JoinRequest *request)
{
    struct error err;
    rendezvous_note_job(rendezvous, job, request);
    bool agrees = !rendezvous_check(rendezvous, node_conn, request, &err);
    if (!agrees || rendezvous_check_guards(rendezvous, node_conn, request, &err)) {
        node_conn_refuse(node_conn, request->join_id, &err);
        rendezvous_fail(rendezvous, agrees, &err);
        return;
    }
    rendezvous_number(rendezvous, request);
    tuning_complete(&rendezvous->tuning, request->tuning, request->n_tuning);
    rendezvous_place(rendezvous, request->rank,
                     (struct joiner){.node_conn = node_conn,
                                     .join_id = request->join_id,
                                     .timeout_ms = min_u64(request->timeout_ms, MAX_TIMEOUT_MS),
                                     .pid = request->pid,
                                     .parent_pid = request->parent_pid});
    if (request->failure && !rendezvous->failure.status)
        error_from_peer(&rendezvous->failure, request->failure->status, request->failure->text);
    /* Refused any sooner, the ranks that come later would wait for these until their time-out. */
    if (rendezvous->failure.status &&
        (rendezvous->arrived == rendezvous->size || rendezvous_wants_spares(rendezvous)))
        rendezvous_free(rendezvous, &rendezvous->failure);
    else if (rendezvous->spare)
        spare_offer(rendezvous->key);
    else
        rendezvous_complete(rendezvous);
}

/*
 * Ranks meet at the newest process that speaks their nodes' protocol, so that it does not matter
 * when each node first called. A split meets where its parent is.
 */
static bool rendezvous_send_away(struct node_conn *node_conn,
                                 const Colld__Peer__JoinRequest *request)
{
    const struct sibling *current = node_conn->conn.remote ? sibling_newer(0) : NULL;
    struct error err = ask_again;
    if (!current || request->is_split)
        return false;
    if (!node_conn_is_superseded(node_conn)) {
        if (request->is_running || request->spare || request->repair)
            return false;
        error_format(&err, COLL_ERR_NETWORK, PROTOCOLS_DIFFER, service.node,
                     current->report->peer_protocol, node_conn->conn.name,
                     this_release.peer_protocol);
    }
    node_conn_refuse(node_conn, request->join_id, &err);
    return true;
}

void rendezvous_send_all_away(void)
{
    list_for_each(struct rendezvous, rendezvous, rendezvous_all(), node)
        if (rendezvous->key.remote)
            rendezvous_free(rendezvous, &ask_again);
}

bool rendezvous_join(struct node_conn *node_conn, const Colld__Peer__JoinRequest *request)
{
    if (request->size > MAX_RANKS || request->identity > IDENTITY_AMBIGUOUS ||
        request->vacancies >= request->size ||
        (request->repair ? !repair_request_is_valid(request)
                         : request->rank >= request->size - request->vacancies) ||
        (request->spare && request->size != 1) || strlen(request->name) > MAX_NAME_BYTES ||
        strlen(request->token) > MAX_NAME_BYTES ||
        (!request->failure &&
         !node_conn_set_addresses(node_conn, &request->net_address, request->address)))
        return false;
    if (rendezvous_send_away(node_conn, request))
        return true;

    static const struct error too_many = {COLL_ERR_LIMIT,
                                          "the coordinator has too many joins waiting"};
    struct rendezvous_key key = {
        .launch = request->launch, .user = request->user, .remote = node_conn->conn.remote};
    memcpy(key.name, request->name, strlen(request->name) + 1);
    memcpy(key.token, request->token, strlen(request->token) + 1);
    node_conn->has_joined = true;
    struct job_identity job = job_of(request);
    struct rendezvous *rendezvous =
        node_conn->joiner_count < MAX_JOINERS_PER_NODE ? rendezvous_for(&key, job, request) : NULL;
    if (!rendezvous || rendezvous->conflict.status)
        node_conn_refuse(node_conn, request->join_id,
                         rendezvous ? &rendezvous->conflict : &too_many);
    else
        rendezvous_admit(rendezvous, node_conn, job, request);
    return true;
}

/* An orphan that gives up costs the others nothing, since a spare may take its place. */
static void joiner_give_up(struct joiner *joiner, const struct error *err)
{
    struct rendezvous *rendezvous = joiner->rendezvous;
    if (!rendezvous->repair || rendezvous->arrived == 1 ||
        !repair_dismiss_orphan(rendezvous->repair, (uint32_t)(joiner - rendezvous->joiners))) {
        rendezvous_free(rendezvous, err);
        return;
    }
    joiner_remove(joiner, err);
    rendezvous_await_orphans(rendezvous);
}

static void joiner_lose(struct joiner *joiner, const char *how, const char *why)
{
    struct rendezvous *rendezvous = joiner->rendezvous;
    struct error err;
    error_format(&err, COLL_ERR_PEER_LOST, "join \"%s\": %s (node %s, pid %u) %s%s",
                 rendezvous->shown,
                 RANK_NAME(rendezvous->global_ranks, (uint32_t)(joiner - rendezvous->joiners)),
                 joiner->node_conn->conn.name, joiner->pid, how, why);
    joiner_give_up(joiner, &err);
}

/* An unknown join id is no error: its rendezvous may just have ended. */
void rendezvous_withdraw(struct node_conn *node_conn, const Colld__Peer__Withdraw *withdraw)
{
    list_for_each(struct joiner, joiner, &node_conn->joiners, of_node_conn) {
        if (joiner->join_id != withdraw->join_id)
            continue;
        struct error err;
        if (withdraw->again) {
            rendezvous_free(joiner->rendezvous, &ask_again);
        } else if (withdraw->failure) {
            error_from_peer(&err, withdraw->failure->status, withdraw->failure->text);
            rendezvous_free(joiner->rendezvous, &err);
        } else if (withdraw->timeout_ms && !joiner->rendezvous->spare &&
                   joiner->rendezvous->arrived == joiner->rendezvous->size) {
            rendezvous_form(joiner->rendezvous); /* A short time-out cuts the grace period short. */
        } else if (withdraw->timeout_ms) {
            rendezvous_explain_timeout(joiner->rendezvous, withdraw->timeout_ms, &err);
            joiner_give_up(joiner, &err);
        } else {
            joiner_lose(joiner, "exited while it waited", "");
        }
        return;
    }
}

void rendezvous_lose_node(struct node_conn *node_conn, const char *why)
{
    while (!list_empty(&node_conn->joiners))
        joiner_lose(list_first(&node_conn->joiners, struct joiner, of_node_conn),
                    "was lost with its daemon: ", why);
}
