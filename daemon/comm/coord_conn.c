#include "daemon/comm/coord_conn.h"

#include "base/process.h"
#include "base/text.h"
#include "daemon/cluster/conn/connector.h"
#include "daemon/comm/form.h"
#include "daemon/comm/observer.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/core/log.h"

#include <errno.h>

#define MAX_COORD_CONNS 1024

static struct list coord_conns = {&coord_conns, &coord_conns};
static unsigned coord_conn_count;

bool coord_conn_is_ready(const struct coord_conn *coord_conn)
{
    return coord_conn->conn.authenticated && (!coord_conn->conn.remote || network_address());
}

bool coord_conn_is_known(const char *coordinator)
{
    list_for_each(struct coord_conn, coord_conn, &coord_conns, node)
        if (coord_conn->conn.authenticated && !strcmp(coord_conn->coordinator, coordinator))
            return true;
    return false;
}

struct coord_conn *coord_conn_to(uint64_t daemon)
{
    list_for_each(struct coord_conn, coord_conn, &coord_conns, node)
        if (coord_conn->conn.authenticated && coord_conn->conn.remote &&
            coord_conn->conn.daemon == daemon)
            return coord_conn;
    return NULL;
}

void coord_conn_explain(const struct coord_conn *coord_conn, char *text, size_t size)
{
    if (coord_conn->connector)
        text_append(text, size, "cannot reach the coordinator at %s: %s", coord_conn->coordinator,
                    connector_last_error(coord_conn->connector));
    else if (coord_conn->conn.authenticated && !list_empty(&coord_conn->waiter.node))
        text_append(text, size, "node %s is still opening its network", service.node);
    else
        text_append(text, size, "the coordinator at %s does not answer",
                    *coord_conn->coordinator ? coord_conn->coordinator : service.node);
}

static void coord_conn_refund(struct coord_conn *coord_conn)
{
    charge_refund(&coord_conn->for_call);
    charge_refund(&coord_conn->for_fd);
}

static void coord_conn_free(struct coord_conn *coord_conn, const struct error *err)
{
    coord_conn_refund(coord_conn);
    control_conn_close(&coord_conn->conn);
    connector_cancel(coord_conn->connector);
    list_remove(&coord_conn->waiter.node);
    list_remove(&coord_conn->node);
    coord_conn_count--;
    while (!list_empty(&coord_conn->shrink_clients))
        shrink_client_move_on(
            list_first(&coord_conn->shrink_clients, struct shrink_client, of_coord_conn));
    list_for_each(struct membership, membership, &coord_conn->memberships, join.of_coord_conn)
        membership_lose_coord_conn(membership, err);
    list_for_each(struct communicator, communicator, &coord_conn->communicators, of_coord_conn)
        communicator_lose_coord_conn(communicator, err);
    free(coord_conn->coordinator);
    free(coord_conn);
}

static void on_network(struct network_waiter *waiter, const struct error *err)
{
    struct coord_conn *coord_conn = CONTAINER_OF(waiter, struct coord_conn, waiter);
    list_for_each(struct membership, membership, &coord_conn->memberships, join.of_coord_conn)
        membership_send_join(membership, err);
    if (err || coord_conn->was_ready)
        return;
    coord_conn->was_ready = true;
    list_for_each(struct shrink_client, shrink_client, &coord_conn->shrink_clients, of_coord_conn) {
        shrink_client_send(shrink_client);
        takeover_continue(shrink_client->communicator);
    }
}

void coord_conn_send_joins(struct coord_conn *coord_conn)
{
    if (!coord_conn->conn.authenticated || !list_empty(&coord_conn->waiter.node))
        return;
    if (coord_conn->conn.remote)
        network_await(&coord_conn->waiter, on_network);
    else
        on_network(&coord_conn->waiter, NULL);
}

/* Two names for one coordinator must not make this daemon two nodes. */
static bool coord_conn_merge(struct coord_conn *coord_conn)
{
    list_for_each(struct coord_conn, other, &coord_conns, node) {
        if (other == coord_conn || !other->conn.authenticated || !other->conn.remote ||
            other->conn.daemon != coord_conn->conn.daemon)
            continue;
        other->is_superseded &= coord_conn->callee != 0;
        list_for_each(struct membership, membership, &coord_conn->memberships, join.of_coord_conn)
            membership_attach(membership, other);
        list_for_each(struct shrink_client, shrink_client, &coord_conn->shrink_clients,
                      of_coord_conn) {
            shrink_client_attach(shrink_client, other);
            takeover_continue(shrink_client->communicator);
        }
        coord_conn_free(coord_conn, NULL);
        return true;
    }
    return false;
}

static void on_authenticated(struct control_conn *conn)
{
    struct coord_conn *coord_conn = CONTAINER_OF(conn, struct coord_conn, conn);
    coord_conn_refund(coord_conn);
    if (!conn->remote || !coord_conn_merge(coord_conn))
        coord_conn_send_joins(coord_conn);
}

static void roll_call_answer(struct control_conn *conn, const Colld__Peer__RollCall *question)
{
    Colld__Peer__RollCall answer = COLLD__PEER__ROLL_CALL__INIT;
    answer.job = question->job;
    for (size_t i = 0; i < question->n_pids; i++)
        answer.ended |= !process_is_alive(question->pids[i]);
    control_conn_send(conn, 0, PEER_BODY(ROLL_CALL), &answer);
}

static bool on_message(struct control_conn *conn, const Colld__Peer__Message *message)
{
    struct coord_conn *coord_conn = CONTAINER_OF(conn, struct coord_conn, conn);
    coord_conn->woken = 0;
    if (message->body_case == PEER_BODY(FORM))
        return form_receive(coord_conn, message->communicator, message->form);
    if (message->body_case == PEER_BODY(ANSWER)) {
        comm_observer->answer(message->communicator, message->answer);
        return true;
    }
    if (message->body_case == PEER_BODY(MISSING)) {
        list_for_each(struct shrink_client, shrink_client, &coord_conn->shrink_clients,
                      of_coord_conn)
            if (shrink_client->communicator->rank_map.id == message->communicator)
                return shrink_client_ask_successors(shrink_client, message->missing);
        return true;
    }
    if (message->body_case == PEER_BODY(REFUSE)) {
        coord_conn->is_superseded |= message->refuse->superseded;
        struct membership *membership = membership_find_join(coord_conn, message->refuse->join_id);
        if (membership)
            membership_take_refusal(membership, message->refuse);
        return true;
    }
    if (message->body_case == PEER_BODY(ROLL_CALL)) {
        roll_call_answer(conn, message->roll_call);
        return true;
    }
    struct communicator *communicator = communicator_find(coord_conn, message->communicator);
    return !communicator || communicator_receive(communicator, message);
}

/* `tried` is false if no packet was sent, so that the reason tells nothing of the network. */
static void coord_conn_fail(struct coord_conn *coord_conn, const char *why, bool tried)
{
    struct error err;
    if (coord_conn->conn.authenticated)
        error_format(&err, COLL_ERR_PEER_LOST, "lost the coordinating daemon on node %s (%s): %s",
                     coord_conn->conn.name, coord_conn->conn.address, why);
    else
        error_format(&err, COLL_ERR_NETWORK, "cannot reach the coordinator at %s: %s",
                     coord_conn->coordinator, why);
    const struct membership *first =
        list_first(&coord_conn->memberships, struct membership, join.of_coord_conn);
    if (first) /* Communicators log their own failures. */
        log_for(first->session->user, LOG_NOTICE, "%s", err.text);
    list_for_each(struct membership, membership, &coord_conn->memberships, join.of_coord_conn)
        if (tried && !coord_conn->conn.is_daemon && !membership->shrink.from)
            membership_miss_coordinator(membership, &err);
    coord_conn_free(coord_conn, &err);
}

/* An idle connection may have ended unnoticed. The joins that discover this get a new one. */
static void coord_conn_hand_over(struct coord_conn *coord_conn)
{
    struct error ignored;
    bool was_idle = coord_conn->woken &&
                    clock_now() - coord_conn->woken <= service.config.peer_timeout * MILLISECOND;
    if ((!was_idle && !coord_conn->is_superseded) || !list_empty(&coord_conn->communicators) ||
        !list_empty(&coord_conn->shrink_clients))
        return;
    list_remove(&coord_conn->node);
    list_for_each(struct membership, membership, &coord_conn->memberships, join.of_coord_conn) {
        struct coord_conn *fresh =
            membership->join.withdrawn ? NULL : coord_conn_get(coord_conn->coordinator, &ignored);
        if (fresh) {
            membership->join.sent = false;
            membership_attach(membership, fresh);
        }
    }
}

static void on_lost(struct control_conn *conn, const char *why)
{
    struct coord_conn *coord_conn = CONTAINER_OF(conn, struct coord_conn, conn);
    coord_conn_hand_over(coord_conn);
    coord_conn_fail(coord_conn, why, true);
}

static bool in_use(const struct control_conn *conn)
{
    const struct coord_conn *coord_conn = CONTAINER_OF(conn, struct coord_conn, conn);
    return !list_empty(&coord_conn->memberships) || !list_empty(&coord_conn->communicators) ||
           !list_empty(&coord_conn->shrink_clients);
}

static const struct control_conn_handler handler = {
    "coordinator", true, on_authenticated, on_message, on_lost, in_use, true};

static void on_connected(void *context, const struct connect_result *result)
{
    struct coord_conn *coord_conn = context;
    coord_conn->connector = NULL;
    if (result->socket < 0)
        coord_conn_fail(coord_conn, result->why, result->tried);
    else if (!control_conn_open_to(&coord_conn->conn, result->socket, &handler, coord_conn->callee))
        coord_conn_free(coord_conn, &out_of_memory);
}

static coll_status coord_conn_connect(struct coord_conn *coord_conn, struct error *err)
{
    if (*coord_conn->coordinator)
        return connector_start(&coord_conn->connector, coord_conn->coordinator,
                               service.config.connect_timeout, on_connected, coord_conn, err);
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair))
        return error_set(err, COLL_ERR_NO_MEMORY, "colld cannot create a socket: %s",
                         strerror(errno));
    bool accepted = coordinator_accept(pair[0]);
    if (control_conn_open(&coord_conn->conn, pair[1], &handler) && accepted)
        return COLL_OK;
    *err = out_of_memory;
    return err->status;
}

/* Drops the oldest that no job uses. */
static bool coord_conns_make_room(void)
{
    list_for_each(struct coord_conn, coord_conn, &coord_conns, node) {
        if (*coord_conn->coordinator && !in_use(&coord_conn->conn)) {
            coord_conn_free(coord_conn, NULL);
            return true;
        }
    }
    return false;
}

static bool coord_conn_suits(const struct coord_conn *coord_conn, const char *coordinator,
                             uint64_t callee)
{
    if (strcmp(coord_conn->coordinator, coordinator) != 0)
        return false;
    return callee ? coord_conn->callee == callee || coord_conn->conn.daemon == callee
                  : !coord_conn->is_superseded;
}

struct coord_conn *coord_conn_get(const char *coordinator, struct error *err)
{
    return coord_conn_get_to(coordinator, 0, err);
}

struct coord_conn *coord_conn_get_to(const char *coordinator, uint64_t callee, struct error *err)
{
    list_for_each(struct coord_conn, coord_conn, &coord_conns, node) {
        if (!coord_conn_suits(coord_conn, coordinator, callee))
            continue;
        if (list_empty(&coord_conn->memberships))
            connector_renew(coord_conn->connector);
        if (coord_conn->conn.authenticated && coord_conn->conn.remote && !in_use(&coord_conn->conn))
            coord_conn->woken = clock_now();
        return coord_conn;
    }
    if (*coordinator && coord_conn_count >= MAX_COORD_CONNS && !coord_conns_make_room()) {
        error_format(err, COLL_ERR_LIMIT, "colld already talks to %d coordinators",
                     MAX_COORD_CONNS);
        return NULL;
    }
    struct coord_conn *coord_conn = calloc(1, sizeof *coord_conn);
    if (!coord_conn || !(coord_conn->coordinator = strdup(coordinator))) {
        free(coord_conn);
        *err = out_of_memory;
        return NULL;
    }
    coord_conn->callee = callee;
    list_init(&coord_conn->waiter.node);
    list_init(&coord_conn->memberships);
    list_init(&coord_conn->communicators);
    list_init(&coord_conn->shrink_clients);
    list_append(&coord_conns, &coord_conn->node);
    coord_conn_count++;
    if (!coord_conn_connect(coord_conn, err))
        return coord_conn;
    coord_conn_free(coord_conn, err);
    return NULL;
}

coll_status coord_conn_charge(struct coord_conn *coord_conn, struct account *account,
                              struct error *err)
{
    if (!coord_conn->connector || coord_conn->for_fd.account || in_use(&coord_conn->conn) ||
        (!charge_take(&coord_conn->for_call, account, QUOTA_CALLS_OUT, 1, err) &&
         !charge_take(&coord_conn->for_fd, account, QUOTA_DESCRIPTORS, 1, err)))
        return COLL_OK;
    coord_conn_free(coord_conn, err);
    return err->status;
}

void coord_conns_close(void)
{
    struct error err;
    error_format(&err, COLL_ERR_DAEMON, "colld on node %s was stopped", service.node);
    list_for_each(struct coord_conn, coord_conn, &coord_conns, node)
        coord_conn_free(coord_conn, &err);
}
