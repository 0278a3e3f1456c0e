/*
 * Packets and writes over connected endpoints. What one link has under way is bounded, so a peer
 * that stops reading holds little memory, and a small packet never queues behind much bulk data.
 */
#include "daemon/net/ofi/connected.h"

#include <errno.h>

#define PACKETS_PER_LINK 8
#define INJECTS_PER_COMPLETION 64
#define SPARE_PACKETS 256
/* So that the completion queue cannot overflow, however many peers are busy. */
#define TRANSMITS_PER_PORT (FABRIC_QUEUE_SIZE / 2)

enum msg_operation_kind { OPERATION_RECEIVE, OPERATION_PACKET, OPERATION_WRITE };

struct msg_operation {
    struct fi_context2 context; /* the provider's, in the modes FI_CONTEXT and FI_CONTEXT2 */
    struct list in_list;
    struct msg_connection *connection;
    enum msg_operation_kind kind;
    bool counted;          /* in the port's transmits */
    struct fid_mr *region; /* of a packet; NULL if the provider needs none */
    void *descriptor;
    uint8_t *data;
    size_t bytes;

    /* A write goes in steps, one at a time. */
    size_t offset;
    struct link_target target;
    void *cookie;

    uint8_t buffer[]; /* receives and packets */
};

static void operation_free(struct msg_operation *operation)
{
    fabric_release(operation->region);
    free(operation);
}

static struct msg_operation *packet_take(struct msg_connection *connection,
                                         enum msg_operation_kind kind)
{
    struct connected_port *port = connection->port;
    struct msg_operation *packet = list_first(&port->spare_packets, struct msg_operation, in_list);
    if (packet) {
        list_remove(&packet->in_list);
        port->spare_packet_count--;
    } else {
        packet = malloc(sizeof(*packet) + LINK_PACKET_BYTES);
        if (!packet || fabric_register_local(&port->fabric, NULL, packet->buffer, LINK_PACKET_BYTES,
                                             &packet->region)) {
            free(packet);
            return NULL;
        }
        packet->descriptor = fabric_descriptor(packet->region);
        list_init(&packet->in_list);
    }
    packet->connection = connection;
    packet->kind = kind;
    packet->data = packet->buffer;
    packet->bytes = LINK_PACKET_BYTES;
    packet->cookie = NULL;
    packet->counted = false;
    return packet;
}

static void operation_recycle(struct msg_operation *operation)
{
    struct connected_port *port = operation->connection->port;
    list_remove(&operation->in_list);
    /* Spares go to the front, where the next taker finds them still in the cache. */
    if (operation->kind == OPERATION_WRITE) {
        list_append(port->spare_writes.next, &operation->in_list);
    } else if (port->spare_packet_count < SPARE_PACKETS) {
        port->spare_packet_count++;
        list_append(port->spare_packets.next, &operation->in_list);
    } else {
        operation_free(operation);
    }
}

void connected_free_spares(struct connected_port *port)
{
    list_for_each(struct msg_operation, operation, &port->spare_packets, in_list)
        operation_free(operation);
    list_for_each(struct msg_operation, operation, &port->spare_writes, in_list)
        operation_free(operation);
}

static size_t write_step_bytes(const struct msg_operation *write)
{
    return fabric_write_step(&write->connection->port->fabric, write->bytes - write->offset);
}

static ssize_t operation_post(struct msg_operation *operation)
{
    struct fid_ep *endpoint = operation->connection->endpoint;
    void *descriptor = operation->descriptor;
    if (operation->kind == OPERATION_RECEIVE)
        return fi_recv(endpoint, operation->data, operation->bytes, descriptor, 0, operation);
    if (operation->kind == OPERATION_PACKET)
        return fi_send(endpoint, operation->data, operation->bytes, descriptor, 0, operation);

    const struct link_target *target = &operation->target;
    const uint8_t *data = operation->data + operation->offset;
    uint64_t address = target->address + operation->offset;
    size_t bytes = write_step_bytes(operation);
    if (operation->offset + bytes < operation->bytes)
        return fi_write(endpoint, data, bytes, descriptor, 0, address, target->key, operation);
    return fi_writedata(endpoint, data, bytes, descriptor, target->imm_data, 0, address,
                        target->key, operation);
}

static void operation_count(struct msg_operation *operation, bool counted)
{
    operation->connection->port->transmits += (unsigned)(counted - operation->counted);
    operation->counted = counted;
}

static ssize_t operation_issue(struct msg_operation *operation)
{
    bool transmits = operation->kind != OPERATION_RECEIVE;
    if (transmits && operation->connection->port->transmits >= TRANSMITS_PER_PORT)
        return -FI_EAGAIN;
    ssize_t error = operation_post(operation);
    operation_count(operation, transmits && !error);
    return error;
}

/* Issues waiting operations in order until the provider is full. Returns whether any went. */
static bool connection_issue(struct msg_connection *connection, struct list *waiting)
{
    bool issued = false;
    list_for_each(struct msg_operation, operation, waiting, in_list) {
        if (connection->ended || operation_issue(operation) != 0) {
            /* connected_retry() tells a full queue from an error, where events may run. */
            if (!connection->ended && list_empty(&connection->in_stalled))
                list_append(&connection->port->stalled, &connection->in_stalled);
            break;
        }
        list_remove(&operation->in_list);
        list_append(&connection->posted, &operation->in_list);
        issued = true;
    }
    return issued;
}

/* Returns false if the shared queue is full. */
static bool receive_share(struct msg_operation *receive)
{
    if (receive->connection->ended || operation_issue(receive)) {
        operation_recycle(receive);
        return false;
    }
    list_remove(&receive->in_list);
    list_append(&receive->connection->posted, &receive->in_list);
    return true;
}

void connected_fill_shared(struct connected_port *port)
{
    struct msg_operation *receive = NULL;
    for (size_t i = 0; i < SHARED_RECEIVES; i++)
        if (!(receive = packet_take(port->shared, OPERATION_RECEIVE)) || !receive_share(receive))
            return;
}

static void operation_submit(struct msg_operation *operation)
{
    struct msg_connection *connection = operation->connection;
    if (operation->kind == OPERATION_RECEIVE && connection == connection->port->shared) {
        receive_share(operation);
        return;
    }
    struct list *waiting = operation->kind == OPERATION_RECEIVE ? &connection->waiting_receives
                                                                : &connection->waiting_transmits;
    list_remove(&operation->in_list);
    list_append(waiting, &operation->in_list);
    connection_issue(connection, waiting);
}

static void transmit_finish(struct msg_operation *operation, const char *error)
{
    struct msg_connection *connection = operation->connection;
    void *cookie = operation->cookie;
    operation_count(operation, false);
    if (operation->kind == OPERATION_WRITE) {
        connection->writes--;
        connection->write_bytes -= operation->bytes;
    } else {
        connection->packets--;
    }
    operation_recycle(operation);
    if (cookie)
        connection->port->events->wrote(cookie, error);
    else if (connection->base.owner)
        connection->port->events->sent(connection->base.owner, error);
}

static void operation_fail(struct msg_operation *operation, int error, const char *why)
{
    struct msg_connection *connection = operation->connection;
    if (operation->kind != OPERATION_RECEIVE) {
        transmit_finish(operation, connection->ended ? connection->why : why);
        return;
    }
    if (connection == connection->port->shared && !connection->ended) {
        operation_submit(operation); /* the event queue tells which link has failed */
        return;
    }
    operation_recycle(operation);
    if (!connection->up)
        return; /* the event queue has the cause, and perhaps a refusal */
    if (error == FI_ECANCELED || error == FI_ENOTCONN)
        connection_end(connection, "the connection was closed");
    else
        connection_end(connection, why);
}

static bool connection_retry(struct msg_connection *connection, struct list *waiting)
{
    struct msg_operation *first = list_first(waiting, struct msg_operation, in_list);
    if (!first || connection->ended)
        return false;
    ssize_t error = operation_issue(first);
    if (error == -FI_EAGAIN)
        return false;
    if (error) {
        if (first->kind == OPERATION_RECEIVE)
            connection_fail(connection, (int)error);
        else
            operation_fail(first, (int)-error, libfabric.describe((int)-error));
        return true;
    }
    list_remove(&first->in_list);
    list_append(&connection->posted, &first->in_list);
    connection_issue(connection, waiting);
    return true;
}

bool connected_retry(struct connected_port *port)
{
    bool active = false;
    list_for_each(struct msg_connection, connection, &port->stalled, in_stalled) {
        active |= connection_retry(connection, &connection->waiting_receives);
        active |= connection_retry(connection, &connection->waiting_transmits);
        if (list_empty(&connection->waiting_receives) && list_empty(&connection->waiting_transmits))
            list_remove(&connection->in_stalled);
    }
    return active;
}

int connection_start_receiving(struct msg_connection *connection, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct msg_operation *receive = packet_take(connection, OPERATION_RECEIVE);
        if (!receive)
            return -FI_ENOMEM;
        operation_submit(receive);
    }
    return 0;
}

void connection_drop_operations(struct msg_connection *connection)
{
    struct list *lists[] = {&connection->posted, &connection->waiting_transmits,
                            &connection->waiting_receives};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct msg_operation, operation, lists[i], in_list)
            operation_fail(operation, FI_ECANCELED, connection->why);
    if (connection->acquired)
        operation_recycle(connection->acquired);
    connection->acquired = NULL;
}

static void operation_complete(struct msg_operation *operation, size_t received_bytes)
{
    struct msg_connection *connection = operation->connection;
    if (operation->kind == OPERATION_RECEIVE) {
        struct connected_port *port = connection->port;
        connection_mark_up(connection); /* a packet can overtake the event */
        if (connection == port->shared || (connection->base.owner && !connection->is_cut))
            port->events->received(port->context, connection->base.owner, operation->data,
                                   min_u64(received_bytes, LINK_PACKET_BYTES));
        operation_submit(operation);
        return;
    }
    if (operation->kind == OPERATION_WRITE) {
        operation_count(operation, false);
        operation->offset += write_step_bytes(operation);
        if (operation->offset < operation->bytes) {
            operation_submit(operation);
            return;
        }
    }
    transmit_finish(operation, NULL);
}

/* A write that lands here has an operation only if it uses up a receive. */
static struct msg_operation *completion_operation(const struct connected_port *port, uint64_t flags,
                                                  void *context)
{
    const struct fi_info *info = port->fabric.info;
    bool uses_receive = (info->mode | info->rx_attr->mode) & FI_RX_CQ_DATA;
    return (flags & FI_REMOTE_WRITE) && !uses_receive ? NULL : context;
}

static void connected_complete(struct connected_port *port, const struct fi_cq_data_entry *entry)
{
    struct msg_operation *operation = completion_operation(port, entry->flags, entry->op_context);
    /* With shared receives, verbs 1.17 shows a write's notice as a message that has such data. */
    if (entry->flags & (FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA)) {
        if (entry->flags & FI_REMOTE_CQ_DATA)
            port->events->written(port->context, (uint32_t)entry->data);
        if (operation)
            operation_submit(operation);
    } else if (operation) {
        operation_complete(operation, entry->len);
    }
}

bool connected_read_completions(struct connected_port *port)
{
    struct fi_cq_data_entry entries[FABRIC_COMPLETIONS_PER_READ];
    ssize_t count = fi_cq_read(port->completions, entries, ARRAY_SIZE(entries));
    for (ssize_t i = 0; i < count; i++)
        connected_complete(port, &entries[i]);
    if (count != -FI_EAVAIL)
        return count > 0;

    struct fi_cq_err_entry entry = {0};
    while (fi_cq_readerr(port->completions, &entry, 0) > 0) {
        struct msg_operation *operation = completion_operation(port, entry.flags, entry.op_context);
        char why[NET_WHY_BYTES];
        if (operation)
            operation_fail(operation, entry.err,
                           fabric_describe_completion(port->completions, &entry, why));
        entry = (struct fi_cq_err_entry){0};
    }
    return true;
}

uint8_t *connected_acquire_packet(struct link *link)
{
    struct msg_connection *connection = connection_of(link);
    if (connection->ended || connection->packets >= PACKETS_PER_LINK)
        return NULL;
    if (!connection->acquired)
        connection->acquired = packet_take(connection, OPERATION_PACKET);
    if (connection->acquired)
        return connection->acquired->data;
    connection_fail(connection, FI_ENOMEM);
    return NULL;
}

/* Injecting saves a completion. Now and then one is needed, or nothing would bound the queue. */
static bool connection_inject(struct msg_connection *connection, const uint8_t *data, size_t bytes)
{
    return !connection->ended && bytes <= connection->port->fabric.info->tx_attr->inject_size &&
           connection->injected++ < INJECTS_PER_COMPLETION &&
           list_empty(&connection->waiting_transmits) &&
           fi_inject(connection->endpoint, data, bytes, 0) == 0;
}

void connected_send(struct link *link, size_t bytes)
{
    struct msg_connection *connection = connection_of(link);
    struct msg_operation *packet = connection->acquired;
    if (connection_inject(connection, packet->data, bytes))
        return;
    connection->acquired = NULL;
    connection->injected = 0;
    connection->packets++;
    packet->bytes = bytes;
    operation_submit(packet);
}

int connected_write(struct link *link, const struct link_source *source,
                    const struct link_target *target, void *cookie)
{
    struct msg_connection *connection = connection_of(link);
    struct connected_port *port = connection->port;
    if (connection->ended || connection->writes >= LINK_WRITES ||
        connection->write_bytes >= LINK_WRITE_BYTES)
        return -EAGAIN;

    struct msg_operation *write = list_first(&port->spare_writes, struct msg_operation, in_list);
    if (write)
        list_remove(&write->in_list);
    else
        write = malloc(sizeof(*write));
    if (!write)
        return -ENOMEM;
    *write = (struct msg_operation){.connection = connection,
                                    .kind = OPERATION_WRITE,
                                    .descriptor = source->descriptor,
                                    .data = (uint8_t *)source->data,
                                    .bytes = source->bytes,
                                    .target = *target,
                                    .cookie = cookie};
    list_init(&write->in_list);
    connection->writes++;
    connection->write_bytes += source->bytes;
    operation_submit(write);
    return 0;
}
