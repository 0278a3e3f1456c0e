/*
 * The cryptography of one link, for the thread of its path.
 *
 * The handshake has the pattern of Noise's NNpsk. Each side sends a *hello* with a fresh X25519
 * key. The link's keys are derived from that exchange, the auth token of the side that was called,
 * and all that both have said. Each side then sends a *proof* that it has them. The token itself
 * never crosses a link.
 *
 * Unless both hellos say that the path is trusted, every later packet is *sealed*: encrypted and
 * authenticated with AES-128-OCB (RFC 7253). Its nonce is its place in the stream, so none can be
 * repeated, dropped or moved.
 */
#pragma once

#include "daemon/net/protocol/wire.h"

#define SEAL_KEY_BYTES 32
#define SEAL_HELLO_BYTES (SEAL_KEY_BYTES + 1)
#define SEAL_PROOF_BYTES 32
#define SEAL_TAG_BYTES 16

struct seal_stream {
    struct gcry_cipher_handle *cipher;
    uint8_t key[SEAL_KEY_BYTES];
    uint64_t packets;
};

/* Zero it to start. */
struct seal {
    bool calls, is_on, has_keys;
    uint8_t token[WIRE_AUTH_TOKEN_BYTES], request[LINK_PRIVATE_DATA_BYTES];
    uint8_t secret[SEAL_KEY_BYTES], hello[SEAL_HELLO_BYTES];
    uint8_t proof[SEAL_PROOF_BYTES], far_proof[SEAL_PROOF_BYTES];
    struct seal_stream out, in;
};

/* Before any other function. */
bool seal_load(void);

/* A connection request ends with a code that only a holder of the token can make. */
void seal_sign_request(uint8_t request[LINK_PRIVATE_DATA_BYTES], const uint8_t *token);
bool seal_request_is_signed(const uint8_t request[LINK_PRIVATE_DATA_BYTES], const uint8_t *token);

/* Makes the hello. */
void seal_start(struct seal *seal, bool calls, bool trusts, const uint8_t *token,
                const uint8_t request[LINK_PRIVATE_DATA_BYTES]);

/* Makes the keys and the proof, and ignores padding. False if the hello is invalid, or memory runs
 * out. */
bool seal_agree(struct seal *seal, const uint8_t *far_hello, size_t bytes);
bool seal_is_proven(const struct seal *seal, const uint8_t *far_proof, size_t bytes);
void seal_clear(struct seal *seal);

/*
 * These encrypt in place, and append the tag. The cipher may read its input twice, so no client may
 * be able to change that. After false the link must end.
 */
bool seal_close(struct seal *seal, uint8_t *data, size_t bytes);
bool seal_close_gap(struct seal *seal, uint8_t *data, size_t bytes, struct packet_gap gap);

/* Decrypts in place the bytes that the tag follows. If this is false, they mean nothing. */
bool seal_open(struct seal *seal, uint8_t *data, size_t bytes);
