#include "base/text.h"
#include "daemon/coordinator/name_guard.h"
#include "daemon/coordinator/shrink_agreement.h"

#define MAX_ENROLMENTS_PER_NODE 65536
/* The sum of the sizes of all incomplete communicators, which bounds their memory. */
#define MAX_AWAITED_RANKS (4 * MIB)

/* How long a complete gathering of ambiguous ranks waits for a second job to show itself. */
#define GRACE_MS 2000

#define TWO_JOBS_ADVICE                                                                            \
    "if two jobs use this name, or an earlier run still does, give each its own COLL_TOKEN"
#define FLAGS_ADVICE "give all the same flags and COLL_ORDER"

struct gathering {
    uv_timer_t timer; /* runs during the grace period, and after a conflict */
    struct list node;
    struct rendezvous rendezvous;
    bool spare; /* it holds one spare, and is never complete */
    char shown[SHOWN_NAME_SIZE];
    uint32_t size, flags, vacancies, first_rank, enrolled;
    uint32_t identity;     /* the weakest among its ranks */
    struct job job;        /* of the ranks that are known to have one */
    bool has_newcomers;    /* ranks that are not */
    struct fault conflict; /* with this, it is empty and refuses the two jobs' other ranks */
    struct table wishes;
    struct enrolment enrolments[]; /* [rank] */
};

static struct list gatherings = {&gatherings, &gatherings};
static uint64_t awaited_ranks;

/* With a fault, all who wait are refused. */
static void gathering_empty(struct gathering *gathering, const struct fault *fault)
{
    for (uint32_t rank = 0; rank < gathering->size; rank++) {
        struct enrolment *enrolment = &gathering->enrolments[rank];
        if (!enrolment->downlink)
            continue;
        if (fault)
            downlink_refuse(enrolment->downlink, enrolment->ticket, fault);
        enrolment->downlink->enrolment_count--;
        list_remove(&enrolment->of_downlink);
        enrolment->downlink = NULL;
    }
    gathering->enrolled = 0;
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct gathering, timer));
}

static void gathering_free(struct gathering *gathering, const struct fault *fault)
{
    gathering_empty(gathering, fault);
    awaited_ranks -= gathering->size;
    list_remove(&gathering->node);
    uv_close((uv_handle_t *)&gathering->timer, on_closed);
}

static struct gathering *gathering_new(const struct rendezvous *rendezvous,
                                       const Colld__Peer__Enrol *enrol)
{
    if (awaited_ranks + enrol->size > MAX_AWAITED_RANKS)
        return NULL;
    struct gathering *gathering =
        calloc(1, sizeof *gathering + enrol->size * sizeof *gathering->enrolments);
    if (!gathering)
        return NULL;
    uv_timer_init(&service.loop, &gathering->timer);
    gathering->rendezvous = *rendezvous;
    text_escape(gathering->shown, sizeof gathering->shown, enrol->name);
    gathering->size = enrol->size;
    gathering->flags = enrol->flags;
    gathering->spare = enrol->spare;
    gathering->vacancies = enrol->vacancies;
    gathering->first_rank = enrol->rank;
    awaited_ranks += enrol->size;
    list_append(&gatherings, &gathering->node);
    return gathering;
}

static struct gathering *gathering_for(const struct rendezvous *rendezvous, struct job job,
                                       const Colld__Peer__Enrol *enrol)
{
    list_for_each(struct gathering, gathering, &gatherings, node)
        if (!enrol->spare && !gathering->spare && !jobs_differ(gathering->job, job) &&
            rendezvous_equal(&gathering->rendezvous, rendezvous))
            return gathering;
    return gathering_new(rendezvous, enrol);
}

static coll_status gathering_check_claims(const struct gathering *gathering,
                                          const struct downlink *downlink,
                                          const Colld__Peer__Enrol *enrol, struct fault *fault)
{
    coll_status status = COLL_OK;
    for (uint64_t id; (id = claim_contested(&gathering->rendezvous, downlink, enrol));) {
        fault_format(fault, COLL_ERR_INVALID,
                     "join \"%s\": duplicate rank %u, wanted by pid %u on node %s just after other "
                     "processes had joined, whose results may mix two jobs; " TWO_JOBS_ADVICE,
                     gathering->shown, enrol->rank, enrol->pid, downlink->peer.name);
        status = conference_contest(id, fault) ? fault->status : status;
    }
    return status;
}

static coll_status gathering_check(const struct gathering *gathering,
                                   const struct downlink *downlink, const Colld__Peer__Enrol *enrol,
                                   struct fault *fault)
{
    if (enrol->size != gathering->size || enrol->vacancies != gathering->vacancies)
        return fault_set(
            fault, COLL_ERR_MISMATCH,
            "join \"%s\": rank %u passed size %u, but rank %u passed size %u; " TWO_JOBS_ADVICE,
            gathering->shown, enrol->rank, enrol->size, gathering->first_rank, gathering->size);
    if (enrol->flags != gathering->flags)
        return fault_set(
            fault, COLL_ERR_MISMATCH,
            "join \"%s\": rank %u passed flags %#x, but rank %u passed flags %#x; " FLAGS_ADVICE,
            gathering->shown, enrol->rank, enrol->flags, gathering->first_rank, gathering->flags);
    const struct enrolment *holder = &gathering->enrolments[enrol->rank];
    if (holder->downlink)
        return fault_set(
            fault, COLL_ERR_INVALID,
            "join \"%s\": duplicate rank %u, wanted by pid %u on node %s and by pid %u "
            "on node %s; " TWO_JOBS_ADVICE,
            gathering->shown, enrol->rank, holder->pid, holder->downlink->peer.name, enrol->pid,
            downlink->peer.name);
    return enrol->spare ? COLL_OK : gathering_check_claims(gathering, downlink, enrol, fault);
}

static void on_conflict_over(uv_timer_t *timer)
{
    gathering_free(CONTAINER_OF(timer, struct gathering, timer), NULL);
}

/* Nobody can tell which of its ranks are right, so all are refused. */
static void gathering_fail(struct gathering *gathering, const struct fault *fault)
{
    if (gathering->identity != IDENTITY_AMBIGUOUS) {
        gathering_free(gathering, fault);
        return;
    }
    gathering_empty(gathering, fault);
    gathering->conflict = *fault;
    uv_timer_start(&gathering->timer, on_conflict_over, GRACE_MS, 0);
    uv_unref((uv_handle_t *)&gathering->timer);
}

static void gathering_seat(struct gathering *gathering, uint32_t rank, struct enrolment wish)
{
    struct enrolment *enrolment = &gathering->enrolments[rank];
    *enrolment = wish;
    enrolment->gathering = gathering;
    list_append(&wish.downlink->enrolments, &enrolment->of_downlink);
    wish.downlink->enrolment_count++;
    gathering->enrolled++;
}

static void gathering_form(struct gathering *gathering)
{
    struct fault fault;
    bool sure =
        gathering->identity == IDENTITY_UNIQUE || !gathering->has_newcomers || gathering->size == 1;
    struct proposal proposal = {.id = random_id(),
                                .name = gathering->shown,
                                .enrolments = gathering->enrolments,
                                .size = gathering->size,
                                .wishes = gathering->wishes,
                                .claims = sure ? NULL : &gathering->rendezvous};
    if (gathering->identity == IDENTITY_AMBIGUOUS)
        job_note(&proposal, gathering->job);
    gathering_free(gathering, conference_form(&proposal, &fault) ? &fault : NULL);
}

static void on_grace_over(uv_timer_t *timer)
{
    gathering_form(CONTAINER_OF(timer, struct gathering, timer));
}

static bool gathering_wants_spares(const struct gathering *gathering)
{
    return gathering->enrolled < gathering->size &&
           gathering->enrolled >= gathering->size - gathering->vacancies;
}

/* The oldest spare for a gathering, or the oldest gathering for a spare. */
static struct gathering *gathering_partner(const struct gathering *gathering)
{
    list_for_each(struct gathering, other, &gatherings, node)
        if ((gathering->spare ? gathering_wants_spares(other) : other->spare) &&
            rendezvous_equal_but_for_launch(&other->rendezvous, &gathering->rendezvous))
            return other;
    return NULL;
}

/* Spares are taken only once all others are there, so that a failed attempt costs them nothing. */
static void gathering_complete(struct gathering *gathering)
{
    for (struct gathering *spare;
         gathering_wants_spares(gathering) && (spare = gathering_partner(gathering));) {
        bool suits = spare->flags == gathering->flags;
        if (suits)
            gathering_seat(gathering, gathering->enrolled, spare->enrolments[0]);
        struct fault fault;
        fault_format(&fault, COLL_ERR_MISMATCH,
                     "join \"%s\": this spare passed flags %#x, but the ranks passed flags "
                     "%#x; " FLAGS_ADVICE,
                     spare->shown, spare->flags, gathering->flags);
        gathering_free(spare, suits ? NULL : &fault);
    }
    if (gathering->enrolled < gathering->size)
        return;
    if (gathering->identity == IDENTITY_AMBIGUOUS && gathering->has_newcomers &&
        gathering->size > 1)
        uv_timer_start(&gathering->timer, on_grace_over, GRACE_MS, 0);
    else
        gathering_form(gathering);
}

static void gathering_admit(struct gathering *gathering, struct downlink *downlink, struct job job,
                            const Colld__Peer__Enrol *enrol)
{
    struct fault fault;
    gathering->identity = (uint32_t)max_u64(gathering->identity, enrol->identity);
    if (job.id)
        gathering->job = job;
    else
        gathering->has_newcomers = true;
    if (gathering_check(gathering, downlink, enrol, &fault)) {
        downlink_refuse(downlink, enrol->ticket, &fault);
        gathering_fail(gathering, &fault);
        return;
    }
    table_complete(&gathering->wishes, enrol->table, enrol->n_table);
    gathering_seat(
        gathering, enrol->rank,
        (struct enrolment){.downlink = downlink, .ticket = enrol->ticket, .pid = enrol->pid});
    if (!gathering->spare || (gathering = gathering_partner(gathering)))
        gathering_complete(gathering);
}

bool gathering_enrol(struct downlink *downlink, const Colld__Peer__Enrol *enrol)
{
    if (enrol->size > MAX_RANKS || enrol->identity > IDENTITY_AMBIGUOUS ||
        enrol->vacancies >= enrol->size || enrol->rank >= enrol->size - enrol->vacancies ||
        (enrol->spare && enrol->size != 1) || strlen(enrol->name) > MAX_NAME_BYTES ||
        strlen(enrol->token) > MAX_NAME_BYTES ||
        !downlink_introduce(downlink, &enrol->card, enrol->address))
        return false;

    static const struct fault too_many = {COLL_ERR_LIMIT,
                                          "the coordinator has too many joins waiting"};
    struct rendezvous rendezvous = {
        .launch = enrol->launch, .user = enrol->user, .remote = downlink->peer.remote};
    memcpy(rendezvous.name, enrol->name, strlen(enrol->name) + 1);
    memcpy(rendezvous.token, enrol->token, strlen(enrol->token) + 1);
    struct job job = job_of(enrol);
    struct gathering *gathering = downlink->enrolment_count < MAX_ENROLMENTS_PER_NODE
                                      ? gathering_for(&rendezvous, job, enrol)
                                      : NULL;
    if (!gathering || gathering->conflict.status)
        downlink_refuse(downlink, enrol->ticket, gathering ? &gathering->conflict : &too_many);
    else
        gathering_admit(gathering, downlink, job, enrol);
    return true;
}

/* Valid until the next call. */
static uint32_t *gathering_missing(const struct gathering *gathering, size_t *count)
{
    static uint32_t missing[MAX_RANKS];
    *count = 0;
    for (uint32_t rank = 0; rank < gathering->size; rank++)
        if (!gathering->enrolments[rank].downlink)
            missing[(*count)++] = rank;
    return missing;
}

void gathering_answer(struct downlink *downlink, const Colld__Peer__Question *question)
{
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = question->id;
    answer.ticket = question->ticket;
    if (question->shrinks)
        answer.missing = council_awaited(downlink, question->shrinks, &answer.n_missing);
    list_for_each(struct enrolment, enrolment, &downlink->enrolments, of_downlink)
        if (enrolment->ticket == question->ticket)
            answer.missing = gathering_missing(enrolment->gathering, &answer.n_missing);
    peer_send(&downlink->peer, 0, PEER_BODY(ANSWER), &answer);
}

static void gathering_time_out(struct gathering *gathering, uint64_t timeout_ms)
{
    size_t count;
    const uint32_t *missing = gathering_missing(gathering, &count);
    char ranks[160] = "";
    text_append_ranks(ranks, sizeof ranks, missing, count);
    struct fault fault;
    fault_format(&fault, COLL_ERR_TIMEOUT,
                 "join \"%s\" timed out after %llu ms: %s of %u never joined; all ranks need the "
                 "same user, name and token",
                 gathering->shown, (unsigned long long)timeout_ms, ranks, gathering->size);
    if (gathering->job.id)
        text_append(fault.text, sizeof fault.text,
                    "; ranks that first joined apart meet only if COLL_TOKEN is set");
    if (gathering->spare)
        fault_format(&fault, COLL_ERR_TIMEOUT,
                     "join \"%s\" timed out after %llu ms: no communicator grew by this spare",
                     gathering->shown, (unsigned long long)timeout_ms);
    gathering_free(gathering, &fault);
}

static void enrolment_lose(struct enrolment *enrolment, const char *how, const char *why)
{
    struct gathering *gathering = enrolment->gathering;
    struct fault fault;
    fault_format(&fault, COLL_ERR_PEER_LOST, "join \"%s\": rank %u (node %s, pid %u) %s%s",
                 gathering->shown, (unsigned)(enrolment - gathering->enrolments),
                 enrolment->downlink->peer.name, enrolment->pid, how, why);
    gathering_free(gathering, &fault);
}

/* An unknown ticket is no error: its gathering may just have ended. */
void gathering_withdraw(struct downlink *downlink, const Colld__Peer__Withdraw *withdraw)
{
    list_for_each(struct enrolment, enrolment, &downlink->enrolments, of_downlink) {
        if (enrolment->ticket != withdraw->ticket)
            continue;
        struct fault fault;
        if (withdraw->failure) {
            fault_from_peer(&fault, withdraw->failure->status, withdraw->failure->text);
            gathering_free(enrolment->gathering, &fault);
        } else if (withdraw->timeout_ms &&
                   uv_is_active((uv_handle_t *)&enrolment->gathering->timer)) {
            gathering_form(
                enrolment->gathering); /* A short time-out cuts the grace period short. */
        } else if (withdraw->timeout_ms) {
            gathering_time_out(enrolment->gathering, withdraw->timeout_ms);
        } else {
            enrolment_lose(enrolment, "exited while it waited", "");
        }
        return;
    }
}

void gatherings_lose(struct downlink *downlink, const char *why)
{
    while (!list_empty(&downlink->enrolments))
        enrolment_lose(list_first(&downlink->enrolments, struct enrolment, of_downlink),
                       "was lost with its daemon: ", why);
}
