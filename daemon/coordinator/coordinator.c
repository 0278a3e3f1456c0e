#include "daemon/coordinator/coordinator.h"

#include "base/text.h"
#include "daemon/cluster/network.h"
#include "daemon/cluster/nic.h"
#include "daemon/cluster/successor.h"
#include "daemon/coordinator/shrink_agreement.h"
#include "daemon/core/log.h"
#include "daemon/ping/ping.h"

#define LONGEST_LIST 96 /* what an id has room for */

/* Connections that have not proved the key yet. A new one displaces the oldest. */
#define MAX_STRANGERS 4096
/* Of the limit on open files, so that strangers cannot shut clients out. */
#define STRANGERS_SHARE 4

static struct list downlinks = {&downlinks, &downlinks}, strangers = {&strangers, &strangers};
static uint64_t stranger_count;

static void downlink_unlist_stranger(struct downlink *downlink)
{
    stranger_count -= !list_empty(&downlink->stranger);
    list_remove(&downlink->stranger);
}

static void on_greeted(struct peer *peer)
{
    downlink_unlist_stranger(CONTAINER_OF(peer, struct downlink, peer));
}

bool downlink_introduce(struct downlink *downlink, const ProtobufCBinaryData *card,
                        const char *address)
{
    return (card->len != 0) == downlink->peer.remote && card_from_wire(&downlink->card, card) &&
           snprintf(downlink->address, sizeof downlink->address, "%s", address) <
               (int)sizeof downlink->address;
}

void downlink_refuse(struct downlink *downlink, uint64_t ticket, const struct fault *fault)
{
    Colld__Peer__Refuse message = COLLD__PEER__REFUSE__INIT;
    message.ticket = ticket;
    message.status = fault->status;
    message.text = (char *)fault->text;
    peer_send(&downlink->peer, 0, PEER_BODY(REFUSE), &message);
}

static void downlink_free(struct downlink *downlink, const char *why)
{
    peer_close(&downlink->peer);
    downlink_unlist_stranger(downlink);
    echo_free(downlink->echo);
    gatherings_lose(downlink, why);
    conferences_lose(downlink, why);
    councils_lose(downlink);
    list_remove(&downlink->node);
    free(downlink);
}

static void on_lost(struct peer *peer, const char *why)
{
    if (!peer->greeted)
        log_line(*peer->name ? LOG_NOTICE : LOG_INFO, "dropped a connection from %s: %s",
                 peer->address, why);
    else if (why != peer_hung_up)
        log_line(LOG_NOTICE, "dropped node %s (%s): %s", peer->name, peer->address, why);
    downlink_free(CONTAINER_OF(peer, struct downlink, peer), why);
}

static bool on_message(struct peer *peer, const Colld__Peer__Message *message)
{
    struct downlink *downlink = CONTAINER_OF(peer, struct downlink, peer);
    if (message->body_case == PEER_BODY(ENROL))
        return gathering_enrol(downlink, message->enrol);
    if (message->body_case == PEER_BODY(PING))
        return echo_start(&downlink->echo, peer, message);
    if (message->body_case == PEER_BODY(STANDING))
        return council_hear(downlink, message->communicator, message->standing);
    if (message->body_case == PEER_BODY(VOUCH)) {
        successor_answer(peer, message);
        return true;
    }
    if (message->body_case == PEER_BODY(CLOSED))
        council_dismiss(downlink, message->communicator);
    if (message->body_case == PEER_BODY(QUESTION) && !message->communicator) {
        gathering_answer(downlink, message->question);
        return true;
    }
    if (message->body_case != PEER_BODY(WITHDRAW))
        return conference_receive(downlink, message);
    gathering_withdraw(downlink, message->withdraw);
    return true;
}

static bool in_use(const struct peer *peer)
{
    const struct downlink *downlink = CONTAINER_OF(peer, struct downlink, peer);
    return downlink->echo || !list_empty(&downlink->enrolments) ||
           !list_empty(&downlink->attendees) || !list_empty(&downlink->delegates);
}

bool coordinator_accept(int socket)
{
    static const struct peer_handler handler = {"node",     false,   on_greeted,
                                                on_message, on_lost, in_use};
    struct downlink *downlink = calloc(1, sizeof *downlink);
    if (!downlink)
        close(socket);
    if (!downlink || !peer_open(&downlink->peer, socket, &handler)) {
        free(downlink);
        return false;
    }
    list_init(&downlink->enrolments);
    list_init(&downlink->attendees);
    list_init(&downlink->delegates);
    list_append(&downlinks, &downlink->node);
    list_init(&downlink->stranger);
    if (downlink->peer.remote) {
        list_append(&strangers, &downlink->stranger);
        stranger_count++;
    }
    return true;
}

void coordinator_accept_remote(int socket)
{
    uint64_t descriptors_each = service.config.key.present ? 1 : 2;
    if (stranger_count >=
        min_u64(MAX_STRANGERS, (uint64_t)getdtablesize() / STRANGERS_SHARE / descriptors_each))
        on_lost(&list_first(&strangers, struct downlink, stranger)->peer,
                "too many connections wait to be greeted");
    if (!coordinator_accept(socket))
        log_line(LOG_WARNING, "turned a daemon away: out of memory");
}

void coordinator_close(void)
{
    /* All at once, so that nodes blame this daemon rather than each other. */
    list_for_each(struct downlink, downlink, &downlinks, node)
        peer_close(&downlink->peer);
    list_for_each(struct downlink, downlink, &downlinks, node)
        downlink_free(downlink, "the coordinator is stopping");
}

const char *coordinator_address(char text[ENDPOINT_TEXT_SIZE])
{
    const struct sockaddr *bound = (const struct sockaddr *)&service.nodes.address;
    struct endpoint listening, told;
    *text = '\0';
    if (!service.nodes.accepted)
        return text;
    endpoint_from_address(&listening, bound);
    if (!endpoint_parse(&told, service.config.advertise, &(struct fault){0})) {
        if (!told.has_port)
            memcpy(told.port, listening.port, sizeof told.port);
        return endpoint_format(text, &told);
    }
    if (!address_is_wildcard(bound))
        return endpoint_format(text, &listening);
    nics_spell(text, LONGEST_LIST + 1, listening.port, bound->sa_family == AF_INET6);
    return text;
}
