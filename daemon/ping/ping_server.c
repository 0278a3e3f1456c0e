#include "daemon/cluster/network.h"
#include "daemon/ping/link_test.h"
#include "daemon/ping/ping.h"

struct echo {
    struct peer *peer;
    uint64_t id;
    struct net_card cards[2];
    struct network_waiter waiter;
    struct probe *probe;
};

static unsigned echo_count;

static void on_ready(void *context)
{
    struct echo *echo = context;
    Colld__Peer__Ping answer = COLLD__PEER__PING__INIT;
    answer.card = card_to_wire(&echo->cards[1]);
    peer_send(echo->peer, echo->id, PEER_BODY(PING), &answer);
}

static void on_ended(void *context, const struct probe_report *report)
{
    struct echo *echo = context;
    struct fault fault;
    fault_format(&fault, COLL_ERR_NETWORK, "node %s says: %s", service.node, report->fault.text);
    peer_send_failure(echo->peer, echo->id, &fault);
}

static void on_network(struct network_waiter *waiter, const struct fault *fault)
{
    static const struct probe_listener listener = {on_ready, on_ended};
    struct echo *echo = CONTAINER_OF(waiter, struct echo, waiter);
    if (!fault) {
        echo->cards[1] = *network_card();
        echo->probe = probe_open(echo->id, echo->cards, false, &listener, echo);
    }
    if (!echo->probe)
        peer_send_failure(echo->peer, echo->id, fault ? fault : &out_of_memory);
}

bool echo_start(struct echo **echo, struct peer *peer, const Colld__Peer__Message *message)
{
    static const struct fault busy = {COLL_ERR_LIMIT, "it already answers too many pings"};
    struct net_card card;
    if (*echo || !card_from_wire(&card, &message->ping->card))
        return false;
    if (echo_count == MAX_PINGS || !(*echo = malloc(sizeof **echo))) {
        peer_send_failure(peer, message->communicator,
                          echo_count == MAX_PINGS ? &busy : &out_of_memory);
        return true;
    }
    echo_count++;
    **echo = (struct echo){.peer = peer, .id = message->communicator, .cards = {card}};
    network_await(&(*echo)->waiter, on_network);
    return true;
}

void echo_free(struct echo *echo)
{
    if (!echo)
        return;
    echo_count--;
    list_remove(&echo->waiter.node);
    probe_close(echo->probe);
    free(echo);
}
