#include "daemon/net/protocol/seal.h"

#include <endian.h>
#include <gcrypt.h>
#include <pthread.h>
#include <sodium.h>
#include <string.h>

#define CIPHER_KEY_BYTES 16
#define BLOCK_BYTES 16
#define NONCE_BYTES 12
#define SIGNED_BYTES (LINK_PRIVATE_DATA_BYTES - WIRE_SIGNATURE_BYTES)
/* At most 64 GiB, which is well within what AES-OCB is good for. */
#define PACKETS_PER_KEY (1U << 20)

/* Its secure memory would be locked, and is too small for many links. */
static void gcrypt_start(void)
{
    gcry_check_version(NULL);
    gcry_control(GCRYCTL_DISABLE_SECMEM, 0);
    gcry_control(GCRYCTL_INITIALIZATION_FINISHED, 0);
}

bool seal_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, gcrypt_start);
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

static bool stream_open(struct seal_stream *stream)
{
    return !gcry_cipher_open(&stream->cipher, GCRY_CIPHER_AES128, GCRY_CIPHER_MODE_OCB, 0);
}

bool seal_agree(struct seal *seal, const uint8_t *far_hello, size_t bytes)
{
    if (bytes < SEAL_HELLO_BYTES ||
        (seal->calls ? crypto_kx_client_session_keys : crypto_kx_server_session_keys)(
            seal->in.key, seal->out.key, seal->hello, seal->secret, far_hello))
        return false;
    sodium_memzero(seal->secret, sizeof(seal->secret));
    seal_derive(seal, far_hello, &seal->out, seal->proof);
    seal_derive(seal, far_hello, &seal->in, seal->far_proof);
    seal->has_keys = true;
    seal->is_on = !seal->hello[SEAL_KEY_BYTES] || !far_hello[SEAL_KEY_BYTES];
    return !seal->is_on || (stream_open(&seal->out) && stream_open(&seal->in));
}

bool seal_is_proven(const struct seal *seal, const uint8_t *far_proof, size_t bytes)
{
    return bytes == SEAL_PROOF_BYTES && !sodium_memcmp(seal->far_proof, far_proof, bytes);
}

void seal_clear(struct seal *seal)
{
    gcry_cipher_close(seal->out.cipher);
    gcry_cipher_close(seal->in.cipher);
    sodium_memzero(seal, sizeof(*seal));
}

/* The next packet is all that the cipher gets under this nonce. */
static bool stream_begin(struct seal_stream *stream)
{
    uint8_t nonce[NONCE_BYTES] = {0}, next[SEAL_KEY_BYTES];
    bool renews = stream->packets % PACKETS_PER_KEY == 0;
    uint64_t number = htole64(stream->packets++);
    memcpy(nonce, &number, sizeof(number));
    if (renews) {
        crypto_generichash(next, sizeof(next), NULL, 0, stream->key, sizeof(stream->key));
        memcpy(stream->key, next, sizeof(next));
    }
    return (!renews || !gcry_cipher_setkey(stream->cipher, stream->key, CIPHER_KEY_BYTES)) &&
           !gcry_cipher_setiv(stream->cipher, nonce, sizeof(nonce));
}

/* For the part of a packet that is left. */
static bool stream_finish(struct seal_stream *stream, uint8_t *data, size_t bytes)
{
    return !gcry_cipher_final(stream->cipher) &&
           !gcry_cipher_encrypt(stream->cipher, data, bytes, NULL, 0) &&
           !gcry_cipher_gettag(stream->cipher, data + bytes, SEAL_TAG_BYTES);
}

bool seal_close(struct seal *seal, uint8_t *data, size_t bytes)
{
    return stream_begin(&seal->out) && stream_finish(&seal->out, data, bytes);
}

/* Only the last part may end within a block, so the gap's edges are copied. */
bool seal_close_gap(struct seal *seal, uint8_t *data, size_t bytes, struct packet_gap gap)
{
    size_t start = round_up(gap.at, BLOCK_BYTES), past = gap.at + gap.bytes;
    size_t end = past - past % BLOCK_BYTES;
    if (start >= end) {
        if (gap.bytes)
            memcpy(data + gap.at, gap.data, gap.bytes);
        return seal_close(seal, data, bytes);
    }
    memcpy(data + gap.at, gap.data, start - gap.at);
    memcpy(data + end, gap.data + (end - gap.at), past - end);
    return stream_begin(&seal->out) &&
           !gcry_cipher_encrypt(seal->out.cipher, data, start, NULL, 0) &&
           !gcry_cipher_encrypt(seal->out.cipher, data + start, end - start,
                                gap.data + (start - gap.at), end - start) &&
           stream_finish(&seal->out, data + end, bytes - end);
}

bool seal_open(struct seal *seal, uint8_t *data, size_t bytes)
{
    return stream_begin(&seal->in) && !gcry_cipher_final(seal->in.cipher) &&
           !gcry_cipher_decrypt(seal->in.cipher, data, bytes, NULL, 0) &&
           !gcry_cipher_checktag(seal->in.cipher, data + bytes, SEAL_TAG_BYTES);
}
