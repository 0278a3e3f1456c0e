#include "daemon/coordinator/shrink_agreement.h"

#include "base/text.h"
#include "daemon/coordinator/job.h"
#include "daemon/coordinator/proposal.h"

/* While ranks ask to shrink, a node searches for the successors of lost daemons, repeatedly. */
#define FIRST_SEARCH_MS 50
#define SEARCHES_PER_TIMEOUT 10

enum presence { RANK_UNHEARD, RANK_PRESENT, RANK_GONE, RANK_CUT_OFF };

struct voter {
    struct voting_node *voting_node; /* while it is present */
    enum presence presence;
    bool moved, abandoned, passed_over, allow_minority, impatient;
    bool numbered;
    bool vouched; /* it is gone by the word of its daemon's successor */
    uint32_t pid, global_rank, descendant_size;
    uint64_t descendant;
    uint64_t join_id, answered; /* it asks while these differ */
    uint32_t *exclude;
    size_t exclude_count;
};

/* A node with ranks that are present. */
struct voting_node {
    struct list of_node_conn;
    struct hash_node by_id;
    struct node_conn *node_conn;
    struct shrink_agreement *agreement;
};

struct shrink_agreement {
    uv_timer_t timer; /* runs while ranks ask and nothing is decided */
    /* By the loop's clock: until then, nodes may be on their way here, and daemons may restart. */
    uint64_t arrivals_end, restarts_end;
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    bool contested;
    uint32_t size, spares, voting_nodes, askers;
    struct voter voters[]; /* [rank] */
};

static struct list agreements = {&agreements, &agreements};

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

struct vote_tally {
    uint32_t votes;
    uint32_t alive;  /* as far as anyone knows */
    bool has_lowest; /* the lowest of those ranks votes, which breaks a tie */
};

static bool voter_may_vote(const struct voter *voter, bool excluded)
{
    return voter_asks(voter) && !excluded && !voter->passed_over;
}

/* A voter with the descendant that more than half of them have, if any has; by Boyer and Moore. */
static const struct voter *vote_leader(const struct vote *vote,
                                       const struct shrink_agreement *agreement)
{
    const struct voter *leader = NULL;
    uint32_t lead = 0;
    for (uint32_t rank = 0; rank < agreement->size; rank++) {
        const struct voter *voter = &agreement->voters[rank];
        if (!voter_may_vote(voter, vote->excluded[rank]))
            continue;
        leader = lead ? leader : voter;
        lead = voter->descendant == leader->descendant ? lead + 1 : lead - 1;
    }
    return leader;
}

/* With `hopeful`, as if successors had vouched for all missing ranks. */
static struct vote_tally vote_tally(const struct vote *vote,
                                    const struct shrink_agreement *agreement, bool hopeful)
{
    const struct voter *leader = vote_leader(vote, agreement);
    struct vote_tally tally = {0};
    for (uint32_t rank = 0; rank < agreement->size; rank++) {
        const struct voter *voter = &agreement->voters[rank];
        bool votes =
            voter_may_vote(voter, vote->excluded[rank]) && voter->descendant == leader->descendant;
        bool dead = voter->presence == RANK_GONE || (hopeful && voter_is_missing(voter));
        tally.votes += votes;
        tally.has_lowest |= votes && !tally.alive;
        tally.alive += !dead || voter->moved;
    }
    tally.alive += agreement->spares;
    if (leader && leader->descendant_size > tally.alive) {
        /* A repair may have given a spare the lowest rank there. */
        tally.has_lowest &= voter_may_vote(agreement->voters, vote->excluded[0]);
        tally.alive = leader->descendant_size;
    }
    return tally;
}

static bool vote_passes(const struct vote *vote, struct vote_tally tally)
{
    return vote->count &&
           (vote->allow_minority || 2 * tally.votes + tally.has_lowest > tally.alive);
}

static void vote_await_successors(struct vote *vote, const struct shrink_agreement *agreement)
{
    if (vote->awaited_count || vote->impatient ||
        uv_now(&service.loop) >= agreement->restarts_end ||
        vote_passes(vote, vote_tally(vote, agreement, false)) ||
        !vote_passes(vote, vote_tally(vote, agreement, true)))
        return;
    for (uint32_t rank = 0; rank < agreement->size; rank++)
        if (voter_is_missing(&agreement->voters[rank]))
            vote->awaited[vote->awaited_count++] = rank;
}

static void vote_count(struct vote *vote, const struct shrink_agreement *agreement)
{
    bool any_abandoned = vote->impatient = false;
    memset(vote->excluded, 0, agreement->size);
    for (const struct voter *voter = agreement->voters; voter < agreement->voters + agreement->size;
         voter++) {
        if (!voter_asks(voter))
            continue;
        vote->impatient |= voter->impatient;
        any_abandoned |= voter->abandoned;
        for (size_t i = 0; i < voter->exclude_count; i++)
            vote->excluded[voter->exclude[i]] = true;
    }
    vote->count = vote->left_out_count = vote->awaited_count = 0;
    vote->allow_minority = true;
    for (uint32_t rank = 0; rank < agreement->size; rank++) {
        const struct voter *voter = &agreement->voters[rank];
        if (voter_asks(voter) && !vote->excluded[rank]) {
            vote->survivors[vote->count++] = rank;
            vote->allow_minority &= voter->allow_minority;
            continue;
        }
        vote->left_out[vote->left_out_count++] = rank;
        /*
         * A rank that has moved on from a failed communicator will not ask again, so it is awaited
         * only if a rank that asks has moved on too.
         */
        bool expected = voter->presence == RANK_PRESENT
                            ? !voter->abandoned || any_abandoned
                            : voter->presence == RANK_UNHEARD &&
                                  uv_now(&service.loop) < agreement->arrivals_end;
        if (expected && !vote->excluded[rank] && !vote->impatient)
            vote->awaited[vote->awaited_count++] = rank;
    }
    vote_await_successors(vote, agreement);
}

static coll_status vote_refuse(const struct vote *vote, const struct shrink_agreement *agreement,
                               struct vote_tally tally, struct error *err)
{
    static uint32_t global_ranks[MAX_RANKS];
    for (uint32_t i = 0; i < vote->count; i++)
        global_ranks[vote->survivors[i]] = agreement->voters[vote->survivors[i]].global_rank;
    char ranks[160] = "";
    text_append_global_ranks(ranks, sizeof ranks, global_ranks, vote->survivors, vote->count);
    error_format(err, COLL_ERR_NO_QUORUM,
                 "shrink of \"%s\": only %u of the %u ranks that may be alive took part (%s)",
                 agreement->name, vote->count, tally.alive, ranks);
    if (tally.votes < vote->count)
        text_append(err->text, sizeof err->text, ", and an earlier shrink left %u of them out",
                    vote->count - tally.votes);
    text_append(err->text, sizeof err->text, "; the others may have gone on without them");
    if (vote_passes(vote, vote_tally(vote, agreement, true)))
        text_append(err->text, sizeof err->text,
                    "; if their colld has ended, start it again and repeat the shrink");
    return err->status;
}

static uint32_t vote_orphans(const struct vote *vote, const struct shrink_agreement *agreement)
{
    uint32_t orphans = 0;
    for (uint32_t rank = 0; rank < agreement->size; rank++)
        orphans += !vote->excluded[rank] &&
                   (voter_is_missing(&agreement->voters[rank]) || agreement->voters[rank].vouched);
    return orphans;
}

static coll_status vote_conclude(struct vote *vote, const struct shrink_agreement *agreement,
                                 struct error *err)
{
    static struct joiner joiners[MAX_RANKS];
    static uint32_t global_ranks[MAX_RANKS];
    bool numbered = true;
    struct vote_tally tally = vote_tally(vote, agreement, false);
    if (agreement->contested)
        return error_set(err, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": its ranks may belong to two jobs", agreement->name);
    if (!vote_passes(vote, tally))
        return vote_refuse(vote, agreement, tally, err);
    for (uint32_t i = 0; i < vote->count; i++) {
        const struct voter *voter = &agreement->voters[vote->survivors[i]];
        joiners[i] = (struct joiner){.node_conn = voter->voting_node->node_conn,
                                     .join_id = voter->join_id,
                                     .pid = voter->pid};
        global_ranks[i] = voter->global_rank;
        numbered &= voter->numbered;
    }
    if (vote->left_out_count)
        job_open_by_communicator(agreement->id);
    return proposal_form(&(struct proposal){.id = random_id(),
                                            .name = agreement->name,
                                            .joiners = joiners,
                                            .global_ranks = numbered ? global_ranks : NULL,
                                            .size = vote->count,
                                            .left_out = vote->left_out,
                                            .left_out_count = vote->left_out_count,
                                            .orphans = vote_orphans(vote, agreement)},
                         err);
}

static void shrink_agreement_decide(struct shrink_agreement *agreement, struct vote *vote)
{
    struct error err, left_out;
    bool refused = vote_conclude(vote, agreement, &err);
    for (uint32_t rank = 0; rank < agreement->size; rank++) {
        struct voter *voter = &agreement->voters[rank];
        if (!voter_asks(voter))
            continue;
        if (vote->excluded[rank])
            error_format(&left_out, COLL_ERR_NO_QUORUM,
                         "shrink of \"%s\": another rank excluded %s", agreement->name,
                         rank_name(rank, voter->global_rank).text);
        if (refused || vote->excluded[rank])
            node_conn_refuse(voter->voting_node->node_conn, voter->join_id,
                             vote->excluded[rank] ? &left_out : &err);
        voter->answered = voter->join_id;
    }
    agreement->askers = 0;
}

/* The nodes know each other's addresses, so one whose rank asks does the search. */
static void shrink_agreement_search(const struct shrink_agreement *agreement)
{
    static uint32_t ranks[MAX_RANKS];
    Colld__Peer__Missing missing = COLLD__PEER__MISSING__INIT;
    missing.ranks = ranks;
    struct voting_node *searcher = NULL;
    for (uint32_t rank = 0; rank < agreement->size; rank++) {
        const struct voter *voter = &agreement->voters[rank];
        if (voter_is_missing(voter))
            ranks[missing.n_ranks++] = rank;
        else if (!searcher && voter_asks(voter))
            searcher = voter->voting_node;
    }
    if (searcher && missing.n_ranks)
        control_conn_send(&searcher->node_conn->conn, agreement->id, PEER_BODY(MISSING), &missing);
}

static void shrink_agreement_expect_restarts(struct shrink_agreement *agreement)
{
    agreement->restarts_end = uv_now(&service.loop) + 2 * service.config.peer_timeout;
}

static void shrink_agreement_review(struct shrink_agreement *agreement);

static void on_tick(uv_timer_t *timer)
{
    struct shrink_agreement *agreement = CONTAINER_OF(timer, struct shrink_agreement, timer);
    shrink_agreement_review(agreement);
    shrink_agreement_search(agreement);
}

static void shrink_agreement_review(struct shrink_agreement *agreement)
{
    static struct vote vote;
    if (agreement->askers && !uv_is_active((uv_handle_t *)&agreement->timer)) {
        shrink_agreement_expect_restarts(agreement);
        uv_timer_start(&agreement->timer, on_tick, FIRST_SEARCH_MS,
                       service.config.peer_timeout / SEARCHES_PER_TIMEOUT);
    }
    if (agreement->askers) {
        vote_count(&vote, agreement);
        if (vote.awaited_count)
            return;
        shrink_agreement_decide(agreement, &vote);
    }
    uv_timer_stop(&agreement->timer);
}

/* --- Who is there --- */

static void on_closed(uv_handle_t *handle)
{
    struct shrink_agreement *agreement = CONTAINER_OF(handle, struct shrink_agreement, timer);
    for (uint32_t rank = 0; rank < agreement->size; rank++)
        free(agreement->voters[rank].exclude);
    free(agreement);
}

static void shrink_agreement_close(struct shrink_agreement *agreement)
{
    list_remove(&agreement->node);
    uv_close((uv_handle_t *)&agreement->timer, on_closed);
}

static struct shrink_agreement *shrink_agreement_new(uint64_t id, uint32_t size)
{
    struct shrink_agreement *agreement =
        calloc(1, sizeof *agreement + size * sizeof *agreement->voters);
    if (agreement) {
        uv_timer_init(&service.loop, &agreement->timer);
        list_append(&agreements, &agreement->node);
        agreement->id = id;
        agreement->size = size;
    }
    return agreement;
}

static struct shrink_agreement *shrink_agreement_find(uint64_t id)
{
    list_for_each(struct shrink_agreement, agreement, &agreements, node)
        if (agreement->id == id)
            return agreement;
    return NULL;
}

bool shrink_agreement_contest(uint64_t id)
{
    struct shrink_agreement *agreement = shrink_agreement_find(id);
    for (uint32_t rank = 0; agreement && rank < agreement->size; rank++)
        if (agreement->voters[rank].presence != RANK_PRESENT)
            return false;
    return agreement && (agreement->contested = true);
}

static struct voting_node *voting_node_find(const struct node_conn *node_conn, uint64_t id)
{
    struct hash_node *found = hash_table_find(&node_conn->voting_nodes_by_id, id, NULL);
    return found ? CONTAINER_OF(found, struct voting_node, by_id) : NULL;
}

static struct voting_node *voting_node_new(struct node_conn *node_conn,
                                           struct shrink_agreement *agreement)
{
    struct voting_node *voting_node = malloc(sizeof *voting_node);
    if (voting_node) {
        *voting_node = (struct voting_node){.node_conn = node_conn, .agreement = agreement};
        list_append(&node_conn->voting_nodes, &voting_node->of_node_conn);
        hash_table_insert(&node_conn->voting_nodes_by_id, &voting_node->by_id, agreement->id);
        agreement->voting_nodes++;
    }
    return voting_node;
}

static void voter_depart(struct shrink_agreement *agreement, struct voter *voter,
                         enum presence presence)
{
    agreement->askers -= voter_asks(voter);
    voter->presence = presence;
    voter->voting_node = NULL;
}

static void voting_node_free(struct voting_node *voting_node, enum presence presence)
{
    struct shrink_agreement *agreement = voting_node->agreement;
    for (uint32_t rank = 0; rank < agreement->size; rank++)
        if (agreement->voters[rank].voting_node == voting_node)
            voter_depart(agreement, &agreement->voters[rank], presence);
    list_remove(&voting_node->of_node_conn);
    hash_table_remove(&voting_node->node_conn->voting_nodes_by_id, &voting_node->by_id);
    free(voting_node);
    if (--agreement->voting_nodes)
        shrink_agreement_review(agreement);
    else
        shrink_agreement_close(agreement);
}

uint32_t *shrink_agreement_awaited(const struct node_conn *node_conn, uint64_t id, size_t *count)
{
    static struct vote vote;
    const struct voting_node *voting_node = voting_node_find(node_conn, id);
    if (voting_node)
        vote_count(&vote, voting_node->agreement);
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
        shrink_agreement_expect_restarts(voting_node->agreement);
        voting_node_free(voting_node, RANK_CUT_OFF);
    }
}

bool shrink_agreement_create(uint64_t id, const struct joiner *joiners, uint32_t size)
{
    struct shrink_agreement *agreement = shrink_agreement_new(id, size);
    for (uint32_t rank = 0; agreement && rank < size; rank++) {
        struct node_conn *node_conn = joiners[rank].node_conn;
        struct voting_node *voting_node = voting_node_find(node_conn, id);
        if (!voting_node && !(voting_node = voting_node_new(node_conn, agreement))) {
            if (!rank)
                shrink_agreement_close(agreement);
            while (rank--)
                shrink_agreement_dismiss(joiners[rank].node_conn, id);
            return false;
        }
        agreement->voters[rank] =
            (struct voter){.voting_node = voting_node, .presence = RANK_PRESENT};
    }
    return agreement;
}

/* A node may take peer_timeout to miss the coordinator, and about as long to find its way here. */
static struct voting_node *voting_node_admit(struct node_conn *node_conn, uint64_t id,
                                             uint32_t size)
{
    struct shrink_agreement *agreement = shrink_agreement_find(id);
    if (agreement)
        return voting_node_new(node_conn, agreement);
    agreement = shrink_agreement_new(id, size);
    struct voting_node *voting_node = agreement ? voting_node_new(node_conn, agreement) : NULL;
    if (voting_node)
        agreement->arrivals_end = uv_now(&service.loop) + 2 * service.config.peer_timeout;
    else if (agreement)
        shrink_agreement_close(agreement);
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
    struct shrink_agreement *agreement = voting_node->agreement;
    if (rank_state->rank >= agreement->size ||
        !ranks_are_valid(rank_state->exclude, rank_state->n_exclude, agreement->size))
        return false;
    uint32_t *exclude =
        rank_state->n_exclude ? calloc(rank_state->n_exclude, sizeof *exclude) : NULL;
    if (rank_state->n_exclude && !exclude)
        return false;
    if (exclude)
        memcpy(exclude, rank_state->exclude, rank_state->n_exclude * sizeof *exclude);
    struct voter *voter = &agreement->voters[rank_state->rank];
    agreement->askers -= voter_asks(voter);
    free(voter->exclude);
    *voter = (struct voter){.voting_node = rank_state->gone ? NULL : voting_node,
                            .presence = rank_state->gone ? RANK_GONE : RANK_PRESENT,
                            .moved = rank_state->moved,
                            .abandoned = rank_state->abandoned,
                            .descendant = rank_state->descendant,
                            .descendant_size = rank_state->descendant_size,
                            .allow_minority = rank_state->allow_minority,
                            .impatient = rank_state->impatient,
                            .pid = rank_state->pid,
                            .numbered = rank_state->numbered,
                            .global_rank = rank_state->global_rank,
                            .join_id = rank_state->join_id,
                            .answered = voter->answered,
                            .passed_over = voter->passed_over,
                            .exclude = exclude,
                            .exclude_count = rank_state->n_exclude};
    agreement->askers += voter_asks(voter);
    return true;
}

/* What a node knows of other nodes' ranks. Returns false if that is invalid. */
static bool shrink_agreement_take_news(struct shrink_agreement *agreement,
                                       const Colld__Peer__ShrinkState *state)
{
    if (!ranks_are_valid(state->dead, state->n_dead, agreement->size) ||
        !ranks_are_valid(state->lost, state->n_lost, agreement->size) ||
        !ranks_are_valid(state->passed_over, state->n_passed_over, agreement->size) ||
        state->spares > MAX_RANKS)
        return false;
    for (size_t i = 0; i < state->n_lost; i++)
        if (agreement->voters[state->lost[i]].presence == RANK_UNHEARD)
            agreement->voters[state->lost[i]].presence = RANK_CUT_OFF;
    for (size_t i = 0; i < state->n_dead; i++) {
        struct voter *voter = &agreement->voters[state->dead[i]];
        voter->vouched |= voter_is_missing(voter);
        voter->presence = voter_is_missing(voter) ? RANK_GONE : voter->presence;
    }
    for (size_t i = 0; i < state->n_passed_over; i++)
        agreement->voters[state->passed_over[i]].passed_over = true;
    agreement->spares = (uint32_t)max_u64(agreement->spares, state->spares);
    return true;
}

bool shrink_agreement_receive(struct node_conn *node_conn, uint64_t id,
                              const Colld__Peer__ShrinkState *state)
{
    if (state->size > MAX_RANKS || state->n_rank_states > MAX_LOCAL_RANKS)
        return false;
    struct voting_node *voting_node = voting_node_find(node_conn, id);
    if ((!voting_node && !(voting_node = voting_node_admit(node_conn, id, state->size))) ||
        voting_node->agreement->size != state->size ||
        !shrink_agreement_take_news(voting_node->agreement, state))
        return false;
    struct shrink_agreement *agreement = voting_node->agreement;
    text_escape(agreement->name, sizeof agreement->name, state->name);
    bool asks = false, stays = false;
    for (size_t i = 0; i < state->n_rank_states; i++) {
        asks |= state->rank_states[i]->join_id != 0;
        stays |= !state->rank_states[i]->gone;
        if (!voter_update(voting_node, state->rank_states[i]))
            return false;
    }
    if (asks && !node_conn_set_addresses(node_conn, &state->net_address, state->address))
        return false;
    if (stays)
        shrink_agreement_review(agreement);
    else
        voting_node_free(voting_node, RANK_GONE);
    return true;
}
