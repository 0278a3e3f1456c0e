/* A client that goes without the library, so that it can send what the library never would. */
#pragma once

#include "proto/rpc.h"
#include "proto/shm.h"
#include "tests/support/rank.h"

#define RPC(body, member, value)                                                                   \
    (&(Colld__Rpc){PROTOBUF_C_MESSAGE_INIT(&colld__rpc__descriptor), .id = 1,                      \
                   .body_case = COLLD__RPC__BODY_##body, .member = (value)})
#define MESSAGE(Type, type, ...)                                                                   \
    (&(Colld__##Type){PROTOBUF_C_MESSAGE_INIT(&colld__##type##__descriptor), __VA_ARGS__})

/* Plain sockets to the test's own daemon: its client socket, and the port that it listens on. */
int raw_connect(const struct daemon *daemon);
int raw_connect_to_port(const struct daemon *daemon);

/* Returns false once the daemon has hung up. */
bool raw_send(int socket, const void *bytes, size_t size);
bool raw_send_message(int socket, const Colld__Rpc *ask);

/* Reads until the daemon hangs up. What it said by then must hold the word. */
void raw_check_dropped(int socket, const char *word);

#define RAW_REGION_BYTES (64 * KIB)

/* A rank with one region of memory. */
struct raw_rank {
    struct rpc_client rpc;
    struct rpc_reply
        joined; /* holds the shm segment's descriptor, and the one that wakes the daemon */
    struct shm shm;
    uint64_t handle, region;
};

void raw_rpc(struct rpc_client *rpc, const struct daemon *daemon);
Colld__Join raw_join_message(const char *name, uint32_t rank, uint32_t size);

void raw_rank_join(struct raw_rank *raw, const struct daemon *daemon, Colld__Join *join);
void raw_rank_close(struct raw_rank *raw);

/* A valid first call: the sum of 100 float32, from the region's start to its middle. */
struct request raw_rank_request(const struct raw_rank *raw);
void raw_rank_wake_daemon(const struct raw_rank *raw);
