#include "daemon/net/protocol/seal.h"

#include <endian.h>
#include <openssl/evp.h>
#include <sodium.h>
#include <string.h>

#define NONCE_BYTES 12
#define SIGNED_BYTES (LINK_PRIVATE_DATA_BYTES - WIRE_SIGNATURE_BYTES)
/* At most 64 GiB, which is well within what AES-GCM is good for. */
#define PACKETS_PER_KEY (1U << 20)

bool seal_load(void)
{
    return sodium_init() >= 0;
}

static void request_code(uint8_t code[WIRE_SIGNATURE_BYTES], const uint8_t *request,
                         const uint8_t *token)
{
    crypto_generichash(code, WIRE_SIGNATURE_BYTES, request, SIGNED_BYTES, token,
                       WIRE_AUTH_TOKEN_BYTES);
}

void seal_sign_request(uint8_t request[LINK_PRIVATE_DATA_BYTES], const uint8_t *token)
{
    request_code(request + SIGNED_BYTES, request, token);
}

bool seal_request_is_signed(const uint8_t request[LINK_PRIVATE_DATA_BYTES], const uint8_t *token)
{
    uint8_t code[WIRE_SIGNATURE_BYTES];
    request_code(code, request, token);
    return !sodium_memcmp(code, request + SIGNED_BYTES, sizeof(code));
}

void seal_start(struct seal *seal, bool calls, bool trusts, const uint8_t *token,
                const uint8_t request[LINK_PRIVATE_DATA_BYTES])
{
    seal->calls = calls;
    memcpy(seal->token, token, sizeof(seal->token));
    memcpy(seal->request, request, sizeof(seal->request));
    crypto_kx_keypair(seal->hello, seal->secret);
    seal->hello[SEAL_KEY_BYTES] = trusts;
}

/* One direction's key and proof, from its half of the exchange. */
static void seal_derive(const struct seal *seal, const uint8_t *far_hello,
                        struct seal_stream *stream, uint8_t proof[SEAL_PROOF_BYTES])
{
    uint8_t both[SEAL_KEY_BYTES + SEAL_PROOF_BYTES];
    crypto_generichash_state state;
    crypto_generichash_init(&state, seal->token, sizeof(seal->token), sizeof(both));
    crypto_generichash_update(&state, stream->key, sizeof(stream->key));
    crypto_generichash_update(&state, seal->request, sizeof(seal->request));
    crypto_generichash_update(&state, seal->calls ? seal->hello : far_hello, SEAL_HELLO_BYTES);
    crypto_generichash_update(&state, seal->calls ? far_hello : seal->hello, SEAL_HELLO_BYTES);
    crypto_generichash_final(&state, both, sizeof(both));
    memcpy(stream->key, both, SEAL_KEY_BYTES);
    memcpy(proof, both + SEAL_KEY_BYTES, SEAL_PROOF_BYTES);
    sodium_memzero(both, sizeof(both));
}

static bool stream_open(struct seal_stream *stream, bool encrypts)
{
    return (stream->cipher = EVP_CIPHER_CTX_new()) &&
           EVP_CipherInit_ex(stream->cipher, EVP_aes_128_gcm(), NULL, NULL, NULL, encrypts);
}

bool seal_agree(struct seal *seal, const uint8_t *far_hello, size_t bytes)
{
    if (bytes != SEAL_HELLO_BYTES ||
        (seal->calls ? crypto_kx_client_session_keys : crypto_kx_server_session_keys)(
            seal->in.key, seal->out.key, seal->hello, seal->secret, far_hello))
        return false;
    sodium_memzero(seal->secret, sizeof(seal->secret));
    seal_derive(seal, far_hello, &seal->out, seal->proof);
    seal_derive(seal, far_hello, &seal->in, seal->far_proof);
    seal->has_keys = true;
    seal->is_on = !seal->hello[SEAL_KEY_BYTES] || !far_hello[SEAL_KEY_BYTES];
    return !seal->is_on || (stream_open(&seal->out, true) && stream_open(&seal->in, false));
}

bool seal_is_proven(const struct seal *seal, const uint8_t *far_proof, size_t bytes)
{
    return bytes == SEAL_PROOF_BYTES && !sodium_memcmp(seal->far_proof, far_proof, bytes);
}

void seal_clear(struct seal *seal)
{
    EVP_CIPHER_CTX_free(seal->out.cipher);
    EVP_CIPHER_CTX_free(seal->in.cipher);
    sodium_memzero(seal, sizeof(*seal));
}

/* A cipher that fails is dropped, so that nothing can pass after it. */
static void stream_check(struct seal_stream *stream, bool worked)
{
    if (worked)
        return;
    EVP_CIPHER_CTX_free(stream->cipher);
    stream->cipher = NULL;
}

static void stream_begin(struct seal_stream *stream)
{
    uint8_t nonce[NONCE_BYTES] = {0}, next[SEAL_KEY_BYTES];
    bool renews = stream->packets % PACKETS_PER_KEY == 0;
    uint64_t number = htole64(stream->packets++);
    memcpy(nonce, &number, sizeof(number));
    if (renews) {
        crypto_generichash(next, sizeof(next), NULL, 0, stream->key, sizeof(stream->key));
        memcpy(stream->key, next, sizeof(next));
    }
    stream_check(stream,
                 stream->cipher && EVP_CipherInit_ex(stream->cipher, NULL, NULL,
                                                     renews ? stream->key : NULL, nonce, -1));
}

static void stream_add(struct seal_stream *stream, uint8_t *to, const uint8_t *from, size_t bytes)
{
    stream_check(stream,
                 stream->cipher &&
                     (!bytes || EVP_CipherUpdate(stream->cipher, to, &(int){0}, from, (int)bytes)));
}

void seal_begin(struct seal *seal)
{
    stream_begin(&seal->out);
}

void seal_add(struct seal *seal, uint8_t *to, const uint8_t *from, size_t bytes)
{
    stream_add(&seal->out, to, from, bytes);
}

bool seal_end(struct seal *seal, uint8_t tag[SEAL_TAG_BYTES])
{
    EVP_CIPHER_CTX *cipher = seal->out.cipher;
    return cipher && EVP_CipherFinal_ex(cipher, tag, &(int){0}) &&
           EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, SEAL_TAG_BYTES, tag) > 0;
}

bool seal_open(struct seal *seal, uint8_t *data, size_t bytes)
{
    stream_begin(&seal->in);
    stream_add(&seal->in, data, data, bytes);
    EVP_CIPHER_CTX *cipher = seal->in.cipher;
    return cipher &&
           EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, SEAL_TAG_BYTES, data + bytes) > 0 &&
           EVP_CipherFinal_ex(cipher, data + bytes, &(int){0}) > 0;
}
