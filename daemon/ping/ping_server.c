#include "daemon/ping/ping_server.h"

#include "daemon/cluster/network.h"
#include "daemon/ping/link_test.h"

struct ping_server {
    struct control_conn *conn;
    uint64_t id;
    struct net_address net_addresses[2];
    struct network_waiter waiter;
    struct link_test *link_test;
};

static unsigned server_count;

static void on_ready(void *context)
{
    struct ping_server *server = context;
    Colld__Peer__Ping answer = COLLD__PEER__PING__INIT;
    answer.net_address = net_address_to_wire(&server->net_addresses[1]);
    control_conn_send(server->conn, server->id, PEER_BODY(PING), &answer);
}

static void on_ended(void *context, const struct link_test_report *report)
{
    struct ping_server *server = context;
    struct error err;
    error_format(&err, COLL_ERR_NETWORK, "node %s says: %s", service.node, report->err.text);
    control_conn_send_failure(server->conn, server->id, &err);
}

static void on_network(struct network_waiter *waiter, const struct error *err)
{
    static const struct link_test_listener listener = {on_ready, on_ended};
    struct ping_server *server = CONTAINER_OF(waiter, struct ping_server, waiter);
    if (!err) {
        server->net_addresses[1] = *network_address();
        server->link_test =
            link_test_open(server->id, server->net_addresses, false, &listener, server);
    }
    if (!server->link_test)
        control_conn_send_failure(server->conn, server->id, err ? err : &out_of_memory);
}

bool ping_server_start(struct ping_server **server, struct control_conn *conn,
                       const Colld__Peer__Message *message)
{
    static const struct error busy = {COLL_ERR_LIMIT, "it already answers too many pings"};
    struct net_address net_address;
    if (*server || !net_address_from_wire(&net_address, &message->ping->net_address))
        return false;
    if (server_count == MAX_PINGS || !(*server = malloc(sizeof **server))) {
        control_conn_send_failure(conn, message->communicator,
                                  server_count == MAX_PINGS ? &busy : &out_of_memory);
        return true;
    }
    server_count++;
    **server = (struct ping_server){
        .conn = conn, .id = message->communicator, .net_addresses = {net_address}};
    network_await(&(*server)->waiter, on_network);
    return true;
}

void ping_server_free(struct ping_server *server)
{
    if (!server)
        return;
    server_count--;
    list_remove(&server->waiter.node);
    link_test_close(server->link_test);
    free(server);
}
