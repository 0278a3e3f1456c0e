#include "daemon/coordinator/shrink_agreement.h"

#include "base/text.h"

/* While ranks ask, a node looks for the successors of lost daemons: soon, and then now and again.
 */
#define FIRST_SEARCH_MS 50
#define SEARCHES_PER_TIMEOUT 10

enum presence { RANK_UNHEARD, RANK_PRESENT, RANK_GONE, RANK_CUT_OFF };

struct voice {
    struct delegate *delegate; /* while it is present */
    enum presence presence;
    bool moved, passed_over, allow_minority, impatient;
    uint32_t pid;
    uint64_t ticket, answered; /* it asks while these differ */
    uint32_t *exclude;
    size_t exclude_count;
};

/* A node with ranks that are present. */
struct delegate {
    struct list of_downlink;
    struct downlink *downlink;
    struct council *council;
};

struct council {
    uv_timer_t timer; /* runs while ranks ask and nothing is decided */
    /* By the loop's clock: until then, nodes may be on their way here, and daemons may restart. */
    uint64_t arrivals_end, restarts_end;
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    bool failed, contested;
    uint32_t size, spares, delegates, askers;
    struct voice voices[]; /* [rank] */
};

static struct list councils = {&councils, &councils};

/* --- The decision --- */

static bool voice_asks(const struct voice *voice)
{
    return voice->presence == RANK_PRESENT && voice->ticket && voice->ticket != voice->answered;
}

static bool voice_is_missing(const struct voice *voice)
{
    return voice->presence == RANK_UNHEARD || voice->presence == RANK_CUT_OFF;
}

struct vote {
    bool excluded[MAX_RANKS];
    uint32_t survivors[MAX_RANKS], count;
    uint32_t left_out[MAX_RANKS], left_out_count;
    uint32_t awaited[MAX_RANKS], awaited_count;
    bool impatient, allow_minority;
};

struct tally {
    uint32_t votes;
    uint32_t alive; /* as far as anyone knows */
    bool has_lowest;
};

/* With `hopeful`, as if successors had vouched for all missing ranks. */
static struct tally vote_tally(const struct vote *vote, const struct council *council, bool hopeful)
{
    struct tally tally = {0};
    for (uint32_t rank = 0; rank < council->size; rank++) {
        const struct voice *voice = &council->voices[rank];
        bool votes = voice_asks(voice) && !vote->excluded[rank] && !voice->passed_over;
        bool dead = voice->presence == RANK_GONE || (hopeful && voice_is_missing(voice));
        tally.votes += votes;
        tally.has_lowest |= votes && !tally.alive;
        tally.alive += !dead || voice->moved;
    }
    tally.alive += council->spares;
    return tally;
}

static bool vote_passes(const struct vote *vote, struct tally tally)
{
    return vote->count &&
           (vote->allow_minority || 2 * tally.votes + tally.has_lowest > tally.alive);
}

static void vote_await_successors(struct vote *vote, const struct council *council)
{
    if (vote->awaited_count || vote->impatient || uv_now(&service.loop) >= council->restarts_end ||
        vote_passes(vote, vote_tally(vote, council, false)) ||
        !vote_passes(vote, vote_tally(vote, council, true)))
        return;
    for (uint32_t rank = 0; rank < council->size; rank++)
        if (voice_is_missing(&council->voices[rank]))
            vote->awaited[vote->awaited_count++] = rank;
}

static void vote_count(struct vote *vote, const struct council *council)
{
    bool any_moved = vote->impatient = false;
    memset(vote->excluded, 0, council->size);
    for (const struct voice *voice = council->voices; voice < council->voices + council->size;
         voice++) {
        if (!voice_asks(voice))
            continue;
        vote->impatient |= voice->impatient;
        any_moved |= voice->moved;
        for (size_t i = 0; i < voice->exclude_count; i++)
            vote->excluded[voice->exclude[i]] = true;
    }
    vote->count = vote->left_out_count = vote->awaited_count = 0;
    vote->allow_minority = true;
    for (uint32_t rank = 0; rank < council->size; rank++) {
        const struct voice *voice = &council->voices[rank];
        if (voice_asks(voice) && !vote->excluded[rank]) {
            vote->survivors[vote->count++] = rank;
            vote->allow_minority &= voice->allow_minority;
            continue;
        }
        vote->left_out[vote->left_out_count++] = rank;
        /* Who has moved on from a failed communicator will not come back for a straggler. */
        bool expected =
            voice->presence == RANK_PRESENT
                ? !(voice->moved && council->failed && !any_moved)
                : voice->presence == RANK_UNHEARD && uv_now(&service.loop) < council->arrivals_end;
        if (expected && !vote->excluded[rank] && !vote->impatient)
            vote->awaited[vote->awaited_count++] = rank;
    }
    vote_await_successors(vote, council);
}

static coll_status vote_refuse(const struct vote *vote, const struct council *council,
                               struct tally tally, struct fault *fault)
{
    char ranks[160] = "";
    text_append_ranks(ranks, sizeof ranks, vote->survivors, vote->count);
    fault_format(fault, COLL_ERR_NO_QUORUM,
                 "shrink of \"%s\": only %u of the %u ranks that may be alive took part (%s)",
                 council->name, vote->count, tally.alive, ranks);
    if (tally.votes < vote->count)
        text_append(fault->text, sizeof fault->text, ", and an earlier shrink left %u of them out",
                    vote->count - tally.votes);
    text_append(fault->text, sizeof fault->text, "; the others may have gone on without them");
    if (vote_passes(vote, vote_tally(vote, council, true)))
        text_append(fault->text, sizeof fault->text,
                    "; if their colld has ended, start it again and repeat the shrink");
    return fault->status;
}

static coll_status vote_conclude(struct vote *vote, const struct council *council,
                                 struct fault *fault)
{
    static struct enrolment enrolments[MAX_RANKS];
    struct tally tally = vote_tally(vote, council, false);
    if (council->contested)
        return fault_set(fault, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": its ranks may belong to two jobs", council->name);
    if (!vote_passes(vote, tally))
        return vote_refuse(vote, council, tally, fault);
    for (uint32_t i = 0; i < vote->count; i++) {
        const struct voice *voice = &council->voices[vote->survivors[i]];
        enrolments[i] = (struct enrolment){
            .downlink = voice->delegate->downlink, .ticket = voice->ticket, .pid = voice->pid};
    }
    return conference_form(&(struct proposal){.id = random_id(),
                                              .name = council->name,
                                              .enrolments = enrolments,
                                              .size = vote->count,
                                              .left_out = vote->left_out,
                                              .left_out_count = vote->left_out_count},
                           fault);
}

static void council_decide(struct council *council, struct vote *vote)
{
    struct fault fault, left_out;
    bool refused = vote_conclude(vote, council, &fault);
    for (uint32_t rank = 0; rank < council->size; rank++) {
        struct voice *voice = &council->voices[rank];
        if (!voice_asks(voice))
            continue;
        if (vote->excluded[rank])
            fault_format(&left_out, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": another rank excluded rank %u", council->name, rank);
        if (refused || vote->excluded[rank])
            downlink_refuse(voice->delegate->downlink, voice->ticket,
                            vote->excluded[rank] ? &left_out : &fault);
        voice->answered = voice->ticket;
    }
    council->askers = 0;
}

/* The nodes know each other's addresses, so one whose rank asks does the search. */
static void council_search(const struct council *council)
{
    static uint32_t ranks[MAX_RANKS];
    Colld__Peer__Missing missing = COLLD__PEER__MISSING__INIT;
    missing.ranks = ranks;
    struct delegate *searcher = NULL;
    for (uint32_t rank = 0; rank < council->size; rank++) {
        const struct voice *voice = &council->voices[rank];
        if (voice_is_missing(voice))
            ranks[missing.n_ranks++] = rank;
        else if (!searcher && voice_asks(voice))
            searcher = voice->delegate;
    }
    if (searcher && missing.n_ranks)
        peer_send(&searcher->downlink->peer, council->id, PEER_BODY(MISSING), &missing);
}

static void council_expect_restarts(struct council *council)
{
    council->restarts_end = uv_now(&service.loop) + 2 * service.config.peer_timeout;
}

static void council_review(struct council *council);

static void on_tick(uv_timer_t *timer)
{
    struct council *council = CONTAINER_OF(timer, struct council, timer);
    council_review(council);
    council_search(council);
}

static void council_review(struct council *council)
{
    static struct vote vote;
    if (council->askers && !uv_is_active((uv_handle_t *)&council->timer)) {
        council_expect_restarts(council);
        uv_timer_start(&council->timer, on_tick, FIRST_SEARCH_MS,
                       service.config.peer_timeout / SEARCHES_PER_TIMEOUT);
    }
    if (council->askers) {
        vote_count(&vote, council);
        if (vote.awaited_count)
            return;
        council_decide(council, &vote);
    }
    uv_timer_stop(&council->timer);
}

/* --- Who is there --- */

static void on_closed(uv_handle_t *handle)
{
    struct council *council = CONTAINER_OF(handle, struct council, timer);
    for (uint32_t rank = 0; rank < council->size; rank++)
        free(council->voices[rank].exclude);
    free(council);
}

static void council_close(struct council *council)
{
    list_remove(&council->node);
    uv_close((uv_handle_t *)&council->timer, on_closed);
}

static struct council *council_new(uint64_t id, uint32_t size)
{
    struct council *council = calloc(1, sizeof *council + size * sizeof *council->voices);
    if (council) {
        uv_timer_init(&service.loop, &council->timer);
        list_append(&councils, &council->node);
        council->id = id;
        council->size = size;
    }
    return council;
}

static struct council *council_find(uint64_t id)
{
    list_for_each(struct council, council, &councils, node)
        if (council->id == id)
            return council;
    return NULL;
}

bool council_contest(uint64_t id)
{
    struct council *council = council_find(id);
    for (uint32_t rank = 0; council && rank < council->size; rank++)
        if (council->voices[rank].presence != RANK_PRESENT)
            return false;
    return council && (council->contested = true);
}

static struct delegate *delegate_find(const struct downlink *downlink, uint64_t id)
{
    list_for_each(struct delegate, delegate, &downlink->delegates, of_downlink)
        if (delegate->council->id == id)
            return delegate;
    return NULL;
}

/* The newest comes first, where forming looks for it. */
static struct delegate *delegate_new(struct downlink *downlink, struct council *council)
{
    struct delegate *delegate = malloc(sizeof *delegate);
    if (delegate) {
        *delegate = (struct delegate){.downlink = downlink, .council = council};
        list_append(downlink->delegates.next, &delegate->of_downlink);
        council->delegates++;
    }
    return delegate;
}

static void voice_depart(struct council *council, struct voice *voice, enum presence presence)
{
    council->askers -= voice_asks(voice);
    voice->presence = presence;
    voice->delegate = NULL;
}

static void delegate_free(struct delegate *delegate, enum presence presence)
{
    struct council *council = delegate->council;
    for (uint32_t rank = 0; rank < council->size; rank++)
        if (council->voices[rank].delegate == delegate)
            voice_depart(council, &council->voices[rank], presence);
    list_remove(&delegate->of_downlink);
    free(delegate);
    if (--council->delegates)
        council_review(council);
    else
        council_close(council);
}

uint32_t *council_awaited(const struct downlink *downlink, uint64_t id, size_t *count)
{
    static struct vote vote;
    const struct delegate *delegate = delegate_find(downlink, id);
    if (delegate)
        vote_count(&vote, delegate->council);
    *count = delegate ? vote.awaited_count : 0;
    return vote.awaited;
}

void council_dismiss(struct downlink *downlink, uint64_t id)
{
    struct delegate *delegate = delegate_find(downlink, id);
    if (delegate)
        delegate_free(delegate, RANK_GONE);
}

void councils_lose(struct downlink *downlink)
{
    list_for_each(struct delegate, delegate, &downlink->delegates, of_downlink) {
        council_expect_restarts(delegate->council);
        delegate_free(delegate, RANK_CUT_OFF);
    }
}

bool council_convene(uint64_t id, const struct enrolment *enrolments, uint32_t size)
{
    struct council *council = council_new(id, size);
    for (uint32_t rank = 0; council && rank < size; rank++) {
        struct downlink *downlink = enrolments[rank].downlink;
        struct delegate *delegate =
            CONTAINER_OF(downlink->delegates.next, struct delegate, of_downlink);
        if ((list_empty(&downlink->delegates) || delegate->council != council) &&
            !(delegate = delegate_new(downlink, council))) {
            if (!rank)
                council_close(council);
            while (rank--)
                council_dismiss(enrolments[rank].downlink, id);
            return false;
        }
        council->voices[rank] = (struct voice){.delegate = delegate, .presence = RANK_PRESENT};
    }
    return council;
}

/* A node may take peer_timeout to miss the coordinator, and about as long to find its way here. */
static struct delegate *delegate_admit(struct downlink *downlink, uint64_t id, uint32_t size)
{
    struct council *council = council_find(id);
    if (council)
        return delegate_new(downlink, council);
    council = council_new(id, size);
    struct delegate *delegate = council ? delegate_new(downlink, council) : NULL;
    if (delegate)
        council->arrivals_end = uv_now(&service.loop) + 2 * service.config.peer_timeout;
    else if (council)
        council_close(council);
    return delegate;
}

static bool ranks_are_valid(const uint32_t *ranks, size_t count, uint32_t size)
{
    for (size_t i = 0; i < count; i++)
        if (ranks[i] >= size)
            return false;
    return true;
}

static bool voice_update(struct delegate *delegate, const Colld__Peer__Stand *stand)
{
    struct council *council = delegate->council;
    if (stand->rank >= council->size ||
        !ranks_are_valid(stand->exclude, stand->n_exclude, council->size))
        return false;
    uint32_t *exclude = stand->n_exclude ? calloc(stand->n_exclude, sizeof *exclude) : NULL;
    if (stand->n_exclude && !exclude)
        return false;
    if (exclude)
        memcpy(exclude, stand->exclude, stand->n_exclude * sizeof *exclude);
    struct voice *voice = &council->voices[stand->rank];
    council->askers -= voice_asks(voice);
    free(voice->exclude);
    *voice = (struct voice){.delegate = stand->gone ? NULL : delegate,
                            .presence = stand->gone ? RANK_GONE : RANK_PRESENT,
                            .moved = stand->moved,
                            .allow_minority = stand->allow_minority,
                            .impatient = stand->impatient,
                            .pid = stand->pid,
                            .ticket = stand->ticket,
                            .answered = voice->answered,
                            .passed_over = voice->passed_over,
                            .exclude = exclude,
                            .exclude_count = stand->n_exclude};
    council->askers += voice_asks(voice);
    return true;
}

/* What a node knows of other nodes' ranks. Returns false if that is invalid. */
static bool council_take_news(struct council *council, const Colld__Peer__Standing *standing)
{
    if (!ranks_are_valid(standing->dead, standing->n_dead, council->size) ||
        !ranks_are_valid(standing->lost, standing->n_lost, council->size) ||
        !ranks_are_valid(standing->passed_over, standing->n_passed_over, council->size) ||
        standing->spares > MAX_RANKS)
        return false;
    for (size_t i = 0; i < standing->n_lost; i++)
        if (council->voices[standing->lost[i]].presence == RANK_UNHEARD)
            council->voices[standing->lost[i]].presence = RANK_CUT_OFF;
    for (size_t i = 0; i < standing->n_dead; i++)
        if (voice_is_missing(&council->voices[standing->dead[i]]))
            council->voices[standing->dead[i]].presence = RANK_GONE;
    for (size_t i = 0; i < standing->n_passed_over; i++)
        council->voices[standing->passed_over[i]].passed_over = true;
    council->spares = (uint32_t)max_u64(council->spares, standing->spares);
    return true;
}

bool council_hear(struct downlink *downlink, uint64_t id, const Colld__Peer__Standing *standing)
{
    if (standing->size > MAX_RANKS || standing->n_stands > MAX_LOCAL_RANKS)
        return false;
    struct delegate *delegate = delegate_find(downlink, id);
    if ((!delegate && !(delegate = delegate_admit(downlink, id, standing->size))) ||
        delegate->council->size != standing->size ||
        !council_take_news(delegate->council, standing))
        return false;
    struct council *council = delegate->council;
    text_escape(council->name, sizeof council->name, standing->name);
    council->failed |= standing->failed;
    bool asks = false, stays = false;
    for (size_t i = 0; i < standing->n_stands; i++) {
        asks |= standing->stands[i]->ticket != 0;
        stays |= !standing->stands[i]->gone;
        if (!voice_update(delegate, standing->stands[i]))
            return false;
    }
    if (asks && !downlink_introduce(downlink, &standing->card, standing->address))
        return false;
    if (stays)
        council_review(council);
    else
        delegate_free(delegate, RANK_GONE);
    return true;
}
