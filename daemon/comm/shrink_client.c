#include "daemon/comm/shrink_client.h"

#include "daemon/cluster/advertise.h"
#include "daemon/cluster/journal.h"
#include "daemon/cluster/successor.h"

struct shrink_client *shrink_client_new(struct communicator *communicator,
                                        const Colld__Peer__Form *form)
{
    struct shrink_client *shrink_client =
        calloc(1, sizeof *shrink_client + form->n_nodes * sizeof *shrink_client->candidates);
    if (!shrink_client)
        return NULL;
    uv_timer_init(&service.loop, &shrink_client->timer);
    list_init(&shrink_client->of_coord_conn);
    shrink_client->communicator = communicator;
    shrink_client->host = form->coordinator;
    shrink_client->passed_over = calloc(form->n_node_of_rank, sizeof *shrink_client->passed_over);
    shrink_client->left_out = calloc(form->n_left_out + 1, sizeof *shrink_client->left_out);
    if (!shrink_client->passed_over || !shrink_client->left_out) {
        shrink_client_free(shrink_client);
        return NULL;
    }
    for (; shrink_client->left_out_count < form->n_left_out; shrink_client->left_out_count++)
        shrink_client->left_out[shrink_client->left_out_count] =
            form->left_out[shrink_client->left_out_count];
    for (; shrink_client->node_count < form->n_nodes; shrink_client->node_count++) {
        uint32_t node = shrink_client->node_count;
        if (!(shrink_client->candidates[node].address = strdup(form->nodes[node]->address))) {
            shrink_client_free(shrink_client);
            return NULL;
        }
    }
    return shrink_client;
}

static void on_closed(uv_handle_t *handle)
{
    struct shrink_client *shrink_client = CONTAINER_OF(handle, struct shrink_client, timer);
    for (uint32_t node = 0; node < shrink_client->node_count; node++)
        free(shrink_client->candidates[node].address);
    free(shrink_client->passed_over);
    free(shrink_client->left_out);
    free(shrink_client);
}

void shrink_client_free(struct shrink_client *shrink_client)
{
    if (!shrink_client)
        return;
    for (uint32_t node = 0; node < shrink_client->node_count; node++)
        successor_query_free(shrink_client->candidates[node].query);
    if (!service.stopping) /* A daemon that stops tells no shrink agreement. */
        journal_remove(&shrink_client->journal_entry);
    list_remove(&shrink_client->of_coord_conn);
    uv_close((uv_handle_t *)&shrink_client->timer, on_closed);
}

/* The member's new membership, from when it asks until that has a communicator. */
static struct membership *shrink_client_asker(const struct shrink_client *shrink_client,
                                              uint32_t member)
{
    const struct membership *membership = shrink_client->communicator->memberships[member];
    struct membership *asker = membership ? membership->shrinking_to : NULL;
    return asker && !asker->communicator ? asker : NULL;
}

static void on_unanswered(uv_timer_t *timer)
{
    shrink_client_move_on(CONTAINER_OF(timer, struct shrink_client, timer));
}

void shrink_client_attach(struct shrink_client *shrink_client, struct coord_conn *coord_conn)
{
    bool first = !shrink_client->coord_conn && !shrink_client->next;
    list_remove(&shrink_client->of_coord_conn);
    shrink_client->coord_conn = coord_conn;
    for (uint32_t member = 0; member < shrink_client->communicator->rank_map.shm.members; member++)
        if (shrink_client_asker(shrink_client, member))
            membership_attach(shrink_client_asker(shrink_client, member), coord_conn);
    uv_timer_stop(&shrink_client->timer);
    if (!coord_conn)
        return;
    list_append(&coord_conn->shrink_clients, &shrink_client->of_coord_conn);
    if (first) /* The coordinator knows where everyone starts. */
        return;
    uv_timer_start(&shrink_client->timer, on_unanswered, service.config.peer_timeout / 2, 0);
    shrink_client_send(shrink_client);
}

/* After all who listen comes this node alone. */
static struct coord_conn *shrink_client_next_coord_conn(struct shrink_client *shrink_client)
{
    const struct communicator *communicator = shrink_client->communicator;
    struct coord_conn *coord_conn = NULL;
    struct error ignored;
    while (!coord_conn && shrink_client->next <= shrink_client->node_count) {
        uint32_t node = shrink_client->host = shrink_client->next++;
        if (node == shrink_client->node_count)
            coord_conn = coord_conn_get("", &ignored);
        else if (node != communicator->coordinator_node && *shrink_client->candidates[node].address)
            coord_conn = coord_conn_get(shrink_client->candidates[node].address, &ignored);
    }
    return coord_conn;
}

void shrink_client_move_on(struct shrink_client *shrink_client)
{
    if (shrink_client->host < shrink_client->node_count)
        shrink_client->candidates[shrink_client->host].lost = true;
    list_remove(&shrink_client->of_coord_conn);
    shrink_client_attach(shrink_client,
                         service.stopping ? NULL : shrink_client_next_coord_conn(shrink_client));
}

static void on_successor(void *context, uint32_t node, bool vouched)
{
    struct shrink_client *shrink_client = context;
    struct candidate *candidate = &shrink_client->candidates[node];
    successor_query_free(candidate->query);
    candidate->query = NULL;
    candidate->dead |= vouched;
    if (vouched)
        shrink_client_send(shrink_client);
}

bool shrink_client_ask_successors(struct shrink_client *shrink_client,
                                  const Colld__Peer__Missing *missing)
{
    const struct rank_map *rank_map = &shrink_client->communicator->rank_map;
    for (size_t i = 0; i < missing->n_ranks; i++) {
        if (missing->ranks[i] >= rank_map->placement.size)
            return false;
        uint32_t node = rank_map->placement.node_of[missing->ranks[i]];
        struct candidate *candidate = &shrink_client->candidates[node];
        if (!candidate->query && *candidate->address)
            candidate->query =
                successor_ask(candidate->address, rank_map->id, node, on_successor, shrink_client);
    }
    return true;
}

void shrink_client_note_start(struct shrink_client *shrink_client)
{
    const struct rank_map *rank_map = &shrink_client->communicator->rank_map;
    if (shrink_client->node_count > 1)
        shrink_client->journal_entry = journal_add(rank_map->id, rank_map->self);
}

void shrink_client_note_proposal(struct shrink_client *shrink_client)
{
    journal_remove(&shrink_client->journal_entry);
}

void shrink_client_note_move(struct shrink_client *shrink_client, uint32_t member)
{
    shrink_client_note_proposal(shrink_client);
    shrink_client->moved[member] = true;
}

void shrink_client_note_rival(struct shrink_client *shrink_client,
                              const struct shrink_client *rival)
{
    uint32_t size = shrink_client->communicator->rank_map.placement.size;
    uint32_t rival_size = rival->communicator->rank_map.placement.size;
    for (size_t i = 0; i < rival->left_out_count; i++)
        if (rival->left_out[i] < size)
            shrink_client->passed_over[rival->left_out[i]] = true;
    if (rival_size > size + shrink_client->spares)
        shrink_client->spares = rival_size - size;
}

static bool rank_state_fill(Colld__Peer__RankState *rank_state,
                            const struct shrink_client *shrink_client, uint32_t member)
{
    const struct communicator *communicator = shrink_client->communicator;
    const struct membership *asker = shrink_client_asker(shrink_client, member);
    colld__peer__rank_state__init(rank_state);
    rank_state->rank = rank_map_rank(&communicator->rank_map, member);
    rank_state->pid = communicator->rank_map.pids[rank_state->rank];
    rank_state->gone = !communicator->memberships[member];
    rank_state->moved = shrink_client->moved[member];
    if (asker) {
        rank_state->join_id = asker->handle;
        rank_state->n_exclude = asker->shrink.exclude_count;
        rank_state->exclude = asker->shrink.exclude;
        rank_state->allow_minority = asker->shrink.allow_minority;
        rank_state->impatient = asker->shrink.impatient;
    }
    return asker;
}

static void shrink_state_add_news(Colld__Peer__ShrinkState *shrink_state,
                                  const struct shrink_client *shrink_client)
{
    static uint32_t dead[MAX_RANKS], lost[MAX_RANKS], passed_over[MAX_RANKS];
    const struct placement *placement = &shrink_client->communicator->rank_map.placement;
    shrink_state->dead = dead;
    shrink_state->lost = lost;
    shrink_state->passed_over = passed_over;
    shrink_state->spares = shrink_client->spares;
    for (uint32_t rank = 0; rank < placement->size; rank++) {
        const struct candidate *node = &shrink_client->candidates[placement->node_of[rank]];
        if (node->dead)
            dead[shrink_state->n_dead++] = rank;
        else if (node->lost)
            lost[shrink_state->n_lost++] = rank;
        if (shrink_client->passed_over[rank])
            passed_over[shrink_state->n_passed_over++] = rank;
    }
}

void shrink_client_send(struct shrink_client *shrink_client)
{
    static Colld__Peer__RankState rank_states[MAX_LOCAL_RANKS], *pointers[MAX_LOCAL_RANKS];
    if (!shrink_client || !shrink_client->coord_conn ||
        !coord_conn_is_ready(shrink_client->coord_conn))
        return;
    uv_timer_stop(&shrink_client->timer);
    struct communicator *communicator = shrink_client->communicator;
    struct rank_map *rank_map = &communicator->rank_map;
    Colld__Peer__ShrinkState shrink_state = COLLD__PEER__SHRINK_STATE__INIT;
    shrink_state.size = rank_map->placement.size;
    shrink_state.name = rank_map->name;
    shrink_state.failed = communicator->err.status;
    shrink_state.rank_states = pointers;
    shrink_state_add_news(&shrink_state, shrink_client);
    bool asks = false;
    for (; shrink_state.n_rank_states < rank_map->shm.members; shrink_state.n_rank_states++) {
        pointers[shrink_state.n_rank_states] = &rank_states[shrink_state.n_rank_states];
        asks |= rank_state_fill(pointers[shrink_state.n_rank_states], shrink_client,
                                (uint32_t)shrink_state.n_rank_states);
    }
    char address[HOST_PORT_TEXT_SIZE];
    if (asks)
        shrink_state.address = (char *)advertised_address(address);
    if (asks && shrink_client->coord_conn->conn.remote)
        shrink_state.net_address = net_address_to_wire(network_net_address());
    control_conn_send(&shrink_client->coord_conn->conn, rank_map->id, PEER_BODY(SHRINK_STATE),
                      &shrink_state);
}
