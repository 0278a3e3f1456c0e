#include "daemon/service/coordinator.h"

#include "daemon/service/interface.h"
#include "daemon/service/log.h"

static struct list downlinks = {&downlinks, &downlinks};

static void downlink_free(struct downlink *downlink, const char *why)
{
    peer_close(&downlink->peer);
    gatherings_lose(downlink, why);
    conferences_lose(downlink, why);
    list_remove(&downlink->node);
    free(downlink);
}

static void on_lost(struct peer *peer, const char *why)
{
    if (!peer->greeted)
        log_line(LOG_INFO, "dropped a connection from %s: %s", peer->address, why);
    downlink_free(CONTAINER_OF(peer, struct downlink, peer), why);
}

static bool on_message(struct peer *peer, const Colld__Peer__Message *message)
{
    struct downlink *downlink = CONTAINER_OF(peer, struct downlink, peer);
    if (message->body_case == PEER_BODY(ENROL))
        return gathering_enrol(downlink, message->enrol);
    if (message->body_case != PEER_BODY(WITHDRAW))
        return conference_receive(downlink, message);
    gathering_withdraw(downlink, message->withdraw);
    return true;
}

static bool in_use(const struct peer *peer)
{
    const struct downlink *downlink = CONTAINER_OF(peer, struct downlink, peer);
    return !list_empty(&downlink->enrolments) || !list_empty(&downlink->attendees);
}

bool coordinator_accept(int socket)
{
    static const struct peer_handler handler = {"node", NULL, on_message, on_lost, in_use};
    struct downlink *downlink = calloc(1, sizeof *downlink);
    if (!downlink)
        close(socket);
    if (!downlink || !peer_open(&downlink->peer, socket, &handler)) {
        free(downlink);
        return false;
    }
    list_init(&downlink->enrolments);
    list_init(&downlink->attendees);
    list_append(&downlinks, &downlink->node);
    return true;
}

void coordinator_accept_remote(int socket)
{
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
    struct interface best;
    *text = '\0';
    if (!service.nodes.accepted)
        return text;
    endpoint_from_address(&listening, bound);
    if (!endpoint_parse(&told, service.config.advertise, &(struct fault){0})) {
        if (told.has_port)
            return endpoint_format(text, &told);
    } else if (address_is_wildcard(bound) && interfaces_list(&best, 1)) {
        endpoint_from_address(&told, (const struct sockaddr *)&best.address);
    } else {
        told = listening;
    }
    memcpy(told.port, listening.port, sizeof told.port);
    return endpoint_format(text, &told);
}
