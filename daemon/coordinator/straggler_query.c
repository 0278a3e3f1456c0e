#include "daemon/coordinator/straggler_query.h"

#include "base/text.h"
#include "proto/shm.h"

#include <string.h>

#define STRAGGLER_QUERY_MS 1000

struct straggler_query {
    struct comm_node *reporter;
    bool warning;                                          /* the call has not timed out yet */
    bool of_pair;                                          /* it is a send or a receive */
    char text[ERROR_TEXT_SIZE];                            /* describes the call */
    char first[ERROR_TEXT_SIZE], stopped[ERROR_TEXT_SIZE]; /* as in an Absent message */
    uint32_t lowest;   /* the absent rank that `first` describes */
    uint32_t absent[]; /* [rank]: whether it is absent */
};

/* Returns the first node that the straggler query still waits for, or NULL. */
static const struct comm_node *straggler_query_awaited(const struct coord_comm *comm)
{
    for (uint32_t node = 0; node < comm->placement.node_count; node++)
        if (comm->comm_nodes[node].node_conn && !comm->comm_nodes[node].counted)
            return &comm->comm_nodes[node];
    return NULL;
}

static void straggler_query_explain(const struct coord_comm *comm, char *text, size_t size)
{
    struct straggler_query *query = comm->stragglers.current;
    const struct comm_node *silent = straggler_query_awaited(comm);
    size_t count = 0;
    for (uint32_t rank = 0; rank < comm->placement.size; rank++)
        if (query->absent[rank])
            query->absent[count++] = rank;
    if (count) {
        text_append_global_ranks(text, size, comm->global_ranks, query->absent, count);
        const char *not_yet = count == 1 ? "has not" : "have not";
        text_append(text, size, " %s arrived; %s", query->warning ? not_yet : "never",
                    query->first);
    } else if (*query->stopped) {
        text_append(text, size, "%s", query->stopped);
    } else if (silent) {
        uint32_t node = (uint32_t)(silent - comm->comm_nodes);
        text_append(text, size, "node %s, with %s, does not answer", silent->node_conn->conn.name,
                    RANK_NAME(comm->global_ranks, placement_ranks(&comm->placement, node)[0]));
    } else {
        text_append(text, size, "all ranks arrived, so a GPU or a link is slow%s",
                    query->warning ? "" : ", or the time-out is too short");
    }
}

static void straggler_query_conclude(uv_timer_t *timer)
{
    struct coord_comm *comm = CONTAINER_OF(timer, struct coord_comm, stragglers.timer);
    CLEANUP(free_pointer) struct straggler_query *query = comm->stragglers.current;
    uv_timer_stop(timer);
    struct error err;
    error_format(&err, COLL_ERR_TIMEOUT, "%s: ", query->text);
    straggler_query_explain(comm, err.text, sizeof err.text);
    comm->stragglers.current = NULL;
    Colld__Peer__Warning warning = COLLD__PEER__WARNING__INIT;
    warning.text = err.text;
    if (!query->warning)
        coord_comm_fail(comm, &err);
    else if (query->of_pair)
        comm_node_tell(query->reporter, PEER_BODY(WARNING), &warning);
    else
        coord_comm_tell(comm, NULL, PEER_BODY(WARNING), &warning);
}

/* A time-out displaces a warning. All ranks report a stalled collective, and one is enough. */
static bool straggler_query_is_wanted(struct coord_comm *comm, const Colld__Peer__Stalled *stalled)
{
    if (comm->verdict.status ||
        (comm->stragglers.current && (stalled->warning || !comm->stragglers.current->warning)))
        return false;
    if (!stalled->warning || stalled->op_queue != COLLECTIVE_OP_QUEUE)
        return true;
    bool news = stalled->seq != comm->stragglers.warned_seq;
    comm->stragglers.warned_seq = stalled->seq;
    return news;
}

bool straggler_query_begin(struct comm_node *reporter, const Colld__Peer__Stalled *stalled)
{
    struct coord_comm *comm = reporter->coord_comm;
    const struct placement *placement = &comm->placement;
    if (stalled->rank >= placement->size)
        return false;
    if (!straggler_query_is_wanted(comm, stalled))
        return true;
    struct error err;
    error_from_peer(&err, COLL_ERR_TIMEOUT, stalled->text);
    struct straggler_query *query =
        calloc(1, sizeof *query + placement->size * sizeof *query->absent);
    if (!query) {
        if (!stalled->warning)
            coord_comm_fail(comm, &err);
        return true;
    }
    free(comm->stragglers.current);
    comm->stragglers.current = query;
    *query = (struct straggler_query){
        reporter, stalled->warning, stalled->op_queue != COLLECTIVE_OP_QUEUE, .lowest = UINT32_MAX};
    memcpy(query->text, err.text, sizeof query->text);
    Colld__Peer__StragglerQuery question = COLLD__PEER__STRAGGLER_QUERY__INIT;
    question.seq = stalled->seq;
    question.op_queue = stalled->op_queue;
    question.rank = stalled->rank;
    question.number = ++comm->stragglers.count;
    for (uint32_t node = 0; node < placement->node_count; node++) {
        struct comm_node *comm_node = &comm->comm_nodes[node];
        comm_node->counted = query->of_pair && node != placement->node_of[stalled->rank];
        if (!comm_node->counted)
            comm_node_tell(comm_node, PEER_BODY(STRAGGLER_QUERY), &question);
    }
    uv_timer_start(&comm->stragglers.timer, straggler_query_conclude, STRAGGLER_QUERY_MS, 0);
    return true;
}

bool straggler_query_count(struct comm_node *comm_node, const Colld__Peer__Absent *absent)
{
    struct coord_comm *comm = comm_node->coord_comm;
    struct straggler_query *query = comm->stragglers.current;
    if (!query || absent->number != comm->stragglers.count)
        return true;
    for (size_t i = 0; i < absent->n_ranks; i++) {
        if (absent->ranks[i] >= comm->placement.size)
            return false;
        query->absent[absent->ranks[i]] = true;
    }
    if (absent->n_ranks && absent->ranks[0] < query->lowest) {
        query->lowest = absent->ranks[0];
        text_escape(query->first, sizeof query->first, absent->first);
    }
    if (!*query->stopped)
        text_escape(query->stopped, sizeof query->stopped, absent->stopped);
    comm_node->counted = true;
    if (!straggler_query_awaited(comm))
        straggler_query_conclude(&comm->stragglers.timer);
    return true;
}
