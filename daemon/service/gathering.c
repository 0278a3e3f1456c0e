#include "base/text.h"
#include "daemon/service/coordinator.h"
#include "daemon/service/council.h"

#define MAX_ENROLMENTS_PER_NODE 65536
/* The sum of the sizes of all incomplete communicators, which bounds their memory. */
#define MAX_AWAITED_RANKS (4 * MIB)

struct gathering {
    struct list node;
    uint32_t user;
    bool remote;
    bool spare; /* it holds one spare, and is never complete */
    char name[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
    char shown[SHOWN_NAME_SIZE];
    uint32_t size, flags, vacancies, first_rank, enrolled;
    struct table wishes;
    struct enrolment enrolments[]; /* [rank] */
};

static struct list gatherings = {&gatherings, &gatherings};
static uint64_t awaited_ranks;

/* With a fault, all who wait are refused. */
static void gathering_free(struct gathering *gathering, const struct fault *fault)
{
    for (uint32_t rank = 0; rank < gathering->size; rank++) {
        struct enrolment *enrolment = &gathering->enrolments[rank];
        if (!enrolment->downlink)
            continue;
        if (fault)
            downlink_refuse(enrolment->downlink, enrolment->ticket, fault);
        enrolment->downlink->enrolment_count--;
        list_remove(&enrolment->of_downlink);
    }
    awaited_ranks -= gathering->size;
    list_remove(&gathering->node);
    free(gathering);
}

/* The oldest with the enrolment's name. */
static struct gathering *gathering_find(const struct downlink *downlink,
                                        const Colld__Peer__Enrol *enrol, bool spare)
{
    list_for_each(struct gathering, gathering, &gatherings, node)
        if (gathering->spare == spare && gathering->user == enrol->user &&
            gathering->remote == downlink->peer.remote && !strcmp(gathering->name, enrol->name) &&
            !strcmp(gathering->token, enrol->token))
            return gathering;
    return NULL;
}

static struct gathering *gathering_for(const struct downlink *downlink,
                                       const Colld__Peer__Enrol *enrol)
{
    struct gathering *found = enrol->spare ? NULL : gathering_find(downlink, enrol, false);
    if (found)
        return found;
    if (awaited_ranks + enrol->size > MAX_AWAITED_RANKS)
        return NULL;
    struct gathering *gathering =
        calloc(1, sizeof *gathering + enrol->size * sizeof *gathering->enrolments);
    if (!gathering)
        return NULL;
    gathering->user = enrol->user;
    gathering->remote = downlink->peer.remote;
    memcpy(gathering->name, enrol->name, strlen(enrol->name) + 1);
    memcpy(gathering->token, enrol->token, strlen(enrol->token) + 1);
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

static coll_status gathering_check(const struct gathering *gathering,
                                   const Colld__Peer__Enrol *enrol, struct fault *fault)
{
    if (enrol->size != gathering->size || enrol->vacancies != gathering->vacancies)
        return fault_set(fault, COLL_ERR_MISMATCH,
                         "join \"%s\": rank %u passed size %u, but rank %u passed size %u",
                         gathering->shown, enrol->rank, enrol->size, gathering->first_rank,
                         gathering->size);
    if (enrol->flags != gathering->flags)
        return fault_set(fault, COLL_ERR_MISMATCH,
                         "join \"%s\": rank %u passed flags %#x, but rank %u passed flags %#x: "
                         "give all the same flags and COLL_ORDER",
                         gathering->shown, enrol->rank, enrol->flags, gathering->first_rank,
                         gathering->flags);
    const struct enrolment *holder = &gathering->enrolments[enrol->rank];
    if (holder->downlink)
        return fault_set(fault, COLL_ERR_INVALID,
                         "join \"%s\": duplicate rank %u, already taken by pid %u on node %s",
                         gathering->shown, enrol->rank, holder->pid, holder->downlink->peer.name);
    return COLL_OK;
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

/* Spares are taken only once all others are there, so that a failed attempt costs them nothing. */
static void gathering_complete(struct downlink *downlink, const Colld__Peer__Enrol *enrol)
{
    struct gathering *gathering = gathering_find(downlink, enrol, false), *spare;
    if (!gathering || gathering->enrolled < gathering->size - gathering->vacancies)
        return;
    struct fault fault;
    while (gathering->enrolled < gathering->size &&
           (spare = gathering_find(downlink, enrol, true))) {
        bool suits = spare->flags == gathering->flags;
        if (suits)
            gathering_seat(gathering, gathering->enrolled, spare->enrolments[0]);
        fault_format(&fault, COLL_ERR_MISMATCH,
                     "join \"%s\": this spare passed flags %#x, but the ranks passed flags %#x: "
                     "give all the same flags and COLL_ORDER",
                     spare->shown, spare->flags, gathering->flags);
        gathering_free(spare, suits ? NULL : &fault);
    }
    if (gathering->enrolled < gathering->size)
        return;
    struct proposal proposal = {.name = gathering->shown,
                                .enrolments = gathering->enrolments,
                                .size = gathering->size,
                                .wishes = gathering->wishes};
    gathering_free(gathering, conference_form(&proposal, &fault) ? &fault : NULL);
}

bool gathering_enrol(struct downlink *downlink, const Colld__Peer__Enrol *enrol)
{
    if (enrol->size > MAX_RANKS || enrol->vacancies >= enrol->size ||
        enrol->rank >= enrol->size - enrol->vacancies || (enrol->spare && enrol->size != 1) ||
        strlen(enrol->name) > MAX_NAME_BYTES || strlen(enrol->token) > MAX_NAME_BYTES ||
        !downlink_introduce(downlink, &enrol->card, enrol->address))
        return false;

    struct fault fault = {COLL_ERR_LIMIT, "the coordinator has too many joins waiting"};
    struct gathering *gathering =
        downlink->enrolment_count < MAX_ENROLMENTS_PER_NODE ? gathering_for(downlink, enrol) : NULL;
    if (!gathering || gathering_check(gathering, enrol, &fault)) {
        downlink_refuse(downlink, enrol->ticket, &fault);
        if (fault.status == COLL_ERR_MISMATCH) /* Nobody can tell which of them is right. */
            gathering_free(gathering, &fault);
        return true;
    }
    table_complete(&gathering->wishes, enrol->table, enrol->n_table);
    gathering_seat(
        gathering, enrol->rank,
        (struct enrolment){.downlink = downlink, .ticket = enrol->ticket, .pid = enrol->pid});
    gathering_complete(downlink, enrol);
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
