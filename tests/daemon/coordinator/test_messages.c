/*
 * Counts the messages that a job costs its coordinator, in both directions. The coordinator and its
 * control connections are the real ones, but for their sockets and ciphers. The nodes are played
 * here, and the coordinator's timers run on a clock of the test's own.
 */
#include "daemon/coordinator/coord_comm.h"
#include "daemon/coordinator/relay.h"
#include "daemon/coordinator/rendezvous.h"
#include "daemon/coordinator/shrink_agreement.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define RANKS_PER_NODE 8
#define LOG_NODES 10
#define NODES (1U << LOG_NODES)
#define RANKS (NODES * RANKS_PER_NODE)
#define AN_HOUR_MS 3600000

static struct played_node {
    struct node_conn node_conn;
    uint32_t leaves_heard, passes_ended;
    bool passes_again;
    bool started;
} nodes[NODES];
static uint64_t messages, id, now_ms;
static struct {
    uv_timer_t *handle;
    uv_timer_cb run;
    uint64_t due_ms;
} timer;

static void node_hear(struct played_node *node, const Colld__Peer__Message *message)
{
    assert_int_not_equal(message->body_case, PEER_BODY(FAILURE));
    id = message->body_case == PEER_BODY(FORM) ? message->communicator : id;
    node->started |= message->body_case == PEER_BODY(START);
    if (message->body_case == PEER_BODY(LEAVE_EVENTS))
        node->leaves_heard += message->leave_events->n_events;
    if (message->body_case == PEER_BODY(BACKLOG)) {
        node->passes_ended++;
        node->passes_again = message->backlog->found;
    }
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
__typeof__(framed_socket_send) __wrap_framed_socket_send;
__typeof__(cipher_encrypt) __wrap_cipher_encrypt;
__typeof__(heartbeats_wake) __wrap_heartbeats_wake;
__typeof__(uv_timer_start) __wrap_uv_timer_start, __real_uv_timer_start;

void __wrap_framed_socket_send(struct framed_socket *framed, const ProtobufCMessage *frame,
                               UNUSED const int *fds, UNUSED size_t fd_count)
{
    const ProtobufCBinaryData *text = &((const Colld__Peer__Message *)frame)->encrypted->ciphertext;
    Colld__Peer__Message *message =
        colld__peer__message__unpack(NULL, text->len - CIPHER_TAG_BYTES, text->data);
    for (size_t i = 0; i < message->n_earlier; i++) {
        Colld__Peer__Message *earlier =
            colld__peer__message__unpack(NULL, message->earlier[i].len, message->earlier[i].data);
        node_hear((struct played_node *)framed, earlier);
        colld__peer__message__free_unpacked(earlier, NULL);
    }
    node_hear((struct played_node *)framed, message);
    colld__peer__message__free_unpacked(message, NULL);
    messages++;
}

// NOLINTNEXTLINE(readability-non-const-parameter): as the real one
void __wrap_cipher_encrypt(UNUSED struct cipher *cipher, UNUSED uint8_t *text, UNUSED size_t size)
{
}

void __wrap_heartbeats_wake(void)
{
}

int __wrap_uv_timer_start(uv_timer_t *handle, uv_timer_cb run, uint64_t ms, UNUSED uint64_t repeat)
{
    timer.handle = handle;
    timer.run = run;
    timer.due_ms = now_ms + ms;
    return __real_uv_timer_start(handle, run, AN_HOUR_MS, 0);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void time_pass(uint64_t ms)
{
    now_ms += ms;
    if (!timer.handle || !uv_is_active((uv_handle_t *)timer.handle) || now_ms < timer.due_ms)
        return;
    uv_timer_stop(timer.handle);
    timer.run(timer.handle);
}

/* They go on whether or not ranks leave, and so are not counted. */
static void heartbeats_send(void)
{
    for (struct played_node *node = nodes; node < nodes + NODES; node++, messages--)
        control_conn_send(&node->node_conn.conn, 0, PEER_BODY(HEARTBEAT),
                          &(Colld__Peer__Heartbeat)COLLD__PEER__HEARTBEAT__INIT);
}

static void node_say(uint32_t node, Colld__Peer__Message__BodyCase body_case, void *body)
{
    Colld__Peer__Message message = COLLD__PEER__MESSAGE__INIT;
    message.communicator = id;
    message.body_case = body_case;
    message.hello = body;
    messages++;
    assert_true(relay_receive(&nodes[node].node_conn, &message));
}

static void job_form(void)
{
    messages = 0;
    timer.handle = NULL;
    for (struct played_node *node = nodes; node < nodes + NODES; node++) {
        node_conn_clear(&node->node_conn);
        *node = (struct played_node){
            .node_conn.conn = {
                .open = true, .remote = true, .connection = (struct framed_socket *)node}};
        assert_true(node_conn_init(&node->node_conn));
    }
    for (uint32_t rank = 0; rank < RANKS; rank++, messages++) {
        Colld__Peer__JoinRequest request = COLLD__PEER__JOIN_REQUEST__INIT;
        request.join_id = rank + 1;
        request.rank = rank;
        request.size = RANKS;
        request.net_address = (ProtobufCBinaryData){1, (uint8_t[]){1}};
        assert_true(rendezvous_join(&nodes[rank / RANKS_PER_NODE].node_conn, &request));
    }
    for (uint32_t node = 0; node < NODES; node++)
        node_say(node, PEER_BODY(PREPARED), &(Colld__Peer__Prepared)COLLD__PEER__PREPARED__INIT);
    for (uint32_t node = 0; node < NODES; node++)
        assert_true(nodes[node].started);
}

static void rank_leave(uint32_t rank, bool died)
{
    Colld__Peer__LeaveEvent event = COLLD__PEER__LEAVE_EVENT__INIT;
    event.rank = rank;
    event.died = died;
    node_say(rank / RANKS_PER_NODE, PEER_BODY(LEAVE_EVENT), &event);
}

static void job_close(void)
{
    for (uint32_t node = 0; node < NODES; node++) {
        shrink_agreement_dismiss(&nodes[node].node_conn, id);
        node_say(node, PEER_BODY(CLOSED), NULL);
    }
    assert_null(coord_comm_find(id));
    uv_run(&service.loop, UV_RUN_NOWAIT);
    uv_run(&service.loop, UV_RUN_NOWAIT);
}

/*
 * The worst order: every node keeps a rank to the last, and so must hear of all the others. Ranks
 * leave in `bursts`, with a pause after each, and one of the last dies.
 */
static void job_end_check(uint32_t bursts, uint64_t pause_ms)
{
    job_form();
    assert_int_equal(messages, RANKS + 3 * NODES);
    for (uint32_t i = 0; i < RANKS; i++) {
        rank_leave(i % NODES * RANKS_PER_NODE + i / NODES, i == RANKS - 3);
        time_pass((i + 1) % (RANKS / bursts) ? 0 : pause_ms);
    }
    time_pass(1000);
    heartbeats_send();
    for (uint32_t node = 0; node < NODES; node++)
        assert_int_equal(nodes[node].leaves_heard, RANKS);
    job_close();
    /* Besides each rank's own join and leave. */
    assert_in_range(messages - 2 * (uint64_t)RANKS, 0, LOG_NODES * NODES);
}

static void a_job_costs_few_messages_for_each_node(UNUSED void **state)
{
    job_end_check(2048, 1);
}

static void so_does_one_whose_ranks_leave_for_hours(UNUSED void **state)
{
    job_end_check(128, 60000);
}

static void the_first_leave_and_the_first_death_do_not_wait(UNUSED void **state)
{
    const struct played_node *last = &nodes[NODES - 1];
    job_form();
    rank_leave(0, false);
    rank_leave(1, false);
    assert_int_equal(last->leaves_heard, 1);
    time_pass(10);
    assert_int_equal(last->leaves_heard, 2);
    for (uint32_t rank = 2; rank < 20; rank++) {
        rank_leave(rank, false);
        time_pass(1000);
    }
    assert_in_range(last->leaves_heard, 3, 10);
    rank_leave(20, true);
    assert_int_equal(last->leaves_heard, 21);
    job_close();
}

static void nor_does_a_crash_that_follows_an_exit(UNUSED void **state)
{
    Colld__Peer__LeaveEvent event = COLLD__PEER__LEAVE_EVENT__INIT;
    event.died = event.exited_well = true;
    job_form();
    for (; event.rank < 3; event.rank++)
        node_say(0, PEER_BODY(LEAVE_EVENT), &event);
    assert_in_range(nodes[NODES - 1].leaves_heard, 1, 2);
    rank_leave(3, true);
    assert_int_equal(nodes[NODES - 1].leaves_heard, 4);
    job_close();
}

static void a_pass_over_the_backlog_ends_with_the_last_node(UNUSED void **state)
{
    Colld__Peer__Backlog backlog = COLLD__PEER__BACKLOG__INIT;
    job_form();
    messages = 0;
    for (uint32_t pass = 0; pass < 2; pass++) {
        for (uint32_t node = 0; node < NODES; node++) {
            assert_int_equal(nodes[0].passes_ended, pass);
            backlog.found = !pass && node == 7;
            node_say(node, PEER_BODY(BACKLOG), &backlog);
        }
        assert_int_equal(nodes[0].passes_ended, pass + 1);
        assert_int_equal(nodes[0].passes_again, !pass);
    }
    assert_int_equal(messages, 4 * NODES);
    job_close();
}

int main(void)
{
    static const struct config config;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_costs_few_messages_for_each_node),
        cmocka_unit_test(so_does_one_whose_ranks_leave_for_hours),
        cmocka_unit_test(the_first_leave_and_the_first_death_do_not_wait),
        cmocka_unit_test(nor_does_a_crash_that_follows_an_exit),
        cmocka_unit_test(a_pass_over_the_backlog_ends_with_the_last_node),
    };
    if (!service_init(&config))
        return EXIT_FAILURE;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    service_clear();
    return failures;
}
