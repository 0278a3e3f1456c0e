#include "daemon/service/petition.h"

#include "daemon/service/coordinator.h"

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
    free(petition);
}

void petition_free(struct petition *petition)
{
    if (!petition)
        return;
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
    list_remove(&petition->of_uplink);
    petition_attach(petition, service.stopping ? NULL : petition_next_uplink(petition));
}

void petition_note_death(struct petition *petition)
{
    if (petition->host < petition->node_count)
        petition->candidates[petition->host].dead = true;
}

void petition_note_move(struct petition *petition, uint32_t member)
{
    petition->moved[member] = true;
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

void petition_send(struct petition *petition)
{
    static Colld__Peer__Stand stands[MAX_LOCAL_RANKS], *pointers[MAX_LOCAL_RANKS];
    static uint32_t dead[MAX_RANKS];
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
    standing.dead = dead;
    bool asks = false;
    for (; standing.n_stands < roster->board.members; standing.n_stands++) {
        pointers[standing.n_stands] = &stands[standing.n_stands];
        asks |= stand_fill(pointers[standing.n_stands], petition, (uint32_t)standing.n_stands);
    }
    for (uint32_t rank = 0; petition->next && rank < standing.size; rank++)
        if (petition->candidates[roster->placement.node_of[rank]].dead)
            dead[standing.n_dead++] = rank;
    char address[ENDPOINT_TEXT_SIZE];
    if (asks)
        standing.address = (char *)coordinator_address(address);
    if (asks && petition->uplink->peer.remote)
        standing.card = card_to_wire(network_card());
    peer_send(&petition->uplink->peer, roster->id, PEER_BODY(STANDING), &standing);
}
