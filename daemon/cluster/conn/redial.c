#include "daemon/cluster/conn/redial.h"

#include "daemon/cluster/conn/connector.h"

#include <string.h>

#define FIRST_PAUSE_MS 5
#define LEAST_ATTEMPT_MS 50
#define HANDSHAKE_ATTEMPTS 4 /* a handshake may take as long as so many attempts to connect */
/* Nothing shows whether a node that does not listen is alive, unless it calls this soon. */
#define CALL_BACK_MS 50

struct redial {
    uv_timer_t timer; /* starts the next attempt */
    struct control_conn *owner;
    struct connector *connector;
    struct control_conn conn;
    uint64_t pause_ms;
    struct redial *twin; /* the detour, or the redial whose detour this is */
    bool is_detour, met_other_release;
    const char *next_address; /* of a detour, in its owner's list */
};

static void on_timer(uv_timer_t *timer);

/* TCP's own retries back off, and would miss the end of an outage by seconds. */
static uint64_t attempt_ms(void)
{
    return max_u64(heartbeat_tick_ms(), LEAST_ATTEMPT_MS);
}

static void redial_end_attempt(struct redial *redial)
{
    connector_cancel(redial->connector);
    redial->connector = NULL;
    control_conn_close(&redial->conn);
}

static void redial_retry(struct redial *redial)
{
    redial_end_attempt(redial);
    uv_timer_start(&redial->timer, on_timer, redial->pause_ms, 0);
    redial->pause_ms = min_u64(2 * redial->pause_ms, attempt_ms());
}

/* While the old socket is only silent, it may yet work. A detour may lead to another host. */
static void redial_give_up(struct redial *redial)
{
    if (redial->owner->connection || redial->is_detour)
        redial_retry(redial);
    else
        redial->owner->handler->lost(redial->owner, redial->owner->broken);
}

static void on_authenticated(struct control_conn *conn)
{
    struct redial *redial = CONTAINER_OF(conn, struct redial, conn);
    struct control_conn *owner = redial->owner;
    if (conn->daemon != owner->daemon) {
        redial_give_up(redial);
        return;
    }
    if (redial->twin) { /* If both were answered, each end might keep another socket. */
        redial_end_attempt(redial->twin);
        uv_timer_start(&redial->twin->timer, on_timer, HANDSHAKE_ATTEMPTS * attempt_ms(), 0);
    }
    control_conn_drop_socket(owner, control_conn_silent); /* so that the count stays true */
    Colld__Peer__Resume question = COLLD__PEER__RESUME__INIT;
    question.id = owner->id;
    question.attempt = owner->handler->calls ? ++owner->attempts : 0;
    question.received = owner->received;
    control_conn_send(conn, 0, PEER_BODY(RESUME), &question);
}

static bool on_message(struct control_conn *conn, const Colld__Peer__Message *message)
{
    struct redial *redial = CONTAINER_OF(conn, struct redial, conn);
    if (message->body_case != PEER_BODY(RESUME))
        return false;
    if (message->resume->held && !redial->owner->handler->calls)
        redial_retry(redial);
    else if (!message->resume->held ||
             !control_conn_resume(redial->owner, conn, message->resume->received))
        redial_give_up(redial);
    return true;
}

/* A first Hello is not authenticated, and may have been damaged on its way. */
static void on_lost(struct control_conn *conn, UNUSED const char *why)
{
    struct redial *redial = CONTAINER_OF(conn, struct redial, conn);
    bool is_certain = redial->met_other_release && conn->is_other_release;
    redial->met_other_release = conn->is_other_release;
    (is_certain ? redial_give_up : redial_retry)(redial);
}

static bool in_use(UNUSED const struct control_conn *conn)
{
    return false;
}

static void on_connected(void *context, const struct connect_result *result)
{
    static const struct control_conn_handler handler = {
        NULL, true, on_authenticated, on_message, on_lost, in_use, false};
    struct redial *redial = context;
    redial->connector = NULL;
    if (result->refused)
        redial_give_up(redial);
    else if (result->socket < 0 ||
             !control_conn_open_to(&redial->conn, result->socket, &handler, redial->owner->daemon))
        redial_retry(redial);
    else
        uv_timer_start(&redial->timer, on_timer, HANDSHAKE_ATTEMPTS * attempt_ms(), 0);
}

/* A node that lists its addresses listens on all, and the one that it called from has worked. */
static void control_conn_way_back(const struct control_conn *conn, char text[HOST_PORT_TEXT_SIZE])
{
    const char *last = strrchr(conn->advertised, ',');
    struct host_port listed, caller;
    snprintf(text, HOST_PORT_TEXT_SIZE, "%s",
             conn->handler->calls ? conn->address : conn->advertised);
    if (!conn->handler->calls && last && !host_port_parse(&listed, last + 1, &(struct error){0}) &&
        !host_port_parse(&caller, conn->address, &(struct error){0})) {
        memcpy(caller.port, listed.port, sizeof caller.port);
        host_port_format(text, &caller);
    }
}

static void detour_take_address(struct redial *detour, char text[HOST_PORT_TEXT_SIZE])
{
    const char *address = detour->next_address ? detour->next_address : detour->owner->advertised;
    size_t length = strcspn(address, ",");
    snprintf(text, HOST_PORT_TEXT_SIZE, "%.*s", (int)length, address);
    detour->next_address = address[length] ? address + length + 1 : NULL;
}

static void on_timer(uv_timer_t *timer)
{
    struct redial *redial = CONTAINER_OF(timer, struct redial, timer);
    char address[HOST_PORT_TEXT_SIZE];
    redial_end_attempt(redial);
    uv_timer_start(timer, on_timer, attempt_ms(), 0);
    if (redial->is_detour)
        detour_take_address(redial, address);
    else
        control_conn_way_back(redial->owner, address);
    if (connector_start(&redial->connector, address, 0, on_connected, redial, &(struct error){0}))
        redial_give_up(redial);
}

static struct redial *redial_create(struct control_conn *owner)
{
    struct redial *redial = calloc(1, sizeof *redial);
    if (!redial)
        return NULL;
    redial->owner = owner;
    redial->pause_ms = FIRST_PAUSE_MS;
    uv_timer_init(&service.loop, &redial->timer);
    return redial;
}

/* The address that has worked gets the first attempt to itself. */
static void redial_add_detour(struct redial *redial)
{
    struct redial *detour = redial->twin = redial_create(redial->owner);
    if (!detour)
        return;
    detour->twin = redial;
    detour->is_detour = true;
    uv_timer_start(&detour->timer, on_timer, attempt_ms(), 0);
}

struct redial *redial_new(struct control_conn *owner)
{
    struct redial *redial = redial_create(owner);
    bool can_call = owner->handler->calls || *owner->advertised;
    if (redial && (can_call || owner->handler->in_use(owner)))
        uv_timer_start(&redial->timer, on_timer, can_call ? 0 : CALL_BACK_MS, 0);
    if (redial && owner->handler->calls && *owner->advertised)
        redial_add_detour(redial);
    return redial;
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct redial, timer));
}

void redial_free(struct redial *redial)
{
    struct redial *both[] = {redial, redial ? redial->twin : NULL};
    for (size_t i = 0; i < ARRAY_SIZE(both) && both[i]; i++) {
        redial_end_attempt(both[i]);
        uv_close((uv_handle_t *)&both[i]->timer, on_closed);
    }
}

void redial_set_advertised(struct control_conn *conn, const char *advertised)
{
    snprintf(conn->advertised, sizeof conn->advertised, "%s", advertised);
}

void redial_offer_detours(struct control_conn *conn, const char *advertised)
{
    Colld__Peer__Detours detours = COLLD__PEER__DETOURS__INIT;
    detours.addresses = (char *)advertised;
    if (strchr(advertised, ','))
        control_conn_send(conn, 0, PEER_BODY(DETOURS), &detours);
}

/* A daemon that calls itself holds both ends under one id. */
static struct control_conn *control_conn_find(const struct control_conn *asker,
                                              const Colld__Peer__Resume *question)
{
    list_for_each(struct control_conn, conn, control_conns_all(), node)
        if (conn != asker && conn->id && conn->id == question->id &&
            conn->daemon == asker->daemon && conn->handler->calls == !question->attempt)
            return conn;
    return NULL;
}

void redial_answer(struct control_conn *conn, const Colld__Peer__Resume *question)
{
    struct control_conn *old = control_conn_find(conn, question);
    bool resumes = old && question->attempt;
    if (resumes && question->attempt <= old->attempts) /* A later attempt has overtaken it. */
        return;
    Colld__Peer__Resume answer = COLLD__PEER__RESUME__INIT;
    answer.held = old != NULL;
    answer.received = old ? old->received : 0;
    control_conn_send(conn, 0, PEER_BODY(RESUME), &answer);
    if (!resumes)
        return;
    old->attempts = question->attempt;
    if (!control_conn_resume(old, conn, question->received))
        old->id = 0;
    conn->handler->lost(conn, control_conn_hung_up);
}
