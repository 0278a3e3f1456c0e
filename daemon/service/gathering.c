#include "base/text.h"
#include "daemon/service/coordinator.h"
#include "daemon/service/network.h"

#define MAX_ENROLMENTS_PER_NODE 65536
/* The sum of the sizes of all incomplete communicators, which bounds their memory. */
#define MAX_AWAITED_RANKS (4 * MIB)

struct gathering {
    struct list node;
    uint32_t user;
    bool remote;
    char name[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
    char shown[SHOWN_NAME_SIZE];
    uint32_t size, flags, first_rank, enrolled;
    struct enrolment enrolments[]; /* [rank] */
};

static struct list gatherings = {&gatherings, &gatherings};
static uint64_t awaited_ranks;

static void refuse(struct downlink *downlink, uint64_t ticket, const struct fault *fault)
{
    Colld__Peer__Refuse message = COLLD__PEER__REFUSE__INIT;
    message.ticket = ticket;
    message.status = fault->status;
    message.text = (char *)fault->text;
    peer_send(&downlink->peer, 0, PEER_BODY(REFUSE), &message);
}

/* With a fault, all who wait are refused. */
static void gathering_free(struct gathering *gathering, const struct fault *fault)
{
    for (uint32_t rank = 0; rank < gathering->size; rank++) {
        struct enrolment *enrolment = &gathering->enrolments[rank];
        if (!enrolment->downlink)
            continue;
        if (fault)
            refuse(enrolment->downlink, enrolment->ticket, fault);
        enrolment->downlink->enrolment_count--;
        list_remove(&enrolment->of_downlink);
    }
    awaited_ranks -= gathering->size;
    list_remove(&gathering->node);
    free(gathering);
}

static struct gathering *gathering_for(const struct downlink *downlink,
                                       const Colld__Peer__Enrol *enrol)
{
    list_for_each(struct gathering, gathering, &gatherings, node)
        if (gathering->user == enrol->user && gathering->remote == downlink->peer.remote &&
            !strcmp(gathering->name, enrol->name) && !strcmp(gathering->token, enrol->token))
            return gathering;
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
    gathering->first_rank = enrol->rank;
    awaited_ranks += enrol->size;
    list_append(&gatherings, &gathering->node);
    return gathering;
}

static coll_status gathering_check(const struct gathering *gathering,
                                   const Colld__Peer__Enrol *enrol, struct fault *fault)
{
    if (enrol->size != gathering->size)
        return fault_set(fault, COLL_ERR_MISMATCH,
                         "join \"%s\": rank %u passed size %u, but rank %u passed size %u",
                         gathering->shown, enrol->rank, enrol->size, gathering->first_rank,
                         gathering->size);
    if (enrol->flags != gathering->flags)
        return fault_set(fault, COLL_ERR_MISMATCH,
                         "join \"%s\": rank %u passed flags %#x, but rank %u passed flags %#x",
                         gathering->shown, enrol->rank, enrol->flags, gathering->first_rank,
                         gathering->flags);
    const struct enrolment *holder = &gathering->enrolments[enrol->rank];
    if (holder->downlink)
        return fault_set(fault, COLL_ERR_INVALID,
                         "join \"%s\": duplicate rank %u, already taken by pid %u on node %s",
                         gathering->shown, enrol->rank, holder->pid, holder->downlink->peer.name);
    return COLL_OK;
}

bool gathering_enrol(struct downlink *downlink, const Colld__Peer__Enrol *enrol)
{
    if (enrol->size > MAX_RANKS || enrol->rank >= enrol->size ||
        strlen(enrol->name) > MAX_NAME_BYTES || strlen(enrol->token) > MAX_NAME_BYTES ||
        (enrol->card.len != 0) != downlink->peer.remote ||
        !card_from_wire(&downlink->card, &enrol->card))
        return false;

    struct fault fault = {COLL_ERR_LIMIT, "the coordinator has too many joins waiting"};
    struct gathering *gathering =
        downlink->enrolment_count < MAX_ENROLMENTS_PER_NODE ? gathering_for(downlink, enrol) : NULL;
    if (!gathering || gathering_check(gathering, enrol, &fault)) {
        refuse(downlink, enrol->ticket, &fault);
        if (fault.status == COLL_ERR_MISMATCH) /* Nobody can tell which of them is right. */
            gathering_free(gathering, &fault);
        return true;
    }
    struct enrolment *enrolment = &gathering->enrolments[enrol->rank];
    *enrolment = (struct enrolment){
        .downlink = downlink, .gathering = gathering, .ticket = enrol->ticket, .pid = enrol->pid};
    list_append(&downlink->enrolments, &enrolment->of_downlink);
    downlink->enrolment_count++;
    if (++gathering->enrolled == gathering->size) {
        coll_status status =
            conference_form(gathering->shown, gathering->enrolments, gathering->size, &fault);
        gathering_free(gathering, status ? &fault : NULL);
    }
    return true;
}

static void gathering_time_out(struct gathering *gathering, uint64_t timeout_ms)
{
    static uint32_t missing[MAX_RANKS];
    size_t count = 0;
    for (uint32_t rank = 0; rank < gathering->size; rank++)
        if (!gathering->enrolments[rank].downlink)
            missing[count++] = rank;
    char ranks[160] = "";
    text_append_ranks(ranks, sizeof ranks, missing, count);
    struct fault fault;
    fault_format(&fault, COLL_ERR_TIMEOUT,
                 "join \"%s\" timed out after %llu ms: %s of %u never joined; all ranks need the "
                 "same user, name and token",
                 gathering->shown, (unsigned long long)timeout_ms, ranks, gathering->size);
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
        if (withdraw->timeout_ms)
            gathering_time_out(enrolment->gathering, withdraw->timeout_ms);
        else
            enrolment_lose(enrolment, "exited while it waited", "");
        return;
    }
}

void gatherings_lose(struct downlink *downlink, const char *why)
{
    while (!list_empty(&downlink->enrolments))
        enrolment_lose(list_first(&downlink->enrolments, struct enrolment, of_downlink),
                       "was lost with its daemon: ", why);
}
