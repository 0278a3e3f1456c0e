/* The protocol between daemons, from a stranger, from a node and from a coordinator. */
#include "daemon/cluster/conn/control_conn.h"
#include "daemon/cluster/conn/owner.h"
#include "tests/fuzz/message.h"
#include "tests/fuzz/rig.h"

#include <errno.h>
#include <netinet/tcp.h>

enum role { STRANGER, NODE, COORDINATOR, ROLE_COUNT };

struct talk {
    int socket, owner_socket;
    struct cipher cipher;
    bool encrypted;
    uint64_t communicator, join_id; /* the last that the daemon named */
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
    if (!talk->encrypted) {
        talk_send_plain(talk, message);
        return;
    }
    Colld__Peer__Encrypted encrypted = COLLD__PEER__ENCRYPTED__INIT;
    encrypted.ciphertext.len = colld__peer__message__get_packed_size(message) + CIPHER_TAG_BYTES;
    CLEANUP(free_pointer)
    uint8_t *ciphertext = encrypted.ciphertext.data = malloc(encrypted.ciphertext.len);
    CHECK(ciphertext);
    colld__peer__message__pack(message, ciphertext);
    cipher_encrypt(&talk->cipher, ciphertext, encrypted.ciphertext.len);
    talk_send_plain(talk, PEER_MESSAGE(ENCRYPTED, encrypted, &encrypted));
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
    if (!talk->encrypted)
        return outer;
    CHECK(outer->body_case == PEER_BODY(ENCRYPTED));
    const ProtobufCBinaryData *ciphertext = &outer->encrypted->ciphertext;
    CHECK(cipher_decrypt(&talk->cipher, ciphertext->data, ciphertext->len));
    Colld__Peer__Message *inner =
        colld__peer__message__unpack(NULL, ciphertext->len - CIPHER_TAG_BYTES, ciphertext->data);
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
        if (message->body_case == PEER_BODY(JOIN_REQUEST))
            talk->join_id = message->join_request->join_id;
        colld__peer__message__free_unpacked(message, NULL);
        if (found)
            return true;
    }
    return false;
}

static void talk_greet(struct talk *talk, bool caller)
{
    cipher_init(&talk->cipher, &(struct cluster_key){0}, caller);
    talk->owner_socket = owner_publish(talk->cipher.offer);
    CHECK(talk->owner_socket >= 0);
    Colld__Peer__Hello hello = COLLD__PEER__HELLO__INIT;
    hello.protocol = PEER_PROTOCOL;
    hello.daemon = 2;
    hello.offer = (ProtobufCBinaryData){sizeof talk->cipher.offer, talk->cipher.offer};
    talk_send(talk, PEER_MESSAGE(HELLO, hello, &hello));
    Colld__Peer__Message *offer = talk_receive(talk);
    CHECK(offer && cipher_agree(&talk->cipher, offer->hello->offer.data, offer->hello->offer.len));
    colld__peer__message__free_unpacked(offer, NULL);
    talk->encrypted = true;
    talk_send(talk, PEER_MESSAGE(HELLO, hello, &hello));
}

/* Each message is followed by a heartbeat, whose answer shows that the daemon has taken it. */
static void talk_freely(struct talk *talk, struct input *input)
{
    for (bool alive = true; alive && input_byte(input) % 16;) {
        const struct hint hints[] = {{"communicator", .number = talk->communicator},
                                     {"join_id", .number = talk->join_id},
                                     {"join_ids", .number = talk->join_id},
                                     {"protocol", .number = PEER_PROTOCOL},
                                     {"size", .number = 1},
                                     {"name", .text = "job"},
                                     {"net_address", .text = "address"},
                                     {0}};
        Colld__Peer__Message *message =
            message_invent(&colld__peer__message__descriptor, input, hints);
        talk_send(talk, message);
        colld__peer__message__free_unpacked(message, NULL);
        if (!talk->encrypted)
            continue;
        talk_send(talk, PEER_MESSAGE(HEARTBEAT, heartbeat,
                                     &(Colld__Peer__Heartbeat)COLLD__PEER__HEARTBEAT__INIT));
        alive = talk_await(talk, PEER_BODY(HEARTBEAT));
    }
    rig_finish(talk->socket, input);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static uint64_t id; /* new each time, since the engine may still be at the last input's ping */
    id = hash_mix(id, 1);
    struct input input = {bytes, size};
    enum role role = input_byte(&input) % ROLE_COUNT;
    struct talk talk = {.communicator = id, .join_id = 1, .owner_socket = -1};
    struct rpc_client rpc;
    raw_rpc(&rpc, rig_daemon());
    rig_admit_rank(role == COORDINATOR ? id : 0);
    if (role == COORDINATOR) {
        Colld__Join join = raw_join_message("job", 0, 1 + input_byte(&input) % 2);
        join.coordinator = (char *)rig_address();
        CHECK(!rpc_send(&rpc, RPC(JOIN, join, &join), &(struct error){0}));
        talk.socket = TEMP_FAILURE_RETRY(accept(rig_listener(), NULL, NULL));
    } else {
        talk.socket = raw_connect_to_port(rig_daemon());
    }
    CHECK(!setsockopt(talk.socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    if (role != STRANGER)
        talk_greet(&talk, role == NODE);
    if (role == COORDINATOR)
        CHECK(talk_await(&talk, PEER_BODY(JOIN_REQUEST)));
    talk_freely(&talk, &input);
    close(talk.socket);
    close_fd(&talk.owner_socket);
    rig_finish(rpc.socket, &(struct input){bytes, 0});
    rpc_close(&rpc);
    return 0;
}
