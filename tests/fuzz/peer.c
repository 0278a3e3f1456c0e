/* The protocol between daemons, from a stranger, from a node and from a coordinator. */
#include "daemon/cluster/control_conn.h"
#include "daemon/cluster/owner.h"
#include "tests/fuzz/message.h"
#include "tests/fuzz/rig.h"

#include <errno.h>
#include <netinet/tcp.h>

enum role { STRANGER, NODE, COORDINATOR, ROLE_COUNT };

struct talk {
    int socket, owner_socket;
    struct seal seal;
    bool sealed;
    uint64_t communicator, ticket; /* the last that the daemon named */
};

static void talk_send_plain(struct talk *talk, const Colld__Peer__Message *message)
{
    size_t size = frame_size(&message->base);
    CLEANUP(free_pointer) uint8_t *frame = malloc(size);
    CHECK(frame);
    frame_pack(&message->base, frame);
    send(talk->socket, frame, size, MSG_NOSIGNAL);
}

#define PEER_MESSAGE(body, member, value)                                                          \
    (&(Colld__Peer__Message){PROTOBUF_C_MESSAGE_INIT(&colld__peer__message__descriptor),           \
                             .body_case = PEER_BODY(body), .member = (value)})

static void talk_send(struct talk *talk, const Colld__Peer__Message *message)
{
    if (!talk->sealed) {
        talk_send_plain(talk, message);
        return;
    }
    Colld__Peer__Sealed sealed = COLLD__PEER__SEALED__INIT;
    sealed.box.len = colld__peer__message__get_packed_size(message) + SEAL_TAG_BYTES;
    CLEANUP(free_pointer) uint8_t *box = sealed.box.data = malloc(sealed.box.len);
    CHECK(box);
    colld__peer__message__pack(message, box);
    seal_close_box(&talk->seal, box, sealed.box.len);
    talk_send_plain(talk, PEER_MESSAGE(SEALED, sealed, &sealed));
}

static bool talk_read(const struct talk *talk, uint8_t *bytes, size_t size)
{
    for (ssize_t got; size; bytes += got, size -= (size_t)got) {
        got = recv(talk->socket, bytes, size, 0);
        if (got < 0 && errno == EINTR)
            got = 0;
        else if (got <= 0)
            return false;
    }
    return true;
}

/* NULL once the daemon has hung up. */
static Colld__Peer__Message *talk_receive(struct talk *talk)
{
    static uint8_t frame[MIB];
    if (!talk_read(talk, frame, FRAME_HEADER_BYTES))
        return NULL;
    size_t size = frame_payload_size(frame);
    CHECK(size <= sizeof frame);
    if (!talk_read(talk, frame, size))
        return NULL;
    Colld__Peer__Message *outer = colld__peer__message__unpack(NULL, size, frame);
    CHECK(outer);
    if (!talk->sealed)
        return outer;
    CHECK(outer->body_case == PEER_BODY(SEALED));
    const ProtobufCBinaryData *box = &outer->sealed->box;
    CHECK(seal_open_box(&talk->seal, box->data, box->len));
    Colld__Peer__Message *inner =
        colld__peer__message__unpack(NULL, box->len - SEAL_TAG_BYTES, box->data);
    colld__peer__message__free_unpacked(outer, NULL);
    CHECK(inner);
    return inner;
}

static bool talk_await(struct talk *talk, Colld__Peer__Message__BodyCase awaited)
{
    for (Colld__Peer__Message *message; (message = talk_receive(talk));) {
        bool found = message->body_case == awaited;
        if (message->body_case == PEER_BODY(FORM))
            talk->communicator = message->communicator;
        if (message->body_case == PEER_BODY(ENROL))
            talk->ticket = message->enrol->ticket;
        colld__peer__message__free_unpacked(message, NULL);
        if (found)
            return true;
    }
    return false;
}

static void talk_greet(struct talk *talk, bool caller)
{
    seal_init(&talk->seal, &(struct cluster_key){0}, caller);
    talk->owner_socket = owner_publish(talk->seal.offer);
    CHECK(talk->owner_socket >= 0);
    Colld__Peer__Hello hello = COLLD__PEER__HELLO__INIT;
    hello.protocol = PEER_PROTOCOL;
    hello.daemon = 2;
    hello.offer = (ProtobufCBinaryData){sizeof talk->seal.offer, talk->seal.offer};
    talk_send(talk, PEER_MESSAGE(HELLO, hello, &hello));
    Colld__Peer__Message *offer = talk_receive(talk);
    CHECK(offer && seal_agree(&talk->seal, offer->hello->offer.data, offer->hello->offer.len));
    colld__peer__message__free_unpacked(offer, NULL);
    talk->sealed = true;
    talk_send(talk, PEER_MESSAGE(HELLO, hello, &hello));
}

/* Each message is followed by a beat, whose answer shows that the daemon has taken it. */
static void talk_freely(struct talk *talk, struct input *input)
{
    for (bool alive = true; alive && input_byte(input) % 16;) {
        const struct hint hints[] = {{"communicator", .number = talk->communicator},
                                     {"ticket", .number = talk->ticket},
                                     {"tickets", .number = talk->ticket},
                                     {"protocol", .number = PEER_PROTOCOL},
                                     {"size", .number = 1},
                                     {"name", .text = "job"},
                                     {"card", .text = "card"},
                                     {0}};
        Colld__Peer__Message *message =
            message_invent(&colld__peer__message__descriptor, input, hints);
        talk_send(talk, message);
        colld__peer__message__free_unpacked(message, NULL);
        if (!talk->sealed)
            continue;
        talk_send(talk, PEER_MESSAGE(BEAT, beat, &(Colld__Peer__Beat)COLLD__PEER__BEAT__INIT));
        alive = talk_await(talk, PEER_BODY(BEAT));
    }
    rig_finish(talk->socket, input);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static uint64_t id; /* new each time, since the engine may still be at the last input's ping */
    id = hash_mix(id, 1);
    struct input input = {bytes, size};
    enum role role = input_byte(&input) % ROLE_COUNT;
    struct talk talk = {.communicator = id, .ticket = 1, .owner_socket = -1};
    struct dial dial;
    raw_dial(&dial, rig_daemon());
    rig_admit_team(role == COORDINATOR ? id : 0);
    if (role == COORDINATOR) {
        Colld__Join join = raw_join_message("job", 0, 1 + input_byte(&input) % 2);
        join.coordinator = (char *)rig_address();
        CHECK(!dial_tell(&dial, ASK(JOIN, join, &join), &(struct fault){0}));
        talk.socket = TEMP_FAILURE_RETRY(accept(rig_listener(), NULL, NULL));
    } else {
        talk.socket = raw_connect_to_port(rig_daemon());
    }
    CHECK(!setsockopt(talk.socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    if (role != STRANGER)
        talk_greet(&talk, role == NODE);
    if (role == COORDINATOR)
        CHECK(talk_await(&talk, PEER_BODY(ENROL)));
    talk_freely(&talk, &input);
    close(talk.socket);
    close_fd(&talk.owner_socket);
    rig_finish(dial.socket, &(struct input){bytes, 0});
    dial_close(&dial);
    return 0;
}
