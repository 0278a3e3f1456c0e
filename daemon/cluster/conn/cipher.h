/*
 * The secrecy and integrity of one control connection.
 *
 * Each end offers a fresh X25519 key. Each direction's key is the exchange's result, hashed under
 * the cluster key, so only a holder of that can make or read a box, and a later theft of it opens
 * no recorded traffic. A box is ChaCha20-Poly1305 with the count of boxes as its nonce: one that is
 * changed, repeated, left out, reflected or taken from another connection does not open.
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

/* In place. A box is its contents and then CIPHER_TAG_BYTES; size is that of the whole box. */
void cipher_encrypt(struct cipher *cipher, uint8_t *ciphertext, size_t size);
bool cipher_decrypt(struct cipher *cipher, uint8_t *ciphertext, size_t size);
