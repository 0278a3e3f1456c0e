#include "daemon/coordinator/adoption.h"

#include "base/text.h"
#include "daemon/coordinator/coord_comm.h"
#include "daemon/core/log.h"

/* The first node that is still awaited, or the count of nodes. */
static uint32_t adoption_awaited(const struct coord_comm *comm)
{
    uint32_t node = 0;
    while (node < comm->placement.node_count &&
           (!comm->comm_nodes[node].expected || comm->comm_nodes[node].prepared))
        node++;
    return node;
}

static void on_overdue(uv_timer_t *timer)
{
    struct coord_comm *comm = CONTAINER_OF(timer, struct coord_comm, adoption_timer);
    char ranks[160] = "";
    coord_comm_describe_ranks(comm, adoption_awaited(comm), ranks, sizeof ranks);
    struct error err;
    error_format(&err, COLL_ERR_PEER_LOST,
                 "\"%s\": lost the coordinating daemon, and the node with %s has not come to node "
                 "%s, which took its place",
                 comm->name, ranks, service.node);
    coord_comm_fail(comm, &err);
    coord_comm_close_if_unused(comm);
}

static bool adopt_is_valid(const Colld__Peer__Adopt *adopt, const struct placement *placement)
{
    for (size_t i = 0; i < adopt->n_staying; i++)
        if (adopt->staying[i] >= placement->node_count)
            return false;
    return adopt->self < placement->node_count &&
           (!adopt->n_global_of_rank || adopt->n_global_of_rank == placement->size);
}

static struct coord_comm *adoption_begin(uint64_t id, const Colld__Peer__Adopt *adopt)
{
    struct placement placement;
    if (!adopt->n_node_of_rank || adopt->n_node_of_rank > MAX_RANKS ||
        !placement_init(&placement, adopt->node_of_rank, (uint32_t)adopt->n_node_of_rank))
        return NULL;
    struct coord_comm *comm =
        adopt_is_valid(adopt, &placement)
            ? calloc(1, sizeof *comm + placement.node_count * sizeof *comm->comm_nodes)
            : NULL;
    if (!comm) {
        placement_clear(&placement);
        return NULL;
    }
    comm->id = id;
    comm->placement = placement;
    text_escape(comm->name, sizeof comm->name, adopt->name);
    coord_comm_open(comm, adopt->n_global_of_rank ? adopt->global_of_rank : NULL);
    log_line(LOG_NOTICE, "taking over \"%s\", which has lost its coordinator", comm->name);
    return comm;
}

/* A node may take peer_timeout to miss the coordinator, and about as long to find its way here. */
static void adoption_review(struct coord_comm *comm)
{
    if (adoption_awaited(comm) == comm->placement.node_count) {
        uv_timer_stop(&comm->adoption_timer);
        coord_comm_tell(comm, NULL, PEER_BODY(START),
                        &(Colld__Peer__Start)COLLD__PEER__START__INIT);
    } else if (!uv_is_active((uv_handle_t *)&comm->adoption_timer)) {
        uv_timer_start(&comm->adoption_timer, on_overdue, 2 * service.config.peer_timeout, 0);
        uv_unref((uv_handle_t *)&comm->adoption_timer);
    }
}

bool adoption_receive(struct node_conn *node_conn, uint64_t id, const Colld__Peer__Adopt *adopt)
{
    struct coord_comm *comm = coord_comm_find(id);
    if ((!comm && !(comm = adoption_begin(id, adopt))) ||
        !adopt_is_valid(adopt, &comm->placement) || comm->comm_nodes[adopt->self].node_conn)
        return false;
    coord_comm_add_node(comm, adopt->self, node_conn)->prepared = true;
    for (size_t i = 0; i < adopt->n_staying; i++)
        comm->comm_nodes[adopt->staying[i]].expected = true;
    if (comm->verdict.status)
        control_conn_send_failure(&node_conn->conn, id, &comm->verdict);
    adoption_review(comm);
    return true;
}
