/*
 * Resuming a control connection, as a node and as a coordinator. The fuzzer sends numbered
 * questions, which the daemon echoes. However the connection is cut, each echo must come once and
 * in order. Only a lie about resuming, which ends an input, frees the daemon of that.
 */
#include "tests/fuzz/message.h"
#include "tests/fuzz/talk.h"

#define MOST_CUTS 8

struct stream {
    struct talk talk;
    bool caller; /* the fuzzer is the node */
    uint64_t id, attempt;
    uint64_t asked, echoed;
    uint64_t taken, acknowledged; /* of the daemon's messages */
};

static void stream_ask(struct stream *stream, uint64_t number)
{
    Colld__Peer__Vouch vouch = COLLD__PEER__VOUCH__INIT;
    Colld__Peer__RollCall roll_call = COLLD__PEER__ROLL_CALL__INIT;
    roll_call.job = vouch.node = (uint32_t)number;
    Colld__Peer__Message message = stream->caller ? *PEER_MESSAGE(VOUCH, vouch, &vouch)
                                                  : *PEER_MESSAGE(ROLL_CALL, roll_call, &roll_call);
    message.received = stream->acknowledged;
    talk_send(&stream->talk, &message);
}

static void stream_take(struct stream *stream, Colld__Peer__Message *message)
{
    CHECK_THAT(message, "the daemon hung up");
    if (message->body_case != PEER_BODY(HEARTBEAT)) {
        CHECK(message->body_case == (stream->caller ? PEER_BODY(VOUCH) : PEER_BODY(ROLL_CALL)));
        CHECK((stream->caller ? message->vouch->node : message->roll_call->job) ==
              ++stream->echoed);
        stream->taken++;
    }
    colld__peer__message__free_unpacked(message, NULL);
}

static void stream_await_echo(struct stream *stream)
{
    for (uint64_t goal = min_u64(stream->echoed + 1, stream->asked); stream->echoed < goal;) {
        Colld__Peer__Message *message = talk_receive(&stream->talk);
        for (size_t i = 0; message && i < message->n_earlier; i++)
            stream_take(stream, colld__peer__message__unpack(NULL, message->earlier[i].len,
                                                             message->earlier[i].data));
        stream_take(stream, message);
    }
}

/* A node may call again while the old socket is open. Otherwise it ends, or gets broken bytes. */
static void stream_cut(struct stream *stream, uint8_t how)
{
    static const uint8_t half_a_frame[2] = {9};
    if (how % 4 == 1) {
        cipher_encrypt(&stream->talk.cipher, (uint8_t[CIPHER_TAG_BYTES]){0}, CIPHER_TAG_BYTES);
        stream_ask(stream, 0); /* The cipher has skipped a message. */
        return;
    }
    if (how % 4 == 2)
        send(stream->talk.socket, half_a_frame, sizeof half_a_frame, MSG_NOSIGNAL);
    if (how % 4 || !stream->caller)
        shutdown(stream->talk.socket, how & 4 ? SHUT_WR : SHUT_RDWR);
}

static void talk_reopen(struct talk *talk, bool caller, bool stumble)
{
    if (stumble) {
        talk_connect(talk, caller);
        talk_close(talk);
    }
    talk_connect(talk, caller);
    talk_greet(talk, caller);
}

static Colld__Peer__Resume stream_resume_message(struct stream *stream)
{
    Colld__Peer__Resume resume = COLLD__PEER__RESUME__INIT;
    resume.id = stream->id;
    resume.attempt = ++stream->attempt;
    resume.received = stream->acknowledged = stream->taken;
    resume.held = true;
    return resume;
}

static void stream_resume(struct stream *stream, uint8_t how)
{
    stream_cut(stream, how);
    struct talk old = stream->talk;
    talk_reopen(&stream->talk, stream->caller, how > 240);
    Colld__Peer__Resume resume = stream_resume_message(stream);
    if (stream->caller)
        talk_send(&stream->talk, PEER_MESSAGE(RESUME, resume, &resume));
    Colld__Peer__Message *theirs = talk_receive(&stream->talk);
    CHECK(theirs && theirs->body_case == PEER_BODY(RESUME));
    CHECK(stream->caller ? theirs->resume->held : theirs->resume->id == stream->id);
    uint64_t received = theirs->resume->received;
    colld__peer__message__free_unpacked(theirs, NULL);
    CHECK(stream->echoed <= received && received <= stream->asked);
    if (!stream->caller)
        talk_send(&stream->talk, PEER_MESSAGE(RESUME, resume, &resume));
    while (received < stream->asked)
        stream_ask(stream, ++received);
    talk_close(&old);
}

/* Counting messages that were never sent ends a connection for good. */
static void talk_end(struct talk *talk)
{
    Colld__Peer__Message message =
        *PEER_MESSAGE(HEARTBEAT, heartbeat, &(Colld__Peer__Heartbeat)COLLD__PEER__HEARTBEAT__INIT);
    message.received = INT64_MAX;
    talk_send(talk, &message);
    rig_finish(talk->socket, &(struct input){0});
    talk_close(talk);
}

static void stream_lie(struct stream *stream, struct input *input)
{
    if (!stream->caller)
        stream_cut(stream, 0);
    struct talk liar = {.id_part = stream->caller};
    talk_reopen(&liar, stream->caller, false);
    Colld__Peer__Resume truth = stream_resume_message(stream);
    const struct hint hints[] = {{"id", .number = truth.id},
                                 {"attempt", .number = truth.attempt},
                                 {"received", .number = truth.received},
                                 {"held", .number = true},
                                 {0}};
    Colld__Peer__Resume *lie = message_invent(&colld__peer__resume__descriptor, input, hints);
    talk_send(&liar, PEER_MESSAGE(RESUME, resume, lie));
    protobuf_c_message_free_unpacked(&lie->base, NULL);
    talk_end(&liar);
}

static void stream_run(struct stream *stream, struct input *input)
{
    for (unsigned cuts = 0; input->size;) {
        uint8_t choice = input_byte(input);
        if (choice < 120) {
            stream_ask(stream, ++stream->asked);
        } else if (choice < 200) {
            stream_await_echo(stream);
        } else if (choice < 230) {
            stream->acknowledged = stream->taken;
        } else if (choice < 254 && cuts++ < MOST_CUTS) {
            stream_resume(stream, input_byte(input));
        } else if (choice == 255) {
            stream_lie(stream, input);
            return;
        }
    }
    stream_ask(stream, ++stream->asked);
    while (stream->echoed < stream->asked)
        stream_await_echo(stream);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size};
    struct stream stream = {.talk.id_part = 1, .caller = input_byte(&input) % 2};
    struct rpc_client rpc;
    raw_rpc(&rpc, rig_daemon());
    if (!stream.caller) {
        Colld__Join join = raw_join_message("job", 0, 2);
        join.coordinator = (char *)rig_address();
        CHECK(!rpc_send(&rpc, RPC(JOIN, join, &join), &(struct error){0}));
    }
    talk_reopen(&stream.talk, stream.caller, false);
    stream.id = stream.talk.id;
    stream.taken = !stream.caller;
    CHECK(stream.caller || talk_await(&stream.talk, PEER_BODY(JOIN_REQUEST)));
    stream_run(&stream, &input);
    talk_end(&stream.talk);
    rig_finish(rpc.socket, &(struct input){bytes, 0});
    rpc_close(&rpc);
    return 0;
}
