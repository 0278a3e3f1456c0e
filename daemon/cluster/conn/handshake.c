#include "daemon/cluster/conn/handshake.h"

#include "daemon/cluster/conn/owner.h"
#include "daemon/core/service.h"
#include "proto/release.h"

bool handshake_begin(struct handshake *handshake, struct cipher *cipher, bool caller, bool remote)
{
    *handshake = (struct handshake){.has_key = service.config.key.present, .owner_socket = -1};
    cipher_init(cipher, &service.config.key, caller);
    if (!remote || handshake->has_key)
        return true;
    handshake->owner_socket = owner_publish(cipher->offer);
    return handshake->owner_socket >= 0;
}

void handshake_end(struct handshake *handshake)
{
    close_fd(&handshake->owner_socket);
}

Colld__Peer__Hello handshake_hello(const struct handshake *handshake, struct cipher *cipher)
{
    Colld__Peer__Hello hello = COLLD__PEER__HELLO__INIT;
    hello.protocol = this_release.peer_protocol;
    hello.daemon = service.id;
    hello.node = service.node;
    hello.offer = (ProtobufCBinaryData){sizeof cipher->offer, cipher->offer};
    hello.has_key = handshake->has_key;
    return hello;
}

coll_status handshake_check(const struct handshake *handshake, const Colld__Peer__Hello *hello,
                            const char *node, struct error *err)
{
    if (hello->protocol != this_release.peer_protocol)
        return error_set(err, COLL_ERR_NETWORK, PROTOCOLS_DIFFER, node, hello->protocol,
                         service.node, this_release.peer_protocol);
    if (!hello->has_key != !handshake->has_key)
        return error_set(
            err, COLL_ERR_NETWORK, "node %s has a cluster key, and node %s has none; copy it there",
            handshake->has_key ? service.node : node, handshake->has_key ? node : service.node);
    return COLL_OK;
}

const char *handshake_take_offer(const struct handshake *handshake, struct cipher *cipher,
                                 const Colld__Peer__Hello *hello)
{
    if (!cipher_agree(cipher, hello->offer.data, hello->offer.len))
        return "it sent an invalid public key";
    if (handshake->owner_socket >= 0 && !owner_is_same(hello->offer.data))
        return "it does not run as the same user; daemons of different users need a cluster key, "
               "from `colld-ctl keygen`";
    return NULL;
}
