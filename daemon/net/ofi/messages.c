/*
 * The messages of virtual connections: their order, their window, and packets in parts. The window
 * keeps a peer that has stopped from using up the queues that all share.
 */
#include "daemon/net/ofi/connectionless.h"

#define HEADER_BYTES 13
#define WINDOW 64
#define RECEIVES 64
#define SPARE_MESSAGES 128

/*
 * Providers send this much in one go. With a longer message, a peer that died half way would keep
 * one of our receives for good. Better still is one that the provider copies, if it copies that
 * much: shm completes in order, so there one dead peer would hold up all that follows.
 */
#define LONGEST_MESSAGE (8 * KIB)
#define WORTH_INJECTING (4 * KIB)
#define SHORTEST_LIMIT 256 /* a connection request must fit */

struct message_header {
    uint64_t token;
    uint16_t sequence;     /* this message's, or the next one's if it has none */
    uint16_t acknowledged; /* the sequence number that its sender expects next */
    uint8_t type;
};

struct datagram {
    struct rdm_operation base;
    struct list in_list;
    struct connectionless_port *port;
    struct av_entry *av_entry; /* of a send that is posted; NULL for a receive */
    struct fid_mr *region;
    struct message_header header;
    size_t bytes;
    uint8_t buffer[];
};

static inline void serialize_header(struct serializer *serializer, struct message_header *header)
{
    serialize_number(serializer, header->token);
    serialize_number(serializer, header->sequence);
    serialize_number(serializer, header->acknowledged);
    serialize_number(serializer, header->type);
}

static bool is_sequenced(uint8_t type)
{
    return type >= MESSAGE_ACCEPT;
}

static void datagram_complete(struct rdm_operation *operation, size_t bytes, const char *error);

static struct datagram *datagram_take(struct connectionless_port *port)
{
    struct datagram *datagram = list_first(&port->spare_messages, struct datagram, in_list);
    if (datagram) {
        list_remove(&datagram->in_list);
        port->spare_message_count--;
        return datagram;
    }
    datagram = malloc(sizeof(*datagram) + port->message_bytes);
    if (!datagram)
        return NULL;
    *datagram = (struct datagram){.base.complete = datagram_complete, .port = port};
    list_init(&datagram->in_list);
    if (!fabric_register_local(&port->fabric, port->messages.endpoint, datagram->buffer,
                               port->message_bytes, &datagram->region))
        return datagram;
    free(datagram);
    return NULL;
}

static void datagram_free(struct datagram *datagram)
{
    fabric_release(datagram->region);
    free(datagram);
}

static void datagram_recycle(struct datagram *datagram)
{
    struct connectionless_port *port = datagram->port;
    list_remove(&datagram->in_list);
    if (port->spare_message_count == SPARE_MESSAGES) {
        datagram_free(datagram);
        return;
    }
    port->spare_message_count++;
    list_append(port->spare_messages.next, &datagram->in_list);
}

static void datagram_move(struct datagram *datagram, struct list *list)
{
    list_remove(&datagram->in_list);
    list_append(list, &datagram->in_list);
}

void messages_drop(struct virtual_conn *conn)
{
    struct list *lists[] = {&conn->backlog, &conn->ready, &conn->early};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct datagram, datagram, lists[i], in_list)
            datagram_recycle(datagram);
}

/* --- Sending --- */

static ssize_t datagram_issue(struct datagram *datagram, struct virtual_conn *conn)
{
    struct connectionless_port *port = datagram->port;
    struct fid_ep *endpoint = port->messages.endpoint;
    fi_addr_t destination = conn->av_entry->handle;
    datagram->header.acknowledged = conn->expected;
    serialize_header(&(struct serializer){.output = datagram->buffer, .size = HEADER_BYTES},
                     &datagram->header);
    if (datagram->bytes <= port->fabric.info->tx_attr->inject_size) {
        ssize_t error = fi_inject(endpoint, datagram->buffer, datagram->bytes, destination);
        if (!error)
            datagram_recycle(datagram);
        return error;
    }
    ssize_t error = fi_send(endpoint, datagram->buffer, datagram->bytes,
                            fabric_descriptor(datagram->region), destination, datagram);
    if (error)
        return error;
    datagram->av_entry = conn->av_entry;
    datagram->av_entry->users++;
    datagram_move(datagram, &port->posted);
    return 0;
}

/* Hands the provider what is ready, until it is full. Returns whether any went. */
bool messages_issue(struct virtual_conn *conn)
{
    bool issued = false;
    list_for_each(struct datagram, datagram, &conn->ready, in_list) {
        ssize_t error = datagram_issue(datagram, conn);
        if (error == -FI_EAGAIN) {
            virtual_conn_stall(conn);
            break;
        }
        if (error) {
            messages_drop(conn);
            virtual_conn_fail(conn, (int)error);
            return true;
        }
        conn->answered = conn->expected;
        conn->has_sent = conn->is_known = issued = true;
    }
    return issued;
}

/* The side that connects holds its messages until accepted, or they might overtake its request. */
static void messages_release(struct virtual_conn *conn)
{
    list_for_each(struct datagram, datagram, &conn->backlog, in_list) {
        if (conn->state == VIRTUAL_CONN_CONNECTING ||
            (uint16_t)(conn->sent - conn->acknowledged) >= WINDOW)
            break;
        datagram->header.sequence = conn->sent++;
        datagram_move(datagram, &conn->ready);
    }
    if (list_empty(&conn->in_stalled) || conn->state == VIRTUAL_CONN_UP)
        messages_issue(conn);
}

void messages_send(struct virtual_conn *conn, enum message_type type, const void *body,
                   size_t bytes)
{
    if (!virtual_conn_is_live(conn) && type != MESSAGE_END && type != MESSAGE_REFUSE)
        return;
    struct datagram *datagram = datagram_take(conn->port);
    if (!datagram) {
        virtual_conn_fail(conn, FI_ENOMEM);
        return;
    }
    datagram->header = (struct message_header){
        .token = conn->in_table.hash, .sequence = conn->sent, .type = (uint8_t)type};
    datagram->bytes = HEADER_BYTES + bytes;
    if (bytes > 0)
        memcpy(datagram->buffer + HEADER_BYTES, body, bytes);
    datagram_move(datagram, is_sequenced(type) ? &conn->backlog : &conn->ready);
    messages_release(conn);
}

uint8_t *connectionless_acquire_packet(struct link *link)
{
    struct virtual_conn *conn = virtual_conn_of(link);
    bool has_room = conn->state == VIRTUAL_CONN_UP && list_empty(&conn->backlog);
    return has_room ? conn->port->packet : NULL;
}

void connectionless_send(struct link *link, size_t bytes)
{
    struct virtual_conn *conn = virtual_conn_of(link);
    const uint8_t *packet = conn->port->packet;
    size_t part = conn->port->message_bytes - HEADER_BYTES;
    for (; bytes > part; packet += part, bytes -= part)
        messages_send(conn, MESSAGE_PART, packet, part);
    messages_send(conn, MESSAGE_PACKET, packet, bytes);
}

/* --- Receiving --- */

static void packet_handle(struct virtual_conn *conn, enum message_type type,
                          struct serializer *body)
{
    const uint8_t *data = body->input + body->at;
    size_t bytes = body->size - body->at;
    if (type == MESSAGE_PART || conn->packet_bytes > 0) {
        if (!conn->packet && !(conn->packet = malloc(LINK_PACKET_BYTES))) {
            virtual_conn_fail(conn, FI_ENOMEM);
            return;
        }
        if ((body->failed = !range_fits(conn->packet_bytes, bytes, LINK_PACKET_BYTES)))
            return;
        memcpy(conn->packet + conn->packet_bytes, data, bytes);
        data = conn->packet;
        bytes = conn->packet_bytes += bytes;
    }
    if (type == MESSAGE_PACKET) {
        conn->packet_bytes = 0;
        conn->port->events->received(conn->port->context, conn->base.owner, (uint8_t *)data, bytes);
    }
}

static void datagram_deliver(const struct datagram *datagram, struct virtual_conn *conn)
{
    enum message_type type = datagram->header.type;
    struct serializer body = {
        .input = datagram->buffer, .at = HEADER_BYTES, .size = datagram->bytes};
    if (conn->state != VIRTUAL_CONN_UP || type <= MESSAGE_ACCEPT)
        virtual_conn_handle(conn, type, &body);
    else if (type == MESSAGE_PART || type == MESSAGE_PACKET)
        packet_handle(conn, type, &body);
    else if (type == MESSAGE_IMM_DATA && body.size - body.at == sizeof(uint32_t))
        conn->port->events->written(conn->port->context,
                                    (uint32_t)serialize_value(&body, 0, sizeof(uint32_t)));
    else
        body.failed = true;
    if (body.failed)
        virtual_conn_end(conn, "it sent a malformed message");
}

/* Copies it, so that the receive can be posted again. */
static void datagram_keep(const struct datagram *datagram, struct virtual_conn *conn)
{
    bool repeated = false;
    list_for_each(struct datagram, other, &conn->early, in_list)
        repeated |= other->header.sequence == datagram->header.sequence;
    if (repeated || (uint16_t)(datagram->header.sequence - conn->expected) >= WINDOW) {
        virtual_conn_end(conn, "it sent a message out of sequence");
        return;
    }
    struct datagram *copy = datagram_take(datagram->port);
    if (!copy) {
        virtual_conn_fail(conn, FI_ENOMEM);
        return;
    }
    copy->header = datagram->header;
    copy->bytes = datagram->bytes;
    memcpy(copy->buffer, datagram->buffer, datagram->bytes);
    datagram_move(copy, &conn->early);
}

static struct datagram *messages_take_early(struct virtual_conn *conn)
{
    list_for_each(struct datagram, datagram, &conn->early, in_list) {
        if (datagram->header.sequence == conn->expected) {
            list_remove(&datagram->in_list);
            return datagram;
        }
    }
    return NULL;
}

static void messages_deliver_in_order(struct virtual_conn *conn, const struct datagram *datagram)
{
    conn->expected++;
    datagram_deliver(datagram, conn);
    for (struct datagram *early; (early = messages_take_early(conn));) {
        conn->expected++;
        datagram_deliver(early, conn);
        datagram_recycle(early);
    }
    if ((uint16_t)(conn->expected - conn->answered) >= WINDOW / 2 && list_empty(&conn->ready))
        messages_send(conn, MESSAGE_HEARTBEAT, NULL, 0);
}

/* An acknowledgement may be overtaken by a later one. */
static void messages_acknowledge(struct virtual_conn *conn, uint16_t acknowledged)
{
    if ((uint16_t)(acknowledged - conn->acknowledged) <=
        (uint16_t)(conn->sent - conn->acknowledged))
        conn->acknowledged = acknowledged;
    if (list_empty(&conn->backlog))
        return;
    messages_release(conn);
    if (list_empty(&conn->backlog) && conn->state == VIRTUAL_CONN_UP)
        conn->port->events->sent(conn->base.owner, NULL);
}

static void virtual_conn_receive(struct virtual_conn *conn, const struct datagram *datagram)
{
    const struct message_header *header = &datagram->header;
    if (header->type == MESSAGE_END || header->type == MESSAGE_REFUSE) {
        datagram_deliver(datagram, conn);
        return;
    }
    if (conn->state == VIRTUAL_CONN_ACCEPTING)
        virtual_conn_mark_up(conn);
    if (!virtual_conn_is_live(conn))
        return;
    /* Nothing beyond a gap is a sign of life, so a lost message ends the virtual connection too. */
    bool in_order = header->sequence == conn->expected;
    if (in_order)
        conn->silent_ticks = 0;
    if (is_sequenced(header->type) && in_order)
        messages_deliver_in_order(conn, datagram);
    else if (is_sequenced(header->type))
        datagram_keep(datagram, conn);
    messages_acknowledge(conn, header->acknowledged);
}

/* What has no known token is late, or a stranger's. */
static void datagram_receive(struct datagram *datagram)
{
    struct serializer serializer = {.input = datagram->buffer, .size = datagram->bytes};
    serialize_header(&serializer, &datagram->header);
    if (serializer.failed)
        return;
    struct virtual_conn *conn = virtual_conn_find(datagram->port, datagram->header.token);
    if (datagram->header.type == MESSAGE_CONNECT && !conn)
        virtual_conn_accept(datagram->port, datagram->header.token, &serializer);
    else if (datagram->header.type != MESSAGE_CONNECT && conn)
        virtual_conn_receive(conn, datagram);
}

static void datagram_complete(struct rdm_operation *operation, size_t bytes, const char *error)
{
    struct datagram *datagram = CONTAINER_OF(operation, struct datagram, base);
    struct connectionless_port *port = datagram->port;
    if (!datagram->av_entry) {
        datagram->bytes = min_u64(bytes, port->message_bytes);
        datagram_receive(datagram);
        datagram_move(datagram, &port->unposted);
        return;
    }
    struct virtual_conn *conn = error ? virtual_conn_find(port, datagram->header.token) : NULL;
    datagram->av_entry->users--;
    datagram->av_entry = NULL;
    datagram_recycle(datagram);
    if (conn)
        virtual_conn_end(conn, error);
}

static int messages_post_receives(struct connectionless_port *port)
{
    list_for_each(struct datagram, datagram, &port->unposted, in_list) {
        ssize_t error = fi_recv(port->messages.endpoint, datagram->buffer, port->message_bytes,
                                fabric_descriptor(datagram->region), FI_ADDR_UNSPEC, datagram);
        if (error)
            return error == -FI_EAGAIN ? 0 : (int)error;
        datagram_move(datagram, &port->posted);
    }
    return 0;
}

bool messages_poll(struct connectionless_port *port)
{
    messages_post_receives(port);
    return rdm_endpoint_poll(&port->messages, port->events, port->context);
}

int messages_open(struct connectionless_port *port)
{
    const struct fi_info *info = port->fabric.info;
    port->message_bytes = min_u64(info->ep_attr->max_msg_size, LONGEST_MESSAGE);
    if (info->tx_attr->inject_size >= WORTH_INJECTING)
        port->message_bytes = min_u64(port->message_bytes, info->tx_attr->inject_size);
    if (port->message_bytes < SHORTEST_LIMIT)
        return -FI_EMSGSIZE;
    int error = rdm_endpoint_open(&port->messages, &port->fabric);
    if (error)
        return error;
    for (size_t i = 0; i < min_u64(RECEIVES, info->rx_attr->size); i++) {
        struct datagram *datagram = datagram_take(port);
        if (!datagram)
            return -FI_ENOMEM;
        datagram_move(datagram, &port->unposted);
    }
    return messages_post_receives(port);
}

/* A region must go before an endpoint that it is bound to, and else after the receives into it. */
void messages_close(struct connectionless_port *port)
{
    struct list *lists[] = {&port->posted, &port->unposted, &port->spare_messages};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct datagram, datagram, lists[i], in_list)
            if (fabric_needs(&port->fabric, FI_MR_ENDPOINT))
                fabric_release(datagram->region);
    rdm_endpoint_close(&port->messages);
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct datagram, datagram, lists[i], in_list)
            datagram_free(datagram);
}
