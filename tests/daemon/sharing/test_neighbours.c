/*
 * What one user does, and what that leaves for another. Where order matters, both send their
 * requests while the daemon is stopped, the greedy user first.
 */
#include "proto/stats.h"
#include "tests/daemon/sharing/limited.h"
#include "tests/daemon/untrusted/raw_client.h"

#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define GREEDY OTHER_USER
#define MODEST 0

static struct daemon colld;

static void colld_start(const char *setting)
{
    users_check_possible();
    limited_start(&colld, setting);
}

static void colld_pause(void)
{
    CHECK(kill(colld.pid, SIGSTOP) == 0 && waitpid(colld.pid, NULL, WUNTRACED) == colld.pid);
}

static void colld_continue(void)
{
    CHECK(kill(colld.pid, SIGCONT) == 0);
}

static void rpc_open_as(struct rpc_client *rpc, uid_t user)
{
    CHECK(seteuid(user) == 0);
    raw_rpc(rpc, &colld);
    CHECK(seteuid(0) == 0);
}

static coll_client *connect_as(uid_t user)
{
    coll_client *client;
    CHECK(seteuid(user) == 0);
    CHECK_OK(coll_connect(colld.socket, &client));
    CHECK(seteuid(0) == 0);
    return client;
}

static void ask(const struct rpc_client *rpc, const char *topic)
{
    CHECK(raw_send_message(rpc->socket, RPC(QUERY, query, MESSAGE(Query, query, (char *)topic))));
}

/* The number that follows these words in the answer. */
static long answer_after(const struct rpc_client *rpc, const char *words)
{
    static char text[MIB];
    uint8_t header[FRAME_HEADER_BYTES];
    CHECK(recv(rpc->socket, header, sizeof header, MSG_WAITALL) == sizeof header);
    size_t size = frame_payload_size(header);
    CHECK(size < sizeof text && recv(rpc->socket, text, size, MSG_WAITALL) == (ssize_t)size);
    text[size] = '\0';
    const char *found = memmem(text, size, words, strlen(words));
    CHECK_THAT(found, "the answer lacks %s", words);
    return strtol(found + strlen(words), NULL, 10);
}

static coll_status join_alone(struct rpc_client *rpc, struct error *err)
{
    Colld__Join join = raw_join_message("alone", 0, 1);
    return rpc_call(rpc, RPC(JOIN, join, &join), RPC_TIMEOUT, COLLD__REPLY__BODY_JOINED, NULL, err);
}

/* The user's own next job does wait, and so never meets the remains of the last. */
static void test_a_death_is_cleared_in_turns(UNUSED struct test_rank *self)
{
    struct rpc_client doomed, next, modest;
    colld_start("log_level=error");
    rpc_open_as(&doomed, GREEDY);
    rpc_open_as(&next, GREEDY);
    rpc_open_as(&modest, MODEST);
    for (int i = 0; i < 600; i++)
        CHECK(!join_alone(&doomed, &(struct error){0}));
    colld_pause();
    rpc_close(&doomed);
    ask(&next, "status");
    ask(&modest, "status");
    colld_continue();
    CHECK(answer_after(&modest, "\"clients\":") == 2);
    CHECK(answer_after(&next, "\"clients\":") == 1);
    rpc_close(&next);
    rpc_close(&modest);
    CHECK(daemon_stop(&colld));
}

/* Sends a request so many times in one write, and asks for no answers. */
static void request_repeat(const struct rpc_client *rpc, Colld__Rpc *request, size_t count)
{
    request->id = 0;
    size_t size = frame_size(&request->base);
    CLEANUP(free_pointer) uint8_t *frames = calloc(count, size);
    CHECK(frames);
    for (size_t i = 0; i < count; i++)
        frame_pack(&request->base, frames + i * size);
    CHECK(raw_send(rpc->socket, frames, count * size));
}

static void test_requests_are_served_in_turns(UNUSED struct test_rank *self)
{
    enum { REQUESTS = 600 };
    struct rpc_client greedy, modest;
    colld_start("log_level=error");
    rpc_open_as(&modest, MODEST);
    rpc_open_as(&greedy, GREEDY);
    colld_pause();
    request_repeat(&greedy, RPC(ALLOCATE, allocate, MESSAGE(Allocate, allocate, 1)), REQUESTS);
    ask(&greedy, "status");
    ask(&modest, "status");
    colld_continue();
    CHECK(answer_after(&modest, "\"regions\":") < REQUESTS);
    CHECK(answer_after(&greedy, "\"regions\":") == REQUESTS);
    rpc_close(&greedy);
    rpc_close(&modest);
    CHECK(daemon_stop(&colld));
}

/* A burst of 100,000 is free, and each further one waits for 10 us. */
static void test_requests_have_a_rate(UNUSED struct test_rank *self)
{
    enum { REQUESTS = 10000, BATCHES = 18 };
    struct rpc_client greedy;
    colld_start("log_level=error");
    rpc_open_as(&greedy, GREEDY);
    uint64_t start = clock_now();
    for (int batch = 0; batch < BATCHES; batch++)
        request_repeat(&greedy, RPC(LEAVE, leave, MESSAGE(Leave, leave, 1)), REQUESTS);
    ask(&greedy, "status");
    CHECK(answer_after(&greedy, "\"regions\":") == 0);
    CHECK(clock_now() - start >= 790 * MILLISECOND);
    rpc_close(&greedy);
    CHECK(daemon_stop(&colld));
}

/* The request lies in the shm segment, but the daemon has not been told. */
static void copier_open(struct raw_rank *raw, uid_t user, uint64_t bytes)
{
    Colld__Join join = raw_join_message("copy", 0, 1);
    CLEANUP(rpc_reply_clear) struct rpc_reply region = RPC_REPLY_INIT;
    CHECK(seteuid(user) == 0);
    raw_rank_join(raw, &colld, &join);
    CHECK(seteuid(0) == 0);
    CHECK(!rpc_call(&raw->rpc, RPC(ALLOCATE, allocate, MESSAGE(Allocate, allocate, 2 * bytes)),
                    RPC_TIMEOUT, COLLD__REPLY__BODY_REGION, &region, &(struct error){0}));
    raw->region = region.reply->region->id;
    struct rank_block *rank_block = raw->shm.rank_blocks;
    struct request *request = &rank_block->queue[rank_block->submitted % SHM_QUEUE];
    *request = raw_rank_request(raw);
    request->signature.count = request->buffers[0].count = request->buffers[1].count = bytes / 4;
    request->buffers[1].offset = bytes;
    raw->shm.header->traced = true;
}

static uint64_t copier_await_end(const struct raw_rank *raw)
{
    const struct call_stats *stats = shm_stats(&raw->shm, 0, WRITER_DAEMON);
    CHECK_EVENTUALLY(stats->span_count);
    return stats->spans[0].ended;
}

/* If each communicator had a share, the longest call would end last. */
static void test_the_engine_is_shared_by_user(UNUSED struct test_rank *self)
{
    static struct raw_rank ranks[17], *modest = &ranks[16];
    colld_start("log_level=error");
    for (struct raw_rank *raw = ranks; raw <= modest; raw++)
        copier_open(raw, raw == modest ? MODEST : GREEDY, raw == modest ? 4 * MIB : 2 * MIB);
    colld_pause();
    for (struct raw_rank *raw = ranks; raw <= modest; raw++) {
        raw->shm.rank_blocks->submitted++;
        raw_rank_wake_daemon(raw);
    }
    colld_continue();
    int overtaken = 0;
    for (struct raw_rank *raw = ranks; raw < modest; raw++)
        overtaken += copier_await_end(raw) > copier_await_end(modest);
    CHECK_THAT(overtaken >= 12, "it ended before only %d", overtaken);
    for (struct raw_rank *raw = ranks; raw <= modest; raw++)
        raw_rank_close(raw);
    CHECK(daemon_stop(&colld));
}

static void neighbour_check(void)
{
    coll_client *client = connect_as(MODEST);
    coll_comm *comm;
    CHECK_OK(coll_comm_join(client, "modest", 0, 1, NULL, &comm));
    CHECK_OK(coll_mem_alloc(client, 1, COLL_HOST, &(void *){NULL}));
    coll_disconnect(client);
}

static void test_descriptors(UNUSED struct test_rank *self)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){400, 400}) == 0);
    colld_start("log_level=error");
    struct rpc_client rpc;
    struct error err;
    rpc_open_as(&rpc, GREEDY);
    int count = 0;
    while (!rpc_call(&rpc, RPC(ALLOCATE, allocate, MESSAGE(Allocate, allocate, 1)), RPC_TIMEOUT,
                     COLLD__REPLY__BODY_REGION, NULL, &err))
        count++;
    CHECK_THAT(err.status == COLL_ERR_LIMIT && strstr(err.text, "limit on open files"), "%s",
               err.text);
    CHECK_THAT(count > 200 && count <= (400 - 128) * 7 / 8, "it got %d", count);
    neighbour_check();
    rpc_close(&rpc);
    CHECK(daemon_await_empty(&colld));

    /* Those that it leaves unread count too. */
    struct raw_rank raw;
    Colld__Join join = raw_join_message("deaf", 0, 1);
    raw_rank_join(&raw, &colld, &join);
    Colld__Rpc *map =
        RPC(MAP_PEER, map_peer, MESSAGE(MapPeer, map_peer, raw.handle, 0, raw.region));
    for (int i = 0; i < 260 && raw_send_message(raw.rpc.socket, map); i++)
        continue;
    CHECK_EVENTUALLY(daemon_communicators(&colld) == 0);
    raw_rank_close(&raw);
    CHECK(daemon_stop(&colld));
}

/* Nothing is held for ever, so the second round gets as far. */
static void test_communicators_cost_memory(UNUSED struct test_rank *self)
{
    colld_start("user_host_memory=1M");
    for (int round = 0; round < 2; round++) {
        struct rpc_client rpc;
        struct error err;
        rpc_open_as(&rpc, GREEDY);
        for (int i = 0; i < 20; i++)
            CHECK_EVENTUALLY(!join_alone(&rpc, &err));
        CHECK(join_alone(&rpc, &err) == COLL_ERR_LIMIT || join_alone(&rpc, &err) == COLL_ERR_LIMIT);
        CHECK_THAT(strstr(err.text, "user_host_memory"), "%s", err.text);
        neighbour_check();
        rpc_close(&rpc);
    }
    CHECK(daemon_stop(&colld));
}

/* Joins that wait, each with a number in its name. Only the last is answered, with a refusal. */
static void joins_fill(struct rpc_client *rpc, int count, uint32_t size,
                       void (*coordinator)(char address[64]), const char *word)
{
    char name[16] = "", address[64];
    struct error err;
    Colld__Join join = raw_join_message(name, 0, size);
    join.coordinator = address;
    for (int i = 0; i <= count; i++) {
        snprintf(name, sizeof name, "job %d", i);
        coordinator(address);
        Colld__Rpc *request = RPC(JOIN, join, &join);
        request->id = 0;
        if (i < count)
            CHECK(!rpc_send(rpc, request, &err));
        else
            CHECK(rpc_call(rpc, request, RPC_TIMEOUT, COLLD__REPLY__BODY_JOINED, NULL, &err) ==
                  COLL_ERR_LIMIT);
    }
    CHECK_THAT(strstr(err.text, word), "%s", err.text);
}

static void own_coordinator(char address[64])
{
    memcpy(address, world->daemons[0].address, 64);
}

/* A new listener that never answers. It lasts until the test ends. */
static void silent_coordinator(char address[64])
{
    struct sockaddr_in bound = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(listener >= 0 && !bind(listener, (struct sockaddr *)&bound, sizeof bound) &&
          !listen(listener, 1) &&
          !getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}));
    snprintf(address, 64, "127.0.0.1:%u", ntohs(bound.sin_port));
}

static void test_waiting_joins(struct test_rank *self)
{
    char name[80];
    struct rpc_client rpc;
    coll_comm *comm;
    users_check_possible();
    colld = *rank_daemon(self);
    rpc_open_as(&rpc, 0);
    joins_fill(&rpc, 4 * MIB / MAX_RANKS * 7 / 8, MAX_RANKS, own_coordinator, "too many joins");
    coll_client *client = connect_as(OTHER_USER);
    snprintf(name, sizeof name, "modest@%s", colld.address);
    CHECK_OK(coll_comm_join(client, name, 0, 1, NULL, &comm));
    coll_disconnect(client);
    joins_fill(&rpc, 512 * 7 / 8, 2, silent_coordinator, "attempts to reach a coordinator");
    rpc_close(&rpc);
}

static int count_hung_up(struct rpc_client *rpcs, int count)
{
    int found = 0;
    for (int i = 0; i < count; i++)
        found += poll(&(struct pollfd){.fd = rpcs[i].socket}, 1, 0);
    return found;
}

static void test_unfinished_messages(UNUSED struct test_rank *self)
{
    static struct rpc_client rpcs[260];
    colld_start("log_level=error");
    for (size_t i = 0; i < ARRAY_SIZE(rpcs); i++) {
        rpc_open_as(&rpcs[i], GREEDY);
        CHECK(raw_send(rpcs[i].socket, &(uint32_t){MIB - FRAME_HEADER_BYTES}, FRAME_HEADER_BYTES));
    }
    CHECK_EVENTUALLY(count_hung_up(rpcs, ARRAY_SIZE(rpcs)) == 4);
    neighbour_check();
    for (size_t i = 0; i < ARRAY_SIZE(rpcs); i++)
        rpc_close(&rpcs[i]);
    CHECK(daemon_stop(&colld));
}

static void misbehave_as(uid_t user, const char *bytes, size_t size, const char *word)
{
    CHECK(seteuid(user) == 0);
    CLEANUP(close_fd) int socket = raw_connect(&colld);
    CHECK(seteuid(0) == 0 && raw_send(socket, bytes, size));
    raw_check_dropped(socket, word);
}

static int log_count(FILE *log, const char *word)
{
    char line[1024];
    int count = 0;
    CHECK(fseek(log, 0, SEEK_SET) == 0);
    while (fgets(line, sizeof line, log))
        count += strstr(line, word) != NULL;
    return count;
}

static void test_log_lines(UNUSED struct test_rank *self)
{
    FILE *log = tmpfile();
    CHECK(log && dup2(fileno(log), STDERR_FILENO) >= 0);
    colld_start("log_level=notice");
    for (int i = 0; i < 2000; i++)
        misbehave_as(GREEDY, "\xff\xff\xff\xff", 4, "oversized");
    misbehave_as(MODEST, "\0\0\0\0", 4, "hello");
    CHECK(daemon_stop(&colld));
    CHECK(log_count(log, "oversized") >= 1000 && log_count(log, "oversized") < 2000);
    CHECK(log_count(log, "too many about user 54321") && log_count(log, "hello") == 1);
    fclose(log);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        {"a-death-is-cleared-in-turns", test_a_death_is_cleared_in_turns, "a", TEST_UNJOINED},
        {"requests-are-served-in-turns", test_requests_are_served_in_turns, "a", TEST_UNJOINED},
        {"requests-have-a-rate", test_requests_have_a_rate, "a", TEST_UNJOINED},
        {"the-engine-is-shared-by-user", test_the_engine_is_shared_by_user, "a", TEST_UNJOINED},
        {"descriptors", test_descriptors, "a", TEST_UNJOINED},
        {"communicators-cost-memory", test_communicators_cost_memory, "a", TEST_UNJOINED},
        {"unfinished-messages", test_unfinished_messages, "a", TEST_UNJOINED},
        {"waiting-joins", test_waiting_joins, "a", TEST_UNJOINED | TEST_FRESH_DAEMONS},
        {"log-lines", test_log_lines, "a", TEST_UNJOINED},
        {0},
    };
    return tests_main(tests, argc, argv);
}
