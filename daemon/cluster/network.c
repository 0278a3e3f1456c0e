#include "daemon/cluster/network.h"

#include "daemon/core/log.h"
#include "daemon/core/service.h"
#include "daemon/core/work_item.h"
#include "daemon/engine/engine.h"
#include "daemon/net/rails/hardware.h"

#include <stdio.h>

#define LAYER ";ofi_rxm"

static struct {
    struct work_item work_item;
    enum { NETWORK_CLOSED, NETWORK_OPENING, NETWORK_OPEN } state;
    struct list waiters;
    size_t holds;
    uint64_t hardware; /* its digest, from just before the net was opened */
    struct message handover;
    struct net_options options;
    struct net *net;
    struct error err;     /* the worker thread's */
    struct error failure; /* of the last attempt */
    struct net_address net_address;
    struct net_info info;
    char gpu_obstacle[ERROR_TEXT_SIZE]; /* why the last GPU pool was refused */
} network = {.waiters = {&network.waiters, &network.waiters}};

const struct net_address *network_address(void)
{
    return network.state == NETWORK_OPEN ? &network.net_address : NULL;
}

const struct net_info *network_info(void)
{
    return network.state == NETWORK_OPEN ? &network.info : NULL;
}

struct net *network_net(void)
{
    return network.state == NETWORK_OPEN ? network.net : NULL;
}

const char *network_error(void)
{
    return network.failure.status ? network.failure.text : NULL;
}

void network_hold(struct network_hold *hold)
{
    network.holds += !hold->held;
    hold->held = true;
}

void network_release(struct network_hold *hold)
{
    network.holds -= hold->held;
    hold->held = false;
}

/* Returns why not, or NULL. */
static const char *network_allows_gpu_pools(void)
{
    if (service.config.gpu_transfers == GPU_TRANSFERS_STAGED)
        return "`gpu_transfers` is staged";
    if (!net_address_is_trusted(&network.net_address))
        return "`trusted_interfaces` does not list all interfaces in use";
    return network.info.gpu_memory ? NULL : "the provider offers no FI_HMEM";
}

const char *network_gpu_obstacle(bool with_last_attempt)
{
    const char *why = network_allows_gpu_pools();
    return why || !with_last_attempt || !*network.gpu_obstacle ? why : network.gpu_obstacle;
}

void network_note_gpu_attempt(const char *why)
{
    if (*why && strcmp(why, network.gpu_obstacle) != 0)
        log_line(service.config.gpu_transfers == GPU_TRANSFERS_DIRECT ? LOG_WARNING : LOG_INFO,
                 "GPU data is staged through host memory: %s", why);
    snprintf(network.gpu_obstacle, sizeof network.gpu_obstacle, "%s", why);
}

struct note {
    struct message message;
    char text[ERROR_TEXT_SIZE];
};

static void note_log(struct message *message)
{
    CLEANUP(free_pointer) struct note *note = CONTAINER_OF(message, struct note, message);
    log_line(LOG_NOTICE, "%s", note->text);
}

/* On a progress thread. */
static void network_note(const char *text)
{
    struct note *note = malloc(sizeof *note);
    if (!note)
        return;
    snprintf(note->text, sizeof note->text, "%s", text);
    engine_tell_control(&note->message, note_log);
}

static void network_open(UNUSED struct work_item *work_item)
{
    net_close(network.net);
    if (net_create(&network.options, &network.net, &network.err)) {
        network.net = NULL;
        return;
    }
    network.net_address = *net_address(network.net);
    network.info = *net_info(network.net);
}

void network_apply_settings(void)
{
    if (network.state == NETWORK_OPEN)
        net_outlast(network.net, 2 * service.config.peer_timeout * MILLISECOND);
}

static void network_opened(UNUSED struct work_item *work_item)
{
    struct error err = {COLL_OK, ""};
    network.state = network.net ? NETWORK_OPEN : NETWORK_CLOSED;
    if (network.net) {
        network_apply_settings();
        engine_adopt_net(network.net);
        log_line(LOG_INFO, "opened the network: provider %s, %u rail%s", network.info.provider,
                 network.info.rail_count, network.info.rail_count == 1 ? "" : "s");
        if (*network.info.warning)
            log_line(LOG_WARNING, "%s", network.info.warning);
        if (*network.info.handicap)
            log_line(LOG_WARNING, "%s", network.info.handicap);
        const char *obstacle = network_gpu_obstacle(false);
        network_note_gpu_attempt(
            obstacle && service.config.gpu_transfers == GPU_TRANSFERS_DIRECT ? obstacle : "");
    } else {
        error_format(&err, network.err.status, "node %s cannot open its network: %s", service.node,
                     network.err.text);
        log_line(LOG_ERR, "%s", err.text);
    }
    network.failure = err;
    while (!list_empty(&network.waiters)) {
        struct network_waiter *waiter = list_first(&network.waiters, struct network_waiter, node);
        list_remove(&waiter->node);
        waiter->done(waiter, network.net ? NULL : &err);
    }
}

/*
 * colld makes a provider's connections itself. ofi_rxm would make them instead, for any stranger
 * who calls, so that layer is left out.
 */
static const char *provider_without_layer(const struct config *config)
{
    static char core[CONFIG_TEXT_SIZE];
    const char *name = *config->provider ? config->provider : getenv("FI_PROVIDER");
    const char *layer = name && !strpbrk(name, ",^") ? strstr(name, LAYER) : NULL;
    if (!layer)
        return *config->provider ? config->provider : NULL;
    snprintf(core, sizeof core, "%.*s", (int)(layer - name), name);
    return core;
}

struct net_options network_options(const struct config *config, bool on_loopback)
{
    struct net_options options = {.provider = provider_without_layer(config),
                                  .interfaces = *config->interfaces ? config->interfaces : NULL,
                                  .trusted_interfaces = config->trusted_interfaces,
                                  .tcp_streams = (uint32_t)config->tcp_streams,
                                  .gpu_memory = config->gpu_transfers != GPU_TRANSFERS_STAGED &&
                                                *config->trusted_interfaces};
    if (!config->key.present || (on_loopback && !options.interfaces))
        options.interfaces = "lo";
    return options;
}

static void network_taken_back(UNUSED struct message *message)
{
    work_item_start(&network.work_item, network_open, network_opened);
    service_release();
}

/* On the engine's thread. */
static void network_take_back(struct message *message)
{
    engine_give_up_net();
    engine_tell_control(message, network_taken_back);
}

void network_await(struct network_waiter *waiter,
                   void (*done)(struct network_waiter *, const struct error *))
{
    list_init(&waiter->node);
    waiter->done = done;
    if (network.state == NETWORK_OPEN && (network.holds || network.hardware == hardware_digest())) {
        done(waiter, NULL);
        return;
    }
    list_append(&network.waiters, &waiter->node);
    if (network.state == NETWORK_OPENING)
        return;
    network.state = NETWORK_OPENING;
    bool on_loopback = service.nodes.accepted &&
                       address_is_loopback((const struct sockaddr *)&service.nodes.address);
    /* These settings change only at a restart, so the worker thread may read them. */
    network.options = network_options(&service.config, on_loopback);
    network.options.note = network_note;
    network.hardware = hardware_digest();
    if (!network.net) {
        work_item_start(&network.work_item, network_open, network_opened);
        return;
    }
    log_line(LOG_INFO, "the node's interfaces have changed, so the network is opened anew");
    service_hold();
    engine_post(&network.handover, network_take_back);
}

const char *network_show(const struct net_address *net_address, char text[NET_NAME_BYTES])
{
    return net_address_show(network.net, net_address, text);
}

ProtobufCBinaryData net_address_to_wire(const struct net_address *net_address)
{
    return (ProtobufCBinaryData){net_address_length(net_address), (uint8_t *)net_address->bytes};
}

bool net_address_from_wire(struct net_address *net_address, const ProtobufCBinaryData *wire)
{
    if (wire->len > sizeof net_address->bytes)
        return false;
    *net_address = (struct net_address){{0}};
    if (wire->len)
        memcpy(net_address->bytes, wire->data, wire->len);
    return true;
}
