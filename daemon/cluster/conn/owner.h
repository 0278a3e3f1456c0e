/*
 * Without a cluster key, daemons work together only if one user runs them. TCP does not tell who is
 * at the other end, but a Unix socket does. So before a daemon sends its offer (seal.h), it listens
 * on an abstract socket named after it, and the other end asks the kernel whose that is. To repeat
 * somebody else's offer is useless, since the proof that follows needs its secret half.
 */
#pragma once

#include "daemon/cluster/conn/cipher.h"

/* Returns the socket, which must stay open until the other end's proof has come; or -1. */
int owner_publish(const uint8_t offer[CIPHER_KEY_BYTES]);

bool owner_is_same(const uint8_t offer[CIPHER_KEY_BYTES]);
