#include "daemon/service/council.h"

#include "base/text.h"

enum presence { RANK_UNHEARD, RANK_PRESENT, RANK_GONE, RANK_CUT_OFF };

struct voice {
    struct delegate *delegate; /* while it is present */
    enum presence presence;
    bool moved, allow_minority, impatient;
    /* An earlier decision left it out. Were it to vote now, it could give a majority to ranks
     * that missed the start of that communicator, while those that did not go on there. */
    bool passed_over;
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
    uv_timer_t timer; /* runs while nodes may still be on their way here */
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    bool failed;
    uint32_t size, delegates, askers;
    struct voice voices[]; /* [rank] */
};

static struct list councils = {&councils, &councils};

/* --- The decision --- */

static bool voice_asks(const struct voice *voice)
{
    return voice->presence == RANK_PRESENT && voice->ticket && voice->ticket != voice->answered;
}

struct vote {
    bool excluded[MAX_RANKS];
    uint32_t survivors[MAX_RANKS], count;
    uint32_t awaited[MAX_RANKS], awaited_count;
    uint32_t votes;
    uint32_t alive; /* as far as anyone knows */
    bool has_lowest, allow_minority;
};

static void vote_count(struct vote *vote, const struct council *council)
{
    bool impatient = false, any_moved = false;
    memset(vote->excluded, 0, council->size);
    for (const struct voice *voice = council->voices; voice < council->voices + council->size;
         voice++) {
        if (!voice_asks(voice))
            continue;
        impatient |= voice->impatient;
        any_moved |= voice->moved;
        for (size_t i = 0; i < voice->exclude_count; i++)
            vote->excluded[voice->exclude[i]] = true;
    }
    vote->count = vote->votes = vote->awaited_count = vote->alive = 0;
    vote->has_lowest = false;
    vote->allow_minority = true;
    for (uint32_t rank = 0; rank < council->size; rank++) {
        const struct voice *voice = &council->voices[rank];
        /* Who has moved on from a failed communicator will not come back for a straggler. */
        bool expected = voice->presence == RANK_PRESENT
                            ? !(voice->moved && council->failed && !any_moved)
                            : voice->presence == RANK_UNHEARD &&
                                  uv_is_active((const uv_handle_t *)&council->timer);
        if (voice_asks(voice) && !vote->excluded[rank]) {
            vote->survivors[vote->count++] = rank;
            vote->votes += !voice->passed_over;
            vote->has_lowest |= !vote->alive && !voice->passed_over;
            vote->allow_minority &= voice->allow_minority;
        } else if (expected && !vote->excluded[rank] && !impatient) {
            vote->awaited[vote->awaited_count++] = rank;
        }
        vote->alive += voice->presence != RANK_GONE || voice->moved;
    }
}

static coll_status vote_conclude(const struct vote *vote, const struct council *council,
                                 struct fault *fault)
{
    static struct enrolment enrolments[MAX_RANKS];
    if (!vote->count ||
        !(vote->allow_minority || 2 * vote->votes + vote->has_lowest > vote->alive)) {
        char ranks[160] = "";
        text_append_ranks(ranks, sizeof ranks, vote->survivors, vote->count);
        return fault_set(fault, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": only %u of the %u ranks that may be alive took part "
                         "(%s); the others may have gone on without them",
                         council->name, vote->count, vote->alive, ranks);
    }
    for (uint32_t i = 0; i < vote->count; i++) {
        const struct voice *voice = &council->voices[vote->survivors[i]];
        enrolments[i] = (struct enrolment){
            .downlink = voice->delegate->downlink, .ticket = voice->ticket, .pid = voice->pid};
    }
    return conference_form(council->name, enrolments, vote->count, (struct table){0}, fault);
}

static void council_review(struct council *council)
{
    static struct vote vote;
    if (!council->askers)
        return;
    vote_count(&vote, council);
    if (vote.awaited_count)
        return;
    struct fault fault, left_out;
    bool refused = vote_conclude(&vote, council, &fault);
    for (uint32_t rank = 0; rank < council->size; rank++) {
        struct voice *voice = &council->voices[rank];
        voice->passed_over |=
            !refused && council->failed && (!voice_asks(voice) || vote.excluded[rank]);
        if (!voice_asks(voice))
            continue;
        if (vote.excluded[rank])
            fault_format(&left_out, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": another rank excluded rank %u", council->name, rank);
        if (refused || vote.excluded[rank])
            downlink_refuse(voice->delegate->downlink, voice->ticket,
                            vote.excluded[rank] ? &left_out : &fault);
        voice->answered = voice->ticket;
    }
    council->askers = 0;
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

void councils_lose(struct downlink *downlink, bool died)
{
    list_for_each(struct delegate, delegate, &downlink->delegates, of_downlink)
        delegate_free(delegate, died ? RANK_GONE : RANK_CUT_OFF);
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

static void on_all_arrived(uv_timer_t *timer)
{
    council_review(CONTAINER_OF(timer, struct council, timer));
}

/* A node may take peer_timeout to miss the coordinator, and about as long to find its way here. */
static struct delegate *delegate_admit(struct downlink *downlink, uint64_t id, uint32_t size)
{
    list_for_each(struct council, council, &councils, node)
        if (council->id == id)
            return delegate_new(downlink, council);
    struct council *council = council_new(id, size);
    struct delegate *delegate = council ? delegate_new(downlink, council) : NULL;
    if (delegate)
        uv_timer_start(&council->timer, on_all_arrived, 2 * service.config.peer_timeout, 0);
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

bool council_hear(struct downlink *downlink, uint64_t id, const Colld__Peer__Standing *standing)
{
    if (standing->size > MAX_RANKS || standing->n_stands > MAX_LOCAL_RANKS ||
        !ranks_are_valid(standing->dead, standing->n_dead, standing->size))
        return false;
    struct delegate *delegate = delegate_find(downlink, id);
    if ((!delegate && !(delegate = delegate_admit(downlink, id, standing->size))) ||
        delegate->council->size != standing->size)
        return false;
    struct council *council = delegate->council;
    text_escape(council->name, sizeof council->name, standing->name);
    council->failed |= standing->failed;
    for (size_t i = 0; i < standing->n_dead; i++)
        if (council->voices[standing->dead[i]].presence == RANK_UNHEARD)
            council->voices[standing->dead[i]].presence = RANK_GONE;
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
