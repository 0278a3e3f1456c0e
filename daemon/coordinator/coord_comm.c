/* A formed communicator at its coordinator, which relays what one node must tell all others. */
#include "base/text.h"
#include "daemon/cluster/network.h"
#include "daemon/coordinator/name_guard.h"
#include "daemon/coordinator/shrink_agreement.h"

#define STRAGGLER_QUERY_MS 1000

struct comm_node {
    struct list of_node_conn;
    struct node_conn *node_conn; /* NULL once the node is through */
    struct coord_comm *coord_comm;
    bool prepared, counted;
};

struct straggler_query {
    struct comm_node *reporter;
    bool warning, of_pair;
    char text[ERROR_TEXT_SIZE], first[ERROR_TEXT_SIZE], stopped[ERROR_TEXT_SIZE];
    uint32_t lowest;
    uint32_t absent[]; /* [rank]: whether it is */
};

struct coord_comm {
    uv_timer_t timer;
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    struct placement placement;
    uint32_t present, prepared;
    bool failed;
    struct name_guard *name_guard;
    struct straggler_query *straggler_query;
    uint64_t straggler_queries, warned_seq;
    struct comm_node comm_nodes[]; /* [node] */
};

static struct list coord_comms = {&coord_comms, &coord_comms};

static void coord_comm_tell(struct coord_comm *coord_comm, const struct comm_node *except,
                            Colld__Peer__Message__BodyCase body_case, const void *body)
{
    for (uint32_t node = 0; node < coord_comm->placement.node_count; node++) {
        struct comm_node *comm_node = &coord_comm->comm_nodes[node];
        if (comm_node != except && comm_node->node_conn)
            control_conn_send(&comm_node->node_conn->conn, coord_comm->id, body_case, body);
    }
}

static void coord_comm_fail(struct coord_comm *coord_comm, const struct error *err)
{
    for (uint32_t node = 0; !coord_comm->failed && node < coord_comm->placement.node_count; node++)
        if (coord_comm->comm_nodes[node].node_conn)
            control_conn_send_failure(&coord_comm->comm_nodes[node].node_conn->conn, coord_comm->id,
                                      err);
    coord_comm->failed = true;
}

static void on_closed(uv_handle_t *handle)
{
    struct coord_comm *coord_comm = CONTAINER_OF(handle, struct coord_comm, timer);
    placement_clear(&coord_comm->placement);
    free(coord_comm->straggler_query);
    free(coord_comm);
}

static void comm_node_leave(struct comm_node *comm_node)
{
    list_remove(&comm_node->of_node_conn);
    comm_node->node_conn = NULL;
    struct coord_comm *coord_comm = comm_node->coord_comm;
    if (--coord_comm->present)
        return;
    name_guard_free(coord_comm->name_guard);
    list_remove(&coord_comm->node);
    uv_close((uv_handle_t *)&coord_comm->timer, on_closed);
}

/* What a Form message is built from. */
struct draft {
    struct tuning tuning;
    uint32_t node_count, own_node;
    struct node_conn *node_conns[MAX_RANKS];
    uint32_t node_of[MAX_RANKS], pids[MAX_RANKS];
    Colld__Peer__Node nodes[MAX_RANKS], *node_pointers[MAX_RANKS];
};

static void draft_fill(struct draft *draft, const struct joiner *joiners, uint32_t size)
{
    draft->node_count = 0;
    draft->own_node = MAX_RANKS;
    for (uint32_t rank = 0; rank < size; rank++) {
        struct node_conn *node_conn = joiners[rank].node_conn;
        uint32_t node = draft->node_count;
        while (node && draft->node_conns[node - 1] != node_conn)
            node--;
        if (!node) {
            node = ++draft->node_count;
            draft->node_conns[node - 1] = node_conn;
            Colld__Peer__Node *entry = draft->node_pointers[node - 1] = &draft->nodes[node - 1];
            if (node_conn->conn.daemon == service.id)
                draft->own_node = node - 1;
            colld__peer__node__init(entry);
            entry->name = node_conn->conn.name;
            entry->address = node_conn->address;
            entry->net_address = net_address_to_wire(&node_conn->net_address);
        }
        draft->node_of[rank] = node - 1;
        draft->pids[rank] = joiners[rank].pid;
    }
}

static void coord_comm_invite(struct coord_comm *coord_comm, struct draft *draft,
                              const struct proposal *proposal, uint32_t node)
{
    const struct placement *placement = &coord_comm->placement;
    struct comm_node *comm_node = &coord_comm->comm_nodes[node];
    *comm_node = (struct comm_node){.node_conn = draft->node_conns[node], .coord_comm = coord_comm};
    list_append(&comm_node->node_conn->comm_nodes, &comm_node->of_node_conn);
    coord_comm->present++;

    uint64_t join_ids[MAX_LOCAL_RANKS];
    Colld__Peer__Form form = COLLD__PEER__FORM__INIT;
    form.n_nodes = draft->node_count;
    form.nodes = draft->node_pointers;
    form.n_node_of_rank = form.n_pid_of_rank = placement->size;
    form.node_of_rank = draft->node_of;
    form.pid_of_rank = draft->pids;
    form.self = node;
    form.n_tuning = SWITCH_COUNT;
    form.tuning = draft->tuning.from;
    form.coordinator = draft->own_node;
    form.n_left_out = proposal->left_out_count;
    form.left_out = proposal->left_out;
    form.n_join_ids = placement_members(placement, node);
    form.join_ids = join_ids;
    for (size_t member = 0; member < form.n_join_ids; member++)
        join_ids[member] = proposal->joiners[placement_ranks(placement, node)[member]].join_id;
    control_conn_send(&comm_node->node_conn->conn, coord_comm->id, PEER_BODY(FORM), &form);
}

coll_status coord_comm_form(const struct proposal *proposal, struct error *err)
{
    static struct draft draft; /* Only the pages that it needs are ever touched. */
    draft_fill(&draft, proposal->joiners, proposal->size);
    draft.tuning = proposal->wishes;
    tuning_complete(&draft.tuning, service.config.tuning.from, SWITCH_COUNT);
    struct coord_comm *coord_comm =
        calloc(1, sizeof *coord_comm + draft.node_count * sizeof *coord_comm->comm_nodes);
    if (!coord_comm)
        return error_set(err, COLL_ERR_NO_MEMORY, "the coordinator is out of memory");
    if (!placement_init(&coord_comm->placement, draft.node_of, proposal->size)) {
        free(coord_comm);
        return error_set(err, COLL_ERR_LIMIT, "join \"%s\": a node may have at most %d ranks",
                         proposal->name, MAX_LOCAL_RANKS);
    }
    coord_comm->id = proposal->id;
    if ((proposal->guarded &&
         !(coord_comm->name_guard = name_guard_new(coord_comm->id, proposal))) ||
        !shrink_agreement_convene(coord_comm->id, proposal->joiners, proposal->size)) {
        name_guard_free(coord_comm->name_guard);
        placement_clear(&coord_comm->placement);
        free(coord_comm);
        return error_set(err, COLL_ERR_NO_MEMORY, "the coordinator is out of memory");
    }
    uv_timer_init(&service.loop, &coord_comm->timer);
    list_append(&coord_comms, &coord_comm->node);
    snprintf(coord_comm->name, sizeof coord_comm->name, "%s", proposal->name);
    for (uint32_t node = 0; node < draft.node_count; node++)
        coord_comm_invite(coord_comm, &draft, proposal, node);
    return COLL_OK;
}

bool coord_comm_contest(uint64_t id, const struct error *err)
{
    list_for_each(struct coord_comm, coord_comm, &coord_comms, node) {
        if (coord_comm->id == id && !coord_comm->failed && shrink_agreement_contest(id)) {
            coord_comm_fail(coord_comm, err);
            return true;
        }
    }
    return false;
}

static void comm_node_tell(struct comm_node *comm_node, Colld__Peer__Message__BodyCase body_case,
                           const void *body)
{
    if (comm_node->node_conn)
        control_conn_send(&comm_node->node_conn->conn, comm_node->coord_comm->id, body_case, body);
}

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
    struct straggler_query *straggler_query = coord_comm->straggler_query;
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
    struct coord_comm *coord_comm = CONTAINER_OF(timer, struct coord_comm, timer);
    CLEANUP(free_pointer) struct straggler_query *straggler_query = coord_comm->straggler_query;
    uv_timer_stop(timer);
    struct error err;
    error_format(&err, COLL_ERR_TIMEOUT, "%s: ", straggler_query->text);
    straggler_query_explain(coord_comm, err.text, sizeof err.text);
    coord_comm->straggler_query = NULL;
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
    if (coord_comm->failed || (coord_comm->straggler_query &&
                               (stalled->warning || !coord_comm->straggler_query->warning)))
        return false;
    if (!stalled->warning || stalled->op_queue != COLLECTIVE_OP_QUEUE)
        return true;
    bool news = stalled->seq != coord_comm->warned_seq;
    coord_comm->warned_seq = stalled->seq;
    return news;
}

static bool straggler_query_begin(struct comm_node *reporter, const Colld__Peer__Stalled *stalled)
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
    free(coord_comm->straggler_query);
    coord_comm->straggler_query = straggler_query;
    *straggler_query = (struct straggler_query){
        reporter, stalled->warning, stalled->op_queue != COLLECTIVE_OP_QUEUE, .lowest = UINT32_MAX};
    memcpy(straggler_query->text, err.text, sizeof straggler_query->text);
    Colld__Peer__StragglerQuery question = COLLD__PEER__STRAGGLER_QUERY__INIT;
    question.seq = stalled->seq;
    question.op_queue = stalled->op_queue;
    question.rank = stalled->rank;
    question.number = ++coord_comm->straggler_queries;
    for (uint32_t node = 0; node < placement->node_count; node++) {
        struct comm_node *comm_node = &coord_comm->comm_nodes[node];
        comm_node->counted = straggler_query->of_pair && node != placement->node_of[stalled->rank];
        if (!comm_node->counted)
            comm_node_tell(comm_node, PEER_BODY(STRAGGLER_QUERY), &question);
    }
    uv_timer_start(&coord_comm->timer, straggler_query_conclude, STRAGGLER_QUERY_MS, 0);
    return true;
}

static bool straggler_query_count(struct comm_node *comm_node, const Colld__Peer__Absent *absent)
{
    struct coord_comm *coord_comm = comm_node->coord_comm;
    struct straggler_query *straggler_query = coord_comm->straggler_query;
    if (!straggler_query || absent->number != coord_comm->straggler_queries)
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
        straggler_query_conclude(&coord_comm->timer);
    return true;
}

/* The coordinator itself answers for nodes whose ranks have all gone. */
static void question_relay(struct comm_node *asker, Colld__Peer__Question question)
{
    struct coord_comm *coord_comm = asker->coord_comm;
    question.asker = (uint32_t)(asker - coord_comm->comm_nodes);
    coord_comm_tell(coord_comm, asker, PEER_BODY(QUESTION), &question);
    Colld__Peer__Answer nothing = COLLD__PEER__ANSWER__INIT;
    nothing.id = question.id;
    for (; nothing.node < coord_comm->placement.node_count; nothing.node++)
        if (!coord_comm->comm_nodes[nothing.node].node_conn)
            comm_node_tell(asker, PEER_BODY(ANSWER), &nothing);
}

static bool answer_relay(struct comm_node *comm_node, Colld__Peer__Answer answer)
{
    struct coord_comm *coord_comm = comm_node->coord_comm;
    if (answer.asker >= coord_comm->placement.node_count)
        return false;
    answer.node = (uint32_t)(comm_node - coord_comm->comm_nodes);
    comm_node_tell(&coord_comm->comm_nodes[answer.asker], PEER_BODY(ANSWER), &answer);
    return true;
}

static bool comm_node_receive(struct comm_node *comm_node, const Colld__Peer__Message *message)
{
    struct coord_comm *coord_comm = comm_node->coord_comm;
    const struct placement *placement = &coord_comm->placement;
    struct error err;
    switch (message->body_case) {
    case PEER_BODY(PREPARED):
        if (!comm_node->prepared && ++coord_comm->prepared == placement->node_count &&
            !coord_comm->failed)
            coord_comm_tell(coord_comm, NULL, PEER_BODY(START),
                            &(Colld__Peer__Start)COLLD__PEER__START__INIT);
        comm_node->prepared = true;
        return true;
    case PEER_BODY(FAILURE):
        error_from_peer(&err, message->failure->status, message->failure->text);
        coord_comm_fail(coord_comm, &err);
        return true;
    case PEER_BODY(LEAVE_EVENT):
        if (message->leave_event->rank >= placement->size ||
            &coord_comm->comm_nodes[placement->node_of[message->leave_event->rank]] != comm_node ||
            message->leave_event->n_op_queues != message->leave_event->n_finished)
            return false;
        coord_comm_tell(coord_comm, comm_node, PEER_BODY(LEAVE_EVENT), message->leave_event);
        return true;
    case PEER_BODY(STALLED):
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

bool coord_comm_receive(struct node_conn *node_conn, const Colld__Peer__Message *message)
{
    list_for_each(struct comm_node, comm_node, &node_conn->comm_nodes, of_node_conn)
        if (comm_node->coord_comm->id == message->communicator)
            return comm_node_receive(comm_node, message);
    return true;
}

void coord_comms_lose(struct node_conn *node_conn, const char *why)
{
    list_for_each(struct comm_node, comm_node, &node_conn->comm_nodes, of_node_conn) {
        struct coord_comm *coord_comm = comm_node->coord_comm;
        uint32_t node = (uint32_t)(comm_node - coord_comm->comm_nodes);
        char ranks[160] = "";
        text_append_ranks(ranks, sizeof ranks, placement_ranks(&coord_comm->placement, node),
                          placement_members(&coord_comm->placement, node));
        struct error err;
        error_format(&err, COLL_ERR_PEER_LOST, "\"%s\": lost the daemon on node %s, with %s: %s",
                     coord_comm->name, node_conn->conn.name, ranks, why);
        coord_comm_fail(coord_comm, &err);
        comm_node_leave(comm_node);
    }
}
