#include "daemon/coordinator/coordinator.h"

#include "daemon/cluster/advertise.h"
#include "daemon/cluster/conn/redial.h"
#include "daemon/cluster/successor.h"
#include "daemon/coordinator/adoption.h"
#include "daemon/coordinator/coord_comm.h"
#include "daemon/coordinator/job.h"
#include "daemon/coordinator/latecomers.h"
#include "daemon/coordinator/relay.h"
#include "daemon/coordinator/rendezvous.h"
#include "daemon/coordinator/shrink_agreement.h"
#include "daemon/core/log.h"
#include "daemon/ping/ping_server.h"

/* Strangers are connections that are not authenticated yet. A new one displaces the oldest. */
#define MAX_STRANGERS 4096
/* They get at most a quarter of the limit on open files, so that they cannot shut clients out. */
#define STRANGERS_SHARE 4

static struct list node_conns = {&node_conns, &node_conns}, strangers = {&strangers, &strangers};
static uint64_t stranger_count;

static void node_conn_unlist_stranger(struct node_conn *node_conn)
{
    stranger_count -= !list_empty(&node_conn->stranger);
    list_remove(&node_conn->stranger);
}

/*
 * This process may end before the node's next request arrives, which must then be sent again. Only
 * a connection that carries joins has an id.
 */
static void node_conn_warn_if_superseded(struct node_conn *node_conn)
{
    if (node_conn->conn.id && node_conn_is_superseded(node_conn))
        node_conn_refuse(node_conn, 0, &(struct error){COLL_OK, ""});
}

void coordinator_step_aside(void)
{
    list_for_each(struct node_conn, node_conn, &node_conns, node)
        node_conn_warn_if_superseded(node_conn);
    rendezvous_send_all_away();
}

static void on_authenticated(struct control_conn *conn)
{
    struct node_conn *node_conn = CONTAINER_OF(conn, struct node_conn, conn);
    char address[HOST_PORT_TEXT_SIZE];
    node_conn_unlist_stranger(node_conn);
    if (conn->id)
        redial_offer_detours(conn, advertised_address(address));
    node_conn_warn_if_superseded(node_conn);
}

static void node_conn_free(struct node_conn *node_conn, const char *why)
{
    control_conn_close(&node_conn->conn);
    node_conn_unlist_stranger(node_conn);
    ping_server_free(node_conn->ping_server);
    rendezvous_lose_node(node_conn, why);
    coord_comms_lose(node_conn, why);
    shrink_agreements_lose(node_conn);
    list_remove(&node_conn->node);
    node_conn_clear(node_conn);
    free(node_conn);
}

static void on_lost(struct control_conn *conn, const char *why)
{
    if (!conn->authenticated)
        log_line(*conn->name ? LOG_NOTICE : LOG_INFO, "dropped a connection from %s: %s",
                 conn->address, why);
    else if (why != control_conn_hung_up)
        log_line(LOG_NOTICE, "dropped node %s (%s): %s", conn->name, conn->address, why);
    node_conn_free(CONTAINER_OF(conn, struct node_conn, conn), why);
}

static void answer_route(const Colld__Peer__Answer *answer)
{
    list_for_each(struct node_conn, node_conn, &node_conns, node)
        if (node_conn->route == answer->route)
            control_conn_send(&node_conn->conn, 0, PEER_BODY(ANSWER), answer);
}

static bool on_message(struct control_conn *conn, const Colld__Peer__Message *message)
{
    struct node_conn *node_conn = CONTAINER_OF(conn, struct node_conn, conn);
    switch (message->body_case) {
    case PEER_BODY(JOIN_REQUEST):
        return rendezvous_join(node_conn, message->join_request);
    case PEER_BODY(WITHDRAW):
        rendezvous_withdraw(node_conn, message->withdraw);
        return true;
    case PEER_BODY(ROLL_CALL):
        job_take_roll(message->roll_call);
        return true;
    case PEER_BODY(PING):
        return ping_server_start(&node_conn->ping_server, conn, message);
    case PEER_BODY(SHRINK_STATE):
        return shrink_agreement_receive(node_conn, message->communicator, message->shrink_state);
    case PEER_BODY(ADOPT):
        return adoption_receive(node_conn, message->communicator, message->adopt);
    case PEER_BODY(VOUCH):
        successor_answer(conn, message);
        return true;
    case PEER_BODY(CLOSED):
        shrink_agreement_dismiss(node_conn, message->communicator);
        return relay_receive(node_conn, message);
    case PEER_BODY(QUESTION):
        if (message->communicator)
            return relay_receive(node_conn, message);
        rendezvous_answer(node_conn, message->question);
        return true;
    case PEER_BODY(ANSWER):
        if (!message->answer->route)
            return relay_receive(node_conn, message);
        answer_route(message->answer);
        return true;
    default:
        return relay_receive(node_conn, message);
    }
}

static bool in_use(const struct control_conn *conn)
{
    const struct node_conn *node_conn = CONTAINER_OF(conn, struct node_conn, conn);
    return node_conn->ping_server || !list_empty(&node_conn->joiners) ||
           !list_empty(&node_conn->comm_nodes) || !list_empty(&node_conn->voting_nodes);
}

bool coordinator_accept(int socket)
{
    static const struct control_conn_handler handler = {
        "node", false, on_authenticated, on_message, on_lost, in_use, true};
    struct node_conn *node_conn = calloc(1, sizeof *node_conn);
    bool made = node_conn && node_conn_init(node_conn);
    if (!made)
        close(socket);
    if (!made || !control_conn_open(&node_conn->conn, socket, &handler)) {
        if (node_conn)
            node_conn_clear(node_conn);
        free(node_conn);
        return false;
    }
    node_conn->route = random_id();
    list_append(&node_conns, &node_conn->node);
    list_init(&node_conn->stranger);
    if (node_conn->conn.remote) {
        list_append(&strangers, &node_conn->stranger);
        stranger_count++;
    }
    return true;
}

void coordinator_accept_remote(int socket)
{
    uint64_t descriptors_each = service.config.key.present ? 1 : 2;
    if (stranger_count >=
        min_u64(MAX_STRANGERS, (uint64_t)getdtablesize() / STRANGERS_SHARE / descriptors_each))
        on_lost(&list_first(&strangers, struct node_conn, stranger)->conn,
                "too many connections wait to be authenticated");
    if (!coordinator_accept(socket))
        log_line(LOG_WARNING, "turned a daemon away: out of memory");
}

void coordinator_close(void)
{
    /* All at once, so that nodes blame this daemon rather than each other. */
    list_for_each(struct node_conn, node_conn, &node_conns, node)
        control_conn_close(&node_conn->conn);
    list_for_each(struct node_conn, node_conn, &node_conns, node)
        node_conn_free(node_conn, "the coordinator is stopping");
}
