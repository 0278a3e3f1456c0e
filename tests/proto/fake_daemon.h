/*
 * The daemon's end of a private socket, scripted by a test's main thread. Its calls give up after
 * a while and fail the test. Clients run on other threads, since CMocka asserts only on one.
 */
#pragma once

#include "proto/rpc.h"

struct fake_daemon {
    char folder[32], path[48];
    int listener, socket;
};

void fake_listen(struct fake_daemon *fake);
void fake_accept(struct fake_daemon *fake);
void fake_close(struct fake_daemon *fake);

/* The caller frees it. */
Colld__Rpc *fake_read(struct fake_daemon *fake);
/* Reads a question and keeps only its id. */
uint64_t fake_read_id(struct fake_daemon *fake);

void fake_write(struct fake_daemon *fake, const void *bytes, size_t size);
/* With a descriptor that has the mark, unless that is 0. */
void fake_reply(struct fake_daemon *fake, const Colld__Reply *reply, off_t mark);
