/* Ranks of one node whose daemon is killed: what goes on without it, and what the next one does. */
#include "proto/client.pb-c.h"
#include "proto/frame.h"
#include "tests/support/ctl.h"
#include "tests/support/layer.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>

#define SHARED_COUNT (256 * KIB)
/* Long enough for the other ranks to wait in their calls. */
#define DOZE_US (50 * 1000)

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 10};
static const struct recipe staged = {ALLREDUCE, COLL_FLOAT32, .count = 200000,
                                     .mode = &mode_request_polled};

static int *shared_allocate(const struct test_rank *self)
{
    int *values = NULL;
    CHECK_OK(
        coll_mem_alloc(self->client, SHARED_COUNT * sizeof *values, COLL_HOST, (void **)&values));
    return values;
}

/* Returns how many of the peers' allocations it had to map. */
static int shared_sum_check(const struct test_rank *self, int *values)
{
    int before = process_count_mappings(getpid(), "colld-memory");
    for (size_t i = 0; i < SHARED_COUNT; i++)
        values[i] = self->rank + 1;
    CHECK_OK(coll_allreduce(self->comm, values, values, SHARED_COUNT, COLL_INT32, COLL_SUM, NULL));
    for (size_t i = 0; i < SHARED_COUNT; i++)
        CHECK(values[i] == self->size * (self->size + 1) / 2);
    return process_count_mappings(getpid(), "colld-memory") - before;
}

static void daemon_return_later(const struct test_rank *self)
{
    if (self->rank != 0)
        return;
    usleep(DOZE_US);
    rank_restart_daemon(self);
}

static void comm_check_and_leave(coll_comm *comm, int size)
{
    int count = 0;
    CHECK_OK(coll_allreduce(comm, &(int){1}, &count, 1, COLL_INT32, COLL_SUM, NULL));
    CHECK(count == size);
    CHECK_OK(coll_comm_leave(comm));
}

static void shrink_check(struct test_rank *self, int size)
{
    coll_comm *survivors = NULL;
    CHECK_OK(coll_comm_shrink(self->comm, NULL, &survivors));
    comm_check_and_leave(survivors, size);
}

/* Each time, something else is the first to need the next daemon. */
static void test_goes_on(struct test_rank *self)
{
    int *used = shared_allocate(self), *unused = shared_allocate(self);
    shared_sum_check(self, used);
    trial_run(self, &staged);
    for (int round = 0; round < 4; round++) {
        ranks_lose_daemon(self);
        trial_run(self, &small);
        trial_run(self, &staged);
        shared_sum_check(self, used);
        daemon_return_later(self);
        coll_comm *part = NULL;
        if (round == 0)
            CHECK(shared_sum_check(self, unused) == self->size - 1);
        if (round == 1)
            sweep_transfers(self, &host_palette, 600 * KIB);
        if (round == 2)
            shrink_check(self, self->size);
        CHECK_OK(coll_comm_split(self->comm, 0, 0, NULL, &part));
        comm_check_and_leave(part, self->size);
    }
    ctl_expect(rank_daemon(self), LIST("history"), LIST("allreduce", "allgather"));
    rank_meet(self);
}

/* Dispatch maps the other ranks' windows when it is first called. */
static void test_experts(struct test_rank *self)
{
    struct layer layer = layer_small(self, &memory_heap);
    layer_open(&layer);
    layer_load(&layer, ROUTING_EVEN, world->seed);
    ranks_lose_daemon(self);
    daemon_return_later(self);
    CHECK_OK(coll_dispatch(layer.experts, &layer.dispatch, NULL));
    layer_check_dispatch(&layer);
    layer_close(&layer);
}

static void test_never_returns(struct test_rank *self)
{
    rank_connect_impatiently(self, "400");
    int fds = process_count_fds(getpid(), "memfd:");
    CHECK_OK(rank_join(self, "alone", NULL));
    void *memory = NULL;
    ranks_lose_daemon(self);
    CHECK_FAILS(coll_mem_alloc(self->client, 1, COLL_HOST, &memory), COLL_ERR_DAEMON, "lost colld");
    rank_meet(self);
    trial_run(self, &small);
    if (self->rank != 0)
        CHECK_FAILS(trial_attempt(self, &small), COLL_ERR_DAEMON, "lost colld");
    rank_meet(self);
    CHECK_FAILS(coll_comm_error(self->comm), COLL_ERR_DAEMON, "lost colld");
    coll_disconnect(self->client);
    CHECK(process_count_fds(getpid(), "memfd:") == fds);
    daemon_return_later(self);
    rank_meet(self);
    rank_connect(self, self->rank);
    CHECK_OK(rank_join(self, "again", NULL));
    trial_run(self, &staged);
}

static void *other_release_serve(void *argument)
{
    Colld__Hello hello = COLLD__HELLO__INIT;
    hello.protocol = UINT32_MAX;
    hello.version = "99.0";
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.id = 1;
    reply.body_case = COLLD__REPLY__BODY_HELLO;
    reply.hello = &hello;
    uint8_t frame[64], ignored[256];
    frame_pack(&reply.base, frame);
    for (int client; (client = accept(*(int *)argument, NULL, NULL)) >= 0; close(client))
        if (recv(client, ignored, sizeof ignored, 0) > 0)
            frame_send(client, frame, frame_size(&reply.base), NULL, 0);
    return NULL;
}

static void test_other_release(struct test_rank *self)
{
    rank_connect_impatiently(self, "400");
    CHECK_OK(rank_join(self, "older", NULL));
    ranks_lose_daemon(self);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, rank_daemon(self)->socket, sizeof address.sun_path);
    unlink(address.sun_path);
    CLEANUP(close_fd) int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    pthread_t thread;
    CHECK(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 8));
    CHECK(!pthread_create(&thread, NULL, other_release_serve, &listener));
    CHECK_FAILS(coll_mem_alloc(self->client, 1, COLL_HOST, &(void *){0}), COLL_ERR_DAEMON, "99.0");
    trial_run(self, &small);
    shutdown(listener, SHUT_RDWR);
    pthread_join(thread, NULL);
    close_fd(&listener);
    rank_restart_daemon(self);
    CHECK_EVENTUALLY(daemon_communicators(rank_daemon(self)) == 1);
}

static void test_mismatch(struct test_rank *self)
{
    struct recipe recipe = small;
    recipe.count += self->rank == 1;
    ranks_lose_daemon(self);
    daemon_return_later(self);
    CHECK_FAILS(trial_attempt(self, &recipe), COLL_ERR_MISMATCH, "11", "rank 1");
    CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
    trial_run(self, &staged);
}

/* Its time is up before there is a daemon to say who is late. */
static void test_timeout(struct test_rank *self)
{
    ranks_lose_daemon(self);
    daemon_return_later(self);
    if (self->rank == 1)
        CHECK_FAILS(coll_barrier(self->comm, &(coll_call){sizeof(coll_call), .timeout_ms = 10}),
                    COLL_ERR_TIMEOUT, "rank 0", "has made no call");
    rank_meet(self);
}

static void test_abort(struct test_rank *self)
{
    ranks_lose_daemon(self);
    if (self->rank == 1)
        CHECK_OK(coll_comm_abort(self->comm));
    CHECK_FAILS(trial_attempt(self, &small), COLL_ERR_ABORTED, "rank 1");
    rank_meet(self);
    daemon_return_later(self);
    shrink_check(self, self->size);
}

/* A child that it has forked must not keep it alive. */
static void test_peer_dies(struct test_rank *self)
{
    char pid[32];
    snprintf(pid, sizeof pid, "pid %d", world->ranks[1].pid);
    ranks_lose_daemon(self);
    if (self->rank == 1) {
        if (!fork()) {
            CHECK_EVENTUALLY(world->ranks[0].meetings > 3);
            _exit(0);
        }
        rank_die(self);
    }
    rank_meet(self);
    daemon_return_later(self);
    CHECK_FAILS(trial_attempt(self, &small), COLL_ERR_PEER_LOST, "rank 1", pid, "died|exited");
    shrink_check(self, self->size - 1);
    rank_meet(self);
}

/* That fails only the calls that need it. */
static void test_peer_leaves(struct test_rank *self)
{
    ranks_lose_daemon(self);
    if (self->rank == 2)
        rank_leave(self);
    rank_meet(self);
    daemon_return_later(self);
    static char bytes[600 * KIB];
    if (self->comm)
        CHECK_OK(self->rank ? coll_recv(self->comm, bytes, sizeof bytes, COLL_INT8, 0, NULL)
                            : coll_send(self->comm, bytes, sizeof bytes, COLL_INT8, 1, NULL));
    rank_meet(self); /* The failure must not overtake the slower half of the transfer. */
    if (self->comm)
        CHECK_FAILS(trial_attempt(self, &small), COLL_ERR_PEER_LOST, "rank 2", "left");
}

/* Rank 1 is stopped in a call whose buffer rank 0 has never mapped, and over two daemons. */
static void test_late_rank(struct test_rank *self)
{
    int *values = shared_allocate(self);
    coll_request *request = NULL;
    coll_call call = {sizeof call, .request = &request};
    values[SHARED_COUNT - 1] = self->rank + 1;
    if (self->rank == 0) {
        rank_meet(self);
        process_stop(world->ranks[1].pid);
        rank_restart_daemon(self);
        CHECK_EVENTUALLY(daemon_communicators(rank_daemon(self)) == 1);
        rank_restart_daemon(self);
    }
    CHECK_OK(coll_allreduce(self->comm, values, values, SHARED_COUNT, COLL_INT32, COLL_SUM, &call));
    if (self->rank == 0) {
        ctl_expect(rank_daemon(self), DOCTOR, LIST("rank 1", "is stopped"));
        CHECK(!kill(world->ranks[1].pid, SIGCONT));
    } else {
        rank_meet(self);
    }
    CHECK_OK(coll_request_wait(request));
    CHECK(values[SHARED_COUNT - 1] == 3);
}

/* As under systemd, the socket takes calls before the daemon does, and heartbeats queue up. */
static void test_slow_successor(struct test_rank *self)
{
    rank_connect_impatiently(self, "2000");
    CHECK_OK(rank_join(self, "slow", NULL));
    rank_meet(self);
    if (self->rank == 0) {
        process_stop(world->ranks[1].pid);
        rank_restart_daemon(self);
        process_stop(rank_daemon(self)->pid);
        CHECK(!kill(world->ranks[1].pid, SIGCONT));
    }
    rank_meet(self);
    trial_run(self, &small);
    usleep(300 * 1000);
    CHECK(self->rank || !kill(rank_daemon(self)->pid, SIGCONT));
    trial_run(self, &staged);
}

static void *second_rank_join(void *second)
{
    CHECK_OK(rank_join(second, "threads", NULL));
    return NULL;
}

/* Process 1 has ranks 1 and 2. The first must not seem dead for the second's leaving. */
static void test_ranks_of_one_process(struct test_rank *self)
{
    struct test_rank first = *self, second = *self;
    first.size = second.size = 3;
    second.rank = 2;
    pthread_t thread;
    bool both = self->rank == 1;
    CHECK(!both || !pthread_create(&thread, NULL, second_rank_join, &second));
    CHECK_OK(rank_join(&first, "threads", NULL));
    CHECK(!both || !pthread_join(thread, NULL));
    rank_leave(&second);
    rank_meet(self);
    if (self->rank == 0) {
        process_stop(world->ranks[1].pid);
        rank_restart_daemon(self);
        ctl_expect(rank_daemon(self), DOCTOR, LIST("rank 1", "is stopped"));
        CHECK(!kill(world->ranks[1].pid, SIGCONT));
    }
    shrink_check(&first, 2);
    rank_leave(&first);
}

static void test_call_in_the_daemon(struct test_rank *self)
{
    struct trial trial;
    CHECK_OK(rank_join(self, "lane", &(coll_comm_options){.tuning = "daemon_lane_host=1000"}));
    trial_run(self, &staged);
    trial_run(self, &small);
    ranks_lose_daemon(self);
    daemon_return_later(self);
    CHECK_OK(coll_mem_alloc(self->client, 1, COLL_HOST, &(void *){0}));
    trial_run(self, &staged);
    trial_prepare(&trial, self, &staged);
    if (self->rank == 1)
        CHECK_OK(trial_start(&trial));
    ranks_lose_daemon(self);
    if (self->rank == 1) {
        CHECK_FAILS(trial_wait(&trial), COLL_ERR_DAEMON, "lost colld");
        trial_check_poisoned(&trial);
    }
    rank_meet(self);
    CHECK_FAILS(coll_comm_error(self->comm), COLL_ERR_DAEMON, "lost colld");
    trial_release(&trial);
    daemon_return_later(self);
    CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
    trial_run(self, &staged);
}

/* Ranks 0 and 1 go on without rank 2, and leave. The next daemon must not take them for dead. */
static void second_side_check(struct test_rank *self, bool failed)
{
    coll_comm *survivors = NULL;
    coll_shrink_options soon = {sizeof soon, .timeout_ms = 100};
    if (failed)
        CHECK_OK(coll_comm_abort(self->comm));
    if (self->rank < 2) {
        coll_shrink_options without_2 = {sizeof without_2, .exclude = &(int){2},
                                         .exclude_count = 1};
        CHECK_OK(coll_comm_shrink(self->comm, &without_2, &survivors));
        rank_leave(self);
    }
    ranks_lose_daemon(self);
    daemon_return_later(self);
    rank_meet(self);
    if (self->rank < 2)
        comm_check_and_leave(survivors, 2);
    else if (failed)
        CHECK_FAILS(coll_comm_repair(self->comm, NULL, &soon), COLL_ERR_TIMEOUT,
                    "may have gone on");
    else
        CHECK_FAILS(coll_comm_shrink(self->comm, NULL, &survivors), COLL_ERR_NO_QUORUM,
                    "1 of the 3");
    rank_meet(self);
}

static void test_no_second_side(struct test_rank *self)
{
    second_side_check(self, false);
}

static void test_no_second_side_after_a_failure(struct test_rank *self)
{
    second_side_check(self, true);
}

/* Memory whose descriptor it could not spare is staged from then on, and a ring is made anew. */
static void test_few_descriptors(struct test_rank *self)
{
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    int *values = NULL;
    for (int i = 0; i < 80; i++)
        values = shared_allocate(self);
    trial_run(self, &staged);
    ranks_lose_daemon(self);
    daemon_return_later(self);
    shared_allocate(self);
    shared_sum_check(self, values);
    trial_run(self, &staged);
}

static const struct test tests[] = {
    {"goes-on", test_goes_on, "aaa", 0},
    {"experts", test_experts, "aaa", 0},
    {"never-returns", test_never_returns, "aaa", TEST_UNJOINED},
    {"other-release", test_other_release, "a", TEST_UNJOINED},
    {"mismatch", test_mismatch, "aaa", 0},
    {"timeout", test_timeout, "aa", 0},
    {"abort", test_abort, "aaa", 0},
    {"peer-dies", test_peer_dies, "aaa", 0},
    {"peer-leaves", test_peer_leaves, "aaa", 0},
    {"late-rank", test_late_rank, "aa", 0},
    {"slow-successor", test_slow_successor, "aa", TEST_UNJOINED},
    {"ranks-of-one-process", test_ranks_of_one_process, "aa", TEST_UNJOINED},
    {"call-in-the-daemon", test_call_in_the_daemon, "aa", TEST_UNJOINED},
    {"no-second-side", test_no_second_side, "aaa", 0},
    {"no-second-side-after-a-failure", test_no_second_side_after_a_failure, "aaa", 0},
    {"few-descriptors", test_few_descriptors, "aa", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
