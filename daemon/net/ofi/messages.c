/*
 * The messages of associations: their order, their window, and packets in parts. The window keeps a
 * peer that has stopped from using up the queues that all share.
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
#define SHORTEST_LIMIT 256 /* a call must fit */

struct header {
    uint64_t token;
    uint16_t sequence;     /* this message's, or the next one's if it has none */
    uint16_t acknowledged; /* the sequence number that its sender expects next */
    uint8_t type;
};

struct datagram {
    struct fi_context2 context; /* the provider's, in the modes FI_CONTEXT and FI_CONTEXT2 */
    struct list in_list;
    struct connectionless_port *port;
    struct contact *contact; /* of a send that is posted; NULL for a receive */
    struct fid_mr *region;
    struct header header;
    size_t bytes;
    uint8_t buffer[];
};

static inline void walk_header(struct walk *walk, struct header *header)
{
    walk_number(walk, header->token);
    walk_number(walk, header->sequence);
    walk_number(walk, header->acknowledged);
    walk_number(walk, header->type);
}

static bool is_sequenced(uint8_t type)
{
    return type >= MESSAGE_ACCEPT;
}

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
    *datagram = (struct datagram){.port = port};
    list_init(&datagram->in_list);
    struct link_buffer buffer = {.data = datagram->buffer, .bytes = port->message_bytes};
    if (!fabric_register_local(&port->fabric, port->messages.endpoint, &buffer, FI_SEND | FI_RECV,
                               &datagram->region))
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

void messages_drop(struct association *association)
{
    struct list *lists[] = {&association->backlog, &association->ready, &association->early};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct datagram, datagram, lists[i], in_list)
            datagram_recycle(datagram);
}

/* --- Sending --- */

static ssize_t datagram_issue(struct datagram *datagram, struct association *association)
{
    struct connectionless_port *port = datagram->port;
    struct fid_ep *endpoint = port->messages.endpoint;
    fi_addr_t destination = association->contact->handle;
    datagram->header.acknowledged = association->expected;
    walk_header(&(struct walk){.output = datagram->buffer, .size = HEADER_BYTES},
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
    datagram->contact = association->contact;
    datagram->contact->users++;
    datagram_move(datagram, &port->posted);
    return 0;
}

/* Hands the provider what is ready, until it is full. Returns whether any went. */
bool messages_issue(struct association *association)
{
    bool issued = false;
    list_for_each(struct datagram, datagram, &association->ready, in_list) {
        ssize_t error = datagram_issue(datagram, association);
        if (error == -FI_EAGAIN) {
            association_stall(association);
            break;
        }
        if (error) {
            messages_drop(association);
            association_fail(association, (int)error);
            return true;
        }
        association->answered = association->expected;
        association->has_spoken = association->is_known = issued = true;
    }
    return issued;
}

/* A caller's sequence starts only with the answer, since it might overtake the call. */
static void messages_release(struct association *association)
{
    list_for_each(struct datagram, datagram, &association->backlog, in_list) {
        if (association->state == ASSOCIATION_CALLING ||
            (uint16_t)(association->sent - association->acknowledged) >= WINDOW)
            break;
        datagram->header.sequence = association->sent++;
        datagram_move(datagram, &association->ready);
    }
    if (list_empty(&association->in_stalled) || association->state == ASSOCIATION_UP)
        messages_issue(association);
}

void messages_send(struct association *association, enum message_type type, const void *body,
                   size_t bytes)
{
    if (!association_is_live(association) && type != MESSAGE_END && type != MESSAGE_REFUSE)
        return;
    struct datagram *datagram = datagram_take(association->port);
    if (!datagram) {
        association_fail(association, FI_ENOMEM);
        return;
    }
    datagram->header = (struct header){
        .token = association->in_table.hash, .sequence = association->sent, .type = (uint8_t)type};
    datagram->bytes = HEADER_BYTES + bytes;
    if (bytes > 0)
        memcpy(datagram->buffer + HEADER_BYTES, body, bytes);
    datagram_move(datagram, is_sequenced(type) ? &association->backlog : &association->ready);
    messages_release(association);
}

void messages_send_address(struct association *association, enum message_type type,
                           struct link_address address)
{
    uint8_t body[1 + LINK_ADDRESS_BYTES];
    struct walk walk = {.output = body, .size = sizeof(body)};
    walk_address(&walk, &address);
    messages_send(association, type, body, walk.at);
}

uint8_t *connectionless_claim(struct link *link)
{
    struct association *association = association_of(link);
    bool has_room = association->state == ASSOCIATION_UP && list_empty(&association->backlog);
    return has_room ? association->port->packet : NULL;
}

void connectionless_send(struct link *link, size_t bytes)
{
    struct association *association = association_of(link);
    const uint8_t *packet = association->port->packet;
    size_t part = association->port->message_bytes - HEADER_BYTES;
    for (; bytes > part; packet += part, bytes -= part)
        messages_send(association, MESSAGE_PART, packet, part);
    messages_send(association, MESSAGE_PACKET, packet, bytes);
}

/* --- Receiving --- */

static void packet_hear(struct association *association, enum message_type type, struct walk *body)
{
    const uint8_t *data = body->input + body->at;
    size_t bytes = body->size - body->at;
    if (type == MESSAGE_PART || association->packet_bytes > 0) {
        if (!association->packet && !(association->packet = malloc(LINK_PACKET_BYTES))) {
            association_fail(association, FI_ENOMEM);
            return;
        }
        if ((body->failed = !range_fits(association->packet_bytes, bytes, LINK_PACKET_BYTES)))
            return;
        memcpy(association->packet + association->packet_bytes, data, bytes);
        data = association->packet;
        bytes = association->packet_bytes += bytes;
    }
    if (type == MESSAGE_PACKET) {
        association->packet_bytes = 0;
        association->port->events->received(association->base.owner, data, bytes);
    }
}

static void datagram_deliver(const struct datagram *datagram, struct association *association)
{
    enum message_type type = datagram->header.type;
    struct walk body = {.input = datagram->buffer, .at = HEADER_BYTES, .size = datagram->bytes};
    if (association->state != ASSOCIATION_UP || type <= MESSAGE_ACCEPT)
        association_hear(association, type, &body);
    else if (type == MESSAGE_PART || type == MESSAGE_PACKET)
        packet_hear(association, type, &body);
    else
        bulk_hear(association, type, &body);
    if (body.failed)
        association_end(association, "it sent a malformed message");
}

/* Copies it, so that the receive can be posted again. */
static void datagram_keep(const struct datagram *datagram, struct association *association)
{
    bool repeated = false;
    list_for_each(struct datagram, other, &association->early, in_list)
        repeated |= other->header.sequence == datagram->header.sequence;
    if (repeated || (uint16_t)(datagram->header.sequence - association->expected) >= WINDOW) {
        association_end(association, "it sent a message out of turn");
        return;
    }
    struct datagram *copy = datagram_take(datagram->port);
    if (!copy) {
        association_fail(association, FI_ENOMEM);
        return;
    }
    copy->header = datagram->header;
    copy->bytes = datagram->bytes;
    memcpy(copy->buffer, datagram->buffer, datagram->bytes);
    datagram_move(copy, &association->early);
}

static struct datagram *messages_take_early(struct association *association)
{
    list_for_each(struct datagram, datagram, &association->early, in_list) {
        if (datagram->header.sequence == association->expected) {
            list_remove(&datagram->in_list);
            return datagram;
        }
    }
    return NULL;
}

static void messages_hear_in_turn(struct association *association, const struct datagram *datagram)
{
    association->expected++;
    datagram_deliver(datagram, association);
    for (struct datagram *early; (early = messages_take_early(association));) {
        association->expected++;
        datagram_deliver(early, association);
        datagram_recycle(early);
    }
    if ((uint16_t)(association->expected - association->answered) >= WINDOW / 2 &&
        list_empty(&association->ready))
        messages_send(association, MESSAGE_BEAT, NULL, 0);
}

/* An acknowledgement may be overtaken by a later one. */
static void messages_acknowledge(struct association *association, uint16_t acknowledged)
{
    if ((uint16_t)(acknowledged - association->acknowledged) <=
        (uint16_t)(association->sent - association->acknowledged))
        association->acknowledged = acknowledged;
    if (list_empty(&association->backlog))
        return;
    messages_release(association);
    if (list_empty(&association->backlog) && association->state == ASSOCIATION_UP)
        association->port->events->sent(association->base.owner, NULL, NULL);
}

static void association_receive(struct association *association, const struct datagram *datagram)
{
    const struct header *header = &datagram->header;
    if (header->type == MESSAGE_END || header->type == MESSAGE_REFUSE) {
        datagram_deliver(datagram, association);
        return;
    }
    if (association->state == ASSOCIATION_ANSWERING)
        association_mark_up(association);
    if (!association_is_live(association))
        return;
    /* Nothing beyond a gap is a sign of life, so a lost message ends the association too. */
    bool in_turn = header->sequence == association->expected;
    if (in_turn)
        association->silent_ticks = 0;
    if (is_sequenced(header->type) && in_turn)
        messages_hear_in_turn(association, datagram);
    else if (is_sequenced(header->type))
        datagram_keep(datagram, association);
    messages_acknowledge(association, header->acknowledged);
}

/* What has no known token is late, or a stranger's. */
static void datagram_receive(struct datagram *datagram)
{
    struct walk walk = {.input = datagram->buffer, .size = datagram->bytes};
    walk_header(&walk, &datagram->header);
    if (walk.failed)
        return;
    struct association *association = association_find(datagram->port, datagram->header.token);
    if (datagram->header.type == MESSAGE_CALL && !association)
        association_answer(datagram->port, datagram->header.token, &walk);
    else if (datagram->header.type != MESSAGE_CALL && association)
        association_receive(association, datagram);
}

static void datagram_complete(void *context, size_t bytes, int error)
{
    struct datagram *datagram = context;
    struct connectionless_port *port = datagram->port;
    if (!datagram->contact) {
        datagram->bytes = min_u64(bytes, port->message_bytes);
        datagram_receive(datagram);
        datagram_move(datagram, &port->unposted);
        return;
    }
    struct association *association = error ? association_find(port, datagram->header.token) : NULL;
    datagram->contact->users--;
    datagram->contact = NULL;
    datagram_recycle(datagram);
    if (association)
        association_fail(association, error);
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
    return station_poll(&port->messages, datagram_complete);
}

int messages_open(struct connectionless_port *port)
{
    const struct fi_info *info = port->fabric.info;
    port->message_bytes = min_u64(info->ep_attr->max_msg_size, LONGEST_MESSAGE);
    if (info->tx_attr->inject_size >= WORTH_INJECTING)
        port->message_bytes = min_u64(port->message_bytes, info->tx_attr->inject_size);
    if (port->message_bytes < SHORTEST_LIMIT)
        return -FI_EMSGSIZE;
    int error = station_open(&port->messages, &port->fabric);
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
    station_close(&port->messages);
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct datagram, datagram, lists[i], in_list)
            datagram_free(datagram);
}
