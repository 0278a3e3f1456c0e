/*
 * A whole daemon inside the fuzzer's process. It calls no address but the rig's own and opens no
 * link, whatever the input names. Its mappings lie between pages that fault, since ASan does not
 * watch shared memory.
 */
#pragma once

#include "tests/daemon/untrusted/raw_client.h"
#include "tests/fuzz/input.h"

/* Starts it at the first call. */
const struct daemon *rig_daemon(void);

/* A listener on loopback, which is all that the daemon can reach as a coordinator. */
int rig_listener(void);
const char *rig_address(void);

/* Lets the communicator with this id span nodes, without a link. Its ranks must make no calls. */
void rig_admit_rank(uint64_t id);

/* Returns once the daemon has read all that came before, or has hung up. */
bool rig_await(struct rpc_client *rpc);

/* Writes over one word. */
void rig_scribble(const struct shm *shm, struct input *input);

/* Sends the rest of the input as it is, and waits for the daemon to hang up. */
void rig_finish(int socket, const struct input *input);
