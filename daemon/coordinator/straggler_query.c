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
static const struct comm_node *straggler_query_awaited(const struct coord_comm *coord_comm)
{
    for (uint32_t node = 0; node < coord_comm->placement.node_count; node++)
        if (coord_comm->comm_nodes[node].node_conn && !coord_comm->comm_nodes[node].counted)
            return &coord_comm->comm_nodes[node];
    return NULL;
}

static void straggler_query_explain(const struct coord_comm *coord_comm, char *text, size_t size)
{
    struct straggler_query *straggler_query = coord_comm->stragglers.current;
    const struct comm_node *silent = straggler_query_awaited(coord_comm);
    size_t count = 0;
    for (uint32_t rank = 0; rank < coord_comm->placement.size; rank++)
        if (straggler_query->absent[rank])
            straggler_query->absent[count++] = rank;
    if (count) {
        text_append_ranks(text, size, straggler_query->absent, count);
        const char *not_yet = count == 1 ? "has not" : "have not";
        text_append(text, size, " %s arrived; %s", straggler_query->warning ? not_yet : "never",
                    straggler_query->first);
    } else if (*straggler_query->stopped) {
        text_append(text, size, "%s", straggler_query->stopped);
    } else if (silent) {
        uint32_t node = (uint32_t)(silent - coord_comm->comm_nodes);
        text_append(text, size, "node %s, with rank %u, does not answer",
                    silent->node_conn->conn.name, placement_ranks(&coord_comm->placement, node)[0]);
    } else {
        text_append(text, size, "all ranks arrived, so a GPU or a link is slow%s",
                    straggler_query->warning ? "" : ", or the time-out is too short");
    }
}

static void straggler_query_conclude(uv_timer_t *timer)
{
    struct coord_comm *coord_comm = CONTAINER_OF(timer, struct coord_comm, stragglers.timer);
    CLEANUP(free_pointer) struct straggler_query *straggler_query = coord_comm->stragglers.current;
    uv_timer_stop(timer);
    struct error err;
    error_format(&err, COLL_ERR_TIMEOUT, "%s: ", straggler_query->text);
    straggler_query_explain(coord_comm, err.text, sizeof err.text);
    coord_comm->stragglers.current = NULL;
    Colld__Peer__Warning warning = COLLD__PEER__WARNING__INIT;
    warning.text = err.text;
    if (!straggler_query->warning)
        coord_comm_fail(coord_comm, &err);
    else if (straggler_query->of_pair)
        comm_node_tell(straggler_query->reporter, PEER_BODY(WARNING), &warning);
    else
        coord_comm_tell(coord_comm, NULL, PEER_BODY(WARNING), &warning);
}

/* One at a time, but a time-out displaces a warning. All ranks report a collective; one is enough.
 */
static bool straggler_query_is_wanted(struct coord_comm *coord_comm,
                                      const Colld__Peer__Stalled *stalled)
{
    if (coord_comm->failed || (coord_comm->stragglers.current &&
                               (stalled->warning || !coord_comm->stragglers.current->warning)))
        return false;
    if (!stalled->warning || stalled->op_queue != COLLECTIVE_OP_QUEUE)
        return true;
    bool news = stalled->seq != coord_comm->stragglers.warned_seq;
    coord_comm->stragglers.warned_seq = stalled->seq;
    return news;
}

bool straggler_query_begin(struct comm_node *reporter, const Colld__Peer__Stalled *stalled)
{
    struct coord_comm *coord_comm = reporter->coord_comm;
    const struct placement *placement = &coord_comm->placement;
    if (stalled->rank >= placement->size)
        return false;
    if (!straggler_query_is_wanted(coord_comm, stalled))
        return true;
    struct error err;
    error_from_peer(&err, COLL_ERR_TIMEOUT, stalled->text);
    struct straggler_query *straggler_query =
        calloc(1, sizeof *straggler_query + placement->size * sizeof *straggler_query->absent);
    if (!straggler_query) {
        if (!stalled->warning)
            coord_comm_fail(coord_comm, &err);
        return true;
    }
    free(coord_comm->stragglers.current);
    coord_comm->stragglers.current = straggler_query;
    *straggler_query = (struct straggler_query){
        reporter, stalled->warning, stalled->op_queue != COLLECTIVE_OP_QUEUE, .lowest = UINT32_MAX};
    memcpy(straggler_query->text, err.text, sizeof straggler_query->text);
    Colld__Peer__StragglerQuery question = COLLD__PEER__STRAGGLER_QUERY__INIT;
    question.seq = stalled->seq;
    question.op_queue = stalled->op_queue;
    question.rank = stalled->rank;
    question.number = ++coord_comm->stragglers.count;
    for (uint32_t node = 0; node < placement->node_count; node++) {
        struct comm_node *comm_node = &coord_comm->comm_nodes[node];
        comm_node->counted = straggler_query->of_pair && node != placement->node_of[stalled->rank];
        if (!comm_node->counted)
            comm_node_tell(comm_node, PEER_BODY(STRAGGLER_QUERY), &question);
    }
    uv_timer_start(&coord_comm->stragglers.timer, straggler_query_conclude, STRAGGLER_QUERY_MS, 0);
    return true;
}

bool straggler_query_count(struct comm_node *comm_node, const Colld__Peer__Absent *absent)
{
    struct coord_comm *coord_comm = comm_node->coord_comm;
    struct straggler_query *straggler_query = coord_comm->stragglers.current;
    if (!straggler_query || absent->number != coord_comm->stragglers.count)
        return true;
    for (size_t i = 0; i < absent->n_ranks; i++) {
        if (absent->ranks[i] >= coord_comm->placement.size)
            return false;
        straggler_query->absent[absent->ranks[i]] = true;
    }
    if (absent->n_ranks && absent->ranks[0] < straggler_query->lowest) {
        straggler_query->lowest = absent->ranks[0];
        text_escape(straggler_query->first, sizeof straggler_query->first, absent->first);
    }
    if (!*straggler_query->stopped)
        text_escape(straggler_query->stopped, sizeof straggler_query->stopped, absent->stopped);
    comm_node->counted = true;
    if (!straggler_query_awaited(coord_comm))
        straggler_query_conclude(&coord_comm->stragglers.timer);
    return true;
}
