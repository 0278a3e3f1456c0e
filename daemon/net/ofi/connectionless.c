/* Making, watching and ending associations. connectionless.h describes the design. */
#include "daemon/net/ofi/connectionless.h"

#include <stdio.h>

#define BEAT_TIME (1 * SECOND)
#define CALL_BYTES (2 * (1 + LINK_ADDRESS_BYTES) + LINK_GREETING_BYTES)

/* Where no descriptor tells of work, a nap lasts this fraction of the time since the last. */
#define NAP_FRACTION 16
#define SHORTEST_NAP (20 * MICROSECOND)
#define LONGEST_NAP (5 * MILLISECOND)

struct call {
    struct link_address address, bulk_address;
    uint8_t greeting[LINK_GREETING_BYTES];
};

static void walk_call(struct walk *walk, struct call *call)
{
    walk_address(walk, &call->address);
    walk_address(walk, &call->bulk_address);
    walk_bytes(walk, call->greeting, sizeof(call->greeting));
}

struct association *association_find(const struct connectionless_port *port, uint64_t token)
{
    struct table_node *node = table_find(&port->by_token, token, NULL);
    return node ? CONTAINER_OF(node, struct association, in_table) : NULL;
}

static struct association *association_new(struct connectionless_port *port, uint64_t token,
                                           enum association_state state)
{
    struct association *association = calloc(1, sizeof(*association));
    if (!association)
        return NULL;
    association->port = port;
    association->state = state;
    struct list *lists[] = {&association->in_stalled,     &association->backlog,
                            &association->ready,          &association->early,
                            &association->waiting_writes, &association->posted_writes,
                            &association->regions};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    list_append(&port->live, &association->in_port);
    table_insert(&port->by_token, &association->in_table, token);
    return association;
}

static void association_free(struct association *association)
{
    messages_drop(association);
    if (association->contact)
        association->contact->users--;
    list_remove(&association->in_stalled);
    list_remove(&association->in_port);
    free(association->packet);
    free(association);
}

/* Ends it without a word to the other side. */
static void association_forsake(struct association *association, const char *why)
{
    if (!association_is_live(association))
        return;
    association->state = ASSOCIATION_ENDED;
    association->silent_ticks = 0;
    snprintf(association->why, sizeof(association->why), "%s", why);
    messages_drop(association);
    table_remove(&association->port->by_token, &association->in_table);
    list_remove(&association->in_port);
    list_append(&association->port->ended, &association->in_port);
}

void association_end(struct association *association, const char *why)
{
    if (!association_is_live(association))
        return;
    association_forsake(association, why);
    if (association->is_known)
        messages_send(association, MESSAGE_END, NULL, 0);
}

void association_fail(struct association *association, int error)
{
    association_end(association, libfabric.describe(abs(error)));
}

void association_stall(struct association *association)
{
    if (list_empty(&association->in_stalled))
        list_append(&association->port->stalled, &association->in_stalled);
}

void association_mark_up(struct association *association)
{
    association->state = ASSOCIATION_UP;
    association->port->events->up(association->base.owner);
}

static struct link *connectionless_connect(struct link_port *base,
                                           const struct link_address *address,
                                           const uint8_t greeting[LINK_GREETING_BYTES], void *owner)
{
    struct connectionless_port *port = connectionless_port_of(base);
    struct association *association = association_new(
        port, random_take(&port->fabric.random, sizeof(uint64_t)), ASSOCIATION_CALLING);
    if (!association)
        return NULL;
    association->base.owner = owner;
    int error = bulk_open(port);
    if (error || (error = station_contact(&port->messages, address, &association->contact))) {
        association_fail(association, error);
        return &association->base;
    }
    uint8_t body[CALL_BYTES];
    struct call call = {.address = base->address, .bulk_address = port->bulk.address};
    struct walk walk = {.output = body, .size = sizeof(body)};
    memcpy(call.greeting, greeting, sizeof(call.greeting));
    walk_call(&walk, &call);
    messages_send(association, MESSAGE_CALL, body, walk.at);
    bulk_welcome(association);
    return &association->base;
}

/* The association is up only when the caller speaks again: its call may have lain here for long. */
void association_answer(struct connectionless_port *port, uint64_t token, struct walk *body)
{
    struct call call = {0};
    walk_call(body, &call);
    struct association *association =
        body->failed ? NULL : association_new(port, token, ASSOCIATION_ANSWERING);
    if (!association)
        return;
    int error = station_contact(&port->messages, &call.address, &association->contact);
    association->is_known = !error;
    if (error || (error = bulk_open(port))) {
        association_fail(association, error);
        return;
    }
    uint8_t refusal = port->events->called(port->context, &association->base, call.greeting);
    if (refusal) {
        association_forsake(association, "refused");
        messages_send(association, MESSAGE_REFUSE, &refusal, sizeof(refusal));
        return;
    }
    association->bulk_address = call.bulk_address;
    messages_send_address(association, MESSAGE_ACCEPT, port->bulk.address);
    bulk_welcome(association);
}

/* A message about the association itself. */
void association_hear(struct association *association, enum message_type type, struct walk *body)
{
    bool calling = association->state == ASSOCIATION_CALLING;
    if (type == MESSAGE_END) {
        association_forsake(association, "the connection was closed");
    } else if (calling && type == MESSAGE_REFUSE) {
        walk_number(body, association->refusal);
        association_forsake(association, "Connection refused");
    } else if (calling && type == MESSAGE_ACCEPT) {
        walk_address(body, &association->bulk_address);
        association_mark_up(association);
        messages_send(association, MESSAGE_BEAT, NULL, 0);
    } else {
        body->failed = true;
    }
}

static void connectionless_cut(struct link *link, const char *why)
{
    association_end(association_of(link), why);
}

/* Silence is counted in ticks, so a stall of this daemon's own is not held against its peers. */
static void connectionless_tick(struct connectionless_port *port)
{
    list_for_each(struct association, association, &port->live, in_port) {
        if (association->state != ASSOCIATION_UP)
            continue; /* the owner times calls */
        if (++association->silent_ticks > SILENT_BEATS)
            association_end(association, "it has fallen silent");
        else if (!association->has_spoken && list_empty(&association->ready))
            messages_send(association, MESSAGE_BEAT, NULL, 0);
        association->has_spoken = false;
    }
    list_for_each(struct association, association, &port->stalled, in_stalled)
        if (association->state == ASSOCIATION_GONE && ++association->silent_ticks > SILENT_BEATS)
            association_free(association);
    station_tick(&port->messages, SILENT_BEATS);
    bulk_tick(port);
}

/* To say -FI_EAGAIN for a peer that is away, a provider may try a whole connection each time. */
static uint64_t connectionless_retry_time(const struct connectionless_port *port, uint64_t now)
{
    return min_u64((now - port->last_active) / NAP_FRACTION, LONGEST_NAP);
}

static bool connectionless_retry(struct connectionless_port *port, uint64_t now)
{
    if (now - port->last_retry < connectionless_retry_time(port, now))
        return false;
    port->last_retry = now;
    bool active = false;
    list_for_each(struct association, association, &port->stalled, in_stalled) {
        active |= messages_issue(association);
        active |= bulk_issue(association);
        if (!list_empty(&association->ready) ||
            (!list_empty(&association->waiting_writes) && !association->paused))
            continue;
        list_remove(&association->in_stalled);
        if (association->state == ASSOCIATION_GONE)
            association_free(association);
    }
    return active;
}

static bool connectionless_reap(struct connectionless_port *port)
{
    bool active = false;
    list_for_each(struct association, association, &port->ended, in_port) {
        if (!bulk_let_go(association))
            continue;
        active = true;
        if (association->base.owner)
            port->events->down(association->base.owner, association->why, association->refusal);
        association->state = ASSOCIATION_GONE;
        list_remove(&association->in_port);
        if (list_empty(&association->ready))
            association_free(association);
    }
    return active;
}

static bool connectionless_poll(struct link_port *base)
{
    struct connectionless_port *port = connectionless_port_of(base);
    bool active = messages_poll(port);
    active |= bulk_poll(port, active);
    uint64_t now = clock_now();
    if (!list_empty(&port->stalled))
        active |= connectionless_retry(port, now);
    if (now - port->last_tick >= base->beat_time) {
        port->last_tick = now;
        connectionless_tick(port);
    }
    active |= connectionless_reap(port);
    if (active)
        port->last_active = now;
    return active;
}

static uint64_t connectionless_may_sleep(struct link_port *base)
{
    struct connectionless_port *port = connectionless_port_of(base);
    port->polls_since_bulk = FABRIC_IDLE_POLLS;
    if ((!list_empty(&port->ended) && !port->renewing) || !station_may_sleep(&port->messages) ||
        !station_may_sleep(&port->bulk))
        return 0;
    uint64_t now = clock_now(), time = UINT64_MAX;
    if (port->messages.contact_count > 0 || port->bulk.contact_count > 0)
        time = max_u64(port->last_tick + base->beat_time, now) - now;
    if (!port->messages.wakes || port->renewing || !list_empty(&port->stalled) ||
        !list_empty(&port->unposted))
        time = min_u64(time, max_u64(connectionless_retry_time(port, now), SHORTEST_NAP));
    return time;
}

static void connectionless_close(struct link_port *base)
{
    struct connectionless_port *port = connectionless_port_of(base);
    list_for_each(struct association, association, &port->live, in_port)
        association_end(association, "");
    bulk_close(port);
    list_for_each(struct association, association, &port->ended, in_port) {
        association->base.owner = NULL;
        bulk_let_go(association);
        association_free(association);
    }
    list_for_each(struct association, association, &port->stalled, in_stalled)
        association_free(association);
    bulk_free_spares(port);
    messages_close(port);
    fabric_close(&port->fabric);
    table_destroy(&port->by_token);
    free(port);
}

static const struct link_functions connectionless_functions = {
    .connect = connectionless_connect,
    .cut = connectionless_cut,
    .expose = connectionless_expose,
    .conceal = connectionless_conceal,
    .claim = connectionless_claim,
    .send = connectionless_send,
    .write = connectionless_write,
    .poll = connectionless_poll,
    .may_sleep = connectionless_may_sleep,
    .close = connectionless_close,
};

coll_status connectionless_open(const struct fi_info *info, const struct link_events *events,
                                void *context, struct link_port **port, struct fault *fault)
{
    struct connectionless_port *opened = calloc(1, sizeof(*opened));
    if (!opened || !table_init(&opened->by_token)) {
        free(opened);
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory for a network port");
    }
    opened->events = events;
    opened->context = context;
    struct list *lists[] = {&opened->live,        &opened->ended,          &opened->stalled,
                            &opened->posted,      &opened->spare_messages, &opened->unposted,
                            &opened->spare_writes};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);

    int error = fabric_open(&opened->fabric, info);
    if (error || (error = messages_open(opened)) || (error = bulk_open(opened))) {
        connectionless_close(&opened->base);
        return fabric_explain(info, error, fault);
    }
    opened->base = (struct link_port){.functions = &connectionless_functions,
                                      .fabric = &opened->fabric,
                                      .address = opened->messages.address,
                                      .notice_bytes = sizeof(uint64_t),
                                      .fd = opened->fabric.fd,
                                      .beat_time = BEAT_TIME};
    *port = &opened->base;
    return COLL_OK;
}
