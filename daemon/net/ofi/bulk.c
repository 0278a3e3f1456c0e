/*
 * The writes of virtual connections, and the renewal of the endpoint that carries them.
 *
 * A write waits for delivery, and only then is its immediate data sent, as a message. That asks for
 * no order and no remote completions, which efa and cxi do not all have.
 */
#include "daemon/net/ofi/connectionless.h"

#include <errno.h>

struct bulk_write {
    struct fi_context2 context; /* the provider's, in the modes FI_CONTEXT and FI_CONTEXT2 */
    struct list in_list;
    struct virtual_conn *conn;
    struct link_buffer buffer;
    struct link_target target;
    void *cookie;
    size_t offset;         /* it goes in steps, one at a time */
    struct fid_mr *region; /* NULL if the provider needs none */
};

struct link_region {
    struct list in_conn;
    struct link_buffer buffer;
    uint64_t key;
    struct fid_mr *registered;
};

static void write_move(struct bulk_write *write, struct list *list)
{
    list_remove(&write->in_list);
    list_append(list, &write->in_list);
}

static struct link_buffer write_step(const struct bulk_write *write)
{
    struct link_buffer step = write->buffer;
    step.data += write->offset;
    step.bytes = fabric_write_step(&write->conn->port->fabric, step.bytes - write->offset);
    return step;
}

static int write_issue(struct bulk_write *write)
{
    struct virtual_conn *conn = write->conn;
    struct connectionless_port *port = conn->port;
    int error = 0;
    if (!conn->bulk_av_entry)
        error = rdm_endpoint_resolve(&port->bulk, &conn->bulk_address, &conn->bulk_av_entry);
    if (!error && !write->region)
        error = fabric_register_local(&port->fabric, port->bulk.endpoint, &write->buffer, FI_WRITE,
                                      &write->region);
    if (error || !conn->bulk_av_entry)
        return error;
    struct link_buffer step = write_step(write);
    void *descriptor = fabric_descriptor(write->region);
    struct fi_msg_rma message = {.msg_iov = &(struct iovec){step.data, step.bytes},
                                 .desc = &descriptor,
                                 .iov_count = 1,
                                 .addr = conn->bulk_av_entry->handle,
                                 .rma_iov =
                                     &(struct fi_rma_iov){write->target.address + write->offset,
                                                          step.bytes, write->target.key},
                                 .rma_iov_count = 1,
                                 .context = write};
    return (int)fi_writemsg(port->bulk.endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

/* Hands the provider the writes that wait, until it is full. Returns whether any went. */
bool bulk_issue(struct virtual_conn *conn)
{
    bool issued = false;
    list_for_each(struct bulk_write, write, &conn->waiting_writes, in_list) {
        if (conn->state != VIRTUAL_CONN_UP || conn->paused || conn->port->renewing)
            break;
        int error = write_issue(write);
        if (error == -FI_EAGAIN)
            virtual_conn_stall(conn);
        else if (error)
            virtual_conn_fail(conn, error);
        if (error)
            break;
        write_move(write, &conn->posted_writes);
        conn->port->bulk_users++;
        issued = true;
    }
    return issued;
}

static void write_finish(struct bulk_write *write, const char *error)
{
    struct virtual_conn *conn = write->conn;
    void *cookie = write->cookie;
    conn->writes--;
    conn->write_bytes -= write->buffer.bytes;
    fabric_release(write->region);
    list_remove(&write->in_list);
    list_append(conn->port->spare_writes.next, &write->in_list);
    if (conn->base.owner)
        conn->port->events->sent(conn->base.owner, cookie, error);
}

static void bulk_answer_pauses(struct virtual_conn *conn)
{
    for (; conn->pauses_to_answer > 0 && list_empty(&conn->posted_writes); conn->pauses_to_answer--)
        messages_send(conn, MESSAGE_PAUSED, NULL, 0);
}

/* A write that failed is left to the end of its virtual connection. */
static void write_complete(void *context, UNUSED size_t bytes, int error)
{
    struct bulk_write *write = context;
    struct virtual_conn *conn = write->conn;
    conn->port->bulk_users--;
    write_move(write, &conn->waiting_writes);
    if (error)
        virtual_conn_fail(conn, error);
    write->offset += write_step(write).bytes;
    if (write->offset == write->buffer.bytes) {
        uint64_t imm_data = htole64(write->target.imm_data);
        messages_send(conn, MESSAGE_IMM_DATA, &imm_data, sizeof(imm_data));
        if (virtual_conn_is_live(conn))
            write_finish(write, NULL);
    }
    bulk_issue(conn);
    bulk_answer_pauses(conn);
}

int connectionless_write(struct link *link, const struct link_buffer *buffer,
                         const struct link_target *target, void *cookie)
{
    struct virtual_conn *conn = virtual_conn_of(link);
    struct connectionless_port *port = conn->port;
    if (conn->state != VIRTUAL_CONN_UP || conn->writes >= LINK_WRITES ||
        conn->write_bytes >= LINK_WRITE_BYTES)
        return -EAGAIN;
    /* Memory that cannot be registered is its net comm's failure, not the link's. */
    struct fid_mr *region = NULL;
    int error =
        fabric_register_local(&port->fabric, port->bulk.endpoint, buffer, FI_WRITE, &region);
    if (error)
        return error;
    struct bulk_write *write = list_first(&port->spare_writes, struct bulk_write, in_list);
    if (write) {
        list_remove(&write->in_list);
    } else if (!(write = malloc(sizeof(*write)))) {
        fabric_release(region);
        return -ENOMEM;
    }
    *write = (struct bulk_write){
        .conn = conn, .buffer = *buffer, .target = *target, .cookie = cookie, .region = region};
    list_append(&conn->waiting_writes, &write->in_list);
    conn->writes++;
    conn->write_bytes += buffer->bytes;
    bulk_issue(conn);
    return 0;
}

int connectionless_register_memory(struct link *link, const struct link_buffer *buffer,
                                   struct link_target *target, struct link_region **region)
{
    struct virtual_conn *conn = virtual_conn_of(link);
    struct connectionless_port *port = conn->port;
    if (!virtual_conn_is_live(conn))
        return -ENOTCONN;
    struct link_region *opened = calloc(1, sizeof(*opened));
    if (!opened)
        return -ENOMEM;
    int error = fabric_register_target(&port->fabric, port->bulk.endpoint, buffer, target,
                                       &opened->registered);
    if (error) {
        free(opened);
        return error;
    }
    opened->buffer = *buffer;
    opened->key = target->key;
    list_append(&conn->regions, &opened->in_conn);
    port->bulk_users++;
    *region = opened;
    return 0;
}

static void region_withdraw(struct connectionless_port *port, struct link_region *region)
{
    port->bulk_users -= !list_empty(&region->in_conn);
    list_remove(&region->in_conn);
    fabric_release(region->registered);
}

void connectionless_deregister_memory(struct link_port *port, struct link_region *region)
{
    region_withdraw(connectionless_port_of(port), region);
    free(region);
}

static void bulk_forget_av_entry(struct virtual_conn *conn)
{
    if (conn->bulk_av_entry)
        conn->bulk_av_entry->users--;
    conn->bulk_av_entry = NULL;
}

void bulk_handle(struct virtual_conn *conn, enum message_type type, struct serializer *body)
{
    struct connectionless_port *port = conn->port;
    if (type == MESSAGE_IMM_DATA) {
        uint64_t imm_data = serialize_value(body, 0, sizeof(imm_data));
        if (!body->failed)
            port->events->written(port->context, imm_data);
    } else if (type == MESSAGE_PAUSE) {
        conn->paused = true;
        conn->pauses_to_answer++;
        bulk_answer_pauses(conn);
    } else if (type == MESSAGE_PAUSED && conn->pauses_unanswered > 0) {
        conn->pauses_unanswered--;
    } else if (type == MESSAGE_RESUME && list_empty(&conn->posted_writes)) {
        bulk_forget_av_entry(conn);
        conn->bulk_address = (struct link_address){0};
        serialize_address(body, &conn->bulk_address);
        conn->paused = body->failed;
        bulk_issue(conn);
    } else {
        body->failed = true;
    }
}

/* --- Renewal --- */

/* Does nothing if it is open. */
int bulk_open(struct connectionless_port *port)
{
    int error = port->bulk.endpoint ? 0 : rdm_endpoint_open(&port->bulk, &port->fabric);
    if (error)
        rdm_endpoint_close(&port->bulk);
    return error;
}

/* For a virtual connection that has been told the bulk address: that may be about to change. */
void bulk_pause_if_renewing(struct virtual_conn *conn)
{
    if (!conn->port->renewing)
        return;
    conn->pauses_unanswered++;
    messages_send(conn, MESSAGE_PAUSE, NULL, 0);
}

/* A peer without a CTS cannot be writing, and any that it gets now comes after the pause. */
static bool virtual_conn_delays_renewal(const struct virtual_conn *conn)
{
    return !list_empty(&conn->posted_writes) ||
           (conn->pauses_unanswered > 0 && !list_empty(&conn->regions));
}

/* An endpoint does not close while regions are bound to it. */
static void virtual_conn_unbind(struct virtual_conn *conn)
{
    struct list *lists[] = {&conn->posted_writes, &conn->waiting_writes};
    conn->bulk_av_entry = NULL;
    if (!fabric_needs(&conn->port->fabric, FI_MR_ENDPOINT))
        return;
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct bulk_write, write, lists[i], in_list)
            fabric_release(write->region);
    list_for_each(struct link_region, region, &conn->regions, in_conn)
        fabric_release(region->registered);
}

/* No live virtual connection has a write posted. Afterwards no ended one has memory in use. */
void bulk_close(struct connectionless_port *port)
{
    list_for_each(struct virtual_conn, conn, &port->live, in_port)
        virtual_conn_unbind(conn);
    list_for_each(struct virtual_conn, conn, &port->ended, in_port)
        virtual_conn_unbind(conn);
    rdm_endpoint_close(&port->bulk);
    list_for_each(struct virtual_conn, conn, &port->ended, in_port) {
        list_for_each(struct bulk_write, write, &conn->posted_writes, in_list) {
            write_move(write, &conn->waiting_writes);
            port->bulk_users--;
        }
        list_for_each(struct link_region, region, &conn->regions, in_conn)
            region_withdraw(port, region);
    }
}

static int virtual_conn_resume(struct virtual_conn *conn)
{
    struct connectionless_port *port = conn->port;
    list_for_each(struct link_region, region, &conn->regions, in_conn) {
        int error =
            region->registered
                ? 0
                : fabric_register_target_again(&port->fabric, port->bulk.endpoint, &region->buffer,
                                               region->key, &region->registered);
        if (error)
            return error;
    }
    messages_send_address(conn, MESSAGE_RESUME, port->bulk.address);
    bulk_issue(conn);
    return 0;
}

/* Without live virtual connections the endpoint stays closed until the next link. */
static bool bulk_try_renewal(struct connectionless_port *port)
{
    list_for_each(struct virtual_conn, conn, &port->live, in_port)
        if (virtual_conn_delays_renewal(conn))
            return false;
    port->renewing = false;
    bulk_close(port);
    int unopened = list_empty(&port->live) ? 0 : bulk_open(port);
    list_for_each(struct virtual_conn, conn, &port->live, in_port) {
        int error = unopened ? unopened : virtual_conn_resume(conn);
        if (error)
            virtual_conn_fail(conn, error);
    }
    return true;
}

/* For an ended connection. Once the provider holds nothing, fails its writes and returns true. */
bool bulk_release(struct virtual_conn *conn)
{
    struct connectionless_port *port = conn->port;
    if (list_empty(&conn->posted_writes) && list_empty(&conn->regions)) {
        list_for_each(struct bulk_write, write, &conn->waiting_writes, in_list)
            write_finish(write, conn->why);
        bulk_forget_av_entry(conn);
        return true;
    }
    if (!port->renewing) {
        port->renewing = true;
        port->renewal_ticks = 0;
        list_for_each(struct virtual_conn, other, &port->live, in_port)
            bulk_pause_if_renewing(other);
    }
    return false;
}

void bulk_tick(struct connectionless_port *port)
{
    rdm_endpoint_tick(&port->bulk, SILENT_HEARTBEATS);
    if (!port->renewing || ++port->renewal_ticks <= SILENT_HEARTBEATS)
        return;
    list_for_each(struct virtual_conn, conn, &port->live, in_port)
        if (virtual_conn_delays_renewal(conn))
            virtual_conn_end(conn, "its writes did not finish in time");
}

/* Unused, the endpoint has only peers that come and go to attend to. */
bool bulk_poll(struct connectionless_port *port, bool busy)
{
    bool due = port->bulk_users > 0 || !list_empty(&port->stalled) ||
               fabric_read_is_due(&port->polls_since_bulk, busy);
    bool active = due && port->bulk.endpoint && rdm_endpoint_poll(&port->bulk, write_complete);
    return (port->renewing && bulk_try_renewal(port)) || active;
}

void bulk_free_spares(struct connectionless_port *port)
{
    list_for_each(struct bulk_write, write, &port->spare_writes, in_list)
        free(write);
}
