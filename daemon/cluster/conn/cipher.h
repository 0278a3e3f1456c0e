/*
 * Encrypts and authenticates the messages of one control connection, which owns it.
 *
 * Each end offers a fresh X25519 key. The key for each direction is the result of that exchange,
 * hashed under the cluster key. So only a holder of the cluster key can write or read messages, and
 * stealing it later does not reveal recorded traffic. Messages use ChaCha20-Poly1305, with a count
 * of messages as the nonce. Decryption therefore fails if a message is changed, repeated, left out,
 * reflected or taken from another connection.
 */
#pragma once

#include "proto/admin/cluster_key.h"

#define CIPHER_KEY_BYTES 32
#define CIPHER_TAG_BYTES 16

struct cipher {
    bool caller;
    uint8_t offer[CIPHER_KEY_BYTES];                              /* to send in the clear */
    uint8_t secret[CIPHER_KEY_BYTES], cluster[CLUSTER_KEY_BYTES]; /* until the keys are agreed */
    uint8_t sending[CIPHER_KEY_BYTES], receiving[CIPHER_KEY_BYTES];
    uint64_t sent, received;
};

void cipher_init(struct cipher *cipher, const struct cluster_key *key, bool caller);
void cipher_clear(struct cipher *cipher);

/* Takes the other end's offer. False if that is no valid key. */
bool cipher_agree(struct cipher *cipher, const uint8_t *offer, size_t size);

/* These work in place. `size` includes the CIPHER_TAG_BYTES that follow the message. */
void cipher_encrypt(struct cipher *cipher, uint8_t *ciphertext, size_t size);
bool cipher_decrypt(struct cipher *cipher, uint8_t *ciphertext, size_t size);
