/* Net comms: opening, posting, failing and closing. */
#include "daemon/net/protocol/state.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Up to this many nodes all pairs are likely to talk, so links are made ahead of need. */
#define FEW_NODES 8

static uint64_t member_hash(const struct peer *peer, uint64_t net_comm_id)
{
    return hash_mix(peer->in_table.hash, net_comm_id);
}

struct comm_peer *member_find(const struct peer *peer, uint64_t net_comm_id)
{
    uint64_t hash = member_hash(peer, net_comm_id);
    for (struct hash_node *node = NULL;
         (node = hash_table_find(&peer->net->members, hash, node));) {
        struct comm_peer *member = CONTAINER_OF(node, struct comm_peer, in_table);
        if (member->peer == peer && member->net_comm->id == net_comm_id)
            return member;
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

static void member_lose(struct comm_peer *member)
{
    net_comm_lose(member->net_comm, (uint32_t)(member - member->net_comm->members),
                  member->why ? member->why : "the link ended");
}

void member_cancel_cts(struct comm_peer *member)
{
    list_for_each(struct net_op, internal_op, &member->internal_ops, in_owner) {
        if (internal_op->state != NET_OP_HELD_CTS)
            continue;
        uint64_t imm_data = internal_op->cts.target.imm_data;
        internal_op_free(internal_op);
        outbox_control(member->peer, FRAME_CANCEL, imm_data);
    }
}

/* Answers every CTS taken, asks for the answers to those given, and lets all transfers go. */
void member_abandon(struct comm_peer *member)
{
    struct peer *peer = member->peer;
    bool cts_out = false;
    member->broken = true;
    member_cancel_cts(member);
    list_for_each(struct fragment, fragment, &peer->fragments, in_peer) {
        if (fragment->op->member != member)
            continue;
        cts_out |= fragment->state == FRAGMENT_CTS_SENT;
        if (fragment->state == FRAGMENT_QUEUED) {
            outbox_control(peer, FRAME_CANCEL, fragment->target.imm_data);
            fragment_free(fragment);
        }
    }
    list_for_each(struct net_op, op, &member->transfers, in_owner) {
        if (op->fragment_count > 0)
            peer_adopt(peer, op);
        else
            net_op_finish(peer->net, op, false);
    }
    if (cts_out)
        outbox_control(peer, FRAME_REVOKE, member->net_comm->id);
}

static void member_break(struct comm_peer *member, const char *why)
{
    if (!member->broken)
        member->why = strdup(why);
    member_abandon(member);
}

/* Fails this net comm alone. */
void member_fail(struct comm_peer *member, const char *why)
{
    member_break(member, why);
    member_lose(member);
}

/* The link is gone, which is a loss only if it was needed. */
void member_unlink(struct comm_peer *member, const char *why)
{
    if (list_empty(&member->transfers))
        member_break(member, why);
    else
        member_fail(member, why);
}

static coll_status node_address_check(const struct net *net, const struct node_address *net_address,
                                      const char *other, const char *self, struct error *err)
{
    char provider[4 * WIRE_PROVIDER_BYTES];
    if (net_address->version != WIRE_VERSION)
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "%s speaks version %u of the link protocol, %s version %u: run the same "
                         "release of colld on all nodes",
                         other, net_address->version, self, WIRE_VERSION);
    if (strcmp(net_address->provider, net->net_address.provider) != 0)
        return error_set(err, COLL_ERR_NETWORK,
                         "%s uses libfabric's provider \"%s\", %s \"%s\": set `provider` alike on "
                         "all nodes",
                         other, text_escape(provider, sizeof(provider), net_address->provider),
                         self, net->net_address.provider);
    return COLL_OK;
}

const char *net_address_show(const struct net *net, const struct net_address *encoded,
                             char text[NET_NAME_BYTES])
{
    struct node_address net_address;
    *text = '\0';
    if (node_address_decode(encoded, &net_address) && net_address.rail_count)
        rails_show(&net->rails, &net_address.rails[0].address, text);
    return text;
}

coll_status net_address_check(const struct net *net, const struct net_address *encoded,
                              const char *other, const char *self, struct error *err)
{
    struct node_address net_address;
    if (!node_address_decode(encoded, &net_address))
        return error_set(err, COLL_ERR_INVALID, "%s has a malformed network card", other);
    return node_address_check(net, &net_address, other, self, err);
}

static coll_status net_comm_add_member(struct net_comm *net_comm, const struct net_address *encoded,
                                       uint32_t node, struct error *err)
{
    struct net *net = net_comm->net;
    struct node_address net_address;
    if (!node_address_decode(encoded, &net_address))
        return error_set(err, COLL_ERR_INVALID, "node %u has a malformed network card", node);
    coll_status status = node_address_check(net, &net_address, "the other node", "this one", err);
    if (status != COLL_OK)
        return status;
    if (net_address.id == net->net_address.id)
        return error_set(err, COLL_ERR_INVALID, "node %u is this daemon again", node);
    struct peer *peer = peer_get(net, net_address.id);
    if (!peer)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for node %u", node);
    if (member_find(peer, net_comm->id))
        return error_set(err, COLL_ERR_INVALID, "node %u repeats an earlier node", node);

    struct comm_peer *member = &net_comm->members[node];
    peer->net_address = net_address;
    member->net_comm = net_comm;
    member->peer = peer;
    list_init(&member->transfers);
    list_init(&member->internal_ops);
    list_append(&peer->members, &member->in_peer);
    hash_table_insert(&net->members, &member->in_table, member_hash(peer, net_comm->id));
    return COLL_OK;
}

static coll_status net_comm_add_members(struct net_comm *net_comm,
                                        const struct net_address *net_addresses, uint32_t self,
                                        struct error *err)
{
    for (uint32_t node = 0; node < net_comm->node_count; node++) {
        coll_status status =
            node == self ? COLL_OK : net_comm_add_member(net_comm, &net_addresses[node], node, err);
        if (status != COLL_OK)
            return status;
    }
    for (uint32_t node = 0; node < net_comm->node_count && net_comm->node_count <= FEW_NODES;
         node++) {
        struct peer *peer = net_comm->members[node].peer;
        if (peer && net_comm->net->net_address.id < peer->net_address.id)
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
            return error_set(err, COLL_ERR_INVALID, "channel %" PRIx64 " is already open", id);
    return COLL_OK;
}

coll_status net_comm_open(struct net *net, uint64_t id, const struct net_address *net_addresses,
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

    status = net_comm_add_members(opened, net_addresses, self, err);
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
        struct comm_peer *member = &net_comm->members[node];
        if (!member->peer)
            continue;
        member_abandon(member);
        list_for_each(struct net_op, internal_op, &member->internal_ops, in_owner)
            internal_op_free(internal_op);
        hash_table_remove(&net_comm->net->members, &member->in_table);
        list_remove(&member->in_peer);
        free(member->why);
        peer_release(member->peer);
    }
    list_remove(&net_comm->in_losses);
    list_remove(&net_comm->in_net);
    free(net_comm);
}

/* Returns the transfer's op, or NULL after failing a transfer that is not valid. */
static struct net_op *net_comm_admit(struct net_comm *net_comm, struct net_transfer *transfer)
{
    const char *flaw = NULL;
    if (transfer->node >= net_comm->node_count || !net_comm->members[transfer->node].peer)
        flaw = "a transfer names no other node of the channel";
    else if (transfer->bytes == 0 || (transfer->eager && transfer->bytes > NET_EAGER_BYTES))
        flaw = "a transfer is empty, or too long to be eager";
    else if (transfer->memory != NET_MEMORY_HOST && transfer->eager)
        flaw = "a transfer of GPU memory is eager";
    if (flaw) {
        net_comm_lose(net_comm, transfer->node, flaw);
        net_op_finish(net_comm->net, net_op_init(transfer, NULL, NULL), false);
        return NULL;
    }
    struct comm_peer *member = &net_comm->members[transfer->node];
    struct net_op *op = net_op_init(transfer, member->peer, member);
    list_append(&member->transfers, &op->in_owner);
    return op;
}

/* A receive needs the link too: nothing else would tell it that the sender is gone. */
static void member_need_link(struct comm_peer *member)
{
    if (member->broken)
        member_fail(member, "");
    else
        peer_demand(member->peer);
}

static void send_use_held_cts(struct net_op *send)
{
    const struct net_transfer *transfer = net_op_transfer(send);
    struct net_op *internal_op = NULL;
    while (send->state == NET_OP_AWAITS_CTS &&
           (internal_op = net_op_find_waiting(send->member, NET_OP_HELD_CTS, &transfer->label,
                                              transfer->bytes))) {
        struct cts cts = internal_op->cts;
        internal_op_free(internal_op);
        if (!fragment_queue(send, &cts))
            outbox_control(send->peer, FRAME_CANCEL, cts.target.imm_data);
    }
}

void net_send(struct net_comm *net_comm, struct net_transfer *transfer)
{
    struct net_op *send = net_comm_admit(net_comm, transfer);
    if (!send)
        return;
    struct comm_peer *member = send->member;
    if (transfer->eager) {
        net_op_queue(send, NET_OP_QUEUED_DATA);
    } else {
        net_op_wait(send, NET_OP_AWAITS_CTS);
        send_use_held_cts(send);
    }
    member_need_link(member);
}

void net_receive(struct net_comm *net_comm, struct net_transfer *transfer)
{
    struct net_op *receive = net_comm_admit(net_comm, transfer);
    if (!receive)
        return;
    struct net_op *held = transfer->eager ? net_op_find_waiting(receive->member, NET_OP_HELD_DATA,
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
    member_need_link(receive->member);
}
