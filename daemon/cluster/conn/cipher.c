#include "daemon/cluster/conn/cipher.h"

#include <sodium.h>
#include <string.h>

_Static_assert(CIPHER_TAG_BYTES == crypto_aead_chacha20poly1305_ietf_ABYTES, "libsodium's size");

struct nonce {
    uint8_t bytes[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
};

static struct nonce nonce_for(uint64_t count)
{
    struct nonce nonce = {{0}};
    memcpy(nonce.bytes, &count, sizeof count);
    return nonce;
}

void cipher_init(struct cipher *cipher, const struct cluster_key *key, bool caller)
{
    *cipher = (struct cipher){.caller = caller};
    memcpy(cipher->cluster, key->bytes, sizeof cipher->cluster);
    crypto_kx_keypair(cipher->offer, cipher->secret);
}

void cipher_clear(struct cipher *cipher)
{
    sodium_memzero(cipher, sizeof *cipher);
}

bool cipher_agree(struct cipher *cipher, const uint8_t *offer, size_t size)
{
    uint8_t in[crypto_kx_SESSIONKEYBYTES], out[crypto_kx_SESSIONKEYBYTES];
    if (size != crypto_kx_PUBLICKEYBYTES ||
        (cipher->caller ? crypto_kx_client_session_keys : crypto_kx_server_session_keys)(
            in, out, cipher->offer, cipher->secret, offer))
        return false;
    crypto_generichash(cipher->receiving, CIPHER_KEY_BYTES, in, sizeof in, cipher->cluster,
                       sizeof cipher->cluster);
    crypto_generichash(cipher->sending, CIPHER_KEY_BYTES, out, sizeof out, cipher->cluster,
                       sizeof cipher->cluster);
    sodium_memzero(in, sizeof in);
    sodium_memzero(out, sizeof out);
    sodium_memzero(cipher->secret, sizeof cipher->secret);
    sodium_memzero(cipher->cluster, sizeof cipher->cluster);
    return true;
}

void cipher_encrypt(struct cipher *cipher, uint8_t *ciphertext, size_t size)
{
    struct nonce nonce = nonce_for(cipher->sent++);
    crypto_aead_chacha20poly1305_ietf_encrypt(ciphertext, NULL, ciphertext, size - CIPHER_TAG_BYTES,
                                              NULL, 0, NULL, nonce.bytes, cipher->sending);
}

bool cipher_decrypt(struct cipher *cipher, uint8_t *ciphertext, size_t size)
{
    struct nonce nonce = nonce_for(cipher->received++);
    return !crypto_aead_chacha20poly1305_ietf_decrypt(ciphertext, NULL, NULL, ciphertext, size,
                                                      NULL, 0, nonce.bytes, cipher->receiving);
}
