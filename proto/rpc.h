/*
 * A client's connection to its daemon, for the library and the command-line tools. Its caller owns
 * it. Any number of threads may make calls on it at once: one of them at a time reads the socket,
 * and hands each reply to its caller by id.
 */
#pragma once

#include "base/error.h"
#include "base/list.h"
#include "proto/client.pb-c.h"
#include "proto/frame.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/un.h>

/* How long a daemon may take over a call that waits for no other rank. */
#define RPC_TIMEOUT (30 * SECOND)

struct rpc_reply {
    Colld__Reply *reply;
    int fds[FRAME_MAX_FDS];
    uint32_t generation; /* of the connection that it came on */
};

#define RPC_REPLY_INIT {NULL, FRAME_NO_FDS, 0}

struct rpc_client {
    int socket;
    int daemon; /* readable once that process has exited */
    char path[sizeof((struct sockaddr_un *)0)->sun_path];
    _Atomic uint32_t generation; /* counts rpc_replace() */
    pthread_mutex_t write_lock;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list callers;
    uint64_t last_id;
    uint64_t heartbeat_interval, heartbeats_allowed; /* these two never change */
    uint64_t heartbeat_due, missed_heartbeats;
    bool heartbeat_sent; /* and nothing has been heard since */
    _Atomic bool silent; /* that is why the connection was given up */
    bool reading;        /* one caller at a time reads for all, and owns what follows */

    uint8_t header[FRAME_HEADER_BYTES];
    uint8_t *payload;
    size_t received;
    int fds[FRAME_MAX_FDS];
};

/* NULL means $COLLD_SOCKET, then the default. Call rpc_close() whether or not this succeeds. */
coll_status rpc_open(struct rpc_client *rpc, const char *path, struct error *err);
void rpc_close(struct rpc_client *rpc);

/* The same, for that process of the daemon or for the current one. The response is its Hello. */
coll_status rpc_open_for_queries(struct rpc_client *rpc, const char *path, uint64_t daemon,
                                 struct rpc_reply *response, struct error *err);

/*
 * Opens a fresh one for a client that has lost its daemon, to that process if it is there. It
 * refuses a daemon of another protocol, or of a user that the client has had no reason to trust.
 */
coll_status rpc_open_again(struct rpc_client *fresh, const struct rpc_client *broken,
                           uint64_t daemon, struct error *err);

/*
 * Gives a broken one the connection of a fresh one, under its threads. Their calls have failed;
 * those that they make from now on go to the new daemon. The fresh one must still be closed.
 */
coll_status rpc_replace(struct rpc_client *rpc, const struct rpc_client *fresh, struct error *err);

/* Sends a message that has no reply. */
coll_status rpc_send(struct rpc_client *rpc, const Colld__Rpc *message, struct error *err);

/* Fails unless the reply is a success with the expected body. The response may be NULL. */
coll_status rpc_call(struct rpc_client *rpc, Colld__Rpc *message, uint64_t timeout,
                     Colld__Reply__BodyCase expected, struct rpc_reply *response,
                     struct error *err);

/* The same, for a message that comes with a descriptor. */
coll_status rpc_call_with_fd(struct rpc_client *rpc, Colld__Rpc *message, int fd, uint64_t timeout,
                             Colld__Reply__BodyCase expected, struct rpc_reply *response,
                             struct error *err);

/*
 * As rpc_call(), but any thread may set *cancelled and then call rpc_cancel(), at any time. That
 * asks the daemon for its answer now, which may still be a success.
 */
coll_status rpc_call_cancellable(struct rpc_client *rpc, Colld__Rpc *message, uint64_t timeout,
                                 const _Atomic bool *cancelled, Colld__Reply__BodyCase expected,
                                 struct rpc_reply *response, struct error *err);
void rpc_cancel(struct rpc_client *rpc, const _Atomic bool *cancelled);

/*
 * A stopped daemon closes no socket. So whoever has waited for heartbeat_interval, on anything,
 * calls this, and again at that interval. It waits for no reply, and breaks the connection if the
 * daemon stays silent for $COLL_DAEMON_TIMEOUT_MS.
 */
void rpc_heartbeat(struct rpc_client *rpc);

/* How long a daemon may be silent, or away: $COLL_DAEMON_TIMEOUT_MS. */
uint64_t rpc_patience(const struct rpc_client *rpc);

bool rpc_is_broken(const struct rpc_client *rpc);

/* Unlike a closed socket, this proves that the daemon touches no memory any more. */
bool rpc_daemon_has_exited(const struct rpc_client *rpc);

/* Sets the error for a daemon that has gone. */
coll_status rpc_lost(const struct rpc_client *rpc, struct error *err);

void rpc_reply_clear(struct rpc_reply *response);
