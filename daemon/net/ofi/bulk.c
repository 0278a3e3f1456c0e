/*
 * The writes of associations, and the renewal of the endpoint that carries them.
 *
 * A write waits for delivery, and only then is its notice sent, as a message. That asks for no
 * order and no remote completions, which efa and cxi do not all have.
 */
#include "daemon/net/ofi/connectionless.h"

#include <errno.h>

struct write {
    struct fi_context2 context; /* the provider's, in the modes FI_CONTEXT and FI_CONTEXT2 */
    struct list in_list;
    struct association *association;
    struct link_buffer buffer;
    struct link_target target;
    void *cookie;
    size_t offset;         /* it goes in steps, one at a time */
    struct fid_mr *region; /* NULL if the provider needs none */
};

struct link_region {
    struct list in_association;
    struct link_buffer buffer;
    uint64_t key;
    struct fid_mr *registered;
};

static void write_move(struct write *write, struct list *list)
{
    list_remove(&write->in_list);
    list_append(list, &write->in_list);
}

static struct link_buffer write_step(const struct write *write)
{
    struct link_buffer step = write->buffer;
    step.data += write->offset;
    step.bytes = fabric_write_step(&write->association->port->fabric, step.bytes - write->offset);
    return step;
}

static int write_issue(struct write *write)
{
    struct association *association = write->association;
    struct connectionless_port *port = association->port;
    int error = 0;
    if (!association->bulk_contact)
        error =
            station_contact(&port->bulk, &association->bulk_address, &association->bulk_contact);
    if (!error && !write->region)
        error = fabric_register_local(&port->fabric, port->bulk.endpoint, &write->buffer, FI_WRITE,
                                      &write->region);
    if (error || !association->bulk_contact)
        return error;
    struct link_buffer step = write_step(write);
    void *descriptor = fabric_descriptor(write->region);
    struct fi_msg_rma message = {.msg_iov = &(struct iovec){step.data, step.bytes},
                                 .desc = &descriptor,
                                 .iov_count = 1,
                                 .addr = association->bulk_contact->handle,
                                 .rma_iov =
                                     &(struct fi_rma_iov){write->target.address + write->offset,
                                                          step.bytes, write->target.key},
                                 .rma_iov_count = 1,
                                 .context = write};
    return (int)fi_writemsg(port->bulk.endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

/* Hands the provider the writes that wait, until it is full. Returns whether any went. */
bool bulk_issue(struct association *association)
{
    bool issued = false;
    list_for_each(struct write, write, &association->waiting_writes, in_list) {
        if (association->state != ASSOCIATION_UP || association->paused ||
            association->port->renewing)
            break;
        int error = write_issue(write);
        if (error == -FI_EAGAIN)
            association_stall(association);
        else if (error)
            association_fail(association, error);
        if (error)
            break;
        write_move(write, &association->posted_writes);
        association->port->bulk_users++;
        issued = true;
    }
    return issued;
}

static void write_finish(struct write *write, const char *error)
{
    struct association *association = write->association;
    void *cookie = write->cookie;
    association->writes--;
    association->write_bytes -= write->buffer.bytes;
    fabric_release(write->region);
    list_remove(&write->in_list);
    list_append(association->port->spare_writes.next, &write->in_list);
    if (association->base.owner)
        association->port->events->sent(association->base.owner, cookie, error);
}

static void bulk_answer_pauses(struct association *association)
{
    for (; association->pauses_to_answer > 0 && list_empty(&association->posted_writes);
         association->pauses_to_answer--)
        messages_send(association, MESSAGE_PAUSED, NULL, 0);
}

/* A write that failed is left to the end of its association. */
static void write_complete(void *context, UNUSED size_t bytes, int error)
{
    struct write *write = context;
    struct association *association = write->association;
    association->port->bulk_users--;
    write_move(write, &association->waiting_writes);
    if (error)
        association_fail(association, error);
    write->offset += write_step(write).bytes;
    if (write->offset == write->buffer.bytes) {
        uint64_t notice = htole64(write->target.notice);
        messages_send(association, MESSAGE_NOTICE, &notice, sizeof(notice));
        if (association_is_live(association))
            write_finish(write, NULL);
    }
    bulk_issue(association);
    bulk_answer_pauses(association);
}

int connectionless_write(struct link *link, const struct link_buffer *buffer,
                         const struct link_target *target, void *cookie)
{
    struct association *association = association_of(link);
    struct connectionless_port *port = association->port;
    if (association->state != ASSOCIATION_UP || association->writes >= LINK_WRITES ||
        association->write_bytes >= LINK_WRITE_BYTES)
        return -EAGAIN;
    /* Memory that cannot be registered is its channel's failure, not the link's. */
    struct fid_mr *region = NULL;
    int error =
        fabric_register_local(&port->fabric, port->bulk.endpoint, buffer, FI_WRITE, &region);
    if (error)
        return error;
    struct write *write = list_first(&port->spare_writes, struct write, in_list);
    if (write) {
        list_remove(&write->in_list);
    } else if (!(write = malloc(sizeof(*write)))) {
        fabric_release(region);
        return -ENOMEM;
    }
    *write = (struct write){.association = association,
                            .buffer = *buffer,
                            .target = *target,
                            .cookie = cookie,
                            .region = region};
    list_append(&association->waiting_writes, &write->in_list);
    association->writes++;
    association->write_bytes += buffer->bytes;
    bulk_issue(association);
    return 0;
}

int connectionless_expose(struct link *link, const struct link_buffer *buffer,
                          struct link_target *target, struct link_region **region)
{
    struct association *association = association_of(link);
    struct connectionless_port *port = association->port;
    if (!association_is_live(association))
        return -ENOTCONN;
    struct link_region *exposed = calloc(1, sizeof(*exposed));
    if (!exposed)
        return -ENOMEM;
    int error =
        fabric_expose(&port->fabric, port->bulk.endpoint, buffer, target, &exposed->registered);
    if (error) {
        free(exposed);
        return error;
    }
    exposed->buffer = *buffer;
    exposed->key = target->key;
    list_append(&association->regions, &exposed->in_association);
    port->bulk_users++;
    *region = exposed;
    return 0;
}

static void region_withdraw(struct connectionless_port *port, struct link_region *region)
{
    port->bulk_users -= !list_empty(&region->in_association);
    list_remove(&region->in_association);
    fabric_release(region->registered);
}

void connectionless_conceal(struct link_port *port, struct link_region *region)
{
    region_withdraw(connectionless_port_of(port), region);
    free(region);
}

static void bulk_forget_contact(struct association *association)
{
    if (association->bulk_contact)
        association->bulk_contact->users--;
    association->bulk_contact = NULL;
}

void bulk_hear(struct association *association, enum message_type type, struct walk *body)
{
    struct connectionless_port *port = association->port;
    if (type == MESSAGE_NOTICE) {
        uint64_t notice = walk_value(body, 0, sizeof(notice));
        if (!body->failed)
            port->events->written(port->context, notice);
    } else if (type == MESSAGE_PAUSE) {
        association->paused = true;
        association->pauses_to_answer++;
        bulk_answer_pauses(association);
    } else if (type == MESSAGE_PAUSED && association->pauses_unanswered > 0) {
        association->pauses_unanswered--;
    } else if (type == MESSAGE_RESUME && list_empty(&association->posted_writes)) {
        bulk_forget_contact(association);
        association->bulk_address = (struct link_address){0};
        walk_address(body, &association->bulk_address);
        association->paused = body->failed;
        bulk_issue(association);
    } else {
        body->failed = true;
    }
}

/* --- Renewal --- */

/* Does nothing if it is open. */
int bulk_open(struct connectionless_port *port)
{
    int error = port->bulk.endpoint ? 0 : station_open(&port->bulk, &port->fabric);
    if (error)
        station_close(&port->bulk);
    return error;
}

/* For an association that has been told the bulk address: that may be about to change. */
void bulk_welcome(struct association *association)
{
    if (!association->port->renewing)
        return;
    association->pauses_unanswered++;
    messages_send(association, MESSAGE_PAUSE, NULL, 0);
}

/* A peer without credit cannot be writing, and any that it gets now comes after the pause. */
static bool association_delays_renewal(const struct association *association)
{
    return !list_empty(&association->posted_writes) ||
           (association->pauses_unanswered > 0 && !list_empty(&association->regions));
}

/* An endpoint does not close while regions are bound to it. */
static void association_unbind(struct association *association)
{
    struct list *lists[] = {&association->posted_writes, &association->waiting_writes};
    association->bulk_contact = NULL;
    if (!fabric_needs(&association->port->fabric, FI_MR_ENDPOINT))
        return;
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_for_each(struct write, write, lists[i], in_list)
            fabric_release(write->region);
    list_for_each(struct link_region, region, &association->regions, in_association)
        fabric_release(region->registered);
}

/* No live association has a write posted. Afterwards no ended one has anything at stake. */
void bulk_close(struct connectionless_port *port)
{
    list_for_each(struct association, association, &port->live, in_port)
        association_unbind(association);
    list_for_each(struct association, association, &port->ended, in_port)
        association_unbind(association);
    station_close(&port->bulk);
    list_for_each(struct association, association, &port->ended, in_port) {
        list_for_each(struct write, write, &association->posted_writes, in_list) {
            write_move(write, &association->waiting_writes);
            port->bulk_users--;
        }
        list_for_each(struct link_region, region, &association->regions, in_association)
            region_withdraw(port, region);
    }
}

static int association_resume(struct association *association)
{
    struct connectionless_port *port = association->port;
    list_for_each(struct link_region, region, &association->regions, in_association) {
        int error = region->registered
                        ? 0
                        : fabric_expose_again(&port->fabric, port->bulk.endpoint, &region->buffer,
                                              region->key, &region->registered);
        if (error)
            return error;
    }
    messages_send_address(association, MESSAGE_RESUME, port->bulk.address);
    bulk_issue(association);
    return 0;
}

/* Without live associations the endpoint stays closed until the next call. */
static bool bulk_try_renewal(struct connectionless_port *port)
{
    list_for_each(struct association, association, &port->live, in_port)
        if (association_delays_renewal(association))
            return false;
    port->renewing = false;
    bulk_close(port);
    int unopened = list_empty(&port->live) ? 0 : bulk_open(port);
    list_for_each(struct association, association, &port->live, in_port) {
        int error = unopened ? unopened : association_resume(association);
        if (error)
            association_fail(association, error);
    }
    return true;
}

/* For an ended association. Returns true, its writes failed, once the provider holds nothing. */
bool bulk_let_go(struct association *association)
{
    struct connectionless_port *port = association->port;
    if (list_empty(&association->posted_writes) && list_empty(&association->regions)) {
        list_for_each(struct write, write, &association->waiting_writes, in_list)
            write_finish(write, association->why);
        bulk_forget_contact(association);
        return true;
    }
    if (!port->renewing) {
        port->renewing = true;
        port->renewal_ticks = 0;
        list_for_each(struct association, other, &port->live, in_port)
            bulk_welcome(other);
    }
    return false;
}

void bulk_tick(struct connectionless_port *port)
{
    station_tick(&port->bulk, SILENT_BEATS);
    if (!port->renewing || ++port->renewal_ticks <= SILENT_BEATS)
        return;
    list_for_each(struct association, association, &port->live, in_port)
        if (association_delays_renewal(association))
            association_end(association, "its writes did not finish in time");
}

/* Unused, the endpoint has only peers that come and go to attend to. */
bool bulk_poll(struct connectionless_port *port, bool busy)
{
    bool due = port->bulk_users > 0 || !list_empty(&port->stalled) ||
               fabric_read_is_due(&port->polls_since_bulk, busy);
    bool active = due && port->bulk.endpoint && station_poll(&port->bulk, write_complete);
    return (port->renewing && bulk_try_renewal(port)) || active;
}

void bulk_free_spares(struct connectionless_port *port)
{
    list_for_each(struct write, write, &port->spare_writes, in_list)
        free(write);
}
