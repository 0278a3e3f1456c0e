/*
 * Broken clients and strangers. Each is turned away with the reason, and the test's own
 * communicator, a bystander, keeps working.
 */
#include "tests/daemon/untrusted/raw_client.h"
#include "tests/support/suite.h"
#include "tests/support/trial.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>

static void bystander_check(struct test_rank *self)
{
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = 20000});
}

static void bytes_randomize(struct test_rank *self, void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)random_next(&self->own);
}

static int greeted_connect(const struct test_rank *self, uint32_t protocol)
{
    int socket = raw_connect(rank_daemon(self));
    CHECK(raw_send_message(socket, RPC(HELLO, hello, MESSAGE(Hello, hello, .protocol = protocol))));
    return socket;
}

static void test_bad_frames(struct test_rank *self)
{
    static const struct {
        const char *bytes;
        size_t size;
        bool after_hello;
        const char *word;
    } rows[] = {
        {"\0\0\0\0", 4, false, "hello"},
        {"\1\0", 2, false, "half a message"},
        {"\x20\0\0\0abc", 7, true, "half a message"},
        {"\0\x20\0\0", 4, false, "oversized"},
        {"\1\0\x10\0", 4, true, "oversized"},
        {"\xff\xff\xff\xff", 4, true, "oversized"},
        {"GET / HTTP/1.1\r\n\r\n", 18, false, "oversized"},
        {"\3\0\0\0\xff\xff\xff", 7, false, "malformed"},
        {"\3\0\0\0\x1a\x7f\0", 7, true, "malformed"}, /* a join that is longer than its frame */
    };
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        check_case("row %zu", i);
        CLEANUP(close_fd)
        int socket = rows[i].after_hello ? greeted_connect(self, CLIENT_PROTOCOL)
                                         : raw_connect(rank_daemon(self));
        CHECK(raw_send(socket, rows[i].bytes, rows[i].size));
        shutdown(socket, SHUT_WR);
        raw_check_dropped(socket, rows[i].word);
        bystander_check(self);
    }
}

static void test_out_of_order(struct test_rank *self)
{
    Colld__Join join = raw_join_message("early", 0, 1);
    CLEANUP(close_fd) int early = raw_connect(rank_daemon(self));
    CHECK(raw_send_message(early, RPC(JOIN, join, &join)));
    raw_check_dropped(early, "hello");

    CLEANUP(close_fd) int twice = greeted_connect(self, CLIENT_PROTOCOL);
    CHECK(raw_send_message(twice, RPC(HELLO, hello, MESSAGE(Hello, hello, .protocol = 1))));
    raw_check_dropped(twice, "twice");
    bystander_check(self);
}

/* A client of another release may ask for the status, which colld-ctl needs after an upgrade. */
static void test_other_releases(struct test_rank *self)
{
    static const struct {
        uint32_t protocol;
        bool joins;
        const char *words;
    } rows[] = {
        {CLIENT_PROTOCOL - 1, true, "upgrade the program's libcollclient"},
        {CLIENT_PROTOCOL + 1, true, "upgrade colld"},
        {CLIENT_PROTOCOL + 1, false, "\"draining\""},
    };
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        check_case("row %zu", i);
        CLEANUP(close_fd) int socket = greeted_connect(self, rows[i].protocol);
        Colld__Join join = raw_join_message("job", 0, 1);
        Colld__Rpc *ask = rows[i].joins ? RPC(JOIN, join, &join)
                                        : RPC(QUERY, query, MESSAGE(Query, query, "status"));
        ask->id = 1;
        CHECK(raw_send_message(socket, ask));
        shutdown(socket, SHUT_WR);
        raw_check_dropped(socket, rows[i].words);
    }
}

static void refusal_check(struct rpc_client *rpc, Colld__Rpc *ask, const char *word)
{
    struct error err = {0};
    check_case("a message that must be refused with \"%s\"", word);
    coll_status status = rpc_call(rpc, ask, RPC_TIMEOUT, COLLD__REPLY__BODY__NOT_SET, NULL, &err);
    CHECK_THAT(status && status != COLL_ERR_DAEMON && strstr(err.text, word), "it gave %s: %s",
               coll_status_name(status), err.text);
}

static void test_bad_joins(struct test_rank *self)
{
    char long_text[300] = {0};
    memset(long_text, 'n', sizeof long_text - 1);
    Colld__Join joins[] = {
        raw_join_message("", 0, 1),    raw_join_message(long_text, 0, 1),
        raw_join_message("job", 0, 0), raw_join_message("job", 0, UINT32_MAX),
        raw_join_message("job", 7, 7), raw_join_message("job", 0, 1),
        raw_join_message("job", 0, 1),
    };
    joins[5].token = long_text;
    joins[6].flags = UINT32_MAX;
    const char *const words[] = {"name", "name", "size", "size", "rank 7", "token", "flags"};
    CLEANUP(rpc_close) struct rpc_client rpc;
    raw_rpc(&rpc, rank_daemon(self));
    for (size_t i = 0; i < ARRAY_SIZE(joins); i++)
        refusal_check(&rpc, RPC(JOIN, join, &joins[i]), words[i]);
    bystander_check(self);
}

/* The coordinator would take any of these for a broken node, and drop all of its jobs. */
static void test_bad_repairs(struct test_rank *self)
{
    Colld__Repair plain = COLLD__REPAIR__INIT, short_map = plain, far_node = plain;
    short_map.node_of = far_node.node_of = (uint32_t[]){0, 2};
    short_map.n_node_of = 1;
    far_node.n_node_of = 2;
    Colld__Join joins[6];
    for (size_t i = 0; i < ARRAY_SIZE(joins); i++) {
        joins[i] = raw_join_message("job", 0, 2);
        joins[i].repair = &plain;
    }
    joins[0].repair = &short_map;
    joins[1].repair = &far_node;
    joins[2].vacancies = 2;
    joins[3].spare = true;
    joins[4].identity = IDENTITY_AMBIGUOUS;
    joins[5].together = 1;
    CLEANUP(rpc_close) struct rpc_client rpc;
    raw_rpc(&rpc, rank_daemon(self));
    for (size_t i = 0; i < ARRAY_SIZE(joins); i++)
        refusal_check(&rpc, RPC(JOIN, join, &joins[i]), "repair is invalid");
    bystander_check(self);
}

/* Handles and regions are numbered from 1 in a new daemon, so these are the bystander's. */
static void test_what_is_not_its_own(struct test_rank *self)
{
    CLEANUP(rpc_close) struct rpc_client rpc;
    raw_rpc(&rpc, rank_daemon(self));
    bystander_check(self);
    for (uint64_t id = 0; id < 5; id++) {
        struct error err;
        refusal_check(&rpc, RPC(LEAVE, leave, MESSAGE(Leave, leave, id)), "no such");
        refusal_check(&rpc, RPC(SUBMIT, submit, MESSAGE(Submit, submit, .handle = id)), "no such");
        refusal_check(&rpc, RPC(FORGET, forget, MESSAGE(Forget, forget, id, 0, 1)), "no such");
        refusal_check(&rpc, RPC(REPORT, report, MESSAGE(Report, report, id, .text = "x")),
                      "no such");
        refusal_check(&rpc, RPC(MAP_PEER, map_peer, MESSAGE(MapPeer, map_peer, 1, 0, id)),
                      "buffer");
        CHECK(!rpc_send(&rpc, RPC(RELEASE, release, MESSAGE(Release, release, id)), &err));
    }
    refusal_check(&rpc, RPC(ALLOCATE, allocate, MESSAGE(Allocate, allocate, UINT64_MAX)), "bytes");
    refusal_check(&rpc, RPC(IMPORT, import, MESSAGE(Import, import, .gpu = NULL)), "GPU");
    refusal_check(&rpc, RPC(QUERY, query, MESSAGE(Query, query, "weather")), "topic");
    refusal_check(&rpc, &(Colld__Rpc)COLLD__RPC__INIT, "does not know");
    bystander_check(self);
}

static void test_descriptors_are_not_kept(struct test_rank *self)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    CLEANUP(close_fd) int socket = greeted_connect(self, CLIENT_PROTOCOL);
    CHECK(frame_send(socket, (const uint8_t *)"\x20\0", 2, &ends[1], 1) == 2);
    close(ends[1]);
    /* The pipe ends only when no process, and no socket's queue, holds its other end. */
    struct pollfd hung_up = {.fd = ends[0]};
    CHECK_EVENTUALLY(poll(&hung_up, 1, 0) == 1);
    close(ends[0]);
    bystander_check(self);
}

static int memfd_make(size_t bytes, bool sealed)
{
    int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    CHECK(fd >= 0 && !ftruncate(fd, (off_t)bytes));
    CHECK(!sealed || !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL));
    return fd;
}

/* Without a word, it must be accepted. */
static void descriptor_check(struct rpc_client *rpc, Colld__Rpc *ask, int fd, const char *word)
{
    struct error err = {0};
    coll_status status =
        rpc_call_with_fd(rpc, ask, fd, RPC_TIMEOUT,
                         ask->body_case == COLLD__RPC__BODY_JOIN ? COLLD__REPLY__BODY_JOINED
                                                                 : COLLD__REPLY__BODY_REGION,
                         NULL, &err);
    CHECK_THAT(word ? status && strstr(err.text, word) : !status, "for \"%s\" it gave %s: %s",
               word ? word : "", coll_status_name(status), err.text);
}

static void test_what_a_client_brings_back(struct test_rank *self)
{
    struct error err;
    CLEANUP(rpc_close) struct rpc_client first, rpc;
    raw_rpc(&first, rank_daemon(self));
    CHECK(!rpc_open_again(&rpc, &first, 0, &err));
    CLEANUP(close_fd)
    int loose = memfd_make(shm_bytes(2, 2), false), region = memfd_make(MIB, true),
        segment = memfd_make(shm_bytes(2, 2), true);
    Colld__Rpc *restore =
        RPC(RESTORE, restore, MESSAGE(Region, region, .id = 7, .bytes = shm_bytes(2, 2)));
    descriptor_check(&rpc, restore, loose, "sealed");
    descriptor_check(&rpc, restore, region, "sealed");
    restore->restore->bytes = MIB;
    descriptor_check(&rpc, restore, -1, "lacks its memfd");
    descriptor_check(&rpc, restore, region, NULL);
    descriptor_check(&rpc, restore, region, "not free");

    Colld__Join join = raw_join_message("job", 0, 2);
    Colld__Rpc *reattach = RPC(JOIN, join, &join);
    join.reattach = UINT64_MAX;
    descriptor_check(&rpc, reattach, segment, "invalid");
    join.reattach = 1;
    descriptor_check(&rpc, reattach, -1, "sealed");
    descriptor_check(&rpc, reattach, loose, "sealed");
    descriptor_check(&rpc, reattach, region, "sealed");
    CHECK(shm_lock_member(segment, 1));
    descriptor_check(&rpc, reattach, segment, NULL);
    descriptor_check(&rpc, reattach, segment, "invalid");
    join.reattach = 2;
    descriptor_check(&rpc, reattach, segment, "without this one");
    descriptor_check(&rpc, reattach, first.socket, "lost colld");
    bystander_check(self);
}

static void test_deposits(struct test_rank *self)
{
    struct error err;
    struct raw_rank raw;
    Colld__Join join = raw_join_message("job", 0, 1);
    raw_rank_join(&raw, rank_daemon(self), &join);
    CLEANUP(close_fd) int memory = memfd_make(MIB, false);
    Colld__Rpc *deposit = RPC(DEPOSIT, deposit, &(Colld__Deposit)COLLD__DEPOSIT__INIT);
    descriptor_check(&raw.rpc, deposit, -1, "lacks its descriptor");
    Colld__GpuId gpu = {PROTOBUF_C_MESSAGE_INIT(&colld__gpu_id__descriptor),
                        .uuid = {16, (uint8_t[16]){0}}};
    descriptor_check(&raw.rpc,
                     RPC(IMPORT, import, MESSAGE(Import, import, &gpu, .virtual_bytes = 2 * MIB)),
                     -1, "needs a descriptor");

    CLEANUP(rpc_reply_clear) struct rpc_reply kept = RPC_REPLY_INIT, fetched = RPC_REPLY_INIT;
    CHECK(!rpc_call_with_fd(&raw.rpc, deposit, memory, RPC_TIMEOUT, COLLD__REPLY__BODY_REGION,
                            &kept, &err));
    uint64_t id = kept.reply->region->id;
    CHECK(!rpc_call(&raw.rpc,
                    RPC(MAP_PEER, map_peer, MESSAGE(MapPeer, map_peer, raw.handle, 0, id)),
                    RPC_TIMEOUT, COLLD__REPLY__BODY_REGION, &fetched, &err));
    CHECK(lseek(fetched.fds[0], 0, SEEK_END) == MIB);
    raw_rank_close(&raw);
    bystander_check(self);
}

/* The daemon is stopped, so it finds them all in one read or few. Every third has a descriptor. */
static void test_descriptors_stay_with_their_messages(struct test_rank *self)
{
    enum { COUNT = 30 };
    CLEANUP(rpc_close) struct rpc_client rpc;
    raw_rpc(&rpc, rank_daemon(self));
    CLEANUP(close_fd) int memory = memfd_make(MIB, false);
    uint8_t frame[1024];
    rank_kill_daemon(self, SIGSTOP);
    for (uint64_t id = 1; id <= COUNT; id++) {
        Colld__Rpc *deposit = RPC(DEPOSIT, deposit, &(Colld__Deposit)COLLD__DEPOSIT__INIT);
        deposit->id = id;
        size_t size = frame_size(&deposit->base), first = id % 2 ? size : 3;
        frame_pack(&deposit->base, frame);
        CHECK(frame_send(rpc.socket, frame, first, &memory, id % 3 == 0) == (ssize_t)first);
        CHECK(first == size || raw_send(rpc.socket, frame + first, size - first));
    }
    rank_kill_daemon(self, SIGCONT);
    for (int heard = 0; heard < COUNT; heard++) {
        CHECK(recv(rpc.socket, frame, FRAME_HEADER_BYTES, MSG_WAITALL) == FRAME_HEADER_BYTES);
        size_t size = frame_payload_size(frame);
        CHECK(size <= sizeof frame && recv(rpc.socket, frame, size, MSG_WAITALL) == (ssize_t)size);
        Colld__Reply *reply = colld__reply__unpack(NULL, size, frame);
        CHECK(reply && !reply->status == (reply->id % 3 == 0));
        colld__reply__free_unpacked(reply, NULL);
    }
}

/* Such a lock lasts while the daemon has the file, so the rank would be awaited for ever. */
static void test_lock_without_a_process(struct test_rank *self)
{
    struct error err;
    CLEANUP(rpc_close) struct rpc_client first, rpc;
    raw_rpc(&first, rank_daemon(self));
    CHECK(!rpc_open_again(&rpc, &first, 0, &err));
    CLEANUP(close_fd) int segment = memfd_make(shm_bytes(2, 2), true);
    CHECK(!fcntl(segment, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}));
    Colld__Join join = raw_join_message("job", 0, 2);
    join.reattach = 1;
    descriptor_check(&rpc, RPC(JOIN, join, &join), segment, NULL);
    rpc_close(&rpc);
    CHECK_EVENTUALLY(daemon_communicators(rank_daemon(self)) == 1);
}

/* One client is a spare and two orphans, so that the order of the replies shows. */
static void test_spares_hear_last(struct test_rank *self)
{
    struct error err;
    CLEANUP(rpc_close) struct rpc_client rpc;
    raw_rpc(&rpc, rank_daemon(self));
    Colld__Repair repair = COLLD__REPAIR__INIT;
    repair.daemon_exited = true;
    repair.exclude = &(uint32_t){0};
    repair.n_exclude = 1;
    for (uint32_t rank = 0; rank < 3; rank++) {
        Colld__Join join = raw_join_message("spares", rank, rank ? 3 : 1);
        join.spare = !rank;
        join.repair = rank ? &repair : NULL;
        CHECK(!rpc_send(&rpc, RPC(JOIN, join, &join), &err));
    }
    for (uint32_t heard = 1; heard <= 3; heard++) {
        uint8_t frame[1024];
        CHECK(recv(rpc.socket, frame, FRAME_HEADER_BYTES, MSG_WAITALL) == FRAME_HEADER_BYTES);
        size_t size = frame_payload_size(frame);
        CHECK(size <= sizeof frame && recv(rpc.socket, frame, size, MSG_WAITALL) == (ssize_t)size);
        Colld__Reply *reply = colld__reply__unpack(NULL, size, frame);
        CHECK(reply && !reply->status && reply->joined->rank == heard % 3);
        colld__reply__free_unpacked(reply, NULL);
    }
}

static void test_client_that_never_reads(struct test_rank *self)
{
    CLEANUP(close_fd) int silent = raw_connect(rank_daemon(self));
    CLEANUP(close_fd) int deaf = greeted_connect(self, CLIENT_PROTOCOL);
    for (unsigned sent = 0;
         raw_send_message(deaf, RPC(QUERY, query, MESSAGE(Query, query, "status"))); sent++) {
        CHECK_THAT(sent < 1000000, "the daemon keeps replies without end");
        if (sent % 5000 == 0)
            bystander_check(self);
    }
    bystander_check(self);
}

static void test_junk_on_the_port(struct test_rank *self)
{
    static const size_t sizes[] = {0, 1, 3, 9, 200, 5000};
    int sockets[3 * ARRAY_SIZE(sizes)];
    for (size_t i = 0; i < ARRAY_SIZE(sockets); i++) {
        uint8_t junk[5000];
        uint32_t size = (uint32_t)sizes[i / 3];
        bytes_randomize(self, junk, sizeof junk);
        if (i % 3 == 0) /* in a frame of the right length */
            memcpy(junk, &(uint32_t){size - FRAME_HEADER_BYTES}, FRAME_HEADER_BYTES);
        sockets[i] = raw_connect_to_port(&world->daemons[0]);
        raw_send(sockets[i], junk, size);
        if (i % 3 == 1)
            close_fd(&sockets[i]);
        bystander_check(self);
    }
    struct test_rank newcomer = rank_join_another(self, "newcomer", NULL);
    bystander_check(&newcomer);
    rank_leave(&newcomer);
    raw_check_dropped(sockets[ARRAY_SIZE(sockets) - 1], "");
    for (size_t i = 0; i < ARRAY_SIZE(sockets); i++)
        close_fd(&sockets[i]);
}

static const struct test tests[] = {
    {"bad-frames", test_bad_frames, "AA", 0},
    {"out-of-order", test_out_of_order, "AA", 0},
    {"other-releases", test_other_releases, "A", 0},
    {"bad-joins", test_bad_joins, "AA", 0},
    {"bad-repairs", test_bad_repairs, "AA", 0},
    {"what-is-not-its-own", test_what_is_not_its_own, "AA", TEST_FRESH_DAEMONS},
    {"descriptors-are-not-kept", test_descriptors_are_not_kept, "A", 0},
    {"what-a-client-brings-back", test_what_a_client_brings_back, "A", 0},
    {"deposits", test_deposits, "A", 0},
    {"descriptors-stay-with-their-messages", test_descriptors_stay_with_their_messages, "A",
     TEST_FRESH_DAEMONS},
    {"lock-without-a-process", test_lock_without_a_process, "A", 0},
    {"spares-hear-last", test_spares_hear_last, "A", 0},
    {"client-that-never-reads", test_client_that_never_reads, "A", 0},
    {"junk-on-the-port", test_junk_on_the_port, "ab", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
