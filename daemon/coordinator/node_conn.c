#include "daemon/coordinator/node_conn.h"

#include "daemon/cluster/conn/redial.h"
#include "daemon/cluster/network.h"
#include "daemon/core/sibling.h"
#include "proto/release.h"

bool node_conn_init(struct node_conn *node_conn)
{
    list_init(&node_conn->joiners);
    list_init(&node_conn->comm_nodes);
    list_init(&node_conn->voting_nodes);
    return hash_table_init(&node_conn->comm_nodes_by_id) &&
           hash_table_init(&node_conn->voting_nodes_by_id);
}

void node_conn_clear(struct node_conn *node_conn)
{
    hash_table_destroy(&node_conn->comm_nodes_by_id);
    hash_table_destroy(&node_conn->voting_nodes_by_id);
}

struct node_conn *node_conn_find(uint64_t daemon)
{
    list_for_each(struct control_conn, conn, control_conns_all(), node) {
        struct node_conn *node_conn = CONTAINER_OF(conn, struct node_conn, conn);
        if (!conn->handler->calls && conn->daemon == daemon && node_conn->has_joined)
            return node_conn;
    }
    return NULL;
}

bool node_conn_set_addresses(struct node_conn *node_conn, const ProtobufCBinaryData *net_address,
                             const char *address)
{
    redial_set_advertised(&node_conn->conn, address);
    return (net_address->len != 0) == node_conn->conn.remote &&
           net_address_from_wire(&node_conn->net_address, net_address) &&
           snprintf(node_conn->address, sizeof node_conn->address, "%s", address) <
               (int)sizeof node_conn->address;
}

bool node_conn_is_superseded(const struct node_conn *node_conn)
{
    return node_conn->conn.remote && sibling_newer(this_release.peer_protocol);
}

void node_conn_refuse(struct node_conn *node_conn, uint64_t join_id, const struct error *err)
{
    Colld__Peer__Refuse message = COLLD__PEER__REFUSE__INIT;
    message.join_id = join_id;
    message.status = err->status;
    message.text = (char *)err->text;
    message.superseded = node_conn_is_superseded(node_conn);
    control_conn_send(&node_conn->conn, 0, PEER_BODY(REFUSE), &message);
}
