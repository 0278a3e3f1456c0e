#include "daemon/comm/shrink_client.h"

#include "daemon/cluster/journal.h"
#include "daemon/cluster/successor.h"
#include "daemon/coordinator/coordinator.h"

struct petition *petition_new(struct communicator *communicator, const Colld__Peer__Form *form)
{
    struct petition *petition =
        calloc(1, sizeof *petition + form->n_nodes * sizeof *petition->candidates);
    if (!petition)
        return NULL;
    uv_timer_init(&service.loop, &petition->timer);
    list_init(&petition->of_uplink);
    petition->communicator = communicator;
    petition->host = form->coordinator;
    petition->passed_over = calloc(form->n_node_of_rank, sizeof *petition->passed_over);
    petition->left_out = calloc(form->n_left_out + 1, sizeof *petition->left_out);
    if (!petition->passed_over || !petition->left_out) {
        petition_free(petition);
        return NULL;
    }
    for (; petition->left_out_count < form->n_left_out; petition->left_out_count++)
        petition->left_out[petition->left_out_count] = form->left_out[petition->left_out_count];
    for (; petition->node_count < form->n_nodes; petition->node_count++) {
        uint32_t node = petition->node_count;
        if (!(petition->candidates[node].address = strdup(form->nodes[node]->address))) {
            petition_free(petition);
            return NULL;
        }
    }
    return petition;
}

static void on_closed(uv_handle_t *handle)
{
    struct petition *petition = CONTAINER_OF(handle, struct petition, timer);
    for (uint32_t node = 0; node < petition->node_count; node++)
        free(petition->candidates[node].address);
    free(petition->passed_over);
    free(petition->left_out);
    free(petition);
}

void petition_free(struct petition *petition)
{
    if (!petition)
        return;
    for (uint32_t node = 0; node < petition->node_count; node++)
        successor_query_free(petition->candidates[node].query);
    if (!service.stopping) /* A daemon that stops tells no council. */
        journal_remove(&petition->journal_entry);
    list_remove(&petition->of_uplink);
    uv_close((uv_handle_t *)&petition->timer, on_closed);
}

/* The member's new membership, from when it asks until that has a communicator. */
static struct membership *petition_asker(const struct petition *petition, uint32_t member)
{
    const struct membership *membership = petition->communicator->memberships[member];
    struct membership *asker = membership ? membership->successor : NULL;
    return asker && !asker->communicator ? asker : NULL;
}

static void on_unanswered(uv_timer_t *timer)
{
    petition_move_on(CONTAINER_OF(timer, struct petition, timer));
}

void petition_attach(struct petition *petition, struct uplink *uplink)
{
    bool first = !petition->uplink && !petition->next;
    list_remove(&petition->of_uplink);
    petition->uplink = uplink;
    for (uint32_t member = 0; member < petition->communicator->roster.board.members; member++)
        if (petition_asker(petition, member))
            membership_attach(petition_asker(petition, member), uplink);
    uv_timer_stop(&petition->timer);
    if (!uplink)
        return;
    list_append(&uplink->petitions, &petition->of_uplink);
    if (first) /* The coordinator knows where everyone starts. */
        return;
    uv_timer_start(&petition->timer, on_unanswered, service.config.peer_timeout / 2, 0);
    petition_send(petition);
}

/* After all who listen comes this node alone. */
static struct uplink *petition_next_uplink(struct petition *petition)
{
    const struct communicator *communicator = petition->communicator;
    struct uplink *uplink = NULL;
    struct fault ignored;
    while (!uplink && petition->next <= petition->node_count) {
        uint32_t node = petition->host = petition->next++;
        if (node == petition->node_count)
            uplink = uplink_get("", &ignored);
        else if (node != communicator->coordinator_node && *petition->candidates[node].address)
            uplink = uplink_get(petition->candidates[node].address, &ignored);
    }
    return uplink;
}

void petition_move_on(struct petition *petition)
{
    if (petition->host < petition->node_count)
        petition->candidates[petition->host].lost = true;
    list_remove(&petition->of_uplink);
    petition_attach(petition, service.stopping ? NULL : petition_next_uplink(petition));
}

static void on_successor(void *context, uint32_t node, bool vouched)
{
    struct petition *petition = context;
    struct candidate *candidate = &petition->candidates[node];
    successor_query_free(candidate->query);
    candidate->query = NULL;
    candidate->dead |= vouched;
    if (vouched)
        petition_send(petition);
}

bool petition_ask_successors(struct petition *petition, const Colld__Peer__Missing *missing)
{
    const struct roster *roster = &petition->communicator->roster;
    for (size_t i = 0; i < missing->n_ranks; i++) {
        if (missing->ranks[i] >= roster->placement.size)
            return false;
        uint32_t node = roster->placement.node_of[missing->ranks[i]];
        struct candidate *candidate = &petition->candidates[node];
        if (!candidate->query && *candidate->address)
            candidate->query =
                successor_ask(candidate->address, roster->id, node, on_successor, petition);
    }
    return true;
}

void petition_note_start(struct petition *petition)
{
    const struct roster *roster = &petition->communicator->roster;
    if (petition->node_count > 1)
        petition->journal_entry = journal_add(roster->id, roster->self);
}

void petition_note_proposal(struct petition *petition)
{
    journal_remove(&petition->journal_entry);
}

void petition_note_move(struct petition *petition, uint32_t member)
{
    petition_note_proposal(petition);
    petition->moved[member] = true;
}

void petition_note_rival(struct petition *petition, const struct petition *rival)
{
    uint32_t size = petition->communicator->roster.placement.size;
    uint32_t rival_size = rival->communicator->roster.placement.size;
    for (size_t i = 0; i < rival->left_out_count; i++)
        if (rival->left_out[i] < size)
            petition->passed_over[rival->left_out[i]] = true;
    if (rival_size > size + petition->spares)
        petition->spares = rival_size - size;
}

static bool stand_fill(Colld__Peer__Stand *stand, const struct petition *petition, uint32_t member)
{
    const struct communicator *communicator = petition->communicator;
    const struct membership *asker = petition_asker(petition, member);
    colld__peer__stand__init(stand);
    stand->rank = roster_rank(&communicator->roster, member);
    stand->pid = communicator->roster.pids[stand->rank];
    stand->gone = !communicator->memberships[member];
    stand->moved = petition->moved[member];
    if (asker) {
        stand->ticket = asker->handle;
        stand->n_exclude = asker->exclude_count;
        stand->exclude = asker->exclude;
        stand->allow_minority = asker->allow_minority;
        stand->impatient = asker->impatient;
    }
    return asker;
}

static void standing_add_news(Colld__Peer__Standing *standing, const struct petition *petition)
{
    static uint32_t dead[MAX_RANKS], lost[MAX_RANKS], passed_over[MAX_RANKS];
    const struct placement *placement = &petition->communicator->roster.placement;
    standing->dead = dead;
    standing->lost = lost;
    standing->passed_over = passed_over;
    standing->spares = petition->spares;
    for (uint32_t rank = 0; rank < placement->size; rank++) {
        const struct candidate *node = &petition->candidates[placement->node_of[rank]];
        if (node->dead)
            dead[standing->n_dead++] = rank;
        else if (node->lost)
            lost[standing->n_lost++] = rank;
        if (petition->passed_over[rank])
            passed_over[standing->n_passed_over++] = rank;
    }
}

void petition_send(struct petition *petition)
{
    static Colld__Peer__Stand stands[MAX_LOCAL_RANKS], *pointers[MAX_LOCAL_RANKS];
    if (!petition || !petition->uplink || !uplink_is_ready(petition->uplink))
        return;
    uv_timer_stop(&petition->timer);
    struct communicator *communicator = petition->communicator;
    struct roster *roster = &communicator->roster;
    Colld__Peer__Standing standing = COLLD__PEER__STANDING__INIT;
    standing.size = roster->placement.size;
    standing.name = roster->name;
    standing.failed = communicator->fault.status;
    standing.stands = pointers;
    standing_add_news(&standing, petition);
    bool asks = false;
    for (; standing.n_stands < roster->board.members; standing.n_stands++) {
        pointers[standing.n_stands] = &stands[standing.n_stands];
        asks |= stand_fill(pointers[standing.n_stands], petition, (uint32_t)standing.n_stands);
    }
    char address[ENDPOINT_TEXT_SIZE];
    if (asks)
        standing.address = (char *)coordinator_address(address);
    if (asks && petition->uplink->peer.remote)
        standing.card = card_to_wire(network_card());
    peer_send(&petition->uplink->peer, roster->id, PEER_BODY(STANDING), &standing);
}
