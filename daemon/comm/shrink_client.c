#include "daemon/comm/shrink_client.h"

#include "daemon/cluster/advertise.h"
#include "daemon/cluster/journal.h"
#include "daemon/cluster/successor.h"

struct shrink_client *shrink_client_new(struct communicator *communicator,
                                        const Colld__Peer__Form *form)
{
    struct shrink_client *client =
        calloc(1, sizeof *client + form->n_nodes * sizeof *client->candidates);
    if (!client)
        return NULL;
    uv_timer_init(&service.loop, &client->timer);
    list_init(&client->of_coord_conn);
    client->communicator = communicator;
    client->host = form->coordinator;
    client->orphans = form->orphans;
    client->passed_over = calloc(form->n_node_of_rank, sizeof *client->passed_over);
    client->left_out = calloc(form->n_left_out + 1, sizeof *client->left_out);
    client->members = calloc(form->n_join_ids, sizeof *client->members);
    if (!client->members || !client->passed_over || !client->left_out) {
        shrink_client_free(client);
        return NULL;
    }
    for (; client->left_out_count < form->n_left_out; client->left_out_count++)
        client->left_out[client->left_out_count] = form->left_out[client->left_out_count];
    for (; client->node_count < form->n_nodes; client->node_count++) {
        uint32_t node = client->node_count;
        client->candidates[node].daemon = form->nodes[node]->daemon;
        if (!(client->candidates[node].address = strdup(form->nodes[node]->address))) {
            shrink_client_free(client);
            return NULL;
        }
    }
    return client;
}

static void on_closed(uv_handle_t *handle)
{
    struct shrink_client *client = CONTAINER_OF(handle, struct shrink_client, timer);
    for (uint32_t node = 0; node < client->node_count; node++)
        free(client->candidates[node].address);
    free(client->members);
    free(client->passed_over);
    free(client->left_out);
    free(client);
}

void shrink_client_free(struct shrink_client *client)
{
    if (!client)
        return;
    for (uint32_t node = 0; node < client->node_count; node++)
        successor_query_free(client->candidates[node].query);
    if (!service.stopping) /* A daemon that stops tells no shrink agreement. */
        journal_remove(&client->journal_entry);
    list_remove(&client->of_coord_conn);
    uv_close((uv_handle_t *)&client->timer, on_closed);
}

/* The member's new membership, from when it asks until that has a communicator. */
static struct membership *shrink_client_asker(const struct shrink_client *client, uint32_t member)
{
    const struct membership *membership = client->communicator->memberships[member];
    struct membership *asker = membership ? membership->shrinking_to : NULL;
    return asker && !asker->communicator ? asker : NULL;
}

static void on_unanswered(uv_timer_t *timer)
{
    shrink_client_move_on(CONTAINER_OF(timer, struct shrink_client, timer));
}

void shrink_client_attach(struct shrink_client *client, struct coord_conn *coord_conn)
{
    bool first = !client->coord_conn && !client->next;
    list_remove(&client->of_coord_conn);
    client->coord_conn = coord_conn;
    for (uint32_t member = 0; member < client->communicator->rank_map.shm.members; member++)
        if (shrink_client_asker(client, member))
            membership_attach(shrink_client_asker(client, member), coord_conn);
    uv_timer_stop(&client->timer);
    if (!coord_conn)
        return;
    list_append(&coord_conn->shrink_clients, &client->of_coord_conn);
    if (first) /* The coordinator already knows the initial state. */
        return;
    uv_timer_start(&client->timer, on_unanswered, service.config.peer_timeout / 2, 0);
    shrink_client_send(client);
}

/* Tries each node that listens, and in the end this daemon's own coordinator. */
static struct coord_conn *shrink_client_next_coord_conn(struct shrink_client *client)
{
    struct coord_conn *coord_conn = NULL;
    struct error ignored;
    while (!coord_conn && client->next <= client->node_count) {
        uint32_t node = client->host = client->next++;
        if (node == client->node_count)
            coord_conn = coord_conn_get("", &ignored);
        else if (!client->candidates[node].lost && *client->candidates[node].address)
            coord_conn = coord_conn_get_to(client->candidates[node].address,
                                           client->candidates[node].daemon, &ignored);
    }
    return coord_conn;
}

void shrink_client_move_on(struct shrink_client *client)
{
    if (client->host < client->node_count)
        client->candidates[client->host].lost = true;
    list_remove(&client->of_coord_conn);
    shrink_client_attach(client, service.stopping ? NULL : shrink_client_next_coord_conn(client));
    takeover_continue(client->communicator);
}

static void on_successor(void *context, uint32_t node, bool vouched)
{
    struct shrink_client *client = context;
    struct shrink_candidate *candidate = &client->candidates[node];
    successor_query_free(candidate->query);
    candidate->query = NULL;
    candidate->dead |= vouched;
    if (vouched)
        shrink_client_send(client);
}

bool shrink_client_ask_successors(struct shrink_client *client, const Colld__Peer__Missing *missing)
{
    const struct rank_map *rank_map = &client->communicator->rank_map;
    for (size_t i = 0; i < missing->n_ranks; i++) {
        if (missing->ranks[i] >= rank_map->placement.size)
            return false;
        uint32_t node = rank_map->placement.node_of[missing->ranks[i]];
        struct shrink_candidate *candidate = &client->candidates[node];
        if (!candidate->query && *candidate->address)
            candidate->query =
                successor_ask(candidate->address, rank_map->id, node, on_successor, client);
    }
    return true;
}

void shrink_client_note_start(struct shrink_client *client)
{
    const struct rank_map *rank_map = &client->communicator->rank_map;
    if (client->node_count > 1)
        client->journal_entry = journal_add(rank_map->id, rank_map->self);
}

void shrink_client_note_proposal(struct shrink_client *client)
{
    journal_remove(&client->journal_entry);
}

void shrink_client_note_move(struct shrink_client *client, uint32_t member)
{
    shrink_client_note_proposal(client);
    client->members[member].moved = true;
    client->communicator->rank_map.shm.rank_blocks[member].standing |= STANDING_MOVED;
    client->members[member].abandoned |= client->communicator->err.status != COLL_OK;
}

void shrink_client_note_descendant(struct shrink_client *client, uint32_t member,
                                   const struct communicator *descendant)
{
    client->members[member].descendant = descendant->rank_map.id;
    client->members[member].descendant_size = descendant->rank_map.placement.size;
}

void shrink_client_note_rival(struct shrink_client *client, const struct shrink_client *rival)
{
    const struct shm *shm = &client->communicator->rank_map.shm;
    uint32_t size = shm->size;
    uint32_t rival_size = rival->communicator->rank_map.placement.size;
    for (size_t i = 0; i < rival->left_out_count; i++)
        if (rival->left_out[i] < size)
            client->passed_over[rival->left_out[i]] = true;
    if (rival_size > size + client->spares)
        client->spares = rival_size - size;
    /* The next daemon would not know who may still vote in this one. */
    for (uint32_t rank = 0; client->node_count == 1 && rank < size; rank++)
        shm->rank_blocks[rank].standing |= client->passed_over[rank] ? STANDING_PASSED_OVER : 0;
    shm->header->final = true;
}

static bool rank_state_fill(Colld__Peer__RankState *rank_state, const struct shrink_client *client,
                            uint32_t member)
{
    const struct communicator *communicator = client->communicator;
    const struct membership *asker = shrink_client_asker(client, member);
    colld__peer__rank_state__init(rank_state);
    rank_state->rank = rank_map_rank(&communicator->rank_map, member);
    rank_state->pid = communicator->rank_map.pids[rank_state->rank];
    rank_state->numbered = communicator->rank_map.global_ranks != NULL;
    rank_state->global_rank = global_rank(communicator->rank_map.global_ranks, rank_state->rank);
    rank_state->gone = communicator_lacks(communicator, member);
    rank_state->moved = client->members[member].moved;
    rank_state->abandoned = client->members[member].abandoned;
    rank_state->descendant = client->members[member].descendant;
    rank_state->descendant_size = client->members[member].descendant_size;
    if (asker) {
        rank_state->join_id = asker->handle;
        rank_state->n_exclude = asker->shrink.exclude_count;
        rank_state->exclude = asker->shrink.exclude;
        rank_state->allow_minority = asker->shrink.allow_minority;
        rank_state->impatient = asker->shrink.impatient;
    }
    return asker;
}

static void shrink_state_add_news(Colld__Peer__ShrinkState *state,
                                  const struct shrink_client *client)
{
    static uint32_t dead[MAX_RANKS], lost[MAX_RANKS], passed_over[MAX_RANKS];
    const struct placement *placement = &client->communicator->rank_map.placement;
    state->dead = dead;
    state->lost = lost;
    state->passed_over = passed_over;
    state->spares = client->spares;
    for (uint32_t rank = 0; rank < placement->size; rank++) {
        const struct shrink_candidate *node = &client->candidates[placement->node_of[rank]];
        if (node->dead)
            dead[state->n_dead++] = rank;
        else if (node->lost)
            lost[state->n_lost++] = rank;
        if (client->passed_over[rank])
            passed_over[state->n_passed_over++] = rank;
    }
}

void shrink_client_send(struct shrink_client *client)
{
    static Colld__Peer__RankState rank_states[MAX_LOCAL_RANKS], *pointers[MAX_LOCAL_RANKS];
    if (!client || !client->coord_conn || !coord_conn_is_ready(client->coord_conn))
        return;
    uv_timer_stop(&client->timer);
    struct communicator *communicator = client->communicator;
    struct rank_map *rank_map = &communicator->rank_map;
    Colld__Peer__ShrinkState state = COLLD__PEER__SHRINK_STATE__INIT;
    state.size = rank_map->placement.size;
    state.name = rank_map->name;
    state.rank_states = pointers;
    shrink_state_add_news(&state, client);
    bool asks = false;
    for (; state.n_rank_states < rank_map->shm.members; state.n_rank_states++) {
        pointers[state.n_rank_states] = &rank_states[state.n_rank_states];
        asks |=
            rank_state_fill(pointers[state.n_rank_states], client, (uint32_t)state.n_rank_states);
    }
    char address[HOST_PORT_TEXT_SIZE];
    if (asks)
        state.address = (char *)advertised_address(address);
    if (asks && client->coord_conn->conn.remote)
        state.net_address = net_address_to_wire(network_address());
    control_conn_send(&client->coord_conn->conn, rank_map->id, PEER_BODY(SHRINK_STATE), &state);
}
