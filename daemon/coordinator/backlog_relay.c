#include "daemon/coordinator/backlog_relay.h"

void backlog_relay_add(struct comm_node *comm_node, bool found)
{
    struct coord_comm *comm = comm_node->coord_comm;
    comm->backlog.passed += !comm_node->has_passed;
    comm->backlog.found |= found;
    comm_node->has_passed = true;
    backlog_relay_review(comm);
}

void backlog_relay_review(struct coord_comm *comm)
{
    if (!comm->backlog.passed || comm->backlog.passed < comm->present || comm->verdict.status)
        return;
    Colld__Peer__Backlog answer = COLLD__PEER__BACKLOG__INIT;
    answer.found = comm->backlog.found && comm->backlog.passes++ < comm->placement.size;
    comm->backlog.passed = 0;
    comm->backlog.found = false;
    for (uint32_t node = 0; node < comm->placement.node_count; node++)
        comm->comm_nodes[node].has_passed = false;
    coord_comm_tell(comm, NULL, PEER_BODY(BACKLOG), &answer);
}
