#include "daemon/ping/ping.h"

#include "daemon/cluster/conn/connector.h"
#include "daemon/cluster/conn/control_conn.h"
#include "daemon/cluster/egress.h"
#include "daemon/cluster/network.h"
#include "daemon/core/json.h"
#include "daemon/ping/link_test.h"

#define PING_FORMAT 1
#define PING_MS 25000  /* less than a client waits */
#define ANSWER_MS 3000 /* of that, for a restricted client: until a colld has answered */

enum ping_step {
    STEP_RESOLVE,
    STEP_CONNECT,
    STEP_AUTHENTICATE,
    STEP_OPEN,
    STEP_LINK,
    STEP_MEASURE
};

static const char *const step_names[] = {"resolve", "connect", "authenticate",
                                         "open",    "link",    "measure"};

struct ping {
    ping_done *done;
    void *context;
    struct list node;
    uv_timer_t timer;
    enum ping_step step; /* under way */
    bool restricted;     /* see egress.h */
    struct connector *connector;
    struct control_conn conn;
    struct network_waiter waiter;
    struct network_hold hold;
    uint64_t id;
    struct link_test *link_test;
};

static struct list pings = {&pings, &pings};
static unsigned ping_count;

static json_t *describe_paths(const struct link_test_report *report)
{
    static const char *const states[] = {[NET_PATH_TRYING] = "trying",
                                         [NET_PATH_UP] = "up",
                                         [NET_PATH_SPARE] = "spare",
                                         [NET_PATH_NO_ROUTE] = "no-route",
                                         [NET_PATH_UNANSWERED] = "unanswered",
                                         [NET_PATH_REFUSED] = "refused",
                                         [NET_PATH_ENDED] = "ended"};
    json_t *all = json_array();
    for (const struct net_path *path = report->paths; path < report->paths + report->path_count;
         path++) {
        const char *rail =
            path->state == NET_PATH_NO_ROUTE ? NULL : network_info()->rails[path->rail].name;
        json_array_append_new(all, json_pack("{s:b, s:o, s:o, s:s, s:o, s:I}", "sealed",
                                             path->sealed, "interface", json_text(rail), "address",
                                             json_text(path->address), "state", states[path->state],
                                             "error", json_text(*path->why ? path->why : NULL),
                                             "sent_bytes", json_count(path->bytes_written)));
    }
    return all;
}

static json_t *describe_figure(double value)
{
    return value > 0 ? json_real(value) : json_null();
}

static json_t *ping_describe(const struct ping *ping, const struct link_test_report *report,
                             const char *why)
{
    json_t *passed = json_array();
    for (size_t step = 0; step < ping->step + !why; step++)
        json_array_append_new(passed, json_string(step_names[step]));
    const struct control_conn *conn = &ping->conn;
    return json_pack("{s:i, s:s?, s:s?, s:b, s:o, s:s?, s:o, s:s?, s:o, s:o, s:o}", "format",
                     PING_FORMAT, "node", *conn->name ? conn->name : NULL, "address",
                     *conn->address ? conn->address : NULL, "self", conn->daemon == service.id,
                     "passed", passed, "failed", why ? step_names[ping->step] : NULL, "error",
                     json_text(why), "provider", network_info() ? network_info()->provider : NULL,
                     "round_trip_us", describe_figure((double)report->round_trip / MICROSECOND),
                     "gb_per_s", describe_figure(report->bytes_per_second / 1e9), "paths",
                     describe_paths(report));
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct ping, timer));
}

/* why is NULL if the step under way has succeeded; report is NULL if nothing was measured. */
static void ping_finish(struct ping *ping, const struct link_test_report *report, const char *why)
{
    static const struct link_test_report nothing;
    ping->done(ping->context, ping_describe(ping, report ? report : &nothing, why));
    connector_cancel(ping->connector);
    control_conn_close(&ping->conn);
    list_remove(&ping->waiter.node);
    network_release(&ping->hold);
    link_test_close(ping->link_test);
    list_remove(&ping->node);
    ping_count--;
    uv_close((uv_handle_t *)&ping->timer, on_closed);
}

static void on_linked(void *context)
{
    ((struct ping *)context)->step = STEP_MEASURE;
}

static void on_measured(void *context, const struct link_test_report *report)
{
    ping_finish(context, report, report->err.status ? report->err.text : NULL);
}

static bool on_message(struct control_conn *conn, const Colld__Peer__Message *message)
{
    static const struct link_test_listener listener = {on_linked, on_measured};
    struct ping *ping = CONTAINER_OF(conn, struct ping, conn);
    /* While the link is being tried, this end's own account of it says more. */
    if (message->body_case == PEER_BODY(FAILURE) && ping->step != STEP_LINK) {
        struct error err;
        error_from_peer(&err, message->failure->status, message->failure->text);
        ping_finish(ping, NULL, err.text);
        return true;
    }
    if (message->body_case != PEER_BODY(PING))
        return true;
    struct net_address net_addresses[2];
    if (!ping->id || ping->link_test ||
        !net_address_from_wire(&net_addresses[1], &message->ping->net_address))
        return false;
    net_addresses[0] = *network_address();
    ping->step = STEP_LINK;
    ping->link_test = link_test_open(ping->id, net_addresses, true, &listener, ping);
    if (!ping->link_test)
        ping_finish(ping, NULL, out_of_memory.text);
    return true;
}

static void on_network(struct network_waiter *waiter, const struct error *err)
{
    struct ping *ping = CONTAINER_OF(waiter, struct ping, waiter);
    if (err) {
        ping_finish(ping, NULL, err->text);
        return;
    }
    Colld__Peer__Ping question = COLLD__PEER__PING__INIT;
    question.net_address = net_address_to_wire(network_address());
    network_hold(&ping->hold);
    ping->id = random_id();
    control_conn_send(&ping->conn, ping->id, PEER_BODY(PING), &question);
}

static void on_authenticated(struct control_conn *conn)
{
    struct ping *ping = CONTAINER_OF(conn, struct ping, conn);
    if (conn->daemon == service.id) { /* A daemon has no link to itself. */
        ping_finish(ping, NULL, NULL);
        return;
    }
    ping->step = STEP_OPEN;
    network_await(&ping->waiter, on_network);
}

static void on_lost(struct control_conn *conn, const char *why)
{
    struct ping *ping = CONTAINER_OF(conn, struct ping, conn);
    if (ping->restricted && !conn->is_daemon)
        control_conn_close(conn);
    else
        ping_finish(ping, NULL, why);
}

static bool in_use(UNUSED const struct control_conn *conn)
{
    return true;
}

static void on_connected(void *context, const struct connect_result *result)
{
    static const struct control_conn_handler handler = {
        NULL, true, on_authenticated, on_message, on_lost, in_use, false};
    struct ping *ping = context;
    ping->connector = NULL;
    ping->step = result->resolved ? STEP_CONNECT : STEP_RESOLVE;
    if (result->socket < 0 && result->tried && ping->restricted)
        return;
    if (result->socket < 0)
        ping_finish(ping, NULL, result->why);
    else if (!control_conn_open_to(&ping->conn, result->socket, &handler, CURRENT_PROCESS))
        ping_finish(ping, NULL, out_of_memory.text);
    else
        ping->step = STEP_AUTHENTICATE;
}

static void on_timeout(uv_timer_t *timer)
{
    ping_finish(CONTAINER_OF(timer, struct ping, timer), NULL, "it timed out");
}

static void on_answer_timeout(uv_timer_t *timer)
{
    struct ping *ping = CONTAINER_OF(timer, struct ping, timer);
    if (ping->conn.is_daemon) {
        uv_timer_start(timer, on_timeout, PING_MS - ANSWER_MS, 0);
        return;
    }
    ping->step = STEP_CONNECT;
    *ping->conn.address = '\0';
    ping_finish(ping, NULL, NO_DAEMON_ANSWERS);
}

coll_status ping_start(const char *address, bool restricted, ping_done *done, void *context,
                       struct error *err)
{
    if (ping_count == MAX_PINGS)
        return error_set(err, COLL_ERR_LIMIT, "colld already runs too many pings");
    if (restricted && egress_check(address, err))
        return err->status;
    struct ping *ping = malloc(sizeof *ping);
    if (!ping)
        return error_set(err, out_of_memory.status, "%s", out_of_memory.text);
    *ping = (struct ping){.done = done, .context = context, .restricted = restricted};
    if (connector_start(&ping->connector, address, 0, on_connected, ping, err)) {
        free(ping);
        return err->status;
    }
    ping_count++;
    list_append(&pings, &ping->node);
    list_init(&ping->waiter.node);
    uv_timer_init(&service.loop, &ping->timer);
    if (ping->restricted)
        uv_timer_start(&ping->timer, on_answer_timeout, ANSWER_MS, 0);
    else
        uv_timer_start(&ping->timer, on_timeout, PING_MS, 0);
    return COLL_OK;
}

void pings_close(void)
{
    list_for_each(struct ping, ping, &pings, node)
        ping_finish(ping, NULL, "this node's colld was stopped");
}
