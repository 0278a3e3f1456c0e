#include "daemon/cluster/successor.h"

#include "daemon/cluster/connector.h"
#include "daemon/cluster/journal.h"

struct successor_query {
    struct dialer *dialer;
    struct peer peer;
    uint64_t communicator;
    uint32_t node;
    successor_done *done;
    void *context;
};

void successor_query_free(struct successor_query *query)
{
    if (!query)
        return;
    dialer_cancel(query->dialer);
    peer_close(&query->peer);
    free(query);
}

static void on_greeted(struct peer *peer)
{
    struct successor_query *query = CONTAINER_OF(peer, struct successor_query, peer);
    Colld__Peer__Vouch question = COLLD__PEER__VOUCH__INIT;
    question.node = query->node;
    peer_send(peer, query->communicator, PEER_BODY(VOUCH), &question);
}

static bool on_message(struct peer *peer, const Colld__Peer__Message *message)
{
    struct successor_query *query = CONTAINER_OF(peer, struct successor_query, peer);
    if (message->body_case != PEER_BODY(VOUCH))
        return false;
    query->done(query->context, query->node, message->vouch->ended);
    return true;
}

static void on_lost(struct peer *peer, UNUSED const char *why)
{
    struct successor_query *query = CONTAINER_OF(peer, struct successor_query, peer);
    query->done(query->context, query->node, false);
}

static bool in_use(UNUSED const struct peer *peer)
{
    return true;
}

static void on_dialled(void *context, const struct dialled *result)
{
    static const struct peer_handler handler = {NULL,       true,    on_greeted,
                                                on_message, on_lost, in_use};
    struct successor_query *query = context;
    query->dialer = NULL;
    if (result->socket < 0 || !peer_open(&query->peer, result->socket, &handler))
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
    if (!dialer_start(&query->dialer, address, 0, on_dialled, query, &(struct fault){0}))
        return query;
    free(query);
    return NULL;
}

void successor_answer(struct peer *peer, const Colld__Peer__Message *question)
{
    Colld__Peer__Vouch answer = *question->vouch;
    answer.ended = journal_vouches(question->communicator, answer.node);
    peer_send(peer, question->communicator, PEER_BODY(VOUCH), &answer);
}
