/* The client's RPC layer, against a fake daemon. */
#include "proto/limits.h"
#include "tests/proto/descriptor.h"
#include "tests/proto/fake_daemon.h"
#include "tests/support/unit.h"

#include <stdio.h>
#include <sys/socket.h>

#define CALLERS 6

static struct fake_daemon fake;
static struct rpc_client rpc;
static int descriptors;

/* A thread that opens the client, or makes one call. */
struct caller {
    pthread_t thread;
    const char *text; /* the path, or the topic */
    uint64_t timeout;
    coll_status status;
    struct error err;
    struct rpc_reply answer;
};

static void *caller_open(void *argument)
{
    struct caller *caller = argument;
    caller->status = rpc_open(&rpc, caller->text, &caller->err);
    return NULL;
}

static void *caller_ask(void *argument)
{
    struct caller *caller = argument;
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = (char *)caller->text;
    Colld__Rpc ask = COLLD__RPC__INIT;
    ask.body_case = COLLD__RPC__BODY_QUERY;
    ask.query = &query;
    caller->status = rpc_call(&rpc, &ask, caller->timeout, COLLD__REPLY__BODY_JSON, &caller->answer,
                              &caller->err);
    return NULL;
}

static void caller_start(struct caller *caller, void *(*run)(void *), const char *text,
                         uint64_t timeout)
{
    *caller = (struct caller){.text = text, .timeout = timeout, .answer = RPC_REPLY_INIT};
    assert_false(pthread_create(&caller->thread, NULL, run, caller));
}

/* Returns the question's id. */
static uint64_t call_one(struct caller *caller, uint64_t timeout)
{
    caller_start(caller, caller_ask, "status", timeout);
    return fake_read_id(&fake);
}

static void expect_failure(struct caller *caller, coll_status status, const char *text)
{
    pthread_join(caller->thread, NULL);
    assert_int_equal(caller->status, status);
    assert_contains(caller->err.text, text);
    assert_null(caller->answer.reply);
}

static void expect_json(struct caller *caller, const char *json, off_t mark)
{
    pthread_join(caller->thread, NULL);
    assert_int_equal(caller->status, COLL_OK);
    assert_string_equal(caller->answer.reply->json, json);
    assert_int_equal(descriptor_mark(caller->answer.fds[0]), mark ? mark : -1);
    assert_int_equal(caller->answer.fds[1], -1);
    rpc_reply_clear(&caller->answer);
}

static Colld__Reply json_reply(uint64_t id, const char *json)
{
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.id = id;
    reply.body_case = COLLD__REPLY__BODY_JSON;
    reply.json = (char *)json;
    return reply;
}

static void reply_json(uint64_t id, const char *json, off_t mark)
{
    Colld__Reply reply = json_reply(id, json);
    fake_reply(&fake, &reply, mark);
}

static void reply_failure(uint64_t id, const char *text, off_t mark)
{
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.id = id;
    reply.status = COLL_ERR_LIMIT;
    reply.text = (char *)text;
    fake_reply(&fake, &reply, mark);
}

static void greet(const char *path)
{
    struct caller caller;
    caller_start(&caller, caller_open, path, 0);
    fake_accept(&fake);
    Colld__Rpc *ask = fake_read(&fake);
    assert_int_equal(ask->body_case, COLLD__RPC__BODY_HELLO);
    assert_int_equal(ask->hello->protocol, CLIENT_PROTOCOL);
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.id = ask->id;
    reply.body_case = COLLD__REPLY__BODY_HELLO;
    reply.hello = ask->hello;
    fake_reply(&fake, &reply, 0);
    colld__rpc__free_unpacked(ask, NULL);
    pthread_join(caller.thread, NULL);
    assert_int_equal(caller.status, COLL_OK);
}

static int listen_only(void **state UNUSED)
{
    descriptors = descriptor_count();
    fake_listen(&fake);
    return 0;
}

static int listen_and_greet(void **state)
{
    listen_only(state);
    greet(fake.path);
    return 0;
}

/* Fails if a descriptor leaked. */
static int close_all(void **state UNUSED)
{
    rpc_close(&rpc);
    fake_close(&fake);
    return descriptor_count() != descriptors;
}

static void path_comes_from_the_environment(void **state UNUSED)
{
    assert_false(setenv("COLLD_SOCKET", fake.path, 1));
    greet(NULL);
    assert_string_equal(rpc.path, fake.path);
    assert_int_equal(fcntl(rpc.socket, F_GETFD), FD_CLOEXEC);
}

static void bad_paths_are_explained(void **state UNUSED)
{
    struct error err;
    char path[sizeof rpc.path + 1];
    snprintf(path, sizeof path, "%s/%0*d", fake.folder,
             (int)(sizeof rpc.path - strlen(fake.folder) - 1), 0);
    assert_int_equal(rpc_open(&rpc, path, &err), COLL_ERR_INVALID);
    assert_contains(err.text, "1 to 107 bytes");
    rpc_close(&rpc);
    assert_int_equal(rpc_open(&rpc, "", &err), COLL_ERR_INVALID);
    rpc_close(&rpc);

    close_fd(&fake.listener);
    assert_int_equal(rpc_open(&rpc, fake.path, &err), COLL_ERR_DAEMON);
    assert_contains(err.text, fake.path);
    assert_contains(err.text, "systemctl start colld");
}

static void daemon_may_turn_a_client_away(void **state UNUSED)
{
    struct caller caller;
    caller_start(&caller, caller_open, fake.path, 0);
    fake_accept(&fake);
    reply_failure(0, "too many clients", 0);
    close_fd(&fake.socket);
    expect_failure(&caller, COLL_ERR_LIMIT, "too many clients");
}

static void last_word_is_read_after_a_failed_write(void **state UNUSED)
{
    struct caller caller;
    reply_failure(0, "shutting down", 0);
    close_fd(&fake.socket);
    caller_start(&caller, caller_ask, "status", RPC_TIMEOUT);
    expect_failure(&caller, COLL_ERR_LIMIT, "shutting down");
}

static void replies_find_their_threads(void **state UNUSED)
{
    static const char *const topics[CALLERS] = {"0", "1", "2", "3", "4", "5"};
    for (uint64_t seed = 0; seed < 40; seed++) {
        struct caller callers[CALLERS];
        Colld__Rpc *asks[CALLERS];
        for (int i = 0; i < CALLERS; i++)
            caller_start(&callers[i], caller_ask, topics[i], RPC_TIMEOUT);
        for (int i = 0; i < CALLERS; i++)
            asks[i] = fake_read(&fake);
        for (uint64_t left = CALLERS; left; left--) {
            Colld__Rpc **ask = &asks[hash_mix(seed << 8, left) % left];
            int number = (*ask)->query->topic[0] - '0';
            /* Each returns while the others, perhaps the one that reads for all, still wait. */
            reply_json((*ask)->id, topics[number], number);
            expect_json(&callers[number], topics[number], number);
            colld__rpc__free_unpacked(*ask, NULL);
            *ask = asks[left - 1];
        }
    }
}

static void descriptors_stay_with_their_frames(void **state UNUSED)
{
    struct caller callers[CALLERS];
    uint64_t ids[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        ids[i] = call_one(&callers[i], RPC_TIMEOUT);
    for (int i = CALLERS; i--;)
        reply_json(ids[i], "{}", i % 2 ? i : 0);
    for (int i = 0; i < CALLERS; i++)
        expect_json(&callers[i], "{}", i % 2 ? i : 0);
}

/* Each is far larger than the socket's buffer, so writers and the reader must wait midway. */
static void large_frames_do_not_interleave(void **state UNUSED)
{
    static char topics[2][MAX_MESSAGE_BYTES - KIB];
    struct caller callers[2];
    Colld__Rpc *asks[2];
    for (int i = 0; i < 2; i++) {
        memset(topics[i], 'a' + i, sizeof topics[i] - 1);
        caller_start(&callers[i], caller_ask, topics[i], RPC_TIMEOUT);
    }
    for (int i = 0; i < 2; i++)
        asks[i] = fake_read(&fake);
    for (int i = 0; i < 2; i++) {
        reply_json(asks[i]->id, asks[i]->query->topic, 0);
        colld__rpc__free_unpacked(asks[i], NULL);
    }
    for (int i = 0; i < 2; i++)
        expect_json(&callers[i], topics[i], 0);
}

static void failures_and_wrong_bodies_leave_the_rpc_usable(void **state UNUSED)
{
    struct caller caller;
    reply_failure(call_one(&caller, RPC_TIMEOUT), "100%s of the quota", 1);
    expect_failure(&caller, COLL_ERR_LIMIT, "100%s of the quota");

    Colld__Reply empty = COLLD__REPLY__INIT;
    empty.id = call_one(&caller, RPC_TIMEOUT);
    fake_reply(&fake, &empty, 1);
    expect_failure(&caller, COLL_ERR_DAEMON, "wrong reply");

    reply_json(call_one(&caller, RPC_TIMEOUT), "{}", 0);
    expect_json(&caller, "{}", 0);
}

static void late_reply_is_dropped(void **state UNUSED)
{
    uint8_t frame[64];
    Colld__Reply late = json_reply(rpc.last_id + 1, "late");
    size_t size = frame_size(&late.base);
    frame_pack(&late.base, frame);
    /* The first caller gives up in the middle of the frame, and the next reads on from there. */
    struct caller caller;
    fake_write(&fake, frame, size - 2);
    assert_int_equal(call_one(&caller, MILLISECOND), late.id);
    expect_failure(&caller, COLL_ERR_DAEMON, "does not answer");

    uint64_t id = call_one(&caller, RPC_TIMEOUT);
    fake_write(&fake, frame + size - 2, 2);
    reply_json(id + 100, "nobody's", 1);
    reply_json(id, "in time", 2);
    expect_json(&caller, "in time", 2);
}

static void each_caller_has_its_own_time_out(void **state UNUSED)
{
    struct caller patient, hasty;
    uint64_t id = call_one(&patient, RPC_TIMEOUT);
    call_one(&hasty, MILLISECOND);
    expect_failure(&hasty, COLL_ERR_DAEMON, "does not answer");
    reply_json(id, "{}", 0);
    expect_json(&patient, "{}", 0);
}

/* What the daemon writes before it falls silent or hangs up. */
struct breakage {
    const char *bytes;
    size_t size;
    bool hangs_up;
};

static const struct breakage hang_up = {"", 0, true};
static const struct breakage truncated_header = {"\x05\0", 2, true};
static const struct breakage truncated_payload = {"\x05\0\0\0\x08\x02", 6, true};
static const struct breakage oversized_frame = {"\x01\0\0\x04", 4, false};
static const struct breakage garbled_payload = {"\x02\0\0\0\xff\xff", 6, false};
_Static_assert(MAX_REPLY_BYTES == 0x04000000, "the oversized frame has one byte too many");

static void every_caller_learns_of_the_loss(void **state)
{
    const struct breakage *breakage = *state;
    struct caller callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        call_one(&callers[i], RPC_TIMEOUT);
    CLEANUP(close_fd) int fd = descriptor_marked(1);
    assert_int_equal(
        frame_send(fake.socket, (const uint8_t *)breakage->bytes, breakage->size, &fd, 1),
        breakage->size);
    if (breakage->hangs_up)
        close_fd(&fake.socket);
    for (int i = 0; i < CALLERS; i++)
        expect_failure(&callers[i], COLL_ERR_DAEMON, "lost colld");

    caller_start(&callers[0], caller_ask, "status", RPC_TIMEOUT);
    expect_failure(&callers[0], COLL_ERR_DAEMON, "lost colld");
    struct error err;
    assert_int_equal(rpc_send(&rpc, &(Colld__Rpc)COLLD__RPC__INIT, &err), COLL_ERR_DAEMON);
}

#define listening_test(test) cmocka_unit_test_setup_teardown(test, listen_only, close_all)
#define connected_test(test) cmocka_unit_test_setup_teardown(test, listen_and_greet, close_all)
#define breakage_test(breakage)                                                                    \
    {#breakage, every_caller_learns_of_the_loss, listen_and_greet, close_all, (void *)&(breakage)}

int main(void)
{
    const struct CMUnitTest tests[] = {
        listening_test(path_comes_from_the_environment),
        listening_test(bad_paths_are_explained),
        listening_test(daemon_may_turn_a_client_away),
        connected_test(last_word_is_read_after_a_failed_write),
        connected_test(replies_find_their_threads),
        connected_test(descriptors_stay_with_their_frames),
        connected_test(large_frames_do_not_interleave),
        connected_test(failures_and_wrong_bodies_leave_the_rpc_usable),
        connected_test(late_reply_is_dropped),
        connected_test(each_caller_has_its_own_time_out),
        breakage_test(hang_up),
        breakage_test(truncated_header),
        breakage_test(truncated_payload),
        breakage_test(oversized_frame),
        breakage_test(garbled_payload),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
