/* Net comms: opening, posting, failing and closing. */
#include "daemon/net/protocol/state.h"

#include "base/text.h"
#include "daemon/net/ofi/provider.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Up to this many nodes all pairs are likely to talk, so links are made ahead of need. */
#define FEW_NODES 8

static uint64_t comm_peer_hash(const struct peer *peer, uint64_t net_comm_id)
{
    return hash_mix(peer->in_table.hash, net_comm_id);
}

struct comm_peer *comm_peer_find(const struct peer *peer, uint64_t net_comm_id)
{
    uint64_t hash = comm_peer_hash(peer, net_comm_id);
    for (struct hash_node *node = NULL;
         (node = hash_table_find(&peer->net->comm_peers, hash, node));) {
        struct comm_peer *comm_peer = CONTAINER_OF(node, struct comm_peer, in_table);
        if (comm_peer->peer == peer && comm_peer->net_comm->id == net_comm_id)
            return comm_peer;
    }
    return NULL;
}

static void net_comm_lose(struct net_comm *net_comm, uint32_t node, const char *why)
{
    if (net_comm->is_lost || net_comm->net->closing)
        return;
    net_comm->is_lost = true;
    net_comm->lost_node = node;
    snprintf(net_comm->why, sizeof(net_comm->why), "%s", why);
    list_append(&net_comm->net->losses, &net_comm->in_losses);
}

static void handicap_append(char *text, size_t size, const char *node,
                            const struct node_profile *profile)
{
    char safe[NET_HANDICAP_BYTES];
    if (*profile->handicap)
        text_append(text, size, "; %s says: %s", node,
                    text_escape(safe, sizeof(safe), profile->handicap));
}

/* A peer that cannot lock memory for a link can only hang up, so its limit is named here. */
static void comm_peer_lose(struct comm_peer *comm_peer)
{
    char why[LOSS_WHY_BYTES];
    snprintf(why, sizeof(why), "%s", comm_peer->why ? comm_peer->why : "the link ended");
    if (provider_is_rdma(comm_peer->peer->profile.provider))
        handicap_append(why, sizeof(why), "the other node", &comm_peer->peer->profile);
    net_comm_lose(comm_peer->net_comm, (uint32_t)(comm_peer - comm_peer->net_comm->comm_peers),
                  why);
}

void comm_peer_cancel_cts(struct comm_peer *comm_peer)
{
    list_for_each(struct net_op, internal_op, &comm_peer->internal_ops, in_owner) {
        if (internal_op->state != NET_OP_HELD_CTS)
            continue;
        uint64_t imm_data = internal_op->cts.target.imm_data;
        internal_op_free(internal_op);
        outbox_control(comm_peer->peer, FRAME_CANCEL, imm_data);
    }
}

/* Answers every CTS taken, asks for the answers to those given, and lets all transfers go. */
void comm_peer_abandon(struct comm_peer *comm_peer)
{
    struct peer *peer = comm_peer->peer;
    bool cts_out = false;
    comm_peer->broken = true;
    comm_peer_cancel_cts(comm_peer);
    list_for_each(struct fragment, fragment, &peer->fragments, in_peer) {
        if (fragment->op->comm_peer != comm_peer)
            continue;
        cts_out |= fragment->state == FRAGMENT_CTS_SENT;
        if (fragment->state == FRAGMENT_QUEUED) {
            outbox_control(peer, FRAME_CANCEL, fragment->target.imm_data);
            fragment_free(fragment);
        }
    }
    list_for_each(struct net_op, op, &comm_peer->transfers, in_owner) {
        if (op->fragment_count > 0)
            peer_adopt(peer, op);
        else
            net_op_finish(peer->net, op, false);
    }
    if (cts_out)
        outbox_control(peer, FRAME_REVOKE, comm_peer->net_comm->id);
}

static void comm_peer_break(struct comm_peer *comm_peer, const char *why)
{
    if (!comm_peer->broken)
        comm_peer->why = strdup(why);
    comm_peer_abandon(comm_peer);
}

/* Fails this net comm alone. */
void comm_peer_fail(struct comm_peer *comm_peer, const char *why)
{
    comm_peer_break(comm_peer, why);
    comm_peer_lose(comm_peer);
}

/* The link is gone, which is a loss only if it was needed. */
void comm_peer_unlink(struct comm_peer *comm_peer, const char *why)
{
    if (list_empty(&comm_peer->transfers))
        comm_peer_break(comm_peer, why);
    else
        comm_peer_fail(comm_peer, why);
}

static coll_status node_profile_check(const struct net *net, const struct node_profile *profile,
                                      const char *other, const char *self, struct error *err)
{
    char provider[4 * WIRE_PROVIDER_BYTES];
    if (profile->version != WIRE_VERSION)
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "%s speaks version %u of the link protocol, %s version %u: run the same "
                         "release of colld on all nodes",
                         other, profile->version, self, WIRE_VERSION);
    if (!strcmp(profile->provider, net->profile.provider))
        return COLL_OK;
    error_format(
        err, COLL_ERR_NETWORK,
        "%s uses libfabric's provider \"%s\", %s \"%s\": set `provider` alike on all nodes", other,
        text_escape(provider, sizeof(provider), profile->provider), self, net->profile.provider);
    if (!provider_is_rdma(profile->provider))
        handicap_append(err->text, sizeof(err->text), other, profile);
    if (!provider_is_rdma(net->profile.provider))
        handicap_append(err->text, sizeof(err->text), self, &net->profile);
    return err->status;
}

const char *net_address_show(const struct net *net, const struct net_address *address,
                             char text[NET_NAME_BYTES])
{
    struct node_profile profile;
    *text = '\0';
    if (node_profile_decode(address, &profile) && profile.rail_count)
        rails_show(&net->rails, &profile.rails[0].address, text);
    return text;
}

coll_status net_address_check(const struct net *net, const struct net_address *address,
                              const char *other, const char *self, struct error *err)
{
    struct node_profile profile;
    if (!node_profile_decode(address, &profile))
        return error_set(err, COLL_ERR_INVALID, "%s has a malformed network address", other);
    return node_profile_check(net, &profile, other, self, err);
}

static coll_status net_comm_add_peer(struct net_comm *net_comm, const struct net_address *address,
                                     uint32_t node, struct error *err)
{
    struct net *net = net_comm->net;
    struct node_profile profile;
    if (!node_profile_decode(address, &profile))
        return error_set(err, COLL_ERR_INVALID, "node %u has a malformed network address", node);
    coll_status status = node_profile_check(net, &profile, "the other node", "this one", err);
    if (status != COLL_OK)
        return status;
    if (profile.id == net->profile.id)
        return error_set(err, COLL_ERR_INVALID, "node %u is this daemon again", node);
    struct peer *peer = peer_get(net, profile.id);
    if (!peer)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for node %u", node);
    if (comm_peer_find(peer, net_comm->id))
        return error_set(err, COLL_ERR_INVALID, "node %u repeats an earlier node", node);

    struct comm_peer *comm_peer = &net_comm->comm_peers[node];
    peer->profile = profile;
    comm_peer->net_comm = net_comm;
    comm_peer->peer = peer;
    list_init(&comm_peer->transfers);
    list_init(&comm_peer->internal_ops);
    list_append(&peer->comm_peers, &comm_peer->in_peer);
    hash_table_insert(&net->comm_peers, &comm_peer->in_table, comm_peer_hash(peer, net_comm->id));
    return COLL_OK;
}

static coll_status net_comm_add_peers(struct net_comm *net_comm,
                                      const struct net_address *addresses, uint32_t self,
                                      struct error *err)
{
    for (uint32_t node = 0; node < net_comm->node_count; node++) {
        coll_status status =
            node == self ? COLL_OK : net_comm_add_peer(net_comm, &addresses[node], node, err);
        if (status != COLL_OK)
            return status;
    }
    for (uint32_t node = 0; node < net_comm->node_count && net_comm->node_count <= FEW_NODES;
         node++) {
        struct peer *peer = net_comm->comm_peers[node].peer;
        if (peer && net_comm->net->profile.id < peer->profile.id)
            peer_demand(peer);
    }
    return COLL_OK;
}

static coll_status net_comm_check(const struct net *net, uint64_t id, uint32_t node_count,
                                  uint32_t self, struct error *err)
{
    if (net->closing)
        return error_set(err, COLL_ERR_INVALID, "the network is closing");
    if (self >= node_count)
        return error_set(err, COLL_ERR_INVALID, "node %u is not one of %u", self, node_count);
    list_for_each(struct net_comm, net_comm, &net->net_comms, in_net)
        if (net_comm->id == id)
            return error_set(err, COLL_ERR_INVALID, "communicator %" PRIx64 " is already open", id);
    return COLL_OK;
}

coll_status net_comm_open(struct net *net, uint64_t id, const struct net_address *addresses,
                          uint32_t node_count, uint32_t self,
                          void (*lost)(void *context, uint32_t node, const char *why),
                          void *context, struct net_comm **net_comm, struct error *err)
{
    coll_status status = net_comm_check(net, id, node_count, self, err);
    if (status != COLL_OK)
        return status;
    struct net_comm *opened = calloc(1, sizeof(*opened) + node_count * sizeof(struct comm_peer));
    if (!opened)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for %u nodes", node_count);
    opened->net = net;
    opened->id = id;
    opened->lost = lost;
    opened->context = context;
    opened->node_count = node_count;
    list_init(&opened->in_losses);
    list_append(&net->net_comms, &opened->in_net);

    status = net_comm_add_peers(opened, addresses, self, err);
    if (status != COLL_OK) {
        net_comm_close(opened);
        return status;
    }
    *net_comm = opened;
    return COLL_OK;
}

void net_comm_close(struct net_comm *net_comm)
{
    if (!net_comm)
        return;
    for (uint32_t node = 0; node < net_comm->node_count; node++) {
        struct comm_peer *comm_peer = &net_comm->comm_peers[node];
        if (!comm_peer->peer)
            continue;
        comm_peer_abandon(comm_peer);
        list_for_each(struct net_op, internal_op, &comm_peer->internal_ops, in_owner)
            internal_op_free(internal_op);
        hash_table_remove(&net_comm->net->comm_peers, &comm_peer->in_table);
        list_remove(&comm_peer->in_peer);
        free(comm_peer->why);
        peer_release(comm_peer->peer);
    }
    list_remove(&net_comm->in_losses);
    list_remove(&net_comm->in_net);
    free(net_comm);
}

/* Returns the transfer's op, or NULL after failing a transfer that is not valid. */
static struct net_op *net_comm_take_transfer(struct net_comm *net_comm,
                                             struct net_transfer *transfer)
{
    const char *flaw = NULL;
    if (transfer->node >= net_comm->node_count || !net_comm->comm_peers[transfer->node].peer)
        flaw = "a transfer names no other node of the communicator";
    else if (transfer->bytes == 0 || (transfer->eager && transfer->bytes > NET_EAGER_BYTES))
        flaw = "a transfer is empty, or too long to be eager";
    else if (transfer->memory != NET_MEMORY_HOST && transfer->eager)
        flaw = "a transfer of GPU memory is eager";
    if (flaw) {
        net_comm_lose(net_comm, transfer->node, flaw);
        net_op_finish(net_comm->net, net_op_init(transfer, NULL, NULL), false);
        return NULL;
    }
    struct comm_peer *comm_peer = &net_comm->comm_peers[transfer->node];
    struct net_op *op = net_op_init(transfer, comm_peer->peer, comm_peer);
    list_append(&comm_peer->transfers, &op->in_owner);
    return op;
}

/* A receive needs the link too: nothing else would tell it that the sender is gone. */
static void comm_peer_need_link(struct comm_peer *comm_peer)
{
    if (comm_peer->broken)
        comm_peer_fail(comm_peer, "");
    else
        peer_demand(comm_peer->peer);
}

static void send_use_held_cts(struct net_op *send)
{
    const struct net_transfer *transfer = net_op_transfer(send);
    struct net_op *internal_op = NULL;
    while (send->state == NET_OP_AWAITS_CTS &&
           (internal_op = net_op_find_waiting(send->comm_peer, NET_OP_HELD_CTS, &transfer->label,
                                              transfer->bytes))) {
        struct cts cts = internal_op->cts;
        internal_op_free(internal_op);
        if (!fragment_queue(send, &cts))
            outbox_control(send->peer, FRAME_CANCEL, cts.target.imm_data);
    }
}

void net_send(struct net_comm *net_comm, struct net_transfer *transfer)
{
    struct net_op *send = net_comm_take_transfer(net_comm, transfer);
    if (!send)
        return;
    struct comm_peer *comm_peer = send->comm_peer;
    if (transfer->eager) {
        net_op_queue(send, NET_OP_QUEUED_DATA);
    } else {
        net_op_wait(send, NET_OP_AWAITS_CTS);
        send_use_held_cts(send);
    }
    comm_peer_need_link(comm_peer);
}

void net_receive(struct net_comm *net_comm, struct net_transfer *transfer)
{
    struct net_op *receive = net_comm_take_transfer(net_comm, transfer);
    if (!receive)
        return;
    struct net_op *held = transfer->eager
                              ? net_op_find_waiting(receive->comm_peer, NET_OP_HELD_DATA,
                                                    &transfer->label, transfer->bytes)
                              : NULL;
    if (held) {
        memcpy(transfer->data, net_op_transfer(held)->data, transfer->bytes);
        internal_op_free(held);
        net_op_finish(net_comm->net, receive, true);
        return;
    }
    if (transfer->eager)
        net_op_wait(receive, NET_OP_AWAITS_DATA);
    else
        net_op_queue(receive, NET_OP_QUEUED_CTS);
    comm_peer_need_link(receive->comm_peer);
}
