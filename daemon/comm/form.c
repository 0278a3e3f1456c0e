#include "daemon/comm/form.h"

#include "base/text.h"
#include "daemon/comm/communicator.h"

#include <string.h>

coll_status rank_map_fill(struct rank_map *rank_map, const Colld__Peer__Form *form,
                          struct error *err)
{
    uint32_t size = (uint32_t)form->n_node_of_rank;
    rank_map->self = form->self;
    tuning_complete(&rank_map->tuning, form->tuning, form->n_tuning);
    tuning_complete(&rank_map->tuning, default_tuning.from, SWITCH_COUNT);
    rank_map->nodes = calloc(form->n_nodes, sizeof *rank_map->nodes);
    rank_map->net_addresses = calloc(form->n_nodes, sizeof *rank_map->net_addresses);
    rank_map->pids = calloc(size, sizeof *rank_map->pids);
    rank_map->owners = calloc(form->n_join_ids, sizeof *rank_map->owners);
    if (!rank_map->nodes || !rank_map->net_addresses || !rank_map->pids || !rank_map->owners ||
        !placement_init(&rank_map->placement, form->node_of_rank, size))
        return error_set(err, COLL_ERR_NO_MEMORY, "colld on node %s is out of memory",
                         service.node);
    if (rank_map->placement.node_count != form->n_nodes ||
        placement_members(&rank_map->placement, form->self) != form->n_join_ids)
        return error_set(err, COLL_ERR_NETWORK, "the coordinator sent an invalid placement");
    memcpy(rank_map->pids, form->pid_of_rank, size * sizeof *rank_map->pids);
    if (form->n_global_of_rank == size && (rank_map->global_ranks = calloc(size, sizeof(uint32_t))))
        memcpy(rank_map->global_ranks, form->global_of_rank, size * sizeof(uint32_t));
    for (size_t node = 0; node < form->n_nodes; node++) {
        text_escape(rank_map->nodes[node].name, SHOWN_NAME_SIZE, form->nodes[node]->name);
        net_address_from_wire(&rank_map->net_addresses[node], &form->nodes[node]->net_address);
    }
    return COLL_OK;
}

void communicator_label(struct communicator *communicator, const struct membership *membership)
{
    struct rank_map *rank_map = &communicator->rank_map;
    text_escape(rank_map->name, sizeof rank_map->name, membership_title(membership));
    communicator->labels = membership->labels;
    communicator->labels.global_ranks = NULL;
    memcpy(communicator->name, membership->name, sizeof communicator->name);
    communicator->user = membership->session->user;
    rank_map->account = membership->session->account;
    rank_map->flags = membership->flags;
    rank_map->no_peer_access |= membership->no_peer_access;
    rank_map->weight = (uint32_t)max_u64(rank_map->weight, membership->weight);
}

static coll_status form_match_members(struct communicator *communicator,
                                      const Colld__Peer__Form *form, struct error *err)
{
    struct rank_map *rank_map = &communicator->rank_map;
    for (uint32_t member = 0; member < form->n_join_ids; member++) {
        struct membership *membership = communicator->memberships[member] =
            membership_find_join(communicator->coord_conn, form->join_ids[member]);
        if (membership && membership->join.takes_any_rank) {
            membership->rank = rank_map_rank(rank_map, member);
            membership->size = rank_map->placement.size;
        }
        if (!membership || !coord_conn_is_ready(communicator->coord_conn) ||
            membership->rank != rank_map_rank(rank_map, member) ||
            membership->size != rank_map->placement.size) {
            error_exited_while_joining(err, rank_map, member);
            return err->status;
        }
        communicator_label(communicator, membership);
        rank_map->owners[member] = membership->session->id;
    }
    return COLL_OK;
}

static bool form_is_valid(const Colld__Peer__Form *form)
{
    for (size_t node = 0; node < form->n_nodes; node++)
        if (form->nodes[node]->net_address.len > NET_ADDRESS_BYTES)
            return false;
    return form->self < form->n_nodes && form->n_join_ids && form->n_join_ids <= MAX_LOCAL_RANKS &&
           form->n_node_of_rank && form->n_pid_of_rank == form->n_node_of_rank;
}

bool form_receive(struct coord_conn *coord_conn, uint64_t id, const Colld__Peer__Form *form)
{
    if (!form_is_valid(form))
        return false;
    struct error err = out_of_memory;
    struct communicator *communicator = communicator_new(coord_conn, id, form);
    if (communicator) {
        if (!rank_map_fill(&communicator->rank_map, form, &err) &&
            !form_match_members(communicator, form, &err) &&
            !communicator_open(communicator, form, &err))
            return true;
        communicator_free(communicator);
    }
    control_conn_send_failure(&coord_conn->conn, id, &err);
    control_conn_send(&coord_conn->conn, id, PEER_BODY(CLOSED),
                      &(Colld__Peer__Closed)COLLD__PEER__CLOSED__INIT);
    for (size_t i = 0; i < form->n_join_ids; i++) {
        struct membership *membership = membership_find_join(coord_conn, form->join_ids[i]);
        if (membership)
            membership_refuse(membership, &err);
    }
    return true;
}
