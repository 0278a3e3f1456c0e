/* Small sends that end before their receives, and small groups, which make no calls if they can. */
#include "proto/shm.h"
#include "tests/support/ctl.h"
#include "tests/support/suite.h"

#include <collclient_private.h>
#include <signal.h>
#include <string.h>

/* How many sends may end before their receiver comes. */
#define LEAD (SENDER_ENVELOPES - 2)
/* Longer than the daemon lets ranks finish their calls with one that has died. */
#define BEYOND_GRACE_US (1300 * 1000)
/* Long enough for every node to hear that a rank has gone. */
#define NEWS_US (100 * 1000)

static uint8_t message[BOUNCE_BYTES];

static coll_status send_filled(const struct test_rank *self, int peer, size_t bytes, int value)
{
    memset(message, value, bytes);
    return coll_send(self->comm, message, bytes, COLL_UINT8, peer, NULL);
}

static void receive_filled(const struct test_rank *self, int peer, size_t bytes, int value)
{
    check_case("message %d, of %zu bytes", value, bytes);
    memset(message, ~value, bytes);
    CHECK_OK(coll_recv(self->comm, message, bytes, COLL_UINT8, peer, NULL));
    for (size_t i = 0; i < bytes; i++)
        CHECK(message[i] == (uint8_t)value);
}

static size_t small_size(int index)
{
    static const size_t sizes[] = {8, 0, 17, 1000, EAGER_BYTES};
    return sizes[(size_t)index % ARRAY_SIZE(sizes)];
}

static void send_lead(const struct test_rank *self, int peer)
{
    for (int i = 0; i < LEAD; i++)
        CHECK_OK(send_filled(self, peer, small_size(i), i));
}

static void receive_lead(const struct test_rank *self, int peer)
{
    for (int i = 0; i < LEAD; i++)
        receive_filled(self, peer, small_size(i), i);
}

static void test_sends_come_first(struct test_rank *self)
{
    for (int round = 0; round < 3; round++) {
        send_lead(self, (self->rank + 1) % self->size);
        rank_meet(self);
        receive_lead(self, (self->rank + self->size - 1) % self->size);
        rank_meet(self);
    }
}

static void test_request_ends_alone(struct test_rank *self)
{
    coll_request *request;
    if (self->rank == 0) {
        CHECK_OK(coll_send(self->comm, "\7\7", 2, COLL_UINT8, 1,
                           &(coll_call){.size = sizeof(coll_call), .request = &request}));
        CHECK_OK(coll_request_wait(request));
    }
    rank_meet(self);
    if (self->rank == 1)
        receive_filled(self, 0, 2, 7);
}

/* Messages in bounce buffers come between the small ones, and either side dawdles. */
static void test_none_is_overwritten(struct test_rank *self)
{
    for (int i = 0; i < 5000; i++) {
        bool bounced = i % 1000 > 500 && random_below(&self->common, 2);
        size_t bytes = bounced ? 30 * KIB : small_size(i);
        if (!random_below(&self->own, 200))
            usleep(300);
        if (self->rank == 0)
            CHECK_OK(send_filled(self, 1, bytes, i));
        else
            receive_filled(self, 0, bytes, i);
    }
}

static void test_full_envelopes_time_out(struct test_rank *self)
{
    coll_call call = {.size = sizeof call, .timeout_ms = 150};
    if (self->rank == 0) {
        send_lead(self, 1);
        CHECK_FAILS(coll_send(self->comm, "x", 1, COLL_UINT8, 1, &call), COLL_ERR_TIMEOUT,
                    "rank 1");
    }
    rank_meet(self);
}

static void test_unbuffered_send_waits(struct test_rank *self)
{
    coll_call call = {.size = sizeof call, .flags = CALL_UNBUFFERED, .timeout_ms = 150};
    if (self->rank == 0)
        CHECK_FAILS(coll_send(self->comm, "x", 1, COLL_UINT8, 1, &call), COLL_ERR_TIMEOUT,
                    "rank 1");
    rank_meet(self);
}

static void test_doctor_names_the_receiver(struct test_rank *self)
{
    if (self->rank == 0) {
        send_lead(self, 1);
        CHECK_OK(send_filled(self, 1, 8, LEAD));
        return;
    }
    ctl_expect(rank_daemon(self), DOCTOR, LIST("send", "#15", "rank 1"));
    receive_lead(self, 0);
    receive_filled(self, 0, 8, LEAD);
}

static void test_receiver_finds_mismatch(struct test_rank *self)
{
    static const size_t expected[] = {98, 99000};
    for (size_t i = 0; i < ARRAY_SIZE(expected); i++) {
        CHECK_OK(rank_join(self, i ? "large" : "small", NULL));
        for (int sent = 0; self->rank == 0 && sent < 3; sent++)
            CHECK_OK(send_filled(self, 1, 97, sent));
        rank_meet(self);
        if (self->rank == 1) {
            receive_filled(self, 0, 97, 0);
            CHECK_FAILS(coll_recv(self->comm, message, expected[i], COLL_UINT8, 0, NULL),
                        COLL_ERR_MISMATCH, "#2", "97 uint8", i ? "99000 uint8" : "98 uint8");
            CHECK(message[0] == UINT8_MAX);
        }
        CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_MISMATCH);
        rank_leave(self);
    }
}

static void test_sender_leaves(struct test_rank *self)
{
    if (self->rank == 0) {
        send_lead(self, 1);
        rank_leave(self);
    }
    rank_meet(self);
    if (self->rank == 0)
        return;
    receive_lead(self, 0);
    CHECK_FAILS(coll_recv(self->comm, message, 8, COLL_UINT8, 0, NULL), COLL_ERR_PEER_LOST,
                "rank 0");
}

static void test_senders_exit(struct test_rank *self)
{
    if (self->rank) {
        send_lead(self, 0);
        rank_exit_well(self);
    }
    rank_meet(self);
    for (int sender = 1; sender < self->size; sender++) {
        usleep(BEYOND_GRACE_US);
        receive_lead(self, sender);
    }
    CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_PEER_LOST);
}

static void test_sender_dies(struct test_rank *self)
{
    if (self->rank == 1) {
        send_lead(self, 0);
        rank_die(self);
    }
    CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_PEER_LOST);
}

static void test_receiver_has_left(struct test_rank *self)
{
    if (self->rank == 0) {
        CHECK_OK(send_filled(self, 1, 8, 0));
    } else {
        receive_filled(self, 0, 8, 0);
        rank_leave(self);
    }
    rank_meet(self);
    if (self->rank == 0)
        CHECK_FAILS(send_filled(self, 1, 8, 1), COLL_ERR_PEER_LOST, "rank 1");
}

/* --- Rank 2 goes while rank 0's messages wait for rank 1 --- */

/* Rank 2 goes only after those sends, so it would outlast their receives if they were unbuffered.
 */
static void bystander_go(struct test_rank *self, void (*go)(const struct test_rank *))
{
    if (self->rank == 0) {
        send_lead(self, 1);
        CHECK_OK(send_filled(self, 2, 8, 0));
    } else if (self->rank == 2) {
        receive_filled(self, 0, 8, 0);
    }
    rank_meet(self);
    if (self->rank == 2)
        go(self);
    rank_meet(self);
    usleep(NEWS_US);
}

static void check_rank_2_is_missed(const struct test_rank *self)
{
    CHECK_EVENTUALLY(coll_comm_error(self->comm));
    CHECK_FAILS(coll_comm_error(self->comm), COLL_ERR_PEER_LOST, "rank 2");
}

static void test_bystander_exits(struct test_rank *self)
{
    bystander_go(self, rank_exit_well);
    if (self->rank == 1) {
        CHECK_OK(coll_comm_error(self->comm));
        receive_lead(self, 0);
    }
    check_rank_2_is_missed(self);
}

/*
 * Rank 1 first needs rank 3, whose node may have no message to wait for. That sends one to rank 4
 * only now, and it is taken last of all.
 */
static void test_receiver_needs_others_first(struct test_rank *self)
{
    bystander_go(self, rank_exit_well);
    if (self->rank == 3) {
        CHECK_OK(send_filled(self, 4, 8, 4));
        CHECK_OK(send_filled(self, 1, 30 * KIB, 1));
    } else if (self->rank == 1) {
        receive_filled(self, 3, 30 * KIB, 1);
        receive_lead(self, 0);
    }
    rank_meet(self);
    if (self->rank == 4) {
        usleep(NEWS_US);
        CHECK_OK(coll_comm_error(self->comm));
        receive_filled(self, 3, 8, 4);
    }
    check_rank_2_is_missed(self);
}

static void test_bystander_exits_and_coordinator_dies(struct test_rank *self)
{
    bystander_go(self, rank_exit_well);
    if (self->rank == 1) {
        world->daemon_signals[0] = SIGKILL;
        CHECK(kill(world->daemons[0].pid, SIGKILL) == 0);
        usleep(NEWS_US);
        CHECK_OK(coll_comm_error(self->comm));
        receive_lead(self, 0);
    }
    check_rank_2_is_missed(self);
}

static void test_receiver_leaves_its_messages(struct test_rank *self)
{
    bystander_go(self, rank_exit_well);
    if (self->rank == 1)
        rank_leave(self);
    else
        check_rank_2_is_missed(self);
}

static void test_crash_follows_exit(struct test_rank *self)
{
    bystander_go(self, rank_exit_well);
    if (self->rank == 3)
        rank_die(self);
    CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_PEER_LOST);
}

static coll_status reduce_in_rounds(const struct test_rank *self, const coll_call *call)
{
    static uint8_t values[2 * MIB];
    return coll_allreduce(self->comm, values, values, sizeof values, COLL_UINT8, COLL_SUM, call);
}

static void exit_in_mid_call(const struct test_rank *self)
{
    coll_request *request;
    CHECK_OK(reduce_in_rounds(self, &(coll_call){.size = sizeof(coll_call), .request = &request}));
    rank_exit_well(self);
}

static void test_exit_fails_calls_that_need_it(struct test_rank *self)
{
    CHECK_OK(reduce_in_rounds(self, NULL)); /* Or mapping its memory would show the loss. */
    bystander_go(self, exit_in_mid_call);
    CHECK_FAILS(reduce_in_rounds(self, NULL), COLL_ERR_PEER_LOST, "rank 2");
}

/* The receiver is the slower, so some message always waits. */
static void test_steady_sends_learn_of_exit(struct test_rank *self)
{
    coll_status status = COLL_OK;
    bystander_go(self, rank_exit_well);
    for (int i = 0; !status; i++) {
        usleep(self->rank ? 1000 : 0);
        status = self->rank ? coll_recv(self->comm, message, small_size(i), COLL_UINT8, 0, NULL)
                            : send_filled(self, 1, small_size(i + LEAD), i);
    }
    CHECK_FAILS(status, COLL_ERR_PEER_LOST, "rank 2");
}

/* The communicator has failed, but rank 1 has not been told. It leaves one message until it has. */
static void receive_after_failure(struct test_rank *self)
{
    coll_request *request;
    uint8_t first[8] = {1};
    if (self->rank == 0)
        check_rank_2_is_missed(self);
    rank_meet(self);
    if (self->rank != 1)
        return;
    CHECK_OK(coll_group_start());
    CHECK_OK(coll_recv(self->comm, first, small_size(0), COLL_UINT8, 0, NULL));
    CHECK_OK(coll_recv(self->comm, message, small_size(1), COLL_UINT8, 0,
                       &(coll_call){.size = sizeof(coll_call), .request = &request}));
    CHECK_OK(coll_group_end());
    CHECK_OK(coll_request_wait(request));
    CHECK(first[0] == 0);
    for (int i = 2; i < LEAD - 1; i++)
        receive_filled(self, 0, small_size(i), i);
    check_rank_2_is_missed(self);
    CHECK_FAILS(coll_recv(self->comm, message, small_size(LEAD - 1), COLL_UINT8, 0, NULL),
                COLL_ERR_PEER_LOST, "rank 2");
}

static void test_bystander_dies(struct test_rank *self)
{
    bystander_go(self, rank_exit);
    receive_after_failure(self);
}

static void test_bystander_leaves_too_early(struct test_rank *self)
{
    if (self->rank == 0)
        send_lead(self, 1);
    else if (self->rank == 2)
        rank_leave(self);
    if (self->rank == 0)
        CHECK_FAILS(coll_recv(self->comm, message, 8, COLL_UINT8, 2, NULL), COLL_ERR_PEER_LOST,
                    "rank 2");
    receive_after_failure(self);
}

static void test_abort_drops_messages(struct test_rank *self)
{
    if (self->rank == 0) {
        send_lead(self, 1);
        CHECK_OK(coll_comm_abort(self->comm));
    }
    rank_meet(self);
    if (self->rank == 1)
        CHECK_FAILS(coll_recv(self->comm, message, small_size(0), COLL_UINT8, 0, NULL),
                    COLL_ERR_ABORTED, "rank 0");
}

/* --- Buffered sends to another node --- */

static void join_buffering(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "buffering", &(coll_comm_options){.flags = COMM_BUFFERS_SENDS}));
}

static void test_remote_sender_leaves(struct test_rank *self)
{
    join_buffering(self);
    test_sender_leaves(self);
}

static void test_remote_sender_exits(struct test_rank *self)
{
    join_buffering(self);
    if (self->rank == 0) {
        send_lead(self, 1);
        rank_exit_well(self);
    }
    rank_meet(self);
    if (self->rank == 1) {
        usleep(BEYOND_GRACE_US);
        receive_lead(self, 0);
    }
    CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_PEER_LOST);
}

static void test_remote_bystander_exits(struct test_rank *self)
{
    join_buffering(self);
    test_bystander_exits(self);
}

/* --- Groups, on op queues that are in use already --- */

static void exchange_add(const struct test_rank *self, const int32_t *sent, int32_t *received)
{
    CHECK_OK(coll_send(self->comm, sent, 1, COLL_INT32, !self->rank, NULL));
    CHECK_OK(coll_recv(self->comm, received, 1, COLL_INT32, !self->rank, NULL));
}

static void exchange_check(const struct test_rank *self, int32_t value)
{
    int32_t sent = value + self->rank, received = -1;
    CHECK_OK(coll_group_start());
    exchange_add(self, &sent, &received);
    CHECK_OK(coll_group_end());
    CHECK(received == value + !self->rank);
}

static void test_group_grows_unusual(struct test_rank *self)
{
    struct test_rank other = rank_join_another(self, "other", NULL);
    exchange_check(self, 10);
    exchange_check(&other, 20);
    for (int round = 0; round < 2; round++) {
        int32_t sent[] = {self->rank, 2 + self->rank}, received[] = {-1, -1};
        CHECK_OK(coll_group_start());
        exchange_add(self, &sent[0], &received[0]);
        exchange_add(round ? &other : self, &sent[1], &received[1]);
        CHECK_OK(coll_group_end());
        CHECK(received[0] == !self->rank && received[1] == 2 + !self->rank);
    }
    rank_leave(&other);
}

static void test_group_is_refused(struct test_rank *self)
{
    int32_t value = 1, received = -1;
    exchange_check(self, 10);
    CHECK_OK(coll_group_start());
    exchange_add(self, &value, &value);
    CHECK_FAILS(coll_group_end(), COLL_ERR_INVALID, "call 2 (recv", "call 1 (send");
    CHECK_OK(coll_group_start());
    exchange_add(self, &value, &received);
    CHECK_FAILS(coll_send(self->comm, NULL, 1, COLL_INT32, self->rank, NULL), COLL_ERR_INVALID,
                "NULL");
    CHECK_FAILS(coll_group_end(), COLL_ERR_INVALID, "NULL");
    CHECK(received == value);
    exchange_check(self, 20);
}

static void test_group_outlasts_its_communicator(struct test_rank *self)
{
    int32_t sent = 1, received = -1;
    exchange_check(self, 10);
    CHECK_OK(coll_group_start());
    exchange_add(self, &sent, &received);
    rank_leave(self);
    CHECK_OK(coll_group_end());
    CHECK(received == -1);
}

static void test_group_fails_meanwhile(struct test_rank *self)
{
    int32_t sent = 1, received = 0;
    exchange_check(self, 10);
    CHECK_OK(coll_group_start());
    exchange_add(self, &sent, &received);
    rank_meet(self);
    CHECK_OK(coll_comm_abort(self->comm));
    CHECK_FAILS(coll_group_end(), COLL_ERR_ABORTED, "abort");
}

static const struct test tests[] = {
    {"sends-come-first", test_sends_come_first, "aa aaa", 0},
    {"request-ends-alone", test_request_ends_alone, "aa aab", 0},
    {"none-is-overwritten", test_none_is_overwritten, "aa", 0},
    {"full-envelopes-time-out", test_full_envelopes_time_out, "aa aab", 0},
    {"unbuffered-send-waits", test_unbuffered_send_waits, "aa", 0},
    {"doctor-names-the-receiver", test_doctor_names_the_receiver, "aa", 0},
    {"receiver-finds-mismatch", test_receiver_finds_mismatch, "aa aab", TEST_UNJOINED},
    {"sender-leaves", test_sender_leaves, "aa", 0},
    {"senders-exit", test_senders_exit, "aaa", 0},
    {"sender-dies", test_sender_dies, "aa", 0},
    {"receiver-has-left", test_receiver_has_left, "aa", 0},
    {"bystander-exits", test_bystander_exits, "aaa aab bba", 0},
    {"receiver-needs-others-first", test_receiver_needs_others_first, "aaaaa aabbb aabcc", 0},
    {"bystander-exits-and-coordinator-dies", test_bystander_exits_and_coordinator_dies, "bbcd", 0},
    {"receiver-leaves-its-messages", test_receiver_leaves_its_messages, "aaa aabb", 0},
    {"crash-follows-exit", test_crash_follows_exit, "aaaa aabc", 0},
    {"exit-fails-calls-that-need-it", test_exit_fails_calls_that_need_it, "aaa aab", 0},
    {"steady-sends-learn-of-exit", test_steady_sends_learn_of_exit, "aaa aab", 0},
    {"bystander-dies", test_bystander_dies, "aaa aab", 0},
    {"bystander-leaves-too-early", test_bystander_leaves_too_early, "aaa aab", 0},
    {"abort-drops-messages", test_abort_drops_messages, "aa", 0},
    {"remote-sender-leaves", test_remote_sender_leaves, "ab AB", TEST_UNJOINED},
    {"remote-sender-exits", test_remote_sender_exits, "ab", TEST_UNJOINED},
    {"remote-bystander-exits", test_remote_bystander_exits, "aba abb abc ABC", TEST_UNJOINED},
    {"group-grows-unusual", test_group_grows_unusual, "aa", 0},
    {"group-is-refused", test_group_is_refused, "aa", 0},
    {"group-outlasts-its-communicator", test_group_outlasts_its_communicator, "aa", 0},
    {"group-fails-meanwhile", test_group_fails_meanwhile, "aa", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
