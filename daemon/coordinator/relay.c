#include "daemon/coordinator/relay.h"

#include "daemon/coordinator/backlog_relay.h"
#include "daemon/coordinator/leave_relay.h"
#include "daemon/coordinator/straggler_query.h"

/* The coordinator itself answers for nodes whose ranks have all gone. */
static void question_relay(struct comm_node *asker, Colld__Peer__Question question)
{
    struct coord_comm *comm = asker->coord_comm;
    question.asker = (uint32_t)(asker - comm->comm_nodes);
    question.route = asker->node_conn->route;
    coord_comm_tell(comm, asker, PEER_BODY(QUESTION), &question);
    Colld__Peer__Answer nothing = COLLD__PEER__ANSWER__INIT;
    nothing.id = question.id;
    nothing.asked_at = question.asked_at;
    for (; nothing.node < comm->placement.node_count; nothing.node++)
        if (!comm->comm_nodes[nothing.node].node_conn)
            comm_node_tell(asker, PEER_BODY(ANSWER), &nothing);
}

static bool answer_relay(struct comm_node *comm_node, Colld__Peer__Answer answer)
{
    struct coord_comm *comm = comm_node->coord_comm;
    if (answer.asker >= comm->placement.node_count)
        return false;
    answer.node = (uint32_t)(comm_node - comm->comm_nodes);
    comm_node_tell(&comm->comm_nodes[answer.asker], PEER_BODY(ANSWER), &answer);
    return true;
}

static bool comm_node_receive(struct comm_node *comm_node, const Colld__Peer__Message *message)
{
    struct coord_comm *comm = comm_node->coord_comm;
    const struct placement *placement = &comm->placement;
    Colld__Peer__Start start = COLLD__PEER__START__INIT;
    struct error err;
    switch (message->body_case) {
    case PEER_BODY(PREPARED):
        start.has_gpus = comm->has_gpus |= message->prepared->has_gpus;
        if (!comm_node->prepared && ++comm->prepared == placement->node_count &&
            !comm->verdict.status)
            coord_comm_tell(comm, NULL, PEER_BODY(START), &start);
        comm_node->prepared = true;
        return true;
    case PEER_BODY(FAILURE):
        error_from_peer(&err, message->failure->status, message->failure->text);
        coord_comm_fail(comm, &err);
        return true;
    case PEER_BODY(LEAVE_EVENT):
        if (message->leave_event->rank >= placement->size ||
            &comm->comm_nodes[placement->node_of[message->leave_event->rank]] != comm_node ||
            message->leave_event->n_op_queues != message->leave_event->n_finished)
            return false;
        leave_relay_add(comm, message->leave_event);
        return true;
    case PEER_BODY(BACKLOG):
        backlog_relay_add(comm_node, message->backlog->found);
        return true;
    case PEER_BODY(STALLED):
        leave_relay_flush(comm); /* It may wait for a rank that has left. */
        return straggler_query_begin(comm_node, message->stalled);
    case PEER_BODY(QUESTION):
        question_relay(comm_node, *message->question);
        return true;
    case PEER_BODY(ANSWER):
        return answer_relay(comm_node, *message->answer);
    case PEER_BODY(ABSENT):
        return straggler_query_count(comm_node, message->absent);
    case PEER_BODY(CLOSED):
        comm_node_leave(comm_node);
        return true;
    default:
        return false;
    }
}

bool relay_receive(struct node_conn *node_conn, const Colld__Peer__Message *message)
{
    struct hash_node *found =
        hash_table_find(&node_conn->comm_nodes_by_id, message->communicator, NULL);
    return !found || comm_node_receive(CONTAINER_OF(found, struct comm_node, by_id), message);
}
