/*
 * Making and ending links over connected endpoints.
 *
 * A connection ends in two steps. Closing its endpoint stops the provider from touching memory, but
 * the shared completion queue may still hold its entries: packets to deliver, and cancellations,
 * which some providers write and others do not. So its operations live until the queue has been
 * seen empty. fi_shutdown() is never used, since tcp's blocks while the other side does not read.
 */
#include "daemon/net/ofi/connected.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#define EVENTS_PER_POLL 16
#define READS_TO_DRAIN 64
#define CM_DATA_BYTES 256

static struct msg_connection *connection_new(struct connected_port *port)
{
    struct msg_connection *connection = calloc(1, sizeof(*connection));
    if (!connection)
        return NULL;
    connection->port = port;
    list_init(&connection->in_stalled);
    list_init(&connection->waiting_receives);
    list_init(&connection->waiting_transmits);
    list_init(&connection->posted);
    list_append(&port->open, &connection->in_port);
    port->handshakes++;
    return connection;
}

static int connection_open_endpoint(struct msg_connection *connection, struct fi_info *info)
{
    struct connected_port *port = connection->port;
    struct fid_ep *endpoint = NULL;
    info->tx_attr->size = min_u64(info->tx_attr->size, TRANSMITS_PER_LINK);
    info->rx_attr->size = min_u64(info->rx_attr->size, RECEIVES_PER_LINK);
    if (port->shared)
        info->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    int error = fi_endpoint(port->fabric.domain, info, &endpoint, NULL);
    if (error)
        return error;
    connection->endpoint = endpoint;
    error = fi_ep_bind(endpoint, &port->event_queue->fid, 0);
    if (!error)
        error = fi_ep_bind(endpoint, &port->completions->fid, FI_TRANSMIT | FI_RECV);
    if (!error && port->shared)
        error = fi_ep_bind(endpoint, &port->shared->endpoint->fid, 0);
    if (!error)
        error = fi_enable(endpoint);
    return error || port->shared ? error
                                 : connection_start_receiving(connection, info->rx_attr->size);
}

void connection_mark_up(struct msg_connection *connection)
{
    if (connection->up)
        return;
    connection->up = true;
    if (!connection->ended)
        connection->port->handshakes--;
    if (connection->base.owner && !connection->is_cut)
        connection->port->events->up(connection->base.owner);
}

void connection_end(struct msg_connection *connection, const char *why)
{
    if (connection->ended)
        return;
    connection->ended = true;
    if (!connection->up)
        connection->port->handshakes--;
    snprintf(connection->why, sizeof(connection->why), "%s", why);
    fabric_release(connection->endpoint);
    list_remove(&connection->in_stalled);
    list_remove(&connection->in_port);
    list_append(&connection->port->ended, &connection->in_port);
}

void connection_fail(struct msg_connection *connection, int error)
{
    char why[NET_WHY_BYTES];
    connection_end(connection, fabric_describe(error, why));
}

static void connection_free(struct msg_connection *connection)
{
    connection_drop_operations(connection);
    list_remove(&connection->in_port);
    if (connection->base.owner)
        connection->port->events->down(connection->base.owner, connection->why,
                                       connection->refusal);
    free(connection);
}

static int connection_connect(struct msg_connection *connection, const struct link_address *address,
                              const uint8_t *private_data)
{
    struct fabric *fabric = &connection->port->fabric;
    if (address->length != connection->port->base.address.length)
        return -EAFNOSUPPORT;
    struct fi_info *info = libfabric.copy_info(fabric->info);
    if (!info)
        return -FI_ENOMEM;

    /* The provider takes the length from the family, so it gets the padding too. */
    _Alignas(struct sockaddr_storage) uint8_t destination[sizeof(struct sockaddr_storage)] = {0};
    memcpy(destination, address->bytes, address->length);
    free(info->dest_addr);
    info->dest_addr = destination;
    info->dest_addrlen = address->length;
    int error = connection_open_endpoint(connection, info);
    info->dest_addr = NULL;
    libfabric.free_info(info);
    if (error)
        return error;
    return fi_connect(connection->endpoint, destination, private_data, LINK_PRIVATE_DATA_BYTES);
}

static struct link *connected_connect(struct link_port *port, const struct link_address *address,
                                      const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],
                                      void *owner)
{
    struct msg_connection *connection = connection_new(connected_port_of(port));
    if (!connection)
        return NULL;
    connection->base.owner = owner;
    int error = connection_connect(connection, address, private_data);
    if (error == -FI_ECONNREFUSED)
        connection->refusal = LINK_NO_LISTENER;
    if (error)
        connection_fail(connection, error);
    return &connection->base;
}

static void connected_cut(struct link *link, const char *why)
{
    struct msg_connection *connection = connection_of(link);
    /* The owner's reason, found in the last packets, says more than the end of the stream. */
    if (connection->ended && !connection->is_cut)
        snprintf(connection->why, sizeof(connection->why), "%s", why);
    connection->is_cut = true;
    connection_end(connection, why);
}

static void connected_accept(struct connected_port *port, struct fi_info *info,
                             const uint8_t *private_data, size_t bytes)
{
    struct msg_connection *connection =
        bytes >= LINK_PRIVATE_DATA_BYTES ? connection_new(port) : NULL;
    if (!connection) {
        fi_reject(port->listener, info->handle, NULL, 0);
        return;
    }
    uint8_t refusal =
        port->events->connect_requested(port->context, &connection->base, private_data);
    int error = refusal ? -FI_ECONNREFUSED : connection_open_endpoint(connection, info);
    if (!error)
        error = fi_accept(connection->endpoint, NULL, 0);
    if (error) {
        fi_reject(port->listener, info->handle, &refusal, sizeof(refusal));
        connection_fail(connection, error);
    }
}

/* An event may name an endpoint that is closed by now, so its context is not to be followed. */
static struct msg_connection *connected_find(struct connected_port *port,
                                             const struct fid *endpoint)
{
    list_for_each(struct msg_connection, connection, &port->open, in_port)
        if (connection->endpoint && &connection->endpoint->fid == endpoint)
            return connection;
    return NULL;
}

static bool connected_read_event_error(struct connected_port *port)
{
    uint8_t data[CM_DATA_BYTES] = {0};
    struct fi_eq_err_entry entry = {.err_data = data, .err_data_size = sizeof(data)};
    if (fi_eq_readerr(port->event_queue, &entry, 0) < 0)
        return false;
    struct msg_connection *connection = connected_find(port, entry.fid);
    if (!connection)
        return true;
    if (entry.err == FI_ECONNREFUSED && entry.err_data && entry.err_data_size > 0)
        connection->refusal = *(const uint8_t *)entry.err_data;
    if (entry.err == FI_ECONNREFUSED && !connection->refusal)
        connection->refusal = LINK_NO_LISTENER;
    connection_fail(connection, entry.err);
    return true;
}

static bool connected_read_event(struct connected_port *port)
{
    _Alignas(struct fi_eq_cm_entry) uint8_t buffer[sizeof(struct fi_eq_cm_entry) + CM_DATA_BYTES];
    struct fi_eq_cm_entry *entry = (struct fi_eq_cm_entry *)buffer;
    uint32_t event = 0;

    /* tcp 1.17 blames a stale EAGAIN for a client's hang-up, and then spins on that socket. */
    errno = 0;
    ssize_t bytes = fi_eq_read(port->event_queue, &event, entry, sizeof(buffer), 0);
    if (bytes == -FI_EAVAIL)
        return connected_read_event_error(port);
    if (bytes < (ssize_t)sizeof(*entry))
        return false;

    if (event == FI_CONNREQ) {
        connected_accept(port, entry->info, entry->data, (size_t)bytes - sizeof(*entry));
        libfabric.free_info(entry->info);
        return true;
    }
    struct msg_connection *connection = connected_find(port, entry->fid);
    if (connection && event == FI_CONNECTED)
        connection_mark_up(connection);
    else if (connection && event == FI_SHUTDOWN)
        connection_end(connection, "the connection was closed");
    return true;
}

/* An established link shows its failure in its receives, so events can wait. */
static bool connected_read_events(struct connected_port *port, bool busy)
{
    if (port->handshakes == 0 && !fabric_read_is_due(&port->polls_since_events, busy))
        return false;
    int count = 0;
    while (count < EVENTS_PER_POLL && connected_read_event(port))
        count++;
    if (count > 0)
        port->polls_since_events = FABRIC_IDLE_POLLS;
    return count > 0;
}

static void connected_reap(struct connected_port *port)
{
    for (int i = 0; connected_read_completions(port); i++)
        if (i == READS_TO_DRAIN)
            return;
    /* What down() ends meanwhile has not been drained, and waits for the next poll. */
    const struct list *last = port->ended.previous;
    list_for_each(struct msg_connection, connection, &port->ended, in_port) {
        bool is_last = &connection->in_port == last;
        connection_free(connection);
        if (is_last)
            break;
    }
    /* A card may drop the completions of an endpoint that is closed, and their receives with them.
     */
    if (port->shared)
        connected_fill_shared(port);
}

static bool connected_poll(struct link_port *base)
{
    struct connected_port *port = connected_port_of(base);
    bool active = connected_retry(port);
    if (!list_empty(&port->open))
        active |= connected_read_completions(port);
    active |= connected_read_events(port, active);
    if (list_empty(&port->ended))
        return active;
    connected_reap(port);
    return true;
}

static uint64_t connected_may_sleep(struct link_port *base)
{
    struct connected_port *port = connected_port_of(base);
    port->polls_since_events = FABRIC_IDLE_POLLS;
    struct fid *queues[] = {&port->event_queue->fid, &port->completions->fid};
    if (!list_empty(&port->ended) ||
        fi_trywait(port->fabric.fabric, queues, ARRAY_SIZE(queues)) != FI_SUCCESS)
        return 0;
    return list_empty(&port->stalled) ? UINT64_MAX : FABRIC_RETRY_TIME;
}

static void connected_close(struct link_port *base)
{
    struct connected_port *port = connected_port_of(base);
    list_for_each(struct msg_connection, connection, &port->open, in_port)
        connection_end(connection, "");
    if (port->shared)
        connection_end(port->shared, "");
    list_for_each(struct msg_connection, connection, &port->ended, in_port) {
        connection->base.owner = NULL;
        connection_free(connection);
    }
    connected_free_spares(port);
    fabric_release(port->listener);
    fabric_release(port->completions);
    fabric_release(port->event_queue);
    fabric_close(&port->fabric);
    free(port);
}

static const struct link_functions connected_functions = {
    .connect = connected_connect,
    .cut = connected_cut,
    .acquire_packet = connected_acquire_packet,
    .send = connected_send,
    .write = connected_write,
    .poll = connected_poll,
    .may_sleep = connected_may_sleep,
    .close = connected_close,
};

/*
 * Every write's notice uses up a receive, so a few for each link would often run out, and many
 * would pin much memory. A card without shared receives does with a few.
 */
static int connected_share_receives(struct connected_port *port)
{
    struct fi_info *info = port->fabric.info;
    struct fi_rx_attr attributes = *info->rx_attr;
    struct fid_ep *queue = NULL;
    attributes.size = SHARED_RECEIVES - 1; /* cards add one, and round up to a power of two */
    if (!(info->mode & FI_RX_CQ_DATA) && !(info->rx_attr->mode & FI_RX_CQ_DATA))
        return 0;
    if (!info->domain_attr->max_ep_srx_ctx ||
        fi_srx_context(port->fabric.domain, &attributes, &queue, NULL))
        return 0;
    port->shared = connection_new(port);
    if (!port->shared) {
        fi_close(&queue->fid);
        return -FI_ENOMEM;
    }
    port->shared->endpoint = queue;
    list_remove(&port->shared->in_port);
    connection_mark_up(port->shared);
    connected_fill_shared(port);
    return list_empty(&port->shared->posted) ? -FI_ENOMEM : 0;
}

static int connected_listen(struct connected_port *port)
{
    struct fabric *fabric = &port->fabric;
    struct fi_eq_attr attributes = {.wait_obj = FI_WAIT_FD};
    size_t length = sizeof(port->base.address.bytes);
    int error = fabric->info->ep_attr->max_msg_size < LINK_PACKET_BYTES ? -FI_EMSGSIZE : 0;
    if (!error)
        error = fi_eq_open(fabric->fabric, &attributes, &port->event_queue, NULL);
    if (!error)
        error = fabric_watch(fabric, &port->event_queue->fid, EPOLL_CTL_ADD);
    if (!error)
        error = fabric_open_completions(fabric, FI_WAIT_FD, &port->completions);
    if (!error)
        error = fi_passive_ep(fabric->fabric, fabric->info, &port->listener, NULL);
    if (!error)
        error = fi_pep_bind(port->listener, &port->event_queue->fid, 0);
    if (!error)
        error = fi_listen(port->listener);
    if (!error)
        error = fi_getname(&port->listener->fid, port->base.address.bytes, &length);
    if (error)
        return error;

    port->base.address.length = (uint16_t)length;
    port->base.fabric = fabric;
    port->base.fd = fabric->fd;
    return 0;
}

coll_status connected_open(const struct fi_info *info, const struct link_events *events,
                           void *context, struct link_port **port, struct error *err)
{
    struct connected_port *opened = calloc(1, sizeof(*opened));
    if (!opened)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory for a network port");
    opened->base.functions = &connected_functions;
    opened->events = events;
    opened->context = context;
    list_init(&opened->open);
    list_init(&opened->ended);
    list_init(&opened->stalled);
    list_init(&opened->spare_packets);
    list_init(&opened->spare_writes);

    int error = fabric_open(&opened->fabric, info);
    if (error || (error = connected_listen(opened)) || (error = connected_share_receives(opened))) {
        connected_close(&opened->base);
        return fabric_explain(info, error, err);
    }
    *port = &opened->base;
    return COLL_OK;
}
