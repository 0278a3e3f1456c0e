#include "daemon/comm/takeover.h"

#include "base/text.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/comm/stall.h"

static bool node_has_ranks(const struct communicator *communicator, uint32_t node)
{
    const struct placement *placement = &communicator->rank_map.placement;
    for (uint32_t i = 0; node < placement->node_count && i < placement_members(placement, node);
         i++)
        if (!communicator->takeover.left[placement_ranks(placement, node)[i]])
            return true;
    return false;
}

/* A node with ranks that cannot be reached, or the count of nodes if there is none. */
static uint32_t takeover_obstacle(const struct communicator *communicator)
{
    const struct shrink_client *client = communicator->shrink_client;
    bool alone = !client->coord_conn || client->host == client->node_count;
    uint32_t node = 0;
    for (; node < client->node_count; node++)
        if ((client->candidates[node].lost || (alone && node != communicator->rank_map.self)) &&
            node_has_ranks(communicator, node))
            break;
    return node;
}

bool takeover_is_possible(const struct communicator *communicator)
{
    const struct shrink_client *client = communicator->shrink_client;
    return communicator->started && client->coord_conn &&
           takeover_obstacle(communicator) == client->node_count;
}

static void takeover_ask(struct communicator *communicator)
{
    static uint32_t staying[MAX_RANKS];
    struct rank_map *rank_map = &communicator->rank_map;
    communicator->takeover.phase = TAKEOVER_ASKED;
    communicator->coordinator_node = communicator->shrink_client->host;
    communicator->coord_conn = communicator->shrink_client->coord_conn;
    list_append(&communicator->coord_conn->communicators, &communicator->of_coord_conn);
    Colld__Peer__Adopt adopt = COLLD__PEER__ADOPT__INIT;
    adopt.name = rank_map->name;
    adopt.self = rank_map->self;
    adopt.n_node_of_rank = rank_map->placement.size;
    adopt.node_of_rank = rank_map->placement.node_of;
    adopt.n_global_of_rank = rank_map->global_ranks ? rank_map->placement.size : 0;
    adopt.global_of_rank = rank_map->global_ranks;
    adopt.staying = staying;
    for (uint32_t node = 0; node < rank_map->placement.node_count; node++)
        if (node_has_ranks(communicator, node))
            staying[adopt.n_staying++] = node;
    communicator_tell(communicator, PEER_BODY(ADOPT), &adopt);
    if (communicator->err.status)
        control_conn_send_failure(&communicator->coord_conn->conn, rank_map->id,
                                  &communicator->err);
}

static void takeover_give_up(struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    uint32_t node = takeover_obstacle(communicator);
    struct error err;
    error_format(&err, COLL_ERR_PEER_LOST, "\"%s\": lost the coordinating daemon", rank_map->name);
    if (node < rank_map->placement.node_count) {
        text_append(err.text, sizeof err.text, ", and cannot reach node %s, with ",
                    rank_map->nodes[node].name);
        text_append_global_ranks(err.text, sizeof err.text, rank_map->global_ranks,
                                 placement_ranks(&rank_map->placement, node),
                                 placement_members(&rank_map->placement, node));
    }
    communicator->takeover.phase = TAKEOVER_NONE;
    communicator_fail(communicator, &err, false);
    communicator_release(communicator);
}

void takeover_continue(struct communicator *communicator)
{
    if (communicator->takeover.phase != TAKEOVER_CONNECTING)
        return;
    if (!takeover_is_possible(communicator))
        takeover_give_up(communicator);
    else if (coord_conn_is_ready(communicator->shrink_client->coord_conn))
        takeover_ask(communicator);
}

/* Whether the coordinator may not yet have told the other nodes all that this one has told it. */
static bool takeover_has_news(const struct communicator *communicator)
{
    const struct takeover *takeover = &communicator->takeover;
    bool any = takeover->failure_sent;
    for (uint32_t member = 0; member < communicator->rank_map.shm.members; member++)
        any |= takeover->leaves[member] && !takeover->left[takeover->leaves[member]->rank];
    return any && !takeover->failure_heard;
}

void takeover_linger(struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    if (!communicator->coord_conn || !communicator->started || !takeover_has_news(communicator) ||
        node_has_ranks(communicator, communicator->coordinator_node))
        return;
    for (uint32_t node = 0; node < rank_map->placement.node_count; node++) {
        if (node != rank_map->self && node_has_ranks(communicator, node)) {
            communicator->takeover.phase = TAKEOVER_LINGERING;
            communicator->staying++;
            return;
        }
    }
}

void takeover_note_leaves(struct communicator *communicator)
{
    if (communicator->takeover.phase == TAKEOVER_LINGERING && !takeover_has_news(communicator))
        takeover_end(communicator);
}

void takeover_begin(struct communicator *communicator)
{
    communicator->staying += communicator->takeover.phase == TAKEOVER_NONE;
    communicator->takeover.phase = TAKEOVER_CONNECTING;
    takeover_continue(communicator);
}

void takeover_end(struct communicator *communicator)
{
    struct takeover *takeover = &communicator->takeover;
    if (takeover->phase == TAKEOVER_NONE)
        return;
    bool repeats = takeover->phase == TAKEOVER_ASKED;
    takeover->phase = TAKEOVER_NONE;
    for (uint32_t member = 0; member < communicator->rank_map.shm.members; member++)
        if (repeats && takeover->leaves[member])
            communicator_tell_leave(communicator, takeover->leaves[member]);
    if (repeats && communicator->has_passed) /* What the other nodes found is lost. */
        communicator_tell_passed(communicator, true);
    if (repeats && takeover->timeout.ms && !communicator->err.status)
        stall_time_out(communicator, takeover->timeout.member, takeover->timeout.op_queue,
                       takeover->timeout.ms);
    communicator_release(communicator);
}
