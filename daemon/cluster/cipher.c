#include "daemon/cluster/cipher.h"

#include <sodium.h>
#include <string.h>

_Static_assert(SEAL_TAG_BYTES == crypto_aead_chacha20poly1305_ietf_ABYTES, "libsodium's size");

struct nonce {
    uint8_t bytes[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
};

static struct nonce nonce_for(uint64_t count)
{
    struct nonce nonce = {{0}};
    memcpy(nonce.bytes, &count, sizeof count);
    return nonce;
}

void seal_init(struct seal *seal, const struct cluster_key *key, bool caller)
{
    *seal = (struct seal){.caller = caller};
    memcpy(seal->cluster, key->bytes, sizeof seal->cluster);
    crypto_kx_keypair(seal->offer, seal->secret);
}

void seal_clear(struct seal *seal)
{
    sodium_memzero(seal, sizeof *seal);
}

bool seal_agree(struct seal *seal, const uint8_t *offer, size_t size)
{
    uint8_t in[crypto_kx_SESSIONKEYBYTES], out[crypto_kx_SESSIONKEYBYTES];
    if (size != crypto_kx_PUBLICKEYBYTES ||
        (seal->caller ? crypto_kx_client_session_keys
                      : crypto_kx_server_session_keys)(in, out, seal->offer, seal->secret, offer))
        return false;
    crypto_generichash(seal->receiving, SEAL_KEY_BYTES, in, sizeof in, seal->cluster,
                       sizeof seal->cluster);
    crypto_generichash(seal->sending, SEAL_KEY_BYTES, out, sizeof out, seal->cluster,
                       sizeof seal->cluster);
    sodium_memzero(in, sizeof in);
    sodium_memzero(out, sizeof out);
    sodium_memzero(seal->secret, sizeof seal->secret);
    sodium_memzero(seal->cluster, sizeof seal->cluster);
    return true;
}

void seal_close_box(struct seal *seal, uint8_t *box, size_t size)
{
    struct nonce nonce = nonce_for(seal->sent++);
    crypto_aead_chacha20poly1305_ietf_encrypt(box, NULL, box, size - SEAL_TAG_BYTES, NULL, 0, NULL,
                                              nonce.bytes, seal->sending);
}

bool seal_open_box(struct seal *seal, uint8_t *box, size_t size)
{
    struct nonce nonce = nonce_for(seal->received++);
    return !crypto_aead_chacha20poly1305_ietf_decrypt(box, NULL, NULL, box, size, NULL, 0,
                                                      nonce.bytes, seal->receiving);
}
