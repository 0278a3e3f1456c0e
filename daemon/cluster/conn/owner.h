/*
 * Checks that the same user runs both daemons, which is required if there is no cluster key. TCP
 * does not tell who is at the other end, but a Unix socket does. So before a daemon sends its offer
 * (cipher.h), it listens on an abstract socket named after that offer, and the other end asks the
 * kernel who owns the socket. Repeating another daemon's offer gains nothing, because the rest of
 * the handshake needs its secret key.
 */
#pragma once

#include "daemon/cluster/conn/cipher.h"

/* Returns the socket, which must stay open until the other end's proof has come; or -1. */
int owner_publish(const uint8_t offer[CIPHER_KEY_BYTES]);

bool owner_is_same(const uint8_t offer[CIPHER_KEY_BYTES]);
