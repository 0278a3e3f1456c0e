/*
 * How two daemons prove to each other that they may work together. Each end sends a Hello in the
 * clear, with a fresh public key (its offer). Both derive the connection's keys from the two offers
 * and the cluster key (cipher.h). Each then sends its Hello again, encrypted, which proves that it
 * holds the cluster key.
 *
 * This module makes and checks the Hellos. The control connection owns the state, and sends them
 * from the control loop.
 */
#pragma once

#include "daemon/cluster/conn/cipher.h"
#include "proto/peer.pb-c.h"

#define PROTOCOLS_DIFFER                                                                           \
    "node %s speaks protocol %u, and node %s protocol %u: run the same release of colld on all "   \
    "nodes"

struct handshake {
    bool has_key;     /* this daemon had a cluster key when the connection opened */
    int owner_socket; /* see owner.h; or -1 */
};

/* Initializes the cipher too. Call handshake_end() even if it fails. */
bool handshake_begin(struct handshake *handshake, struct cipher *cipher, bool caller, bool remote);

/* Once the other end's proof has arrived, or the connection closes. */
void handshake_end(struct handshake *handshake);

/* This end's Hello. It points into the cipher. */
Colld__Peer__Hello handshake_hello(const struct handshake *handshake, struct cipher *cipher);

/* Whether the other end suits this daemon. `node` is its name, escaped. */
coll_status handshake_check(const struct handshake *handshake, const Colld__Peer__Hello *hello,
                            const char *node, struct error *err);

/* Derives the keys from the other end's first Hello. Returns why it cannot, or NULL. */
const char *handshake_take_offer(const struct handshake *handshake, struct cipher *cipher,
                                 const Colld__Peer__Hello *hello);
