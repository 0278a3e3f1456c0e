#include "daemon/cluster/network.h"

#include "daemon/core/log.h"
#include "daemon/engine/engine.h"

static struct {
    struct errand errand;
    enum { NETWORK_CLOSED, NETWORK_OPENING, NETWORK_OPEN } state;
    struct list waiters;
    struct net_options options;
    struct net *net;
    struct fault fault;
    struct net_card card;
    struct net_info info;
} network = {.waiters = {&network.waiters, &network.waiters}};

const struct net_card *network_card(void)
{
    return network.state == NETWORK_OPEN ? &network.card : NULL;
}

const struct net_info *network_info(void)
{
    return network.state == NETWORK_OPEN ? &network.info : NULL;
}

static void network_open(UNUSED struct errand *errand)
{
    if (net_create(&network.options, &network.net, &network.fault)) {
        network.net = NULL;
        return;
    }
    network.card = *net_card(network.net);
    network.info = *net_info(network.net);
}

static void network_opened(UNUSED struct errand *errand)
{
    struct fault fault;
    network.state = network.net ? NETWORK_OPEN : NETWORK_CLOSED;
    if (network.net) {
        engine_adopt_net(network.net);
        log_line(LOG_INFO, "opened the network: provider %s, %u address%s", network.info.provider,
                 network.info.rail_count, network.info.rail_count == 1 ? "" : "es");
        if (*network.info.warning)
            log_line(LOG_WARNING, "%s", network.info.warning);
    } else {
        fault_format(&fault, network.fault.status, "node %s cannot open its network: %s",
                     service.node, network.fault.text);
        log_line(LOG_ERR, "%s", fault.text);
    }
    while (!list_empty(&network.waiters)) {
        struct network_waiter *waiter = list_first(&network.waiters, struct network_waiter, node);
        list_remove(&waiter->node);
        waiter->done(waiter, network.net ? NULL : &fault);
    }
}

struct net_options network_options(const struct config *config, bool on_loopback)
{
    struct net_options options = {.provider = *config->provider ? config->provider : NULL,
                                  .interfaces = *config->interfaces ? config->interfaces : NULL,
                                  .gpu_memory = config->gpu_transfers};
    if (!config->key.present || (on_loopback && !options.interfaces))
        options.interfaces = "lo";
    return options;
}

void network_await(struct network_waiter *waiter,
                   void (*done)(struct network_waiter *, const struct fault *))
{
    list_init(&waiter->node);
    waiter->done = done;
    if (network.state == NETWORK_OPEN) {
        done(waiter, NULL);
        return;
    }
    list_append(&network.waiters, &waiter->node);
    if (network.state == NETWORK_OPENING)
        return;
    network.state = NETWORK_OPENING;
    bool on_loopback = service.nodes.accepted &&
                       address_is_loopback((const struct sockaddr *)&service.nodes.address);
    /* These settings change only at a restart, so the chores' thread may read them. */
    network.options = network_options(&service.config, on_loopback);
    errand_start(&network.errand, network_open, network_opened);
}

const char *network_show(const struct net_card *card, char text[NET_NAME_BYTES])
{
    return net_card_show(network.net, card, text);
}

ProtobufCBinaryData card_to_wire(const struct net_card *card)
{
    return (ProtobufCBinaryData){net_card_length(card), (uint8_t *)card->bytes};
}

bool card_from_wire(struct net_card *card, const ProtobufCBinaryData *wire)
{
    if (wire->len > sizeof card->bytes)
        return false;
    *card = (struct net_card){{0}};
    if (wire->len)
        memcpy(card->bytes, wire->data, wire->len);
    return true;
}
