#include "daemon/coordinator/coord_comm.h"

#include "base/text.h"
#include "daemon/coordinator/backlog_relay.h"
#include "daemon/coordinator/job.h"
#include "daemon/coordinator/name_guard.h"

static struct list coord_comms = {&coord_comms, &coord_comms};

void coord_comm_tell(struct coord_comm *comm, const struct comm_node *except,
                     Colld__Peer__Message__BodyCase body_case, const void *body)
{
    for (uint32_t node = 0; node < comm->placement.node_count; node++) {
        struct comm_node *comm_node = &comm->comm_nodes[node];
        if (comm_node != except && comm_node->node_conn)
            control_conn_send(&comm_node->node_conn->conn, comm->id, body_case, body);
    }
}

void coord_comm_fail(struct coord_comm *comm, const struct error *err)
{
    if (comm->verdict.status)
        return;
    comm->verdict = *err;
    for (uint32_t node = 0; node < comm->placement.node_count; node++)
        if (comm->comm_nodes[node].node_conn)
            control_conn_send_failure(&comm->comm_nodes[node].node_conn->conn, comm->id, err);
    job_open_by_communicator(comm->id);
}

void coord_comm_drop_leaves(struct coord_comm *comm)
{
    Colld__Peer__LeaveEvents *gathered = &comm->leaves.gathered;
    while (gathered->n_events)
        colld__peer__leave_event__free_unpacked(gathered->events[--gathered->n_events], NULL);
    comm->leaves.bytes = 0;
}

static void on_closed(uv_handle_t *handle)
{
    struct coord_comm *comm = handle->data;
    if (--comm->open_timers)
        return;
    placement_clear(&comm->placement);
    free(comm->global_ranks);
    free(comm->stragglers.current);
    coord_comm_drop_leaves(comm);
    free(comm->leaves.gathered.events);
    free(comm);
}

void comm_node_leave(struct comm_node *comm_node)
{
    list_remove(&comm_node->of_node_conn);
    hash_table_remove(&comm_node->node_conn->comm_nodes_by_id, &comm_node->by_id);
    comm_node->node_conn = NULL;
    comm_node->coord_comm->present--;
    comm_node->coord_comm->backlog.passed -= comm_node->has_passed;
    backlog_relay_review(comm_node->coord_comm);
    coord_comm_close_if_unused(comm_node->coord_comm);
}

void coord_comm_close_if_unused(struct coord_comm *comm)
{
    if (comm->present || uv_is_active((uv_handle_t *)&comm->adoption_timer))
        return;
    name_guard_free(comm->name_guard);
    list_remove(&comm->node);
    uv_close((uv_handle_t *)&comm->stragglers.timer, on_closed);
    uv_close((uv_handle_t *)&comm->leaves.timer, on_closed);
    uv_close((uv_handle_t *)&comm->adoption_timer, on_closed);
}

void coord_comm_open(struct coord_comm *comm, const uint32_t *global_ranks)
{
    uv_timer_t *timers[] = {&comm->stragglers.timer, &comm->leaves.timer, &comm->adoption_timer};
    for (; comm->open_timers < ARRAY_SIZE(timers); comm->open_timers++) {
        uv_timer_init(&service.loop, timers[comm->open_timers]);
        timers[comm->open_timers]->data = comm;
    }
    if (global_ranks && (comm->global_ranks = calloc(comm->placement.size, sizeof(uint32_t))))
        memcpy(comm->global_ranks, global_ranks, comm->placement.size * sizeof(uint32_t));
    colld__peer__leave_events__init(&comm->leaves.gathered);
    list_append(&coord_comms, &comm->node);
}

struct comm_node *coord_comm_add_node(struct coord_comm *comm, uint32_t node,
                                      struct node_conn *node_conn)
{
    struct comm_node *comm_node = &comm->comm_nodes[node];
    *comm_node = (struct comm_node){.node_conn = node_conn, .coord_comm = comm};
    list_append(&node_conn->comm_nodes, &comm_node->of_node_conn);
    hash_table_insert(&node_conn->comm_nodes_by_id, &comm_node->by_id, comm->id);
    comm->present++;
    return comm_node;
}

void coord_comm_describe_ranks(const struct coord_comm *comm, uint32_t node, char *text,
                               size_t size)
{
    text_append_global_ranks(text, size, comm->global_ranks,
                             placement_ranks(&comm->placement, node),
                             placement_members(&comm->placement, node));
}

struct coord_comm *coord_comm_find(uint64_t id)
{
    list_for_each(struct coord_comm, comm, &coord_comms, node)
        if (comm->id == id)
            return comm;
    return NULL;
}

void comm_node_tell(struct comm_node *comm_node, Colld__Peer__Message__BodyCase body_case,
                    const void *body)
{
    if (comm_node->node_conn)
        control_conn_send(&comm_node->node_conn->conn, comm_node->coord_comm->id, body_case, body);
}

void coord_comms_lose(struct node_conn *node_conn, const char *why)
{
    list_for_each(struct comm_node, comm_node, &node_conn->comm_nodes, of_node_conn) {
        struct coord_comm *comm = comm_node->coord_comm;
        uint32_t node = (uint32_t)(comm_node - comm->comm_nodes);
        char ranks[160] = "";
        coord_comm_describe_ranks(comm, node, ranks, sizeof ranks);
        struct error err;
        error_format(&err, COLL_ERR_PEER_LOST, "\"%s\": lost the daemon on node %s, with %s: %s",
                     comm->name, node_conn->conn.name, ranks, why);
        coord_comm_fail(comm, &err);
        comm_node_leave(comm_node);
    }
}
