#include "daemon/engine/state/net_side.h"

#include "base/text.h"
#include "daemon/engine/state/failure.h"
#include "daemon/engine/state/thread.h"

#include <stdio.h>

static void describe_loss(const struct rank_map *rank_map, const struct net_fault *fault,
                          struct error *err)
{
    char ranks[128] = "";
    text_append_global_ranks(ranks, sizeof ranks, rank_map->global_ranks,
                             placement_ranks(&rank_map->placement, fault->node),
                             placement_members(&rank_map->placement, fault->node));
    error_format(err, COLL_ERR_PEER_LOST, "\"%s\": node %s lost the link to node %s, with %s: %s",
                 rank_map->name, rank_map->nodes[rank_map->self].name,
                 rank_map->nodes[fault->node].name, ranks, fault->err.text);
}

/* The text is the same on whichever of the two nodes it is found. */
static void describe_mismatch(const struct rank_map *rank_map, const struct net_fault *fault,
                              struct error *err)
{
    const struct net_label *label = &fault->send.label;
    struct call_record call = {.signature = fault->receive.signature,
                               .seq = label->seq,
                               .op_queue = label->is_transfer ? op_queue_with(label->sender, true)
                                                              : COLLECTIVE_OP_QUEUE};
    if (call.signature.collective >= COLLECTIVE_COUNT)
        call.signature.collective = COLLECTIVE_TRANSFER;
    rank_map_mismatch(rank_map, &call, label->receiver, &fault->send.signature, label->sender, err);
    if (signature_equal(&fault->send.signature, &fault->receive.signature))
        text_append(err->text, sizeof err->text,
                    "; but in round %u, %u bytes are sent%s and %u expected%s", label->round,
                    fault->send.bytes, fault->send.eager ? " eagerly" : "", fault->receive.bytes,
                    fault->receive.eager ? " eagerly" : "");
}

static void on_failed(void *context, const struct net_fault *fault)
{
    struct engine_comm *comm = context;
    const struct rank_map *rank_map = comm->rank_map;
    struct error err;
    if (fault->kind == NET_FAULT_LOST) {
        describe_loss(rank_map, fault, &err);
    } else if (fault->kind == NET_FAULT_MEMBER) {
        error_format(&err, fault->err.status, "\"%s\": ", rank_map->name);
        rank_map_describe(rank_map, fault->rank, err.text, sizeof err.text);
        text_append(err.text, sizeof err.text, " %s", fault->err.text);
    } else {
        describe_mismatch(rank_map, fault, &err);
    }
    engine_comm_fail(comm, &err);
}

static void on_closed(void *context)
{
    struct engine_comm *comm = context;
    comm->net_holds = false;
    for (uint32_t member = 0; member < comm->member_count; member++)
        for (int cost = 0; cost < NET_COSTS; cost++)
            charge_refund(&comm->members[member].shared.net_charges[cost]);
    engine_thread_wake(comm);
}

static void on_counted(void *context, uint32_t member)
{
    shm_wake(((const struct engine_comm *)context)->shm, member_bit(member));
}

static coll_status on_charge(void *context, uint32_t member, enum net_cost cost, uint64_t bytes,
                             struct error *err)
{
    struct engine_comm *comm = context;
    return charge_take(&comm->members[member].shared.net_charges[cost], comm->rank_map->account,
                       QUOTA_HOST_MEMORY, bytes, err);
}

/* If some node's net address was refused, rewords the error with both nodes' names. The net does
 * not know them, and every node will show this text. */
static void error_name_nodes(const struct rank_map *rank_map, struct error *err)
{
    char other[2 * SHOWN_NAME_SIZE], self[2 * SHOWN_NAME_SIZE];
    snprintf(self, sizeof self, "node %s", rank_map->nodes[rank_map->self].name);
    for (uint32_t node = 0; node < rank_map->placement.node_count; node++) {
        snprintf(other, sizeof other, "node %s", rank_map->nodes[node].name);
        if (node != rank_map->self &&
            net_address_check(engine_thread.net, &rank_map->net_addresses[node], other, self, err))
            break;
    }
}

bool engine_comm_open_net(struct engine_comm *comm)
{
    static const struct net_listener listener = {on_failed, on_closed, on_counted, on_charge};
    const struct rank_map *rank_map = comm->rank_map;
    struct net_comm_options options = {.id = rank_map->id,
                                       .addresses = rank_map->net_addresses,
                                       .node_count = rank_map->placement.node_count,
                                       .self = rank_map->self,
                                       .size = rank_map->placement.size,
                                       .node_of = rank_map->placement.node_of,
                                       .member_of = rank_map->placement.member_of,
                                       .members = rank_map->net_members,
                                       .member_count = comm->member_count,
                                       .doorbell = rank_map->net_doorbell,
                                       .sharer = {rank_map->account->user, rank_map->weight},
                                       .listener = &listener,
                                       .context = comm};
    struct error err;
    if (net_comm_open(engine_thread.net, &options, &comm->net_comm, &err)) {
        error_name_nodes(rank_map, &err);
        engine_comm_fail(comm, &err);
        return false;
    }
    comm->net_holds = comm->net_comm;
    return true;
}
