#include "tests/fuzz/talk.h"

#include "daemon/cluster/conn/owner.h"

#include <errno.h>
#include <netinet/tcp.h>

static void talk_send_plain(struct talk *talk, const Colld__Peer__Message *message)
{
    size_t size = frame_size(&message->base);
    CLEANUP(free_pointer) uint8_t *frame = malloc(size);
    CHECK(frame);
    frame_pack(&message->base, frame);
    send(talk->socket, frame, size, MSG_NOSIGNAL);
}

void talk_send(struct talk *talk, const Colld__Peer__Message *message)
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

Colld__Peer__Message *talk_receive(struct talk *talk)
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

bool talk_await(struct talk *talk, Colld__Peer__Message__BodyCase awaited)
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

void talk_greet(struct talk *talk, bool caller)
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
    hello.id_part = talk->id_part;
    talk_send(talk, PEER_MESSAGE(HELLO, hello, &hello));
    Colld__Peer__Message *proof = talk_receive(talk);
    CHECK(proof && proof->body_case == PEER_BODY(HELLO));
    talk->id = talk->id_part + proof->hello->id_part;
    colld__peer__message__free_unpacked(proof, NULL);
}

void talk_connect(struct talk *talk, bool caller)
{
    talk->socket = caller ? raw_connect_to_port(rig_daemon())
                          : (int)TEMP_FAILURE_RETRY(accept(rig_listener(), NULL, NULL));
    talk->owner_socket = -1;
    talk->encrypted = false;
    CHECK(!setsockopt(talk->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

void talk_close(struct talk *talk)
{
    close_fd(&talk->socket);
    close_fd(&talk->owner_socket);
}
