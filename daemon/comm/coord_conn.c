#include "daemon/comm/coord_conn.h"

#include "base/text.h"
#include "daemon/cluster/connector.h"
#include "daemon/comm/communicator.h"
#include "daemon/comm/membership.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/core/log.h"
#include "daemon/ras/query.h"

#include <errno.h>

#define MAX_UPLINKS 1024

static struct list uplinks = {&uplinks, &uplinks};
static unsigned uplink_count;

bool uplink_is_ready(const struct uplink *uplink)
{
    return uplink->peer.greeted && (!uplink->peer.remote || network_card());
}

bool uplink_is_known(const char *coordinator)
{
    list_for_each(struct uplink, uplink, &uplinks, node)
        if (uplink->peer.greeted && !strcmp(uplink->coordinator, coordinator))
            return true;
    return false;
}

void uplink_explain(const struct uplink *uplink, char *text, size_t size)
{
    if (uplink->dialer)
        text_append(text, size, "cannot reach the coordinator at %s: %s", uplink->coordinator,
                    dialer_trouble(uplink->dialer));
    else if (uplink->peer.greeted && !uplink_is_ready(uplink))
        text_append(text, size, "node %s is still opening its network", service.node);
    else
        text_append(text, size, "the coordinator at %s does not answer",
                    *uplink->coordinator ? uplink->coordinator : service.node);
}

static void uplink_free(struct uplink *uplink, const struct fault *fault)
{
    peer_close(&uplink->peer);
    dialer_cancel(uplink->dialer);
    list_remove(&uplink->waiter.node);
    list_remove(&uplink->node);
    uplink_count--;
    while (!list_empty(&uplink->petitions))
        petition_move_on(list_first(&uplink->petitions, struct petition, of_uplink));
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
        membership_refuse(membership, fault);
    list_for_each(struct communicator, communicator, &uplink->communicators, of_uplink)
        communicator_lose_uplink(communicator, fault);
    free(uplink->coordinator);
    free(uplink);
}

static void uplink_enrol_waiting(struct uplink *uplink)
{
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
        membership_enrol(membership);
    list_for_each(struct petition, petition, &uplink->petitions, of_uplink)
        petition_send(petition);
}

static void on_network(struct network_waiter *waiter, const struct fault *fault)
{
    struct uplink *uplink = CONTAINER_OF(waiter, struct uplink, waiter);
    if (fault)
        uplink_free(uplink, fault);
    else
        uplink_enrol_waiting(uplink);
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
        list_for_each(struct petition, petition, &uplink->petitions, of_uplink)
            petition_attach(petition, other);
        uplink_free(uplink, NULL);
        return true;
    }
    return false;
}

static void on_greeted(struct peer *peer)
{
    struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    if (!peer->remote)
        uplink_enrol_waiting(uplink);
    else if (!uplink_merge(uplink))
        network_await(&uplink->waiter, on_network);
}

static bool on_message(struct peer *peer, const Colld__Peer__Message *message)
{
    struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    uplink->woken = 0;
    if (message->body_case == PEER_BODY(FORM))
        return communicator_form(uplink, message->communicator, message->form);
    if (message->body_case == PEER_BODY(ANSWER)) {
        inquiry_take_answer(message->communicator, message->answer);
        return true;
    }
    if (message->body_case == PEER_BODY(MISSING)) {
        list_for_each(struct petition, petition, &uplink->petitions, of_uplink)
            if (petition->communicator->roster.id == message->communicator)
                return petition_ask_successors(petition, message->missing);
        return true;
    }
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

/* `tried` is false if no packet was sent, so that the reason tells nothing of the network. */
static void uplink_fail(struct uplink *uplink, const char *why, bool tried)
{
    struct fault fault;
    if (uplink->peer.greeted)
        fault_format(&fault, COLL_ERR_PEER_LOST, "lost the coordinating daemon on node %s (%s): %s",
                     uplink->peer.name, uplink->peer.address, why);
    else
        fault_format(&fault, COLL_ERR_NETWORK, "cannot reach the coordinator at %s: %s",
                     uplink->coordinator, why);
    if (!list_empty(&uplink->memberships)) /* Communicators log their own failures. */
        log_line(LOG_NOTICE, "%s", fault.text);
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink)
        if (tried && !uplink->peer.is_daemon && !membership->predecessor)
            membership_miss_coordinator(membership, &fault);
    uplink_free(uplink, &fault);
}

/* A connection that lay unused may have ended unnoticed. The joins that find that out call again.
 */
static void uplink_hand_over(struct uplink *uplink)
{
    struct fault ignored;
    if (!uplink->woken || clock_now() - uplink->woken > service.config.peer_timeout * MILLISECOND ||
        !list_empty(&uplink->communicators) || !list_empty(&uplink->petitions))
        return;
    list_remove(&uplink->node);
    list_for_each(struct membership, membership, &uplink->memberships, of_uplink) {
        struct uplink *fresh =
            membership->withdrawn ? NULL : uplink_get(uplink->coordinator, &ignored);
        if (fresh) {
            membership->enrolled = false;
            membership_attach(membership, fresh);
        }
    }
}

static void on_lost(struct peer *peer, const char *why)
{
    struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    uplink_hand_over(uplink);
    uplink_fail(uplink, why, true);
}

static bool in_use(const struct peer *peer)
{
    const struct uplink *uplink = CONTAINER_OF(peer, struct uplink, peer);
    return !list_empty(&uplink->memberships) || !list_empty(&uplink->communicators) ||
           !list_empty(&uplink->petitions);
}

static const struct peer_handler handler = {"coordinator", true,    on_greeted,
                                            on_message,    on_lost, in_use};

static void on_dialled(void *context, const struct dialled *result)
{
    struct uplink *uplink = context;
    uplink->dialer = NULL;
    if (result->socket < 0)
        uplink_fail(uplink, result->why, result->tried);
    else if (!peer_open(&uplink->peer, result->socket, &handler))
        uplink_free(uplink, &out_of_memory);
}

static coll_status uplink_connect(struct uplink *uplink, struct fault *fault)
{
    if (*uplink->coordinator)
        return dialer_start(&uplink->dialer, uplink->coordinator, service.config.connect_timeout,
                            on_dialled, uplink, fault);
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

/* Drops the oldest that no job uses. */
static bool uplinks_make_room(void)
{
    list_for_each(struct uplink, uplink, &uplinks, node) {
        if (*uplink->coordinator && !in_use(&uplink->peer)) {
            uplink_free(uplink, NULL);
            return true;
        }
    }
    return false;
}

struct uplink *uplink_get(const char *coordinator, struct fault *fault)
{
    list_for_each(struct uplink, uplink, &uplinks, node) {
        if (strcmp(uplink->coordinator, coordinator) != 0)
            continue;
        if (list_empty(&uplink->memberships))
            dialer_renew(uplink->dialer);
        if (uplink->peer.greeted && uplink->peer.remote && !in_use(&uplink->peer))
            uplink->woken = clock_now();
        return uplink;
    }
    if (*coordinator && uplink_count >= MAX_UPLINKS && !uplinks_make_room()) {
        fault_format(fault, COLL_ERR_LIMIT, "colld already talks to %d coordinators", MAX_UPLINKS);
        return NULL;
    }
    struct uplink *uplink = calloc(1, sizeof *uplink);
    if (!uplink || !(uplink->coordinator = strdup(coordinator))) {
        free(uplink);
        *fault = out_of_memory;
        return NULL;
    }
    list_init(&uplink->waiter.node);
    list_init(&uplink->memberships);
    list_init(&uplink->communicators);
    list_init(&uplink->petitions);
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
