#include "daemon/coordinator/proposal.h"

#include "daemon/cluster/network.h"
#include "daemon/coordinator/coord_comm.h"
#include "daemon/coordinator/name_guard.h"
#include "daemon/coordinator/shrink_agreement.h"

/* What a Form message is built from. */
struct form_draft {
    struct tuning tuning;
    uint32_t node_count, own_node;
    struct node_conn *node_conns[MAX_RANKS];
    uint32_t node_of[MAX_RANKS], pids[MAX_RANKS];
    Colld__Peer__Node nodes[MAX_RANKS], *node_pointers[MAX_RANKS];
};

static void draft_fill(struct form_draft *draft, const struct joiner *joiners, uint32_t size)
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
            entry->daemon = node_conn->conn.daemon;
            entry->name = node_conn->conn.name;
            entry->address = node_conn->address;
            entry->net_address = net_address_to_wire(&node_conn->net_address);
        }
        draft->node_of[rank] = node - 1;
        draft->pids[rank] = joiners[rank].pid;
    }
}

static void proposal_add_node(struct coord_comm *comm, struct form_draft *draft,
                              const struct proposal *proposal, uint32_t node)
{
    const struct placement *placement = &comm->placement;
    struct comm_node *comm_node = coord_comm_add_node(comm, node, draft->node_conns[node]);

    uint64_t join_ids[MAX_LOCAL_RANKS];
    Colld__Peer__Form form = COLLD__PEER__FORM__INIT;
    form.n_nodes = draft->node_count;
    form.nodes = draft->node_pointers;
    form.n_node_of_rank = form.n_pid_of_rank = placement->size;
    form.node_of_rank = draft->node_of;
    form.pid_of_rank = draft->pids;
    form.global_of_rank = comm->global_ranks;
    form.n_global_of_rank = comm->global_ranks ? placement->size : 0;
    form.self = node;
    form.n_tuning = SWITCH_COUNT;
    form.tuning = draft->tuning.from;
    form.coordinator = draft->own_node;
    form.n_left_out = proposal->left_out_count;
    form.left_out = proposal->left_out;
    form.orphans = proposal->orphans;
    form.n_join_ids = placement_members(placement, node);
    form.join_ids = join_ids;
    for (size_t member = 0; member < form.n_join_ids; member++)
        join_ids[member] = proposal->joiners[placement_ranks(placement, node)[member]].join_id;
    control_conn_send(&comm_node->node_conn->conn, comm->id, PEER_BODY(FORM), &form);
}

coll_status proposal_form(const struct proposal *proposal, struct error *err)
{
    static struct form_draft draft; /* Only the pages that it needs are ever touched. */
    draft_fill(&draft, proposal->joiners, proposal->size);
    draft.tuning = proposal->tuning;
    tuning_complete(&draft.tuning, service.config.tuning.from, SWITCH_COUNT);
    struct coord_comm *comm = calloc(1, sizeof *comm + draft.node_count * sizeof *comm->comm_nodes);
    if (!comm)
        return error_set(err, COLL_ERR_NO_MEMORY, "the coordinator is out of memory");
    if (!placement_init(&comm->placement, draft.node_of, proposal->size)) {
        free(comm);
        return error_set(err, COLL_ERR_LIMIT, "join \"%s\": a node may have at most %d ranks",
                         proposal->name, MAX_LOCAL_RANKS);
    }
    comm->id = proposal->id;
    if ((proposal->guarded &&
         !(comm->name_guard =
               name_guard_new(comm->id, proposal->guarded, proposal->joiners, proposal->size))) ||
        !shrink_agreement_create(comm->id, proposal->joiners, proposal->size)) {
        name_guard_free(comm->name_guard);
        placement_clear(&comm->placement);
        free(comm);
        return error_set(err, COLL_ERR_NO_MEMORY, "the coordinator is out of memory");
    }
    coord_comm_open(comm, proposal->global_ranks);
    snprintf(comm->name, sizeof comm->name, "%s", proposal->name);
    for (uint32_t node = 0; node < draft.node_count; node++)
        proposal_add_node(comm, &draft, proposal, node);
    return COLL_OK;
}
