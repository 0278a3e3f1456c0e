#include "daemon/cluster/successor.h"

#include "daemon/cluster/conn/connector.h"
#include "daemon/cluster/journal.h"

struct successor_query {
    struct connector *connector;
    struct control_conn conn;
    uint64_t communicator;
    uint32_t node;
    successor_done *done;
    void *context;
};

void successor_query_free(struct successor_query *query)
{
    if (!query)
        return;
    connector_cancel(query->connector);
    control_conn_close(&query->conn);
    free(query);
}

static void on_authenticated(struct control_conn *conn)
{
    struct successor_query *query = CONTAINER_OF(conn, struct successor_query, conn);
    Colld__Peer__Vouch question = COLLD__PEER__VOUCH__INIT;
    question.node = query->node;
    control_conn_send(conn, query->communicator, PEER_BODY(VOUCH), &question);
}

static bool on_message(struct control_conn *conn, const Colld__Peer__Message *message)
{
    struct successor_query *query = CONTAINER_OF(conn, struct successor_query, conn);
    if (message->body_case != PEER_BODY(VOUCH))
        return false;
    query->done(query->context, query->node, message->vouch->ended);
    return true;
}

static void on_lost(struct control_conn *conn, UNUSED const char *why)
{
    struct successor_query *query = CONTAINER_OF(conn, struct successor_query, conn);
    query->done(query->context, query->node, false);
}

static bool in_use(UNUSED const struct control_conn *conn)
{
    return true;
}

static void on_connected(void *context, const struct connect_result *result)
{
    static const struct control_conn_handler handler = {
        NULL, true, on_authenticated, on_message, on_lost, in_use, false};
    struct successor_query *query = context;
    query->connector = NULL;
    if (result->socket < 0 || !control_conn_open(&query->conn, result->socket, &handler))
        query->done(query->context, query->node, false);
}

struct successor_query *successor_ask(const char *address, uint64_t communicator, uint32_t node,
                                      successor_done *done, void *context)
{
    struct successor_query *query = malloc(sizeof *query);
    if (!query)
        return NULL;
    *query = (struct successor_query){
        .communicator = communicator, .node = node, .done = done, .context = context};
    if (!connector_start(&query->connector, address, 0, on_connected, query, &(struct error){0}))
        return query;
    free(query);
    return NULL;
}

void successor_answer(struct control_conn *conn, const Colld__Peer__Message *question)
{
    Colld__Peer__Vouch answer = *question->vouch;
    answer.ended = journal_vouches(question->communicator, answer.node);
    control_conn_send(conn, question->communicator, PEER_BODY(VOUCH), &answer);
}
