#include "daemon/coordinator/shrink_agreement.h"

#include "base/text.h"
#include "daemon/coordinator/proposal.h"

/* While ranks ask, a node looks for the successors of lost daemons: soon, and then now and again.
 */
#define FIRST_SEARCH_MS 50
#define SEARCHES_PER_TIMEOUT 10

enum presence { RANK_UNHEARD, RANK_PRESENT, RANK_GONE, RANK_CUT_OFF };

struct voter {
    struct voting_node *voting_node; /* while it is present */
    enum presence presence;
    bool moved, passed_over, allow_minority, impatient;
    uint32_t pid;
    uint64_t join_id, answered; /* it asks while these differ */
    uint32_t *exclude;
    size_t exclude_count;
};

/* A node with ranks that are present. */
struct voting_node {
    struct list of_node_conn;
    struct node_conn *node_conn;
    struct shrink_agreement *shrink_agreement;
};

struct shrink_agreement {
    uv_timer_t timer; /* runs while ranks ask and nothing is decided */
    /* By the loop's clock: until then, nodes may be on their way here, and daemons may restart. */
    uint64_t arrivals_end, restarts_end;
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    bool failed, contested;
    uint32_t size, spares, voting_nodes, askers;
    struct voter voters[]; /* [rank] */
};

static struct list shrink_agreements = {&shrink_agreements, &shrink_agreements};

/* --- The decision --- */

static bool voter_asks(const struct voter *voter)
{
    return voter->presence == RANK_PRESENT && voter->join_id && voter->join_id != voter->answered;
}

static bool voter_is_missing(const struct voter *voter)
{
    return voter->presence == RANK_UNHEARD || voter->presence == RANK_CUT_OFF;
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
static struct tally vote_tally(const struct vote *vote,
                               const struct shrink_agreement *shrink_agreement, bool hopeful)
{
    struct tally tally = {0};
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++) {
        const struct voter *voter = &shrink_agreement->voters[rank];
        bool votes = voter_asks(voter) && !vote->excluded[rank] && !voter->passed_over;
        bool dead = voter->presence == RANK_GONE || (hopeful && voter_is_missing(voter));
        tally.votes += votes;
        tally.has_lowest |= votes && !tally.alive;
        tally.alive += !dead || voter->moved;
    }
    tally.alive += shrink_agreement->spares;
    return tally;
}

static bool vote_passes(const struct vote *vote, struct tally tally)
{
    return vote->count &&
           (vote->allow_minority || 2 * tally.votes + tally.has_lowest > tally.alive);
}

static void vote_await_successors(struct vote *vote,
                                  const struct shrink_agreement *shrink_agreement)
{
    if (vote->awaited_count || vote->impatient ||
        uv_now(&service.loop) >= shrink_agreement->restarts_end ||
        vote_passes(vote, vote_tally(vote, shrink_agreement, false)) ||
        !vote_passes(vote, vote_tally(vote, shrink_agreement, true)))
        return;
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++)
        if (voter_is_missing(&shrink_agreement->voters[rank]))
            vote->awaited[vote->awaited_count++] = rank;
}

static void vote_count(struct vote *vote, const struct shrink_agreement *shrink_agreement)
{
    bool any_moved = vote->impatient = false;
    memset(vote->excluded, 0, shrink_agreement->size);
    for (const struct voter *voter = shrink_agreement->voters;
         voter < shrink_agreement->voters + shrink_agreement->size; voter++) {
        if (!voter_asks(voter))
            continue;
        vote->impatient |= voter->impatient;
        any_moved |= voter->moved;
        for (size_t i = 0; i < voter->exclude_count; i++)
            vote->excluded[voter->exclude[i]] = true;
    }
    vote->count = vote->left_out_count = vote->awaited_count = 0;
    vote->allow_minority = true;
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++) {
        const struct voter *voter = &shrink_agreement->voters[rank];
        if (voter_asks(voter) && !vote->excluded[rank]) {
            vote->survivors[vote->count++] = rank;
            vote->allow_minority &= voter->allow_minority;
            continue;
        }
        vote->left_out[vote->left_out_count++] = rank;
        /* Who has moved on from a failed communicator will not come back for a straggler. */
        bool expected = voter->presence == RANK_PRESENT
                            ? !(voter->moved && shrink_agreement->failed && !any_moved)
                            : voter->presence == RANK_UNHEARD &&
                                  uv_now(&service.loop) < shrink_agreement->arrivals_end;
        if (expected && !vote->excluded[rank] && !vote->impatient)
            vote->awaited[vote->awaited_count++] = rank;
    }
    vote_await_successors(vote, shrink_agreement);
}

static coll_status vote_refuse(const struct vote *vote,
                               const struct shrink_agreement *shrink_agreement, struct tally tally,
                               struct error *err)
{
    char ranks[160] = "";
    text_append_ranks(ranks, sizeof ranks, vote->survivors, vote->count);
    error_format(err, COLL_ERR_NO_QUORUM,
                 "shrink of \"%s\": only %u of the %u ranks that may be alive took part (%s)",
                 shrink_agreement->name, vote->count, tally.alive, ranks);
    if (tally.votes < vote->count)
        text_append(err->text, sizeof err->text, ", and an earlier shrink left %u of them out",
                    vote->count - tally.votes);
    text_append(err->text, sizeof err->text, "; the others may have gone on without them");
    if (vote_passes(vote, vote_tally(vote, shrink_agreement, true)))
        text_append(err->text, sizeof err->text,
                    "; if their colld has ended, start it again and repeat the shrink");
    return err->status;
}

static coll_status vote_conclude(struct vote *vote, const struct shrink_agreement *shrink_agreement,
                                 struct error *err)
{
    static struct joiner joiners[MAX_RANKS];
    struct tally tally = vote_tally(vote, shrink_agreement, false);
    if (shrink_agreement->contested)
        return error_set(err, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": its ranks may belong to two jobs",
                         shrink_agreement->name);
    if (!vote_passes(vote, tally))
        return vote_refuse(vote, shrink_agreement, tally, err);
    for (uint32_t i = 0; i < vote->count; i++) {
        const struct voter *voter = &shrink_agreement->voters[vote->survivors[i]];
        joiners[i] = (struct joiner){.node_conn = voter->voting_node->node_conn,
                                     .join_id = voter->join_id,
                                     .pid = voter->pid};
    }
    return proposal_form(&(struct proposal){.id = random_id(),
                                            .name = shrink_agreement->name,
                                            .joiners = joiners,
                                            .size = vote->count,
                                            .left_out = vote->left_out,
                                            .left_out_count = vote->left_out_count},
                         err);
}

static void shrink_agreement_decide(struct shrink_agreement *shrink_agreement, struct vote *vote)
{
    struct error err, left_out;
    bool refused = vote_conclude(vote, shrink_agreement, &err);
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++) {
        struct voter *voter = &shrink_agreement->voters[rank];
        if (!voter_asks(voter))
            continue;
        if (vote->excluded[rank])
            error_format(&left_out, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": another rank excluded rank %u", shrink_agreement->name,
                         rank);
        if (refused || vote->excluded[rank])
            node_conn_refuse(voter->voting_node->node_conn, voter->join_id,
                             vote->excluded[rank] ? &left_out : &err);
        voter->answered = voter->join_id;
    }
    shrink_agreement->askers = 0;
}

/* The nodes know each other's addresses, so one whose rank asks does the search. */
static void shrink_agreement_search(const struct shrink_agreement *shrink_agreement)
{
    static uint32_t ranks[MAX_RANKS];
    Colld__Peer__Missing missing = COLLD__PEER__MISSING__INIT;
    missing.ranks = ranks;
    struct voting_node *searcher = NULL;
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++) {
        const struct voter *voter = &shrink_agreement->voters[rank];
        if (voter_is_missing(voter))
            ranks[missing.n_ranks++] = rank;
        else if (!searcher && voter_asks(voter))
            searcher = voter->voting_node;
    }
    if (searcher && missing.n_ranks)
        control_conn_send(&searcher->node_conn->conn, shrink_agreement->id, PEER_BODY(MISSING),
                          &missing);
}

static void shrink_agreement_expect_restarts(struct shrink_agreement *shrink_agreement)
{
    shrink_agreement->restarts_end = uv_now(&service.loop) + 2 * service.config.peer_timeout;
}

static void shrink_agreement_review(struct shrink_agreement *shrink_agreement);

static void on_tick(uv_timer_t *timer)
{
    struct shrink_agreement *shrink_agreement = CONTAINER_OF(timer, struct shrink_agreement, timer);
    shrink_agreement_review(shrink_agreement);
    shrink_agreement_search(shrink_agreement);
}

static void shrink_agreement_review(struct shrink_agreement *shrink_agreement)
{
    static struct vote vote;
    if (shrink_agreement->askers && !uv_is_active((uv_handle_t *)&shrink_agreement->timer)) {
        shrink_agreement_expect_restarts(shrink_agreement);
        uv_timer_start(&shrink_agreement->timer, on_tick, FIRST_SEARCH_MS,
                       service.config.peer_timeout / SEARCHES_PER_TIMEOUT);
    }
    if (shrink_agreement->askers) {
        vote_count(&vote, shrink_agreement);
        if (vote.awaited_count)
            return;
        shrink_agreement_decide(shrink_agreement, &vote);
    }
    uv_timer_stop(&shrink_agreement->timer);
}

/* --- Who is there --- */

static void on_closed(uv_handle_t *handle)
{
    struct shrink_agreement *shrink_agreement =
        CONTAINER_OF(handle, struct shrink_agreement, timer);
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++)
        free(shrink_agreement->voters[rank].exclude);
    free(shrink_agreement);
}

static void shrink_agreement_close(struct shrink_agreement *shrink_agreement)
{
    list_remove(&shrink_agreement->node);
    uv_close((uv_handle_t *)&shrink_agreement->timer, on_closed);
}

static struct shrink_agreement *shrink_agreement_new(uint64_t id, uint32_t size)
{
    struct shrink_agreement *shrink_agreement =
        calloc(1, sizeof *shrink_agreement + size * sizeof *shrink_agreement->voters);
    if (shrink_agreement) {
        uv_timer_init(&service.loop, &shrink_agreement->timer);
        list_append(&shrink_agreements, &shrink_agreement->node);
        shrink_agreement->id = id;
        shrink_agreement->size = size;
    }
    return shrink_agreement;
}

static struct shrink_agreement *shrink_agreement_find(uint64_t id)
{
    list_for_each(struct shrink_agreement, shrink_agreement, &shrink_agreements, node)
        if (shrink_agreement->id == id)
            return shrink_agreement;
    return NULL;
}

bool shrink_agreement_contest(uint64_t id)
{
    struct shrink_agreement *shrink_agreement = shrink_agreement_find(id);
    for (uint32_t rank = 0; shrink_agreement && rank < shrink_agreement->size; rank++)
        if (shrink_agreement->voters[rank].presence != RANK_PRESENT)
            return false;
    return shrink_agreement && (shrink_agreement->contested = true);
}

static struct voting_node *voting_node_find(const struct node_conn *node_conn, uint64_t id)
{
    list_for_each(struct voting_node, voting_node, &node_conn->voting_nodes, of_node_conn)
        if (voting_node->shrink_agreement->id == id)
            return voting_node;
    return NULL;
}

/* The newest comes first, where forming looks for it. */
static struct voting_node *voting_node_new(struct node_conn *node_conn,
                                           struct shrink_agreement *shrink_agreement)
{
    struct voting_node *voting_node = malloc(sizeof *voting_node);
    if (voting_node) {
        *voting_node =
            (struct voting_node){.node_conn = node_conn, .shrink_agreement = shrink_agreement};
        list_append(node_conn->voting_nodes.next, &voting_node->of_node_conn);
        shrink_agreement->voting_nodes++;
    }
    return voting_node;
}

static void voter_depart(struct shrink_agreement *shrink_agreement, struct voter *voter,
                         enum presence presence)
{
    shrink_agreement->askers -= voter_asks(voter);
    voter->presence = presence;
    voter->voting_node = NULL;
}

static void voting_node_free(struct voting_node *voting_node, enum presence presence)
{
    struct shrink_agreement *shrink_agreement = voting_node->shrink_agreement;
    for (uint32_t rank = 0; rank < shrink_agreement->size; rank++)
        if (shrink_agreement->voters[rank].voting_node == voting_node)
            voter_depart(shrink_agreement, &shrink_agreement->voters[rank], presence);
    list_remove(&voting_node->of_node_conn);
    free(voting_node);
    if (--shrink_agreement->voting_nodes)
        shrink_agreement_review(shrink_agreement);
    else
        shrink_agreement_close(shrink_agreement);
}

uint32_t *shrink_agreement_awaited(const struct node_conn *node_conn, uint64_t id, size_t *count)
{
    static struct vote vote;
    const struct voting_node *voting_node = voting_node_find(node_conn, id);
    if (voting_node)
        vote_count(&vote, voting_node->shrink_agreement);
    *count = voting_node ? vote.awaited_count : 0;
    return vote.awaited;
}

void shrink_agreement_dismiss(struct node_conn *node_conn, uint64_t id)
{
    struct voting_node *voting_node = voting_node_find(node_conn, id);
    if (voting_node)
        voting_node_free(voting_node, RANK_GONE);
}

void shrink_agreements_lose(struct node_conn *node_conn)
{
    list_for_each(struct voting_node, voting_node, &node_conn->voting_nodes, of_node_conn) {
        shrink_agreement_expect_restarts(voting_node->shrink_agreement);
        voting_node_free(voting_node, RANK_CUT_OFF);
    }
}

bool shrink_agreement_convene(uint64_t id, const struct joiner *joiners, uint32_t size)
{
    struct shrink_agreement *shrink_agreement = shrink_agreement_new(id, size);
    for (uint32_t rank = 0; shrink_agreement && rank < size; rank++) {
        struct node_conn *node_conn = joiners[rank].node_conn;
        struct voting_node *voting_node =
            CONTAINER_OF(node_conn->voting_nodes.next, struct voting_node, of_node_conn);
        if ((list_empty(&node_conn->voting_nodes) ||
             voting_node->shrink_agreement != shrink_agreement) &&
            !(voting_node = voting_node_new(node_conn, shrink_agreement))) {
            if (!rank)
                shrink_agreement_close(shrink_agreement);
            while (rank--)
                shrink_agreement_dismiss(joiners[rank].node_conn, id);
            return false;
        }
        shrink_agreement->voters[rank] =
            (struct voter){.voting_node = voting_node, .presence = RANK_PRESENT};
    }
    return shrink_agreement;
}

/* A node may take peer_timeout to miss the coordinator, and about as long to find its way here. */
static struct voting_node *voting_node_admit(struct node_conn *node_conn, uint64_t id,
                                             uint32_t size)
{
    struct shrink_agreement *shrink_agreement = shrink_agreement_find(id);
    if (shrink_agreement)
        return voting_node_new(node_conn, shrink_agreement);
    shrink_agreement = shrink_agreement_new(id, size);
    struct voting_node *voting_node =
        shrink_agreement ? voting_node_new(node_conn, shrink_agreement) : NULL;
    if (voting_node)
        shrink_agreement->arrivals_end = uv_now(&service.loop) + 2 * service.config.peer_timeout;
    else if (shrink_agreement)
        shrink_agreement_close(shrink_agreement);
    return voting_node;
}

static bool ranks_are_valid(const uint32_t *ranks, size_t count, uint32_t size)
{
    for (size_t i = 0; i < count; i++)
        if (ranks[i] >= size)
            return false;
    return true;
}

static bool voter_update(struct voting_node *voting_node, const Colld__Peer__RankState *rank_state)
{
    struct shrink_agreement *shrink_agreement = voting_node->shrink_agreement;
    if (rank_state->rank >= shrink_agreement->size ||
        !ranks_are_valid(rank_state->exclude, rank_state->n_exclude, shrink_agreement->size))
        return false;
    uint32_t *exclude =
        rank_state->n_exclude ? calloc(rank_state->n_exclude, sizeof *exclude) : NULL;
    if (rank_state->n_exclude && !exclude)
        return false;
    if (exclude)
        memcpy(exclude, rank_state->exclude, rank_state->n_exclude * sizeof *exclude);
    struct voter *voter = &shrink_agreement->voters[rank_state->rank];
    shrink_agreement->askers -= voter_asks(voter);
    free(voter->exclude);
    *voter = (struct voter){.voting_node = rank_state->gone ? NULL : voting_node,
                            .presence = rank_state->gone ? RANK_GONE : RANK_PRESENT,
                            .moved = rank_state->moved,
                            .allow_minority = rank_state->allow_minority,
                            .impatient = rank_state->impatient,
                            .pid = rank_state->pid,
                            .join_id = rank_state->join_id,
                            .answered = voter->answered,
                            .passed_over = voter->passed_over,
                            .exclude = exclude,
                            .exclude_count = rank_state->n_exclude};
    shrink_agreement->askers += voter_asks(voter);
    return true;
}

/* What a node knows of other nodes' ranks. Returns false if that is invalid. */
static bool shrink_agreement_take_news(struct shrink_agreement *shrink_agreement,
                                       const Colld__Peer__ShrinkState *shrink_state)
{
    if (!ranks_are_valid(shrink_state->dead, shrink_state->n_dead, shrink_agreement->size) ||
        !ranks_are_valid(shrink_state->lost, shrink_state->n_lost, shrink_agreement->size) ||
        !ranks_are_valid(shrink_state->passed_over, shrink_state->n_passed_over,
                         shrink_agreement->size) ||
        shrink_state->spares > MAX_RANKS)
        return false;
    for (size_t i = 0; i < shrink_state->n_lost; i++)
        if (shrink_agreement->voters[shrink_state->lost[i]].presence == RANK_UNHEARD)
            shrink_agreement->voters[shrink_state->lost[i]].presence = RANK_CUT_OFF;
    for (size_t i = 0; i < shrink_state->n_dead; i++)
        if (voter_is_missing(&shrink_agreement->voters[shrink_state->dead[i]]))
            shrink_agreement->voters[shrink_state->dead[i]].presence = RANK_GONE;
    for (size_t i = 0; i < shrink_state->n_passed_over; i++)
        shrink_agreement->voters[shrink_state->passed_over[i]].passed_over = true;
    shrink_agreement->spares = (uint32_t)max_u64(shrink_agreement->spares, shrink_state->spares);
    return true;
}

bool shrink_agreement_hear(struct node_conn *node_conn, uint64_t id,
                           const Colld__Peer__ShrinkState *shrink_state)
{
    if (shrink_state->size > MAX_RANKS || shrink_state->n_rank_states > MAX_LOCAL_RANKS)
        return false;
    struct voting_node *voting_node = voting_node_find(node_conn, id);
    if ((!voting_node && !(voting_node = voting_node_admit(node_conn, id, shrink_state->size))) ||
        voting_node->shrink_agreement->size != shrink_state->size ||
        !shrink_agreement_take_news(voting_node->shrink_agreement, shrink_state))
        return false;
    struct shrink_agreement *shrink_agreement = voting_node->shrink_agreement;
    text_escape(shrink_agreement->name, sizeof shrink_agreement->name, shrink_state->name);
    shrink_agreement->failed |= shrink_state->failed;
    bool asks = false, stays = false;
    for (size_t i = 0; i < shrink_state->n_rank_states; i++) {
        asks |= shrink_state->rank_states[i]->join_id != 0;
        stays |= !shrink_state->rank_states[i]->gone;
        if (!voter_update(voting_node, shrink_state->rank_states[i]))
            return false;
    }
    if (asks &&
        !node_conn_set_addresses(node_conn, &shrink_state->net_address, shrink_state->address))
        return false;
    if (stays)
        shrink_agreement_review(shrink_agreement);
    else
        voting_node_free(voting_node, RANK_GONE);
    return true;
}
