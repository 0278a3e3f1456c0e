#include "daemon/service/uplink.h"

#include "daemon/engine/engine.h"
#include "daemon/service/communicator.h"
#include "daemon/service/coordinator.h"
#include "daemon/service/dialer.h"
#include "daemon/service/membership.h"

#include <errno.h>

#define MAX_UPLINKS 1024

static struct list uplinks = {&uplinks, &uplinks};
static unsigned uplink_count;

/* The network is opened on the interface that first reached a coordinator. */
static struct {
    struct errand errand;
    enum { NET_CLOSED, NET_OPENING, NET_OPEN } state;
    struct sockaddr_storage local;
    struct net *net;
    struct fault fault;
    struct net_card card;
    char provider[64];
} network;

const struct net_card *uplinks_card(void)
{
    return network.state == NET_OPEN ? &network.card : NULL;
}

const char *uplinks_provider(void)
{
    return network.state == NET_OPEN ? network.provider : NULL;
}

bool uplink_is_ready(const struct uplink *uplink)
{
    return uplink->peer.greeted && (!uplink->peer.remote || network.state == NET_OPEN);
}

static void uplink_free(struct uplink *uplink, const struct fault *fault)
{
    peer_close(&uplink->peer);
    dialer_cancel(uplink->dialer);
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
        membership_refuse(membership, fault);
    list_for_each(struct communicator, communicator, &uplink->communicators, of_uplink)
        communicator_lose_uplink(communicator, fault);
    list_remove(&uplink->node);
    uplink_count--;
    free(uplink->coordinator);
    free(uplink);
}

static void uplink_enrol_waiting(struct uplink *uplink)
{
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
        membership_enrol(membership);
}

static void network_open(UNUSED struct errand *errand)
{
    if (net_open((struct sockaddr *)&network.local, &network.net, &network.fault)) {
        network.net = NULL;
        return;
    }
    network.card = *net_card(network.net);
    snprintf(network.provider, sizeof network.provider, "%s", net_provider(network.net));
}

static void network_opened(UNUSED struct errand *errand)
{
    network.state = network.net ? NET_OPEN : NET_CLOSED;
    if (network.net)
        engine_adopt_net(network.net);
    list_for_each(struct uplink, uplink, &uplinks, node) {
        if (network.net)
            uplink_enrol_waiting(uplink);
        else if (uplink->peer.remote && uplink->peer.greeted)
            uplink_free(uplink, &network.fault);
    }
}

/* Two names for one coordinator must not make this daemon two nodes. */
static bool uplink_merge(struct uplink *uplink)
{
    list_for_each(struct uplink, other, &uplinks, node) {
        if (other == uplink || !other->peer.greeted || !other->peer.remote ||
            other->peer.daemon != uplink->peer.daemon)
            continue;
        list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
            membership_attach(membership, other);
        uplink_free(uplink, NULL);
        return true;
    }
    return false;
}

static void on_greeted(struct peer *peer)
{
    struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    if (peer->remote && uplink_merge(uplink))
        return;
    if (peer->remote && network.state == NET_CLOSED) {
        network.state = NET_OPENING;
        network.local = uplink->local;
        errand_start(&network.errand, network_open, network_opened);
    }
    uplink_enrol_waiting(uplink);
}

static bool on_message(struct peer *peer, const Colld__Peer__Message *message)
{
    struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    if (message->body_case == PEER_BODY(FORM))
        return communicator_form(uplink, message->communicator, message->form);
    if (message->body_case == PEER_BODY(REFUSE)) {
        struct fault fault;
        fault_from_peer(&fault, message->refuse->status, message->refuse->text);
        struct membership *membership = membership_find_ticket(uplink, message->refuse->ticket);
        if (membership)
            membership_refuse(membership, &fault);
        return true;
    }
    list_for_each(struct communicator, communicator, &uplink->communicators, of_uplink)
        if (communicator->roster.id == message->communicator)
            return communicator_receive(communicator, message);
    return true;
}

static void uplink_fail(struct uplink *uplink, const char *why)
{
    struct fault fault;
    if (uplink->peer.greeted)
        fault_format(&fault, COLL_ERR_PEER_LOST, "lost the coordinating daemon on node %s (%s): %s",
                     uplink->peer.name, uplink->peer.address, why);
    else
        fault_format(
            &fault, COLL_ERR_NETWORK,
            "cannot reach the coordinator at %s: %s; is colld running there with --listen?",
            uplink->coordinator, why);
    uplink_free(uplink, &fault);
}

static void on_lost(struct peer *peer, const char *why)
{
    uplink_fail(CONTAINER_OF(peer, struct uplink, peer), why);
}

static bool in_use(const struct peer *peer)
{
    const struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    return !list_empty(&uplink->memberships) || !list_empty(&uplink->communicators);
}

static const struct peer_handler handler = {"coordinator", on_greeted, on_message, on_lost, in_use};

static void on_dialled(void *context, int socket, const char *why)
{
    struct uplink *uplink = context;
    uplink->dialer = NULL;
    if (socket < 0) {
        uplink_fail(uplink, why);
        return;
    }
    getsockname(socket, (struct sockaddr *)&uplink->local, &(socklen_t){sizeof uplink->local});
    if (!peer_open(&uplink->peer, socket, &handler))
        uplink_free(uplink, &out_of_memory);
}

static coll_status uplink_connect(struct uplink *uplink, struct fault *fault)
{
    if (*uplink->coordinator)
        return dialer_start(&uplink->dialer, uplink->coordinator, on_dialled, uplink, fault);
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair))
        return fault_set(fault, COLL_ERR_NO_MEMORY, "colld cannot create a socket: %s",
                         strerror(errno));
    bool accepted = coordinator_accept(pair[0]);
    if (peer_open(&uplink->peer, pair[1], &handler) && accepted)
        return COLL_OK;
    *fault = out_of_memory;
    return fault->status;
}

struct uplink *uplink_get(const char *coordinator, struct fault *fault)
{
    list_for_each(struct uplink, uplink, &uplinks, node)
        if (!strcmp(uplink->coordinator, coordinator))
            return uplink;
    if (*coordinator && uplink_count >= MAX_UPLINKS) {
        fault_format(fault, COLL_ERR_LIMIT, "colld already talks to %d coordinators", MAX_UPLINKS);
        return NULL;
    }
    struct uplink *uplink = calloc(1, sizeof *uplink);
    if (!uplink || !(uplink->coordinator = strdup(coordinator))) {
        free(uplink);
        *fault = out_of_memory;
        return NULL;
    }
    list_init(&uplink->memberships);
    list_init(&uplink->communicators);
    list_append(&uplinks, &uplink->node);
    uplink_count++;
    if (!uplink_connect(uplink, fault))
        return uplink;
    uplink_free(uplink, fault);
    return NULL;
}

void uplinks_close(void)
{
    struct fault fault;
    fault_format(&fault, COLL_ERR_DAEMON, "colld on node %s was stopped", service.node);
    list_for_each(struct uplink, uplink, &uplinks, node)
        uplink_free(uplink, &fault);
}
