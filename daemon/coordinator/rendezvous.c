#include "daemon/coordinator/rendezvous.h"

#include "base/text.h"
#include "daemon/coordinator/coord_comm.h"
#include "daemon/coordinator/job.h"
#include "daemon/coordinator/name_guard.h"
#include "daemon/coordinator/proposal.h"
#include "daemon/coordinator/repair.h"
#include "daemon/coordinator/shrink_agreement.h"
#include "daemon/coordinator/vacancies.h"
#include "daemon/core/sibling.h"
#include "proto/release.h"

#define MAX_JOINERS_PER_NODE 65536

/* How long a complete rendezvous of ambiguous ranks waits for a second job to show itself. */
#define GRACE_MS 2000
#define RIVAL_CHECK_MS 200

#define TWO_JOBS_ADVICE                                                                            \
    "if two jobs use this name, or an earlier run still does, give each its own COLL_TOKEN"
#define FLAGS_ADVICE "give all the same flags and COLL_ORDER"

struct rendezvous {
    uv_timer_t timer; /* runs while it is exclusive or awaits orphans, in the grace period, and
                         after a conflict */
    struct list node;
    struct rendezvous_key key;
    struct charge charge;
    bool spare; /* it holds one spare, and is never complete */
    char shown[SHOWN_NAME_SIZE];
    uint32_t size, flags, vacancies, first_rank, arrived;
    uint32_t identity;       /* the weakest among its ranks */
    struct job_identity job; /* of the ranks that are known to have one */
    bool has_newcomers;      /* it has ranks whose job is not known */
    bool has_first_joins;    /* some are ambiguous, and have joined nothing before */
    bool exclusive;          /* its job was whole, so first joins wait in a rival rendezvous */
    uint64_t part_of;        /* as in its first JoinRequest */
    bool spans_jobs;         /* another differs in that */
    struct error conflict;   /* if set, it is empty and refuses all who come */
    struct error failure;    /* if set, a rank's node has no network; all are refused with this */
    struct tuning tuning;
    struct repair *repair;   /* or NULL */
    uint32_t *global_ranks;  /* [rank], from the first rank that has them; or NULL */
    struct joiner joiners[]; /* [rank] */
};

static struct list all_rendezvous = {&all_rendezvous, &all_rendezvous};
static const struct error ask_again = {COLL_OK, ""};

/* With an error, all who wait are refused. */
static void rendezvous_empty(struct rendezvous *rendezvous, const struct error *err)
{
    if (err && rendezvous->failure.status)
        err = &rendezvous->failure;
    for (uint32_t rank = 0; rank < rendezvous->size; rank++) {
        struct joiner *joiner = &rendezvous->joiners[rank];
        if (!joiner->node_conn)
            continue;
        if (err)
            node_conn_refuse(joiner->node_conn, joiner->join_id, err);
        joiner->node_conn->joiner_count--;
        list_remove(&joiner->of_node_conn);
        joiner->node_conn = NULL;
    }
    rendezvous->arrived = 0;
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct rendezvous, timer));
}

static void rendezvous_free(struct rendezvous *rendezvous, const struct error *err)
{
    rendezvous_empty(rendezvous, err);
    free(rendezvous->global_ranks);
    free(rendezvous->repair);
    charge_refund(&rendezvous->charge);
    list_remove(&rendezvous->node);
    uv_close((uv_handle_t *)&rendezvous->timer, on_closed);
}

static struct rendezvous *rendezvous_new(const struct rendezvous_key *key,
                                         const Colld__Peer__JoinRequest *request)
{
    struct rendezvous *rendezvous =
        calloc(1, sizeof *rendezvous + request->size * sizeof *rendezvous->joiners);
    if (!rendezvous ||
        charge_take(&rendezvous->charge, account_of(key->user), QUOTA_AWAITED_RANKS, request->size,
                    &(struct error){0}) ||
        (request->repair && !(rendezvous->repair = repair_new(request)))) {
        if (rendezvous)
            charge_refund(&rendezvous->charge);
        free(rendezvous);
        return NULL;
    }
    uv_timer_init(&service.loop, &rendezvous->timer);
    rendezvous->key = *key;
    text_escape(rendezvous->shown, sizeof rendezvous->shown,
                *request->description ? request->description : request->name);
    rendezvous->size = request->size;
    rendezvous->flags = request->flags;
    rendezvous->spare = request->spare;
    rendezvous->vacancies = request->repair ? 0 : request->vacancies;
    rendezvous->first_rank = request->rank;
    rendezvous->part_of = request->part_of;
    list_append(&all_rendezvous, &rendezvous->node);
    return rendezvous;
}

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
    list_for_each(struct rendezvous, rendezvous, &all_rendezvous, node)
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
    for (uint64_t id; (id = name_guard_contested(&rendezvous->key, node_conn, request));) {
        error_format(err, COLL_ERR_INVALID,
                     "join \"%s\": duplicate %s, wanted by pid %u on node %s just after other "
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
    if (request->spare || (rendezvous->exclusive && request->together))
        return COLL_OK;
    return rendezvous_check_guards(rendezvous, node_conn, request, err);
}

static void on_conflict_over(uv_timer_t *timer)
{
    rendezvous_free(CONTAINER_OF(timer, struct rendezvous, timer), NULL);
}

/* Nobody can tell which of its ranks are right, so all are refused. */
static void rendezvous_fail(struct rendezvous *rendezvous, const struct error *err)
{
    if (rendezvous->identity != IDENTITY_AMBIGUOUS && !rendezvous->spans_jobs) {
        rendezvous_free(rendezvous, err);
        return;
    }
    rendezvous_empty(rendezvous, err);
    rendezvous->conflict = *err;
    uv_timer_start(&rendezvous->timer, on_conflict_over, GRACE_MS, 0);
    uv_unref((uv_handle_t *)&rendezvous->timer);
}

static void rendezvous_place(struct rendezvous *rendezvous, uint32_t rank, struct joiner arrival)
{
    struct joiner *joiner = &rendezvous->joiners[rank];
    *joiner = arrival;
    joiner->rendezvous = rendezvous;
    list_append(&arrival.node_conn->joiners, &joiner->of_node_conn);
    arrival.node_conn->joiner_count++;
    rendezvous->arrived++;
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
    bool sure = !rendezvous_needs_grace(rendezvous) &&
                (rendezvous->identity != IDENTITY_NAMED || !rendezvous->has_newcomers ||
                 rendezvous->part_of || rendezvous->size == 1);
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

static bool rendezvous_wants_spares(const struct rendezvous *rendezvous)
{
    const struct repair *repair = rendezvous->repair;
    return rendezvous->arrived < rendezvous->size &&
           (repair ? repair_has_quorum(repair) && !repair_awaits_orphans(repair)
                   : rendezvous->arrived >= rendezvous->size - rendezvous->vacancies);
}

static void spare_refuse(struct rendezvous *spare, const struct rendezvous *rendezvous)
{
    struct error err;
    error_format(&err, COLL_ERR_MISMATCH,
                 "join \"%s\": this spare passed flags %#x, but the ranks passed flags "
                 "%#x; " FLAGS_ADVICE,
                 spare->shown, spare->flags, rendezvous->flags);
    rendezvous_free(spare, &err);
}

/* Lists the oldest of those that wait for it, and returns how many. */
static size_t rendezvous_find_spares(const struct rendezvous *rendezvous,
                                     struct rendezvous *found[MAX_RANKS])
{
    size_t count = 0;
    list_for_each(struct rendezvous, spare, &all_rendezvous, node) {
        if (!spare->spare || !rendezvous_key_equal_but_for_launch(&spare->key, &rendezvous->key))
            continue;
        if (spare->flags != rendezvous->flags)
            spare_refuse(spare, rendezvous);
        else if (count < MAX_RANKS)
            found[count++] = spare;
    }
    return count;
}

/* Spares are taken only if that completes it, so that a failed attempt costs them nothing. */
static void rendezvous_take_spares(struct rendezvous *rendezvous)
{
    static struct rendezvous *found[MAX_RANKS];
    static struct spare spares[MAX_RANKS];
    const struct repair *repair = rendezvous->repair;
    struct vacancies vacancies = {rendezvous->joiners, rendezvous->global_ranks,
                                  repair ? repair->node_of : NULL, rendezvous->size};
    size_t count = rendezvous_find_spares(rendezvous, found);
    if (count < rendezvous->size - rendezvous->arrived)
        return;
    for (size_t i = 0; i < count; i++)
        spares[i] = (struct spare){found[i]->joiners[0].node_conn, found[i]->global_ranks, 0};
    bool filled = vacancies_fill(&vacancies, spares, count);
    vacancies.node_of = NULL;
    if (!filled &&
        (!repair || repair->keeps_placement || !vacancies_fill(&vacancies, spares, count)))
        return;
    for (size_t i = 0; i < count; i++) {
        if (spares[i].rank == NO_VACANCY)
            continue;
        rendezvous_place(rendezvous, spares[i].rank, found[i]->joiners[0]);
        rendezvous_free(found[i], NULL);
    }
}

static void on_orphans_late(uv_timer_t *timer);

/* Returns whether it is complete, and so may be gone. */
static bool rendezvous_complete(struct rendezvous *rendezvous)
{
    if (rendezvous_wants_spares(rendezvous))
        rendezvous_take_spares(rendezvous);
    if (rendezvous->arrived < rendezvous->size) {
        if (rendezvous->repair && repair_has_quorum(rendezvous->repair) &&
            repair_awaits_orphans(rendezvous->repair) &&
            !uv_is_active((uv_handle_t *)&rendezvous->timer))
            uv_timer_start(&rendezvous->timer, on_orphans_late, service.config.peer_timeout, 0);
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
    for (struct list *node = all_rendezvous.next; node != &all_rendezvous; node = node->next) {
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
    list_for_each(struct rendezvous, other, &all_rendezvous, node)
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
    if (rendezvous_check(rendezvous, node_conn, request, &err)) {
        node_conn_refuse(node_conn, request->join_id, &err);
        rendezvous_fail(rendezvous, &err);
        return;
    }
    rendezvous_number(rendezvous, request);
    tuning_complete(&rendezvous->tuning, request->tuning, request->n_tuning);
    rendezvous_place(
        rendezvous, request->rank,
        (struct joiner){.node_conn = node_conn, .join_id = request->join_id, .pid = request->pid});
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
        if (request->is_running || request->spare)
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
    list_for_each(struct rendezvous, rendezvous, &all_rendezvous, node)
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

/* Valid until the next call. */
static uint32_t *rendezvous_missing(const struct rendezvous *rendezvous, size_t *count)
{
    static uint32_t missing[MAX_RANKS];
    *count = 0;
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (!rendezvous->joiners[rank].node_conn)
            missing[(*count)++] = rank;
    return missing;
}

void rendezvous_answer(struct node_conn *node_conn, const Colld__Peer__Question *question)
{
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = question->id;
    answer.join_id = question->join_id;
    if (question->shrinks)
        answer.missing = shrink_agreement_awaited(node_conn, question->shrinks, &answer.n_missing);
    list_for_each(struct joiner, joiner, &node_conn->joiners, of_node_conn)
        if (joiner->join_id == question->join_id)
            answer.missing = rendezvous_missing(joiner->rendezvous, &answer.n_missing);
    control_conn_send(&node_conn->conn, 0, PEER_BODY(ANSWER), &answer);
}

static void repair_explain(const struct rendezvous *rendezvous, const char *missing,
                           uint64_t timeout_ms, struct error *err)
{
    const struct repair *repair = rendezvous->repair;
    error_format(err, COLL_ERR_TIMEOUT,
                 "repair of \"%s\" timed out after %llu ms: ", rendezvous->shown,
                 (unsigned long long)timeout_ms);
    if (!repair_has_quorum(repair))
        text_append(err->text, sizeof err->text, "%s did not come; %s", missing,
                    repair->survivors ? "all need the same name"
                                      : "they may have gone on without this rank");
    else
        text_append(err->text, sizeof err->text, "nobody took the place of %s%s", missing,
                    repair->keeps_placement ? "; with captured graphs, a spare must be on the lost "
                                              "rank's node, or on a new one that replaces all of it"
                                            : "");
}

static void rendezvous_time_out(struct rendezvous *rendezvous, uint64_t timeout_ms)
{
    size_t count;
    const uint32_t *missing = rendezvous_missing(rendezvous, &count);
    char ranks[160] = "";
    text_append_global_ranks(ranks, sizeof ranks, rendezvous->global_ranks, missing, count);
    struct error err;
    error_format(&err, COLL_ERR_TIMEOUT,
                 "join \"%s\" timed out after %llu ms: %s of %u never joined; all ranks need the "
                 "same user, name and token",
                 rendezvous->shown, (unsigned long long)timeout_ms, ranks, rendezvous->size);
    if (rendezvous->job.id || rendezvous->has_first_joins)
        text_append(err.text, sizeof err.text,
                    "; ranks whose first joins were not the same may need COLL_TOKEN to meet");
    if (!rendezvous->key.remote && !service.nodes.accepted)
        text_append(err.text, sizeof err.text,
                    "; all must be on this node, whose colld does not listen for others");
    if (rendezvous->spare)
        error_format(&err, COLL_ERR_TIMEOUT,
                     "join \"%s\" timed out after %llu ms: no communicator grew by this spare",
                     rendezvous->shown, (unsigned long long)timeout_ms);
    if (rendezvous->repair)
        repair_explain(rendezvous, ranks, timeout_ms, &err);
    rendezvous_free(rendezvous, &err);
}

static void joiner_lose(struct joiner *joiner, const char *how, const char *why)
{
    struct rendezvous *rendezvous = joiner->rendezvous;
    struct error err;
    error_format(&err, COLL_ERR_PEER_LOST, "join \"%s\": %s (node %s, pid %u) %s%s",
                 rendezvous->shown,
                 RANK_NAME(rendezvous->global_ranks, (uint32_t)(joiner - rendezvous->joiners)),
                 joiner->node_conn->conn.name, joiner->pid, how, why);
    rendezvous_free(rendezvous, &err);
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
            rendezvous_time_out(joiner->rendezvous, withdraw->timeout_ms);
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
